"""ASGI middleware that sheds the load which the service itself cannot take."""

from collections.abc import Callable, Hashable, Iterable
from typing import Unpack

import anyio

from . import _checks
from ._bulkhead import Bulkhead
from ._group import BulkheadGroup, GroupOptions
from ._http.routes import Routes
from ._router import Adapter, Router, group_for
from ._runtime.call import Call
from ._serving.arrivals import Arrivals
from ._serving.exchange import App, Exchange, Scope, Send, header
from ._serving.inbox import Inbox, Receive
from ._serving.options import bare_paths
from ._serving.refusals import DependencyRefusals, only_refusals, refusal_in
from ._types import Priority

__all__ = ["BulkheadMiddleware"]


class BulkheadMiddleware(Adapter):
    """Answers 503 to the HTTP requests beyond the limit, on asyncio or trio.

    Args:
        app: The ASGI application.
        group: Holds the bulkheads. By default a new one, kept as `group`.
        key: Maps the ASGI scope to a bulkhead's name, or to None to bypass the limit. By default
            every request goes to the one named "asgi".
        priority: Maps the scope to a `Priority`. By default all are `NORMAL`.
        kind: Maps the scope to a class of requests that cost about the same, or to None. By
            default it is the method and the path with its ids collapsed: `GET /users/{}`.
        tenant: Maps the scope to whoever the request is for, or to None. Tenants get fair shares
            when slots are short.
        exempt: Paths that bypass the limit, or a function of the scope that says so.
        retry_after: Whole seconds for the Retry-After header, when no quota gives the true wait.
        **options: `BulkheadGroup`'s, for the new group.
    """

    def __init__(
        self,
        app: App,
        *,
        group: BulkheadGroup | None = None,
        key: Callable[[Scope], str | None] | None = None,
        priority: Callable[[Scope], Priority] | None = None,
        kind: Callable[[Scope], str | None] | None = None,
        tenant: Callable[[Scope], Hashable] | None = None,
        exempt: Iterable[str] | Callable[[Scope], bool] = (),
        retry_after: int = 1,
        **options: Unpack[GroupOptions],
    ) -> None:
        if not callable(app):
            raise TypeError(f"app must be an ASGI application, not {app!r}")
        self.app = app
        group = group_for(type(self).__name__, group, options)
        self._router, self._routes = Router(group, key, priority, kind, tenant), Routes()
        self._exempt = exempt if callable(exempt) else _is_among(exempt)
        self._retry_after = _checks.whole("retry_after", retry_after, minimum=0)
        self._arrivals, self._log = Arrivals(), DependencyRefusals()

    @property
    def group(self) -> BulkheadGroup:
        """The bulkheads, by name."""
        return self._router.group

    @group.setter
    def group(self, group: BulkheadGroup) -> None:
        self._router.group = group

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            exchange = Exchange(scope, receive, send, self._retry_after, self._log)
            try:
                await self._serve(scope, exchange)
            except Exception as exc:
                if not exchange.started and (refusal := refusal_in(exc)):
                    await exchange.refuse(refusal)
                if not (exchange.refused and only_refusals(exc)):
                    raise
        elif scope["type"] == "lifespan":
            async with self.group:
                await self.app(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _serve(self, scope: Scope, exchange: Exchange) -> None:
        self._arrivals.count += 1
        if self._exempt(scope) or (bulkhead := self._router.bulkhead(scope, "asgi")) is None:
            return await exchange.run(self.app)
        route = self._routes.kind(scope.get("method", ""), scope["path"])
        call = self._router.call(scope, bulkhead, route)
        exchange.bulkhead, exchange.call = bulkhead, call
        if not call.try_admit():
            if bulkhead.max_wait != 0:
                return await self._queue(bulkhead, call, exchange)
            await call.wait()
        await self._run(bulkhead, call, exchange)

    async def _queue(self, bulkhead: Bulkhead, call: Call, exchange: Exchange) -> None:
        """Wait for a slot for as long as the client stays."""
        inbox, waiting = Inbox(exchange.source), anyio.CancelScope()
        exchange.source = inbox.receive
        # Listening would tell such a client to send a body that may yet be refused.
        asks_leave = header(exchange.scope, b"expect").lower() == "100-continue"
        failure: Exception | None = None  # kept from the task group, which would wrap it
        async with anyio.create_task_group() as tasks:
            try:
                if not asks_leave:
                    tasks.start_soon(inbox.listen, waiting.cancel)
                with waiting:
                    await call.wait()
                inbox.queued = False
                if asks_leave:
                    tasks.start_soon(inbox.listen, waiting.cancel)
                if not waiting.cancelled_caught:
                    await self._run(bulkhead, call, exchange, inbox)
            except Exception as exc:
                failure = exc
            tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def _run(
        self, bulkhead: Bulkhead, call: Call, exchange: Exchange, inbox: Inbox | None = None
    ) -> None:
        try:
            await self._arrivals.let_in(bulkhead.limit)
            if inbox is not None and inbox.client_left:  # just as its turn came
                call.abandon()
            else:
                await exchange.run(self.app)
        except BaseException as exc:
            call.end(exc)
            raise
        call.end()


def _is_among(paths: Iterable[str]) -> Callable[[Scope], bool]:
    bare = bare_paths(paths)

    def is_exempt(scope: Scope) -> bool:
        path = scope["path"].rstrip("/")
        return path in bare or path.removeprefix(scope.get("root_path", "")) in bare

    return is_exempt
