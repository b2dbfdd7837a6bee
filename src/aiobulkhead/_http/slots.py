"""A request's place at its host: a slot and a share of the total, or the loan of another's."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from math import inf

from .._bulkhead import Bulkhead, runtime_of
from .._engine.constraint import Constraint
from .._engine.ticket import Ticket
from .._runtime.waiters import task_waiter
from .._types import BulkheadFull, Reason
from .loops import forget_closed_loops
from .total import Total

# Seconds between a borrower's looks at what holds it back. It is in no queue, so nobody wakes it.
POLL = 0.05

# By task or thread and host, the slots whose responses are open.
Lenders = dict[Hashable, dict["OwnSlot", None]]


class Slot:
    __slots__ = ("_bulkhead", "runtime", "ticket")

    def __init__(self, bulkhead: Bulkhead, ticket: Ticket) -> None:
        self._bulkhead = bulkhead  # so that its group does not forget it
        self.runtime, self.ticket = runtime_of(bulkhead), ticket

    async def take(self) -> None:
        raise NotImplementedError

    def take_blocking(self) -> None:
        raise NotImplementedError

    def offer(self) -> None:
        """The response is open, and its caller may now make another request to the host."""

    def leave(self, exc: BaseException | None) -> None:
        """Also after a `take` that failed. Safe on any thread, and in a finalizer."""
        raise NotImplementedError


class OwnSlot(Slot):
    __slots__ = ("_holder", "_left", "_lenders", "_share", "_total", "borrower")

    def __init__(
        self, bulkhead: Bulkhead, ticket: Ticket, total: Total, lenders: Lenders, holder: Hashable
    ) -> None:
        super().__init__(bulkhead, ticket)
        self._total, self._lenders, self._holder = total, lenders, holder
        self._share: Ticket | None = None
        self._left = False
        self.borrower: Slot | None = None

    async def take(self) -> None:
        arrived, total = time.monotonic(), self._total.runtime
        if not self.runtime.try_acquire(self.ticket):
            forget_closed_loops()
            await self.runtime.wait(self.ticket)
        if (share := self._new_share(arrived)) and not total.try_acquire(share):
            forget_closed_loops()
            with self._on_hold(share):
                await total.wait(share)

    def take_blocking(self) -> None:
        arrived, total = time.monotonic(), self._total.runtime
        forget_closed_loops()
        self.runtime.acquire_blocking(self.ticket)
        share = self._new_share(arrived)
        if share and not total.limiter.try_acquire(share, time.monotonic()):
            with self._on_hold(share):
                total.acquire_blocking(share)

    def _new_share(self, arrived: float) -> Ticket | None:
        limiter, ticket = self.runtime.limiter, self.ticket
        if limiter.enforce:
            wait = ticket.max_wait and max(0.0, ticket.max_wait - (ticket.began - arrived))
            self._share = self._total.ticket(limiter.name, ticket.priority, wait)
        return self._share

    @contextmanager
    def _on_hold(self, share: Ticket) -> Iterator[None]:
        """Wait for the total unseen by the policy, which would take it for a call that hangs."""
        limiter, self.ticket.on_hold = self.runtime.limiter, True
        try:
            with self._total.while_enforced(limiter, share):
                yield
        except BaseException as exc:
            refused = isinstance(exc, BulkheadFull)
            if limiter.enforce or not refused:
                # Nothing was sent, so nothing is paid.
                limiter.cancel(self.ticket, time.monotonic())
                if refused:
                    raise limiter.refuse(Reason.MAX_TOTAL, time.monotonic()) from None
                raise
        self.ticket.restart_clock()

    def offer(self) -> None:
        self._lenders.setdefault(self._holder, {})[self] = None

    def leave(self, exc: BaseException | None) -> None:
        self._left = True
        if (offered := self._lenders.get(self._holder)) is not None:
            offered.pop(self, None)
            if not offered:
                self._lenders.pop(self._holder, None)
        if self.borrower is None:
            self._free(exc)

    def take_back(self) -> None:
        self.borrower = None
        if self._left:  # two threads may both get here or to the above: twice is the same as once
            self._free(None)

    def _free(self, exc: BaseException | None) -> None:
        try:
            if self._share is not None:
                self._total.runtime.release(self._share)
        finally:
            self.runtime.release(self.ticket, exc)


class BorrowedSlot(Slot):
    """An auth flow runs while its response is open, and would wait for its own slot.

    So a borrower passes the limit and the queue, and is not measured. It still obeys whatever would
    stop it at an idle host, and pays its quotas. The engine never sees its ticket.
    """

    __slots__ = ("_lender", "_obstacle", "_paid")

    in_flight, mean_hold = 0, 0.0  # the idle host that the constraints are shown

    def __init__(self, bulkhead: Bulkhead, ticket: Ticket, lender: OwnSlot) -> None:
        super().__init__(bulkhead, ticket)
        self._lender, lender.borrower = lender, self
        self._obstacle: tuple[Reason, float] | None = None
        self._paid: list[Constraint] = []

    def capacity(self, now: float) -> int:
        return self.runtime.limiter.limit

    async def take(self) -> None:
        for seconds in self._waits():
            await task_waiter().sleep(seconds)

    def take_blocking(self) -> None:
        for seconds in self._waits():
            self.runtime.check_may_block()
            time.sleep(seconds)

    def _waits(self) -> Iterator[float]:
        limiter, max_wait = self.runtime.limiter, self.ticket.max_wait
        deadline = time.monotonic() + (inf if max_wait is None else max_wait)
        while True:
            limiter.update(self._go_if_free, now := time.monotonic())
            if self._obstacle is None:
                return
            reason, least = self._obstacle
            if now + least >= deadline:
                raise BulkheadFull(
                    limiter.name, limiter.refuse(reason, now).limit, reason, least or None
                )
            yield min(POLL, deadline - now + 1e-6)

    def _go_if_free(self, now: float) -> None:
        limiter, ticket = self.runtime.limiter, self.ticket
        constraints = [c for c in (ticket.constraint, *limiter.constraints) if c is not None]
        self._obstacle = None
        if limiter.enforce and not limiter.own_limit:
            self._obstacle = Reason.CLOSED, 0.0
            return
        for constraint in constraints if limiter.enforce else ():
            if constraint.delay(ticket, self, now):
                constraint.blocked(ticket, now)
                self._obstacle = constraint.reason, constraint.least_wait(ticket, now)
                return
        ticket.began = now
        self._paid = [c for c in constraints if c.reason is Reason.QUOTA]
        for constraint in self._paid:
            constraint.admitted(ticket, now)

    def leave(self, exc: BaseException | None) -> None:
        while self._paid:
            self.runtime.limiter.update(self._paid.pop().released, self.ticket, time.monotonic())
        self._lender.take_back()
