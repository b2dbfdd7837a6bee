"""The client's interceptors. A channel wants a separate one for each shape of call."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any

import grpc
from grpc import aio

from .._bulkhead import runtime_of
from .._group import BulkheadGroup
from .._outcomes.waits import retry_after_in
from .._router import Router
from .._types import BulkheadFull, Reason
from .pushback import push_back
from .rpc import PUSHBACK, Rpc, rpc_for
from .streams import Attendance, Responses

Continuation = Callable[[aio.ClientCallDetails, Any], Awaitable[Any]]


class RpcRefusal(BulkheadFull, aio.AioRpcError):
    """A refusal that code written for gRPC handles as it would the server's."""

    def __init__(
        self, name: str, limit: int, reason: Reason = Reason.FULL, retry_after: float | None = None
    ) -> None:
        # Both bases call `super().__init__` with arguments that the other does not take.
        plain = BulkheadFull(name, limit, reason, retry_after)
        trailers = aio.Metadata()
        if retry_after is not None and retry_after < math.inf:
            trailers.add(PUSHBACK, str(math.ceil(retry_after * 1000)))
        code = grpc.StatusCode.RESOURCE_EXHAUSTED
        aio.AioRpcError.__init__(self, code, aio.Metadata(), trailers, str(plain), "")
        vars(self).update(vars(plain))
        self.args = plain.args


class Client:
    def __init__(self, router: Router[aio.ClientCallDetails], respect_retry_after: bool) -> None:
        self.group = router.group
        self._router, self._respects_pushback = router, respect_retry_after
        self._watchers: set[asyncio.Task[None]] = set()

    async def call(
        self,
        continuation: Continuation,
        details: aio.ClientCallDetails,
        request: Any,
        *,
        requests: bool = False,
        responses: bool = False,
    ) -> Any:
        method: str | bytes = details.method
        name = method.decode() if isinstance(method, bytes) else method
        if (rpc := rpc_for(self._router, details, "grpc", name)) is None:
            return await continuation(details, request)
        rpc.streams_responses = responses
        arrived = time.monotonic()
        try:
            await rpc.admit(details.timeout)
        except BulkheadFull as full:
            raise RpcRefusal(full.name, full.limit, full.reason, full.retry_after) from None
        caller = Attendance(rpc) if requests or responses else None

        def finish(exc: BaseException) -> None:
            rpc.end(exc)
            if caller is not None:
                caller.close()

        squeezed = False  # whether the wait took most of its time
        try:
            if details.timeout is not None:
                left = details.timeout - (waited := time.monotonic() - arrived)
                details, squeezed = _with_timeout(details, left), waited > left
            if requests and caller and isinstance(request, AsyncIterable):
                request = rpc.timed_async(caller.requests(request))
            elif requests:
                request = rpc.timed(request)
            call = await continuation(details, request)
        except BaseException as exc:
            finish(exc)
            raise
        self._watchers.add(watcher := asyncio.create_task(self._watch(call, rpc, squeezed)))
        watcher.add_done_callback(self._watchers.discard)
        watcher.add_done_callback(lambda _: finish(asyncio.CancelledError()))  # if it was cut short
        return Responses(call, rpc, caller) if responses and caller else call

    async def _watch(self, call: aio.Call, rpc: Rpc, squeezed: bool) -> None:
        """End the slot with the call. This wakes before the caller, who may call again at once."""
        code = await call.code()
        if code is grpc.StatusCode.OK:
            return rpc.end()
        if code is grpc.StatusCode.CANCELLED:
            return rpc.end(asyncio.CancelledError())
        if code is grpc.StatusCode.DEADLINE_EXCEEDED and (rpc.answered or squeezed):
            return rpc.abandon()
        trailers, text = await call.trailing_metadata(), await call.details()
        error = aio.AioRpcError(code, aio.Metadata(), trailers, text)
        if self._respects_pushback and (seconds := retry_after_in(error)):
            push_back(runtime_of(rpc.bulkhead).limiter, seconds)
        return rpc.end(error)


def _with_timeout(details: aio.ClientCallDetails, timeout: float) -> aio.ClientCallDetails:
    return aio.ClientCallDetails(
        details.method, timeout, details.metadata, details.credentials, details.wait_for_ready
    )


class _Interceptor:
    def __init__(self, client: Client) -> None:
        self._call = client.call
        self.group: BulkheadGroup = client.group


class UnaryUnary(_Interceptor, aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return await self._call(continuation, details, request)


class UnaryStream(_Interceptor, aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, details: Any, request: Any) -> Any:
        return await self._call(continuation, details, request, responses=True)


class StreamUnary(_Interceptor, aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return await self._call(continuation, details, request, requests=True)


class StreamStream(_Interceptor, aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(self, continuation: Any, details: Any, request: Any) -> Any:
        return await self._call(continuation, details, request, requests=True, responses=True)
