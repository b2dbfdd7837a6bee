"""What a user holds of one call: the block that `acquire()` returns, and the permit inside it."""

import time
from types import TracebackType

from .._engine.ticket import NEW, Ticket
from .._permit import Cost, Permit
from .._types import Outcome
from .runtime import Runtime

REUSED = "call acquire() anew for each `with` or `async with`"


class CallPermit(Permit):
    __slots__ = ("_runtime", "_ticket")

    def __init__(self, runtime: Runtime, ticket: Ticket) -> None:
        self._runtime, self._ticket = runtime, ticket

    def report(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Outcome):
            raise TypeError(f"outcome must be an Outcome, not {outcome!r}")
        self._ticket.stop_clock(time.monotonic())
        self._ticket.judge(outcome)

    def charge(self, cost: Cost) -> None:
        self._runtime.charge(self._ticket, cost)


class Entry:
    __slots__ = ("_bulkhead", "_runtime", "_ticket")

    def __init__(self, bulkhead: object, runtime: Runtime, ticket: Ticket) -> None:
        self._bulkhead = bulkhead  # so that its group does not forget it
        self._runtime, self._ticket = runtime, ticket

    async def __aenter__(self) -> Permit:
        runtime, ticket = self._runtime, self._ticket
        if ticket.state is not NEW:
            raise RuntimeError(REUSED)
        if not runtime.try_acquire(ticket):
            await runtime.wait(ticket)
        return CallPermit(runtime, ticket)

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self._runtime.release(self._ticket, exc)

    def __enter__(self) -> Permit:
        if self._ticket.state is not NEW:
            raise RuntimeError(REUSED)
        self._runtime.acquire_blocking(self._ticket)
        return CallPermit(self._runtime, self._ticket)

    def __exit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self._runtime.release(self._ticket, exc)
