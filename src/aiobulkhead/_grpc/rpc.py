"""What the client and the server share: choosing a call's bulkhead, and timing the call."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import TypeVar

from .._bulkhead import Bulkhead
from .._router import Router
from .._runtime.call import Call
from .._runtime.loops import require_loop
from .._types import Outcome

Details = TypeVar("Details")
T = TypeVar("T")

PUSHBACK = "grpc-retry-pushback-ms"


class Rpc:
    """One call's slot. Its latency runs from its request to its first response.

    A stream of requests is the client's time. So the clock starts again at the first of them, or,
    if there is only one response, at each of them and at their end.
    """

    def __init__(self, bulkhead: Bulkhead, call: Call) -> None:
        self.bulkhead, self._call = bulkhead, call
        self.answered = self.streams_responses = self._has_request = False

    async def admit(self, time_left: float | None) -> None:
        if time_left is not None:
            self._call.shorten_wait(time_left)
        await self._call.admit()

    def saw_request(self) -> None:
        if not (self._has_request and self.streams_responses):
            self._has_request = True
            self._call.restart_clock()

    def saw_response(self) -> None:
        if not self.answered:
            self.answered = True
            self._call.answered(self._call.outcome or Outcome.SUCCESS)

    def timed(self, requests: Iterable[T]) -> Iterator[T]:
        for request in requests:
            self.saw_request()
            yield request
        self.saw_request()

    async def timed_async(self, requests: AsyncIterable[T]) -> AsyncIterator[T]:
        async for request in requests:
            self.saw_request()
            yield request
        self.saw_request()

    def end(self, exc: BaseException | None = None, outcome: Outcome | None = None) -> None:
        """An error overrules a first response, and a cancellation does not. Twice is as once."""
        if self._call.is_running:
            self._call.answered(outcome)
            if outcome is None and isinstance(exc, Exception):
                self._call.failed(exc)
            self._call.end(exc)

    def abandon(self) -> None:
        """End it for a reason that is not the server's doing. A first response still counts."""
        self._call.abandon()


def rpc_for(router: Router[Details], details: Details, name: str, method: str) -> Rpc | None:
    """`name` is the default bulkhead's. None if the call bypasses the limit."""
    if (bulkhead := router.bulkhead(details, name)) is None:
        return None
    router.keep_ticking(require_loop())
    return Rpc(bulkhead, router.call(details, bulkhead, method))
