"""One bulkhead a host, for httpx2 and the SDKs built on it."""

try:
    import httpx2
except ImportError as error:
    raise ImportError("aiobulkhead.httpx2 needs: pip install 'aiobulkhead[httpx2]'") from error

from ._http.transport import Body, Transport
from ._types import BulkheadFull

__all__ = ["BulkheadTransport"]


class _Refusal(BulkheadFull, httpx2.PoolTimeout):
    pass


class _Body(Body, httpx2.AsyncByteStream):
    pass


class BulkheadTransport(
    Transport[httpx2.Request, httpx2.Response, httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport
):
    """`aiobulkhead.httpx.BulkheadTransport`, for an `httpx2.AsyncClient`."""

    _library = httpx2
    _refusal = _Refusal
    _body = _Body
    _idle_connections = 100  # as many as the LLM SDKs keep
