"""The transport, written once for httpx and httpx2, which differ only in their classes."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, ClassVar, Generic, Self, TypeVar

from .. import _checks
from .._errors import BulkheadFull
from .._group import BulkheadGroup
from .._outcome import Outcome
from .._semaphore import Priority
from .gate import Call, Gate
from .hosts import host_key

Request = TypeVar("Request")
Response = TypeVar("Response")
Inner = TypeVar("Inner")

CONNECTION_OPTIONS = ("verify", "cert", "http2", "proxy", "trust_env")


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
        connection = {name: options.pop(name) for name in CONNECTION_OPTIONS if name in options}
        key = _host_of if key is None else key
        self._gate = Gate(group, key, classify_response, max_total, respect_retry_after, options)
        self._inner: Any = transport
        if transport is None:
            # Two connections a slot, so that the pool is never a second, hidden queue.
            limits = library.Limits(
                max_connections=2 * max_total, max_keepalive_connections=self._idle_connections
            )
            self._inner = _Routes(library.AsyncClient(limits=limits, **connection))
        elif not isinstance(transport, library.AsyncBaseTransport):
            kind = f"{library.__name__}.AsyncBaseTransport"
            raise TypeError(f"transport must be an {kind}, not {transport!r}")
        elif connection:
            names = ", ".join(connection)
            raise TypeError(f"{names} would be ignored: set it on the transport you gave")
        self._entered = AsyncExitStack()
        self._closing: set[asyncio.Task[None]] = set()  # the bodies of dropped responses

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by host."""
        return self._gate.group

    async def handle_async_request(self, request: Request) -> Response:
        sent: Any = request
        priority = sent.extensions.get("bulkhead_priority", Priority.NORMAL)
        if not isinstance(priority, Priority):
            raise TypeError(f"bulkhead_priority must be a Priority, not {priority!r}")
        pool_timeout = sent.extensions.get("timeout", {}).get("pool")
        # A timeout worked out from a deadline may be negative, and httpx allows that.
        max_wait = _checks.wait("pool", pool_timeout and max(pool_timeout, 0))
        try:
            call = await self._gate.enter(request, priority, max_wait)
        except BulkheadFull as full:
            raise self._refusal(full.name, full.limit, full.reason) from None
        response: Response
        if call is None:
            response = await self._inner.handle_async_request(request)
            return response
        try:
            response = await self._inner.handle_async_request(request)
            self._hold(call, sent, response)
        except BaseException as exc:
            if isinstance(exc, self._library.PoolTimeout):
                call.report(Outcome.IGNORE)  # the queue was ours, not the host's
            call.end(exc)
            raise
        return response

    def _hold(self, call: Call, request: Any, response: Any) -> None:
        response.request = request  # for classify_response; the client sets it only later
        call.answered(response, response.status_code, response.headers)
        if response.is_closed:  # as from MockTransport: nothing will close it again
            call.end()
        else:
            response.stream = self._body(response.stream, call, self._closing)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as entered:
            await entered.enter_async_context(self.group)
            await self._inner.__aenter__()
            self._entered.push_async_exit(entered.pop_all())
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        try:
            await self._inner.__aexit__(*exc_info)
        finally:
            await self._wind_down()

    async def aclose(self) -> None:
        try:
            await self._inner.aclose()
        finally:
            await self._wind_down()

    async def _wind_down(self) -> None:
        await self._entered.aclose()
        if self._closing:
            await asyncio.wait(self._closing)


def _host_of(request: Any) -> str:
    url = request.url
    return host_key(url.scheme, url.raw_host.decode("ascii"), url.port)


class _Routes:
    """The transports of a client that is built for nothing else: only it reads proxy variables."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def handle_async_request(self, request: Any) -> Any:
        return self._client._transport_for_url(request.url).handle_async_request(request)

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exc_info: Any) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        # A transport may serve one client after another, and `aclose` would work only once.
        await self._client.__aexit__()


class Body:
    """A response's stream, which holds the slot until it is closed, breaks or is collected."""

    def __init__(self, stream: Any, call: Call, closing: set[asyncio.Task[None]]) -> None:
        self._stream, self._call, self._closing = stream, call, closing
        self._loop = asyncio.get_running_loop()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except BaseException as exc:
            self._call.end(exc)  # the connection is lost, whether or not the caller closes it
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._call.end()

    def __del__(self) -> None:
        if not self._call.ended:
            # The collector runs on any thread, and in the middle of anything.
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._close_dropped)
            message = "a streamed response was never closed, and held its slot until now"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _close_dropped(self) -> None:
        task = self._loop.create_task(self.aclose(), name="aiobulkhead dropped response")
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
