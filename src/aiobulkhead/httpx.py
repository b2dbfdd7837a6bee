"""One bulkhead a host, for httpx."""

import httpx

from ._http.transport import Body, Transport
from ._types import BulkheadFull

__all__ = ["BulkheadTransport"]


class _Refusal(BulkheadFull, httpx.PoolTimeout):
    """Also the error of a full pool, so that existing handlers and retries keep working."""


class _Body(Body, httpx.AsyncByteStream):
    pass


class BulkheadTransport(
    Transport[httpx.Request, httpx.Response, httpx.AsyncBaseTransport], httpx.AsyncBaseTransport
):
    """Pass it as `httpx.AsyncClient(transport=...)`.

    `options` are `Bulkhead`'s, and `verify`, `cert`, `http2`, `proxy` and `trust_env`, which a
    client does not apply to a transport that it is given.
    """

    _library = httpx
    _refusal = _Refusal
    _body = _Body
    _idle_connections = 20  # httpcore's work for each request grows with the square of this
