"""One bulkhead a host, for aiohttp's client."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Unpack

try:
    import aiohttp
except ImportError as error:
    raise ImportError("aiobulkhead.aiohttp needs: pip install 'aiobulkhead[aiohttp]'") from error

from ._group import BulkheadGroup, GroupOptions
from ._http.call import HttpCall
from ._http.gate import Gate, Outgoing
from ._http.hosts import host_key
from ._permit import Cost
from ._router import Adapter
from ._runtime.loops import require_loop
from ._types import BulkheadFull, Outcome, Priority

__all__ = ["BulkheadMiddleware"]


class _Refusal(BulkheadFull, aiohttp.ConnectionTimeoutError):
    """Also the error of a full connector, so that existing handlers and retries keep working."""


class BulkheadMiddleware(Adapter):
    """Pass it last in `aiohttp.ClientSession(middlewares=...)`.

    Each host gets a bulkhead of its own. A refusal is both a `BulkheadFull` and a
    `ConnectionTimeoutError`.

    Args:
        group: Holds the bulkheads. By default a new one is made from `options`.
        key: Names a request's bulkhead, by default after its host. None lets it past.
        kind: Names a class of requests that cost about the same. By default it is the method
            and the path with its ids collapsed, as in `GET /users/{}`.
        tenant: Says whom a request is for. Scarce slots are shared fairly between tenants.
        priority: Gives a request's `Priority`, by default `NORMAL`.
        cost: Gives what a request takes from the quotas that have a unit, as for `acquire`. By
            default, or for None, a quota of "tokens" is charged an estimate from the body.
        classify_response: Gives the outcome of a response, its body unread, or None for the
            default.
        max_total: The most requests in flight over all hosts.
        respect_retry_after: Pause a host for as long as its `Retry-After` asks.
        respect_rate_limits: Also follow the quotas that a host states in its headers.
        **options: `BulkheadGroup`'s and `Bulkhead`'s settings, for the new group.
    """

    def __init__(
        self,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[aiohttp.ClientRequest], str | None] | None = None,
        kind: Callable[[aiohttp.ClientRequest], str | None] | None = None,
        tenant: Callable[[aiohttp.ClientRequest], Hashable | None] | None = None,
        priority: Callable[[aiohttp.ClientRequest], Priority] | None = None,
        cost: Callable[[aiohttp.ClientRequest], Cost | None] | None = None,
        classify_response: Callable[[aiohttp.ClientResponse], Outcome | None] | None = None,
        max_total: int = 500,
        respect_retry_after: bool = False,
        respect_rate_limits: bool = False,
        **options: Unpack[GroupOptions],
    ) -> None:
        self._gate = Gate(
            type(self).__name__,
            _Refusal,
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
            options=options,
        )

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by host."""
        return self._gate.group

    async def __call__(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        url = request.url
        host = host_key(url.scheme, url.raw_host or "", url.port)
        body = await _body(request)
        # `connect` is what bounds the wait for a pooled connection; 0 there means no bound.
        timeout = request.session.timeout.connect or None
        outgoing = Outgoing(host, request.method, url.raw_path_qs, request.headers, body, timeout)
        call = self._gate.call(request, outgoing, require_loop())
        try:
            await call.admit()
            response = await handler(request)
            call.answered(response, response.status, response.headers)
            watched = call.reply is not None and call.reply.wants_chunks
            if watched and type(response.content) is aiohttp.StreamReader:
                _show_chunks(call, response.content)
        except BaseException as exc:
            call.end(exc)
            raise
        _end_with_connection(call, response)
        return response


async def _body(request: aiohttp.ClientRequest) -> bytes | None:
    """None if it is not in memory."""
    # aiohttp 3.12.0 cannot yet give a body back.
    if isinstance(request.body, aiohttp.BytesPayload) and hasattr(request.body, "as_bytes"):
        return await request.body.as_bytes()
    return None if request.body else b""


def _show_chunks(call: HttpCall, content: aiohttp.StreamReader) -> None:
    """aiohttp has no hook for a body's bytes, so its reader becomes one that shows them to us."""

    class Reader(aiohttp.StreamReader):
        __slots__ = ()

        def feed_data(self, data: bytes, *size: int) -> Any:
            call.saw(data)
            return super().feed_data(data, *size)

        def show_buffered(self) -> None:
            for chunk in self._buffer:
                call.saw(chunk)

    content.__class__ = Reader
    assert isinstance(content, Reader)
    content.show_buffered()
    call.awaited()  # chunks arrive whether or not the caller reads, so its pace plays no part


def _end_with_connection(call: HttpCall, response: aiohttp.ClientResponse) -> None:
    alive = weakref.ref(response)

    def released() -> None:
        if (response := alive()) is None:  # by the collector, which runs on any thread
            call.abandon()
            return
        error = response.content.exception()
        # A plain ClientConnectionError is aiohttp's mark on a body that the caller left unread.
        call.end(None if type(error) is aiohttp.ClientConnectionError else error)

    if response.connection is None:  # the whole body came with the headers
        released()
    else:
        response.connection.add_callback(released)
