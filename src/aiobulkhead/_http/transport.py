"""The transport, written once for httpx and httpx2, which differ only in their classes."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, ClassVar, Generic, Self, TypeVar

from .._group import BulkheadGroup
from .._types import BulkheadFull, Outcome, Priority
from . import pools
from .gate import Gate
from .hosts import host_key

Request = TypeVar("Request", bound=Any)
Response = TypeVar("Response", bound=Any)
Inner = TypeVar("Inner")

NORMAL = Priority.NORMAL


class Transport(Generic[Request, Response, Inner]):
    _library: Any
    _refusal: ClassVar[type[BulkheadFull]]
    _body: ClassVar[type[Body]]
    _idle_connections: ClassVar[int]

    def __init__(
        self,
        transport: Inner | None = None,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[Request], str | None] | None = None,
        classify_response: Callable[[Response], Outcome | None] | None = None,
        max_total: int = 500,
        respect_retry_after: bool = False,
        **options: Any,
    ) -> None:
        library = self._library
        connection = {name: options.pop(name) for name in pools.OPTIONS if name in options}
        key = _host_of if key is None else key
        self._gate = Gate(group, key, classify_response, max_total, respect_retry_after, options)
        self._given: Any = transport
        self._pools: pools.Pools | None = None
        if transport is None:
            # Two connections a slot, so that the pool is never a second, hidden queue.
            limits = library.Limits(
                max_connections=2 * max_total, max_keepalive_connections=self._idle_connections
            )
            self._pools = pools.Pools(library, limits, self._spawn, **connection)
        elif not isinstance(transport, library.AsyncBaseTransport):
            kind = f"{library.__name__}.AsyncBaseTransport"
            raise TypeError(f"transport must be an {kind}, not {transport!r}")
        elif connection:
            names = ", ".join(connection)
            raise TypeError(f"{names} would be ignored: set it on the transport you gave")
        self._entered = AsyncExitStack()
        self._closing: set[asyncio.Task[None]] = set()  # dropped responses and replaced pools

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by host."""
        return self._gate.group

    async def handle_async_request(self, request: Request) -> Response:
        priority = request.extensions.get("bulkhead_priority", NORMAL)
        if priority is not NORMAL and not isinstance(priority, Priority):
            raise TypeError(f"bulkhead_priority must be a Priority, not {priority!r}")
        max_wait = request.extensions.get("timeout", {}).get("pool")
        if max_wait is not None and not max_wait > 0:  # as when worked out from a past deadline
            max_wait = 0
        try:
            call = await self._gate.enter(request, priority, max_wait)
        except BulkheadFull as full:
            raise self._refusal(full.name, full.limit, full.reason) from None
        pool, inner = None, self._given

        def end(exc: BaseException | None) -> None:
            if call is not None:
                if exc is not None and isinstance(exc, self._library.PoolTimeout):
                    call.report(Outcome.IGNORE)  # the queue was ours, not the host's
                call.end(exc)
            if self._pools and pool:
                self._pools.give_back(pool, exc)

        try:
            if self._pools:
                pool, inner = self._pools.take(request.url)
            response: Response = await inner.handle_async_request(request)
            response.request = request  # for classify_response; the client sets it only later
            if call is not None:
                call.answered(response, response.status_code, response.headers)
        except BaseException as exc:
            end(exc)
            raise
        if response.is_closed:  # as from MockTransport: nothing will close it again
            end(None)
        else:
            response.stream = self._body(response.stream, end, self._spawn)
        return response

    async def __aenter__(self) -> Self:
        await self._entered.enter_async_context(self.group)
        try:
            if not self._pools:
                await self._given.__aenter__()
        except BaseException:
            await self._wind_down()
            raise
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        try:
            await (self._pools.aclose() if self._pools else self._given.__aexit__(*exc_info))
        finally:
            await self._wind_down()

    async def aclose(self) -> None:
        try:
            await (self._pools or self._given).aclose()
        finally:
            await self._wind_down()

    async def _wind_down(self) -> None:
        await self._entered.aclose()
        while self._closing:
            await asyncio.wait(self._closing)

    def _spawn(self, closing: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(closing, name="aiobulkhead clean-up")
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


def _host_of(request: Any) -> str:
    url = request.url
    return host_key(url.scheme, url.raw_host.decode("ascii"), url.port)


class Body:
    """A response's stream. Calls `end` once, when it is closed, breaks or is collected."""

    def __init__(
        self, stream: Any, end: Callable[[BaseException | None], None], spawn: pools.Spawn
    ) -> None:
        self._stream, self._spawn, self._loop = stream, spawn, asyncio.get_running_loop()
        self._on_end: Callable[[BaseException | None], None] | None = end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except BaseException as exc:
            self._end(exc)  # the connection is lost, whether or not the caller closes it
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        except BaseException as exc:
            self._end(exc)
            raise
        self._end(None)

    def _end(self, exc: BaseException | None) -> None:
        end, self._on_end = self._on_end, None
        if end is not None:
            end(exc)

    def __del__(self) -> None:
        if self._on_end is not None:
            # The collector runs on any thread, and in the middle of anything.
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(lambda: self._spawn(self.aclose()))
            message = "a streamed response was never closed, and held its slot until now"
            warnings.warn(message, ResourceWarning, stacklevel=1)
