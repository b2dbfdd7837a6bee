"""One bulkhead as the fleet knows it: an id, and a lease on the cap and on each quota."""

import secrets
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from .._engine.constraint import Constraint
from .._engine.limiter import Limiter
from .._engine.lock import lock
from .._engine.warm_up import WarmUp
from .._runtime.runtime import Runtime
from .ledger import Ask, Grant


class Lease(Constraint, ABC):
    """A share of something that the fleet has in common. It does no I/O."""

    key: str  # of its ledger in Redis
    holder: "LeaseHolder"

    def needs_thread(self, thread: int) -> bool:
        return self.holder.renewing_thread() == thread

    def waits_for_hand_over(self, now: float) -> bool:
        """Whether a waiter lacks only what other processes hold and are not using."""
        return False

    @abstractmethod
    def in_demand(self, now: float) -> bool:
        """Whether calls have wanted it lately."""

    @abstractmethod
    def starved(self, now: float) -> bool:
        """Whether it is what keeps calls from going."""

    @abstractmethod
    def ask(self, now: float, starved: bool) -> Ask:
        """Report on its use. `starved` is whether any of the holder's leases is."""

    @abstractmethod
    def accept(self, grant: Grant, sent: float, now: float) -> None:
        """Take the reply to the last `ask`."""

    @abstractmethod
    def revoke(self, now: float) -> None:
        """Give up the share."""


class LeaseHolder:
    """It refers to its limiter weakly, so that a group can still forget an idle member."""

    def __init__(self, member: str | None, on_demand: Callable[["LeaseHolder"], None]) -> None:
        """`member` is its name in a group. `on_demand` must have it renewed soon."""
        self.member, self._on_demand = member, on_demand
        self.warm_up: WarmUp | None = None  # lets calls wait for a first share, if they should
        # The thread whose event loop runs its renewer, if that is a task.
        self.renewing_thread: Callable[[], int | None] = lambda: None
        self.leases: Sequence[Lease] = ()
        self.limiter: Callable[[], Limiter | None] = lambda: None
        self.last_call = -inf
        self.forked()

    def forked(self) -> None:
        """No two processes may have one id, or use one share."""
        self._id, self._serial, self._lock = secrets.token_hex(8), 0, threading.RLock()
        self._is_leaving = False  # its last report gave its shares back
        self.enrolled = False  # a renewer is looking after it
        self._report_is_stale = False  # and the renewer has been asked to send another soon
        for lease in self.leases:
            lease.forked()
        if self.warm_up is not None:
            self.warm_up.forked()

    def attach(self, runtime: Runtime) -> bool:
        """Put its leases on a bulkhead, unless they are on one already."""
        with self._lock:
            if self.limiter() is not None:
                return False
            self.limiter = weakref.ref(runtime.limiter)
            for lease in self.leases:
                runtime.limiter.add_constraint(lease)
            if self.warm_up is not None:
                runtime.limiter.add_constraint(self.warm_up)
            return True

    def note_call(self, now: float, urgent: bool = False) -> None:
        """For a lease, under the limiter's lock. The renewer is told once that is released."""
        self.last_call = now
        if not self.enrolled or (urgent and not self._report_is_stale):
            self._report_is_stale = True
            lock.outbox.append(partial(self._on_demand, self))

    def in_use(self, now: float) -> bool:
        if (limiter := self.limiter()) is None:
            return False
        calls = limiter.in_flight or limiter.wanted_by
        return bool(calls) or any(lease.in_demand(now) for lease in self.leases)

    def report(self, now: float, leaving: bool) -> list[tuple[str, Ask]]:
        asks: list[tuple[str, Ask]] = []

        def collect() -> None:
            self._serial, self._report_is_stale = self._serial + 1, False
            common = {"id": self._id, "serial": self._serial, "leaving": leaving}
            self._is_leaving = leaving
            if leaving and self.warm_up is not None:
                self.warm_up.restart()  # a call may come before the reply does
            starved = any(lease.starved(now) for lease in self.leases)
            for lease in self.leases:
                if leaving:
                    lease.revoke(now)
                ask = lease.ask(now, starved) | common
                asks.append((lease.key, ask | {"want": 0} if leaving else ask))

        self._update(collect)
        return asks

    def accept(self, grants: Sequence[Grant], sent: float, now: float) -> None:
        def apply() -> None:
            if self.enrolled:  # another thread may have dismissed it while the reply was coming
                for lease, grant in zip(self.leases, grants, strict=True):
                    lease.accept(grant, sent, now)

        self._update(apply)
        if (warm_up := self.warm_up) is None or warm_up.is_over or self._is_leaving:
            return
        # The waiters have now been served, and any who need a larger share have said so.
        if self._report_is_stale or any(grant["recovering"] or grant["moving"] for grant in grants):
            return
        if warm_up.has_admitted or not any(lease.waits_for_hand_over(now) for lease in self.leases):
            self.end_warm_up(now)

    def end_warm_up(self, now: float) -> None:
        """It has all the share that it is going to get for now."""
        if self.enrolled and self.warm_up is not None and not self.warm_up.is_over:
            self._update(partial(self.warm_up.end, now))

    def dismiss(self, now: float) -> None:
        """Nothing is going to renew its shares, so it must stop using them."""
        self.enrolled = False

        def revoke() -> None:
            for lease in self.leases:
                lease.revoke(now)
            if self.warm_up is not None:
                self.warm_up.restart()

        self._update(revoke)

    def _update(self, change: Callable[[], object]) -> None:
        with self._lock:
            if (limiter := self.limiter()) is None:
                change()
                return
        limiter.update(change)
