"""What `acquire()` returns: a block that knows its own ticket."""

from types import TracebackType

from .._engine.ticket import NEW, Ticket
from .._permit import Permit
from .runtime import Runtime

REUSED = "call acquire() anew for each `with` or `async with`"


class Entry:
    __slots__ = ("_bulkhead", "_runtime", "ticket")

    def __init__(self, bulkhead: object, runtime: Runtime, ticket: Ticket) -> None:
        self._bulkhead = bulkhead  # so that its group does not forget it
        self._runtime, self.ticket = runtime, ticket

    async def __aenter__(self) -> Permit:
        ticket = self.ticket
        if ticket.state != NEW:
            raise RuntimeError(REUSED)
        if not self._runtime.try_acquire(ticket):
            await self._runtime.wait(ticket)
        return ticket

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self._runtime.release(self.ticket, exc)

    def __enter__(self) -> Permit:
        if self.ticket.state != NEW:
            raise RuntimeError(REUSED)
        self._runtime.acquire_blocking(self.ticket)
        return self.ticket

    def __exit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self._runtime.release(self.ticket, exc)
