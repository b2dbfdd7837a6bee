"""What the client and the server share: choosing a call's bulkhead, and timing the call."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from .. import _checks
from .._bulkhead import Bulkhead, runtime_of
from .._engine.ticket import RUNNING
from .._group import BulkheadGroup, keep_ticking
from .._types import Outcome, Priority

Details = TypeVar("Details")
T = TypeVar("T")

PUSHBACK = "grpc-retry-pushback-ms"


class Rpc:
    """One call's slot. Its latency runs from its request to its first response.

    A stream of requests is the client's time. So the clock starts again at the first of them, or,
    if there is only one response, at each of them and at their end.
    """

    def __init__(
        self, bulkhead: Bulkhead, priority: Priority, kind: str | None, tenant: Hashable
    ) -> None:
        self.bulkhead, self.runtime = bulkhead, runtime_of(bulkhead)
        self.ticket = self.runtime.ticket(bulkhead.max_wait, priority, kind, tenant, None)
        self.answered = False
        self.streams_responses = False
        self._asked_at: float | None = None

    async def admit(self, time_left: float | None) -> None:
        ticket = self.ticket
        if time_left is not None and (ticket.max_wait is None or time_left < ticket.max_wait):
            ticket.max_wait = max(0, time_left)
        await self.runtime.acquire(ticket)

    def expect(self, requests: bool, responses: bool) -> None:
        """Which of the two are streams."""
        self.ticket.streamed, self.streams_responses = requests or responses, responses

    def saw_request(self) -> None:
        if self._asked_at is None or not self.streams_responses:
            self._asked_at = time.monotonic()

    def saw_response(self) -> None:
        if not self.answered:
            self.answered = True
            self._stop_clock()
            self.ticket.outcome = self.ticket.outcome or Outcome.SUCCESS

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
        if self.ticket.state != RUNNING:
            return
        self._stop_clock()
        if outcome is not None or isinstance(exc, Exception):
            self.ticket.outcome = outcome
        self.runtime.release(self.ticket, exc)

    def _stop_clock(self) -> None:
        if self.ticket.latency is None:
            self.ticket.latency = time.monotonic() - (self._asked_at or self.ticket.began)


class Router(Generic[Details]):
    def __init__(
        self,
        group: BulkheadGroup,
        name: str,
        key: Callable[[Details], str | None] | None,
        priority: Callable[[Details], Priority] | None,
        kind: Callable[[Details], str | None] | None,
        tenant: Callable[[Details], Hashable] | None,
    ) -> None:
        functions = {"key": key, "priority": priority, "kind": kind, "tenant": tenant}
        for option, function in functions.items():
            _checks.optional_function(option, function)
        self.group, self._name = group, name
        self._key, self._priority, self._kind, self._tenant = key, priority, kind, tenant

    def rpc(self, details: Details, method: str) -> Rpc | None:
        """None if the call bypasses the limit."""
        if (name := self._key(details) if self._key else self._name) is None:
            return None
        keep_ticking(self.group)
        return Rpc(
            self.group.bulkhead(name),
            self._priority(details) if self._priority else Priority.NORMAL,
            self._kind(details) if self._kind else method,
            self._tenant(details) if self._tenant else None,
        )
