"""One bulkhead a host, for httpx2 and the SDKs built on it."""

try:
    import httpx2
except ImportError as error:
    raise ImportError("aiobulkhead.httpx2 needs: pip install 'aiobulkhead[httpx2]'") from error

from httpx2 import _utils  # nothing public chooses a proxy as a plain client does

from ._http.body import AsyncBody, Body
from ._http.transport import Transport
from ._types import BulkheadFull

__all__ = ["BulkheadTransport"]


class _Refusal(BulkheadFull, httpx2.PoolTimeout):
    """Also the error of a full pool, so that existing handlers and retries keep working."""


class _Body(Body, httpx2.SyncByteStream):
    pass


class _AsyncBody(AsyncBody, httpx2.AsyncByteStream):
    pass


class BulkheadTransport(
    Transport[httpx2.Request, httpx2.Response, httpx2.AsyncBaseTransport | httpx2.BaseTransport],
    httpx2.AsyncBaseTransport,
    httpx2.BaseTransport,
):
    """Pass it as `httpx2.AsyncClient(transport=...)` or `httpx2.Client(transport=...)`.

    Each host gets a bulkhead of its own. One transport may serve any number of threads and of
    asyncio or trio loops at once. A refusal is both a `BulkheadFull` and a `PoolTimeout`.

    Args:
        transport: Sends the requests. By default one is built, with no queue of its own.
        group: Holds the bulkheads. By default a new one is made from `options`.
        key: Names a request's bulkhead, by default after its host. None lets it past.
        kind: Names a class of requests that cost about the same. By default it is the method
            and the path with its ids collapsed, as in `GET /users/{}`.
        tenant: Says whom a request is for. Scarce slots are shared fairly between tenants.
        priority: Gives a request's `Priority`, by default `NORMAL`. A request's own extension
            `bulkhead_priority` comes first.
        cost: Gives what a request takes from the quotas that have a unit, as for `acquire`. By
            default, or for None, a quota of "tokens" is charged an estimate from the body.
        classify_response: Gives the outcome of a response, its body unread, or None for the
            default.
        max_total: The most requests in flight over all hosts.
        respect_retry_after: Pause a host for as long as its `Retry-After` asks.
        respect_rate_limits: Also follow the quotas that a host states in its headers.
        endpoints: Maps a base URL to a list of `Endpoint`s, or of URLs. A request under it goes
            to whichever of them can take it first, and each has a bulkhead of its own.
        **options: `BulkheadGroup`'s and `Bulkhead`'s settings, for the new group. Also
            `verify`, `cert`, `trust_env`, `proxy`, `http1`, `http2`, `uds`, `local_address`,
            `retries` and `socket_options`, as for `HTTPTransport`: a client does not apply
            its own to a transport that it is given.
    """

    _library = httpx2
    _proxies = _utils
    _refusal = _Refusal
    _body = _Body
    _async_body = _AsyncBody
    _idle_connections = 100  # as many as the LLM SDKs keep
