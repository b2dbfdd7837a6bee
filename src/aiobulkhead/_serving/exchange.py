"""One ASGI request. It stands between the server and the app, and tells the engine what passes."""

import math
import sys
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from .._bulkhead import Bulkhead
from .._http.reply import STREAMING_TYPES, content_length, media_type
from .._http.routes import route_kind
from .._outcomes.defaults import outcome_of_status
from .._runtime.call import Call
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
        self.call: Call | None = None
        self.started = self.refused = self._disconnected = self._blamed = False
        self._has_uploaded = False

    async def run(self, app: App) -> None:
        try:
            await app(self.scope, self.receive, self.send)
        except Exception as exc:
            self._blame(refusal_in(exc))
            if self.call is not None and not self._disconnected:
                self.call.failed(exc)  # the exception says more than a status can
            raise
        if not self.started:
            self._report(Outcome.FAILURE)

    async def receive(self) -> Message:
        asked = time.monotonic()
        message = await self.source()
        if message["type"] == "http.disconnect":
            # Servers also say this once the response is complete, which changes nothing.
            self._disconnected = True
            if not self.started:
                self._report(Outcome.IGNORE)
        elif not self.started and self.call is not None:
            self.call.waited_on_caller(time.monotonic() - asked)
        self._has_uploaded |= bool(message.get("body"))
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
        elif message.get("body") and self.call is not None:
            self.call.first_chunk()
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
        if (call := self.call) is None:
            return
        start["headers"] = list(start.get("headers", ()))  # any iterable will do, even a one-shot
        if media_type(header(start, b"content-type")) in STREAMING_TYPES:
            call.start_stream()
            # A request with no body subscribes to events, and may rightly hear nothing for hours.
            if self._has_uploaded or content_length(header(self.scope, b"content-length")):
                call.await_first_chunk()

    def _report(self, outcome: Outcome) -> None:
        if self.call is not None:
            self.call.answered(Outcome.IGNORE if self._disconnected else outcome)
