"""One bulkhead as the fleet knows it: an id, and a lease on the cap and on each quota."""

import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from threading import RLock

from .._engine.constraint import Constraint
from .._engine.limiter import Limiter
from .._engine.lock import lock
from .._runtime.runtime import Runtime
from .ledger import Ask, Grant


class Lease(Constraint, ABC):
    """A share of something that the fleet has in common. It does no I/O."""

    key: str  # of its ledger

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


class Holder:
    """It refers to its limiter weakly, so that a group can still forget an idle member."""

    def __init__(self, member: str | None, on_demand: Callable[["Holder"], None]) -> None:
        self.member, self._on_demand = member, on_demand
        self.leases: Sequence[Lease] = ()
        self.limiter: Callable[[], Limiter | None] = lambda: None
        self.last_call = -inf
        self.forked()

    def forked(self) -> None:
        """No two processes may have one id, or use one share."""
        self._id, self._serial, self._lock = secrets.token_hex(8), 0, RLock()
        self.enrolled = False  # a renewer is looking after it
        self._hurried = False  # the renewer knows that its last report is out of date
        for lease in self.leases:
            lease.forked()

    def attach(self, runtime: Runtime) -> bool:
        """Put its leases on a bulkhead, unless they are on one already."""
        with self._lock:
            if self.limiter() is not None:
                return False
            self.limiter = weakref.ref(runtime.limiter)
            for lease in self.leases:
                runtime.limiter.add_constraint(lease)
            return True

    def note_call(self, now: float, urgent: bool) -> None:
        """For a lease, under the limiter's lock. The renewer is told once that is released."""
        self.last_call = now
        if not self.enrolled or (urgent and not self._hurried):
            self._hurried = True
            lock.outbox.append(partial(self._on_demand, self))

    def in_use(self, now: float) -> bool:
        if (limiter := self.limiter()) is None:
            return False
        calls = limiter.in_flight or limiter.waiting
        return bool(calls) or any(lease.in_demand(now) for lease in self.leases)

    def report(self, now: float, leaving: bool) -> list[tuple[str, Ask]]:
        asks: list[tuple[str, Ask]] = []

        def collect() -> None:
            self._serial, self._hurried = self._serial + 1, False
            common = {"id": self._id, "serial": self._serial, "leaving": leaving}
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
            if self.enrolled:  # or it was dismissed, by another thread, while the reply came
                for lease, grant in zip(self.leases, grants, strict=True):
                    lease.accept(grant, sent, now)

        self._update(apply)

    def dismiss(self, now: float) -> None:
        """Nothing is going to renew its shares, so it must stop using them."""
        self.enrolled = False
        self._update(lambda: [lease.revoke(now) for lease in self.leases])

    def _update(self, change: Callable[[], object]) -> None:
        with self._lock:
            if (limiter := self.limiter()) is None:
                change()
                return
        limiter.update(change)
