"""One bulkhead a host, for requests."""

import copy
import warnings
import weakref
from collections.abc import Callable, Generator, Hashable
from functools import partial
from typing import Any, Self, TypeVar, Unpack

try:
    import requests
except ImportError as error:
    raise ImportError("aiobulkhead.requests needs: pip install 'aiobulkhead[requests]'") from error

import urllib3
from requests.adapters import DEFAULT_POOLSIZE, HTTPAdapter

from ._copies import Recipe
from ._group import BulkheadGroup, GroupOptions
from ._http.call import NEVER_CLOSED, HttpCall
from ._http.gate import Gate, Outgoing
from ._http.hosts import host_key
from ._permit import Cost
from ._router import Adapter
from ._runtime.fork import after_fork
from ._types import BulkheadFull, Outcome, Priority

__all__ = ["BulkheadAdapter"]

_Chunk = TypeVar("_Chunk", bound=bytes | None)


class _Refusal(BulkheadFull, requests.ConnectTimeout):
    """Also the error that requests calls safe to retry, so that existing handlers keep working."""


class BulkheadAdapter(HTTPAdapter, Adapter):
    """Pass it to `session.mount("https://", ...)`, and the same one for `"http://"`.

    Each host gets a bulkhead of its own, which any number of threads may share. A refusal is both
    a `BulkheadFull` and a `ConnectTimeout`.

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
        pool_connections: Hosts whose connections are kept, as for `HTTPAdapter`.
        pool_maxsize: Idle connections that are kept for each, likewise. It limits no request.
        max_retries: urllib3's retries, likewise. They all run on one slot, and count as one call.
        **options: `BulkheadGroup`'s and `Bulkhead`'s settings, for the new group.
    """

    def __init__(
        self,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[requests.PreparedRequest], str | None] | None = None,
        kind: Callable[[requests.PreparedRequest], str | None] | None = None,
        tenant: Callable[[requests.PreparedRequest], Hashable | None] | None = None,
        priority: Callable[[requests.PreparedRequest], Priority] | None = None,
        cost: Callable[[requests.PreparedRequest], Cost | None] | None = None,
        classify_response: Callable[[requests.Response], Outcome | None] | None = None,
        max_total: int = 500,
        respect_retry_after: bool = False,
        respect_rate_limits: bool = False,
        pool_connections: int = DEFAULT_POOLSIZE,
        pool_maxsize: int = DEFAULT_POOLSIZE,
        max_retries: int | urllib3.Retry = 0,
        **options: Unpack[GroupOptions],
    ) -> None:
        self._new_gate = partial(
            Gate,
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
        self._gate, self._pool_sizes = self._new_gate(), (pool_connections, pool_maxsize)
        super().__init__(pool_connections, pool_maxsize, max_retries)
        self._fork_guard = _ForkGuard(self, self._pool_sizes)

    # A copy made by the `copy` module has the settings, and bulkheads of its own.
    __attrs__ = [*HTTPAdapter.__attrs__, "_new_gate", "_pool_sizes"]  # noqa: RUF012

    def __copy__(self) -> Self:
        return self._from_state(self.__getstate__())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self._from_state(copy.deepcopy(self.__getstate__(), memo))

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        twin = cls.__new__(cls)
        twin.__setstate__(state)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc, unused-ignore]
        self._gate = self._new_gate()
        self._fork_guard = _ForkGuard(self, self._pool_sizes)

    def _recipe(self) -> Recipe[Self]:
        # Not the constructor's arguments, since `max_retries` is often assigned afterwards.
        return Recipe(self._identity, self._from_state, (self.__getstate__(),), {})

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by host."""
        return self._gate.group

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: bool | str = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        call = self._gate.call(request, _outgoing(request, timeout), None)
        try:
            call.admit_blocking()
            response = super().send(request, stream, timeout, verify, cert, proxies)
            call.answered(response, response.status_code, response.headers)
            _Body.watch(response.raw, call)
        except BaseException as exc:
            if isinstance(exc, _Refusal):
                exc.request = request
            call.end(exc)
            raise
        return response


class _ForkGuard:
    """Gives a child process connections of its own, since it must not speak on its parent's."""

    def __init__(self, adapter: HTTPAdapter, pool_sizes: tuple[int, int]) -> None:
        self._adapter, self._pool_sizes = weakref.ref(adapter), pool_sizes
        after_fork(self)

    def forked(self) -> None:
        if (adapter := self._adapter()) is not None:
            adapter.proxy_manager = {}
            adapter.init_poolmanager(*self._pool_sizes)


def _outgoing(request: requests.PreparedRequest, timeout: object) -> Outgoing:
    url, body = urllib3.util.parse_url(request.url or ""), request.body or b""
    host = host_key(url.scheme or "", (url.host or "").strip("[]"), url.port)
    if isinstance(body, str):
        body = body.encode(errors="replace")
    in_memory = body if isinstance(body, bytes) else None
    headers: Any = request.headers
    method, wait = request.method or "", _connect_timeout(timeout)
    return Outgoing(host, method, url.request_uri, headers, in_memory, wait)


def _connect_timeout(timeout: object) -> float | None:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout
    elif isinstance(timeout, tuple) and timeout:
        timeout = timeout[0]
    return timeout if isinstance(timeout, int | float) else None  # requests refuses a bad one


class _Body(urllib3.HTTPResponse):
    """Ends its call when it is read to the end, closed, broken or collected."""

    _call: HttpCall
    _reading = False  # urllib3 lets go of the connection before a read returns or raises

    @classmethod
    def watch(cls, raw: object, call: HttpCall) -> None:
        # Changed in place and not wrapped, since callers use `response.raw` as the file that it is.
        if type(raw) is urllib3.HTTPResponse and raw.length_remaining != 0 and not raw.isclosed():
            vars(raw)["_call"] = call
            raw.__class__ = cls
        else:
            call.end()

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        return self._through(partial(super().read, *args, **kwargs))

    if hasattr(urllib3.HTTPResponse, "read1"):  # since 2.2; the io module looks for it

        def read1(self, *args: Any, **kwargs: Any) -> bytes:
            return self._through(partial(super().read1, *args, **kwargs))

    def read_chunked(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        chunks = super().read_chunked(*args, **kwargs)
        while (chunk := self._through(partial(next, chunks, None))) is not None:
            yield chunk

    def _through(self, read: Callable[[], _Chunk]) -> _Chunk:
        self._call.awaited()
        self._reading = True
        try:
            chunk = read()
        except BaseException as exc:
            self._call.end(exc)
            raise
        finally:
            self._reading = False
        self._call.saw(chunk if isinstance(chunk, bytes) else b"")
        if self.isclosed():
            self._call.end()
        return chunk

    def release_conn(self) -> None:
        super().release_conn()
        if not self._reading:
            self._call.end()

    def close(self) -> None:
        super().close()
        if not self._reading:
            self._call.end()

    def __del__(self) -> None:
        if self._call.is_open:
            self._call.abandon()
            self.close()
            warnings.warn(NEVER_CLOSED, ResourceWarning, stacklevel=1)
