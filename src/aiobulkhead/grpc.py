"""Interceptors for `grpc.aio`, for the calls that a client makes and those that a server takes."""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, Unpack

try:
    from grpc import HandlerCallDetails, aio
except ImportError as error:
    raise ImportError("aiobulkhead.grpc needs grpcio: pip install 'aiobulkhead[grpc]'") from error

from . import _checks
from ._group import BulkheadGroup, GroupOptions
from ._grpc import client
from ._grpc.rpc import rpc_for
from ._grpc.server import ServerCall
from ._router import Adapter, Router, group_for
from ._serving.options import bare_paths
from ._serving.refusals import DependencyRefusals
from ._types import Priority

__all__ = ["ServerInterceptor", "client_interceptors"]


def client_interceptors(
    *,
    group: BulkheadGroup | None = None,
    key: Callable[[aio.ClientCallDetails], str | None] | None = None,
    priority: Callable[[aio.ClientCallDetails], Priority] | None = None,
    kind: Callable[[aio.ClientCallDetails], str | None] | None = None,
    tenant: Callable[[aio.ClientCallDetails], Hashable] | None = None,
    respect_retry_after: bool = True,
    **options: Unpack[GroupOptions],
) -> list[aio.ClientInterceptor]:
    """The `interceptors` for a channel, which share one limit over all four shapes of call.

    A refusal is an `AioRpcError` with the code `RESOURCE_EXHAUSTED`, and also a `BulkheadFull`.

    Args:
        group: Holds the bulkheads. By default a new one, which each interceptor has as `group`.
        key: Maps the call's details to a bulkhead's name, or to None to bypass the limit. By
            default every call goes to the one named "grpc".
        priority: Maps the details to a `Priority`. By default all are `NORMAL`.
        kind: Maps the details to a class of calls that cost about the same, or to None. By default
            it is the method.
        tenant: Maps the details to whoever the call is for, or to None. Tenants get fair shares
            when slots are short.
        respect_retry_after: Whether the trailer `grpc-retry-pushback-ms` pauses the bulkhead.
        **options: `BulkheadGroup`'s, for the new group. `max_wait` is None unless given, and a
            call never waits past its deadline.
    """
    if group is None:
        options.setdefault("max_wait", None)
    router = Router(group_for("client_interceptors", group, options), key, priority, kind, tenant)
    shared = client.Client(router, _checks.flag("respect_retry_after", respect_retry_after))
    shapes = client.UnaryUnary, client.UnaryStream, client.StreamUnary, client.StreamStream
    return [shape(shared) for shape in shapes]


class ServerInterceptor(aio.ServerInterceptor, Adapter):
    """Answers `RESOURCE_EXHAUSTED` to the calls beyond the limit.

    Args:
        group: Holds the bulkheads. By default a new one, kept as `group`.
        key: Maps the handler's call details to a bulkhead's name, or to None to bypass the limit.
            By default every call goes to the one named "grpc-server".
        priority: Maps the details to a `Priority`. By default all are `NORMAL`.
        kind: Maps the details to a class of calls that cost about the same, or to None. By default
            it is the method.
        tenant: Maps the details to whoever the call is for, or to None. Tenants get fair shares
            when slots are short.
        exempt: Methods ("/shop.Orders/Get") and services ("/shop.Orders") that bypass the limit.
            By default, the standard health service.
        retry_after: Seconds for the trailer `grpc-retry-pushback-ms`, when no quota gives the
            true wait. By default such a refusal has no trailer, and the client uses its own
            back-off.
        **options: `BulkheadGroup`'s, for the new group. A call never waits past its deadline.
    """

    def __init__(
        self,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[HandlerCallDetails], str | None] | None = None,
        priority: Callable[[HandlerCallDetails], Priority] | None = None,
        kind: Callable[[HandlerCallDetails], str | None] | None = None,
        tenant: Callable[[HandlerCallDetails], Hashable] | None = None,
        exempt: Iterable[str] = ("/grpc.health.v1.Health",),
        retry_after: float | None = None,
        **options: Unpack[GroupOptions],
    ) -> None:
        self.group = group_for(type(self).__name__, group, options)
        self._router = Router(self.group, key, priority, kind, tenant)
        self._exempt = bare_paths(exempt)
        if retry_after is not None:
            _checks.number("retry_after", retry_after)
        self._retry_after = retry_after
        self._log = DependencyRefusals()

    async def intercept_service(
        self,
        continuation: Callable[[HandlerCallDetails], Awaitable[Any]],
        handler_call_details: HandlerCallDetails,
    ) -> Any:
        """Called by grpc for each call, to find its handler."""
        if (handler := await continuation(handler_call_details)) is None:
            return None
        method = handler_call_details.method
        is_exempt = method in self._exempt or method.rpartition("/")[0] in self._exempt
        details = handler_call_details
        rpc = None if is_exempt else rpc_for(self._router, details, "grpc-server", method)
        return await ServerCall(handler, method, rpc, self._retry_after, self._log).limited()
