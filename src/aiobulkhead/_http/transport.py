"""The transport, written once for httpx and httpx2, which differ only in their classes."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack

from .._group import BulkheadGroup, GroupOptions
from .._permit import Cost
from .._router import Adapter
from .._runtime.loops import EventLoop, require_loop
from .._types import BulkheadFull, Outcome, Priority
from .body import AsyncBody, Body
from .call import HttpCall
from .endpoints.directory import Endpoints
from .endpoints.forwarding import rest_of_target_extension
from .gate import Gate, Outgoing
from .hosts import host_key
from .pools import Blueprint, ConnectionOptions, LoopPools, Pool, ThreadPools

Request = TypeVar("Request", bound=Any)
Response = TypeVar("Response", bound=Any)
Inner = TypeVar("Inner")


class TransportOptions(GroupOptions, ConnectionOptions, total=False):
    pass


class Transport(Adapter, Generic[Request, Response, Inner]):
    _library: Any
    _proxies: Any
    _refusal: ClassVar[type[BulkheadFull]]
    _body: ClassVar[type[Body]]
    _async_body: ClassVar[type[AsyncBody]]
    _idle_connections: ClassVar[int]

    def __init__(
        self,
        transport: Inner | None = None,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[Request], str | None] | None = None,
        kind: Callable[[Request], str | None] | None = None,
        tenant: Callable[[Request], Hashable | None] | None = None,
        priority: Callable[[Request], Priority] | None = None,
        cost: Callable[[Request], Cost | None] | None = None,
        classify_response: Callable[[Response], Outcome | None] | None = None,
        max_total: int = 500,
        respect_retry_after: bool = False,
        respect_rate_limits: bool = False,
        endpoints: Endpoints | None = None,
        **options: Unpack[TransportOptions],
    ) -> None:
        library, settings = self._library, dict(options)
        connection = {n: settings.pop(n) for n in options if n in ConnectionOptions.__annotations__}
        self._gate = Gate(
            type(self).__name__,
            self._refusal,
            group=group,
            key=key,
            kind=kind,
            tenant=tenant,
            priority=priority,
            cost=cost,
            classify_response=classify_response,
            max_total=max_total,
            respect_retry_after=respect_retry_after,
            respect_rate_limits=respect_rate_limits,
            options=settings,
        )
        self._given: Any = transport
        if transport is None:
            # Two connections a slot, so that the pool is never a second, hidden queue.
            limits = library.Limits(
                max_connections=2 * max_total, max_keepalive_connections=self._idle_connections
            )
            self._blueprint = Blueprint(library, self._proxies, limits, connection)
            self._thread_pools = ThreadPools(self._blueprint, library.HTTPTransport)
        elif not isinstance(transport, library.AsyncBaseTransport | library.BaseTransport):
            raise TypeError(f"transport must be one of {library.__name__}'s, not {transport!r}")
        elif connection:
            names = ", ".join(connection)
            raise TypeError(f"{names} would be ignored: set it on the transport you gave")
        self._directory = None if endpoints is None else self._gate.directory(library, endpoints)
        # A connection works only on the loop that opened it.
        self._loop_pools: weakref.WeakKeyDictionary[EventLoop, LoopPools] = (
            weakref.WeakKeyDictionary()
        )
        self._async_clients: weakref.WeakKeyDictionary[EventLoop, list[None]] = (
            weakref.WeakKeyDictionary()
        )
        self._blocking_clients: list[None] = []

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by host, and by name for endpoints."""
        return self._gate.group

    def handle_request(self, request: Request) -> Response:
        if self._given is not None:
            self._given_as(self._library.BaseTransport, "Client")
        call = self._call(request, None)
        try:
            call.admit_blocking()
            sent, inner = call.addressed(request), self._given
            if inner is None:
                inner = self._thread_pools.current.transport_for(sent.url)
            response: Response = inner.handle_request(sent)
            if self._answered(call, request, response):
                response.stream = self._body(response.stream, call)
        except BaseException as exc:
            self._failed(call, exc)
            raise
        return response

    async def handle_async_request(self, request: Request) -> Response:
        loop = require_loop()
        pools = self._loop_pools.get(loop) or self._new_pools(loop)
        call, pool = self._call(request, loop), None
        try:
            await call.admit()
            sent, pool = call.addressed(request), pools.take()
            response: Response = await pool.transport_for(sent.url).handle_async_request(sent)
            if self._answered(call, request, response):
                response.stream = self._async_body(response.stream, call, loop, pools, pool)
                return response
        except BaseException as exc:
            self._failed(call, exc)
            if pool is not None:
                pools.give_back(pool, loop, exc)
            raise
        pools.give_back(pool, loop, None)
        return response

    def _wrong_library(self) -> TypeError:
        """httpx2 would fail on an httpx response with a bare AssertionError, and the reverse."""
        ours = self._library.__name__
        theirs = "httpx2" if ours == "httpx" else "httpx"
        return TypeError(
            f"this BulkheadTransport serves {ours}, and was given another library's request; for a"
            f" client from {theirs}, use `from aiobulkhead.{theirs} import BulkheadTransport`"
            " (the openai and anthropic SDKs' own clients are httpx2's)"
        )

    def _new_pools(self, loop: EventLoop) -> LoopPools:
        if self._given is None:
            build = partial(self._blueprint.build, self._library.AsyncHTTPTransport)
            pools = LoopPools(build(), build)
        else:
            given = self._given_as(self._library.AsyncBaseTransport, "AsyncClient")
            pools = LoopPools(Pool(given, []), None)
        self._loop_pools[loop] = pools
        return pools

    def _given_as(self, base: type, client: str) -> Any:
        if not isinstance(self._given, base):
            given = type(self._given).__name__
            raise TypeError(f"transport must be a {base.__name__} to serve {client}, not {given}")
        return self._given

    def _call(self, request: Request, loop: EventLoop | None) -> HttpCall:
        if not isinstance(request, self._library.Request):
            raise self._wrong_library()
        extensions, url = request.extensions, request.url
        priority = extensions.get("bulkhead_priority")
        if "bulkhead_priority" in extensions and not isinstance(priority, Priority):
            raise TypeError(f"bulkhead_priority must be a Priority, not {priority!r}")
        try:
            body = request.content
        except self._library.RequestNotRead:
            body = None
        host = host_key(url.scheme, url.raw_host.decode("ascii"), url.port)
        target = url.raw_path.decode("ascii")
        timeouts = extensions.get("timeout")
        wait = timeouts.get("pool") if timeouts else None
        outgoing = Outgoing(host, request.method, target, request.headers, body, wait, priority)
        if self._directory and (found := self._directory.find(url.scheme, host, target)):
            service, rest = found
            rest_of_target_extension(service.prefix, extensions)  # refuse it before it pays
            return self._gate.endpoint_call(request, outgoing, loop, service, rest)
        return self._gate.call(request, outgoing, loop)

    def _answered(self, call: HttpCall, request: Request, response: Response) -> bool:
        """Returns whether the body is still to come."""
        response.request = request  # for classify_response; the client sets it only later
        if not response.is_closed:
            call.answered(response, response.status_code, response.headers, self._decode)
            return True
        # As from MockTransport: it is read already, and nothing will close it again.
        call.answered(response, response.status_code, response.headers)
        try:
            call.saw(response.content)
        except self._library.ResponseNotRead:
            call.saw(b"")
        call.end()
        return False

    def _decode(self, headers: Mapping[str, str], raw: bytes) -> bytes:
        return bytes(self._library.Response(200, headers=headers, content=raw).content)

    def _failed(self, call: HttpCall, exc: BaseException) -> None:
        if isinstance(exc, self._library.PoolTimeout):
            call.abandon(exc)  # the queue was ours, not the host's
        else:
            call.end(exc)

    # Several clients may share the transport, and closing its connections would break the others'
    # requests. So only the first to enter opens anything, and only the last to leave closes it.

    def __enter__(self) -> Self:
        if self._given is not None and not self._blocking_clients:
            self._given_as(self._library.BaseTransport, "Client").__enter__()
        self._blocking_clients.append(None)
        return self

    def __exit__(self, *exc_info: Any) -> None:
        if not _last_to_leave(self._blocking_clients):
            return
        if self._given is None:
            self._thread_pools.current.close()
        else:
            self._given.__exit__(*exc_info)

    def close(self) -> None:
        if not _last_to_leave(self._blocking_clients):
            return
        if self._given is None:
            self._thread_pools.current.close()
        elif isinstance(self._given, self._library.BaseTransport):
            self._given.close()

    async def __aenter__(self) -> Self:
        clients = self._async_clients.setdefault(require_loop(), [])
        clients.append(None)
        if len(clients) == 1:
            await self.group.__aenter__()
            try:
                if self._given is not None:
                    given = self._given_as(self._library.AsyncBaseTransport, "AsyncClient")
                    await given.__aenter__()
            except BaseException:
                await self._leave(None)
                raise
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._leave(
            None if self._given is None else partial(self._given.__aexit__, *exc_info)
        )

    async def aclose(self) -> None:
        is_async = isinstance(self._given, self._library.AsyncBaseTransport)
        await self._leave(self._given.aclose if is_async else None)

    async def _leave(self, close_given: Callable[[], Awaitable[object]] | None) -> None:
        loop = require_loop()
        clients = self._async_clients.get(loop, [])
        was_entered = bool(clients)
        if not _last_to_leave(clients):
            return
        try:
            if close_given is not None:
                await close_given()
            elif self._given is None and (pools := self._loop_pools.get(loop)):
                await pools.aclose()
        finally:
            if was_entered:
                await self.group.__aexit__(None, None, None)
            await loop.finish_clean_ups()


def _last_to_leave(clients: list[None]) -> bool:
    """`clients` has an entry for each that has entered: a list, since threads can share that."""
    with suppress(IndexError):  # a client may be closed without having been entered
        clients.pop()
    return not clients
