"""One bulkhead a host, for aiohttp's client."""

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

try:
    import aiohttp
except ImportError as error:
    raise ImportError("aiobulkhead.aiohttp needs: pip install 'aiobulkhead[aiohttp]'") from error

from . import _checks
from ._group import BulkheadGroup
from ._http.gate import Call, Gate
from ._http.hosts import host_key
from ._types import BulkheadFull, Outcome, Priority

__all__ = ["BulkheadMiddleware"]


class _Refusal(BulkheadFull, aiohttp.ConnectionTimeoutError):
    """Also the error of a full connector, so that existing handlers and retries keep working."""


class BulkheadMiddleware:
    """Pass it last in `aiohttp.ClientSession(middlewares=...)`. `options` are `Bulkhead`'s."""

    def __init__(
        self,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[aiohttp.ClientRequest], str | None] | None = None,
        priority: Callable[[aiohttp.ClientRequest], Priority] | None = None,
        classify_response: Callable[[aiohttp.ClientResponse], Outcome | None] | None = None,
        max_total: int = 500,
        respect_retry_after: bool = False,
        **options: Any,
    ) -> None:
        _checks.optional_function("priority", priority)
        self._priority = priority
        key = _host_of if key is None else key
        self._gate = Gate(group, key, classify_response, max_total, respect_retry_after, options)

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by host."""
        return self._gate.group

    async def __call__(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        priority = Priority.NORMAL if self._priority is None else self._priority(request)
        if not isinstance(priority, Priority):
            raise TypeError(f"priority must return a Priority, not {priority!r}")
        try:
            # `connect` is what bounds the wait for a pooled connection; 0 there means no bound.
            call = await self._gate.enter(
                request, priority, request.session.timeout.connect or None
            )
        except BulkheadFull as full:
            raise _Refusal(full.name, full.limit, full.reason) from None
        if call is None:
            return await handler(request)
        try:
            response = await handler(request)
            call.answered(response, response.status, response.headers)
        except BaseException as exc:
            call.end(exc)
            raise
        _end_with_connection(call, response)
        return response


def _host_of(request: aiohttp.ClientRequest) -> str:
    return host_key(request.url.scheme, request.url.raw_host or "", request.url.port)


def _end_with_connection(call: Call, response: aiohttp.ClientResponse) -> None:
    loop, alive = asyncio.get_running_loop(), weakref.ref(response)

    def released() -> None:
        if (response := alive()) is None:  # by the collector, which runs on any thread
            loop.call_soon_threadsafe(call.end)
            return
        error = response.content.exception()
        # A plain ClientConnectionError is aiohttp's mark on a body that the caller left unread.
        call.end(None if type(error) is aiohttp.ClientConnectionError else error)

    if response.connection is None:  # the whole body came with the headers
        call.end()
    else:
        response.connection.add_callback(released)
