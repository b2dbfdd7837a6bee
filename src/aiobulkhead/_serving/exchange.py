"""One ASGI request. It stands between the server and the app, and tells the ticket what passes."""

import math
import sys
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from .._bulkhead import Bulkhead
from .._engine.ticket import Ticket
from .._http.reply import STREAMING_TYPES, content_length
from .._http.routes import route_kind
from .._outcomes.defaults import outcome_of_status
from .._types import BulkheadFull, Outcome
from .inbox import Message, Receive
from .refusals import DependencyRefusals, refusal_in

Scope = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

REFUSAL = b"The service is overloaded. Try again later.\n"


def header(holder: Scope | Message, name: bytes) -> str:
    for key, value in holder.get("headers", ()):
        if key.lower() == name:
            return str(value, "latin-1")
    return ""


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, retry_after: int, log: DependencyRefusals
    ) -> None:
        self.scope, self.source, self._send = scope, receive, send
        self._retry_after, self._log = retry_after, log
        # Both stay None if the request bypasses the bulkhead.
        self.bulkhead: Bulkhead | None = None
        self.ticket: Ticket | None = None
        self.started = self.refused = self._disconnected = self._blamed = False
        self._uploading = 0.0  # seconds spent waiting for the client's body
        self._uploaded = self._answered = 0  # bytes
        self._to_headers: float | None = None  # while a stream's first chunk is awaited

    async def run(self, app: App) -> None:
        ticket = self.ticket
        try:
            await app(self.scope, self.receive, self.send)
        except Exception as exc:
            self._blame(refusal_in(exc))
            if ticket is not None and not self._disconnected:
                ticket.outcome = None  # the exception says more than a status can
                self._to_headers = None
            raise
        else:
            if not self.started:
                self._report(Outcome.FAILURE)
        finally:
            if ticket is not None:
                ticket.sent, ticket.received = self._request_size(), self._answered
                if self._to_headers is not None:  # a stream that never sent shows no queue
                    ticket.latency = self._to_headers

    async def receive(self) -> Message:
        asked = time.monotonic()
        message = await self.source()
        if message["type"] == "http.disconnect":
            # Servers also say this once the response is complete, which changes nothing.
            self._disconnected = True
            if not self.started:
                self._report(Outcome.IGNORE)
        elif not self.started:
            self._uploading += time.monotonic() - asked
        self._uploaded += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self.started:
            # Starlette answers an exception while it handles it, and only then lets it out.
            refusal = refusal_in(sys.exception())
            self._blame(refusal)
            self._report(Outcome.IGNORE if refusal else outcome_of_status(message["status"]))
            if refusal and message["status"] == 500:
                await self.refuse(refusal)
            self.started = True
            if message["status"] < 300:
                self._watch_for_stream(message)
        elif size := len(message.get("body", b"")):
            self._answered += size
            if self._to_headers is not None and self.ticket is not None:
                self.ticket.latency, self._to_headers = self._elapsed(self.ticket), None
        if not self.refused:
            try:
                await self._send(message)
            except OSError:  # how a server of ASGI 2.4 says that the client has gone
                self._disconnected = True
                raise

    async def refuse(self, refusal: BulkheadFull) -> None:
        self.started = self.refused = True
        known = refusal.retry_after is not None and 0 < refusal.retry_after < math.inf
        seconds = math.ceil(refusal.retry_after or 0) if known else self._retry_after
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(REFUSAL)),
            (b"retry-after", b"%d" % seconds),
        ]
        await self._send({"type": "http.response.start", "status": 503, "headers": headers})
        await self._send({"type": "http.response.body", "body": REFUSAL})

    def _blame(self, refusal: BulkheadFull | None) -> None:
        if refusal is not None and not self._blamed:
            self._blamed = True
            route = route_kind(self.scope.get("method", ""), self.scope["path"])  # without its ids
            self._log.note(self.bulkhead, route, refusal)

    def _watch_for_stream(self, start: Message) -> None:
        if (ticket := self.ticket) is None:
            return
        start["headers"] = list(start.get("headers", ()))  # any iterable will do, even a one-shot
        if header(start, b"content-type").partition(";")[0].strip().lower() in STREAMING_TYPES:
            ticket.streamed, self._to_headers = True, ticket.latency
            # A request with no body subscribes to events, and may rightly hear nothing for hours.
            if self._request_size():
                ticket.latency = None  # still unanswered, as far as the policy can see

    def _request_size(self) -> int:
        declared = content_length({"content-length": header(self.scope, b"content-length")})
        return declared or self._uploaded

    def _report(self, outcome: Outcome) -> None:
        if (ticket := self.ticket) is not None:
            ticket.outcome = Outcome.IGNORE if self._disconnected else outcome
            ticket.latency = self._elapsed(ticket)

    def _elapsed(self, ticket: Ticket) -> float:
        return max(0.0, time.monotonic() - ticket.began - self._uploading)
