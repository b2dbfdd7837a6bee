"""ASGI middleware that sheds the load which the service itself cannot take."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from . import _checks
from ._bulkhead import Bulkhead
from ._engine.permit import Permit
from ._group import BulkheadGroup
from ._outcome import outcome_of_status
from ._types import Outcome, Priority, is_refusal

__all__ = ["BulkheadMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# Connections taken from the accept queue, for each slot, before the admitted requests run.
# Lower lets that queue grow at a smaller overload; higher spends more of a flood on refusing.
MOST_DRAINED = 10
REFUSAL = b"The service is overloaded. Try again later.\n"


class BulkheadMiddleware:
    """Answers 503 to the HTTP requests beyond the limit. `options` are `Bulkhead`'s.

    `key` and `priority` are functions of the ASGI scope; a key of None bypasses the bulkhead.
    `exempt` holds paths that bypass it, or is a function of the scope that says so.
    """

    def __init__(
        self,
        app: App,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[Scope], str | None] | None = None,
        priority: Callable[[Scope], Priority] | None = None,
        exempt: Iterable[str] | Callable[[Scope], bool] = (),
        retry_after: int = 1,
        **options: Any,
    ) -> None:
        if not callable(app):
            raise TypeError(f"app must be an ASGI application, not {app!r}")
        if group is not None and not isinstance(group, BulkheadGroup):
            raise TypeError(f"group must be a BulkheadGroup, not {group!r}")
        if group is not None and options:
            raise TypeError(f"{', '.join(options)} would be ignored: set it on the given group")
        _checks.optional_function("key", key)
        _checks.optional_function("priority", priority)
        self.app = app
        self.group = group or BulkheadGroup(**options)
        self._key = key or (lambda scope: "asgi")
        self._priority = priority or (lambda scope: Priority.NORMAL)
        self._exempt = exempt if callable(exempt) else _is_among(exempt)
        self._retry_after = _checks.whole("retry_after", retry_after, minimum=0)
        self._arrivals = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve(scope, _Exchange(receive, send, self._retry_after))
        elif scope["type"] == "lifespan":
            async with self.group:
                await self.app(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _serve(self, scope: Scope, exchange: "_Exchange") -> None:
        self._arrivals += 1
        name = None if self._exempt(scope) else self._key(scope)
        try:
            if name is None:
                await exchange.run(self.app, scope)
            else:
                bulkhead = self.group.bulkhead(name)
                async with bulkhead.acquire(priority=self._priority(scope)) as exchange.permit:
                    await self._let_the_queue_in(bulkhead)
                    await exchange.run(self.app, scope)
        except Exception as exc:
            if is_refusal(exc) and not exchange.started:
                await exchange.refuse()
            if not (exchange.refused and _only_refusals(exc)):
                raise

    async def _let_the_queue_in(self, bulkhead: Bulkhead) -> None:
        """Make the requests that wait for the CPU meet the limit, and their wait count as latency.

        A handler that never awaits would otherwise always be the only call in flight.
        """
        await asyncio.sleep(0)  # lets in all that were read in the same turn of the loop
        # uvloop accepts only one new connection a turn, so go on while they come one at a time.
        for _ in range(MOST_DRAINED * max(1, bulkhead.limit)):
            before = self._arrivals
            await asyncio.sleep(0)
            if self._arrivals != before + 1:
                return


class _Exchange:
    """One request. Stands between the server and the app, and tells the permit what passes."""

    def __init__(self, receive: Receive, send: Send, retry_after: int) -> None:
        self._receive, self._send, self._retry_after = receive, send, retry_after
        self.permit: Permit | None = None  # stays None if the request bypasses the bulkhead
        self.started = self.refused = self._disconnected = False
        self._uploading = 0.0  # seconds spent waiting for the client's body

    async def run(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self.receive, self.send)
        except Exception:
            if self.permit and not self._disconnected:
                self.permit._outcome = None  # the exception says more than a status can
            raise
        if not self.started:
            self._report(Outcome.FAILURE)

    async def receive(self) -> Message:
        asked = time.monotonic()
        message = await self._receive()
        if message["type"] == "http.disconnect":
            # Servers also say this once the response is complete, which changes nothing.
            self._disconnected = True
            if not self.started:
                self._report(Outcome.IGNORE)
        else:
            self._uploading += time.monotonic() - asked
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self.started:
            # Starlette answers an exception while it handles it, and only then lets it out.
            handling = sys.exception()
            is_refused = handling is not None and is_refusal(handling)
            self._report(Outcome.IGNORE if is_refused else outcome_of_status(message["status"]))
            if is_refused and message["status"] == 500:
                await self.refuse()
            self.started = True
        if not self.refused:
            try:
                await self._send(message)
            except OSError:  # how a server of ASGI 2.4 says that the client has gone
                self._disconnected = True
                raise

    async def refuse(self) -> None:
        self.started = self.refused = True
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(REFUSAL)),
            (b"retry-after", b"%d" % self._retry_after),
        ]
        await self._send({"type": "http.response.start", "status": 503, "headers": headers})
        await self._send({"type": "http.response.body", "body": REFUSAL})

    def _report(self, outcome: Outcome) -> None:
        if (permit := self.permit) is not None:
            permit.report(Outcome.IGNORE if self._disconnected else outcome)
            permit._latency = max(0.0, (permit._latency or 0.0) - self._uploading)


def _is_among(paths: Iterable[str]) -> Callable[[Scope], bool]:
    listed = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)
    if not all(isinstance(path, str) and path.startswith("/") for path in listed):
        raise TypeError(f"exempt must be a function, or paths that start with '/', not {paths!r}")
    bare = {path.rstrip("/") for path in listed}

    def is_exempt(scope: Scope) -> bool:
        path = scope["path"].rstrip("/")
        return path in bare or path.removeprefix(scope.get("root_path", "")) in bare

    return is_exempt


def _only_refusals(exc: BaseException) -> bool:
    """A group may hold a real error beside a refusal, and the server must get to log that."""
    if isinstance(exc, BaseExceptionGroup):
        return all(map(_only_refusals, exc.exceptions))
    return is_refusal(exc)
