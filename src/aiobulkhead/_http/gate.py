"""An HTTP client adapter's settings, and how they turn a request into a call."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._bulkhead import runtime_of
from .._engine.total import Total
from .._group import BulkheadGroup
from .._router import Router, group_for
from .._runtime.fork import after_fork
from .._runtime.loops import EventLoop
from .._types import BulkheadFull, Outcome, Priority
from .call import ClientSettings, HttpCall
from .costs import CostOf, Costs
from .hosts import AS_THE_REQUEST_SAYS, HostGroup, host_defaults
from .lending import Lenders, holder
from .rate_limits import follow
from .routes import Routes


@dataclass(slots=True)
class Outgoing:
    """A request, whichever client made it."""

    host: str
    method: str
    target: str  # the path and the query
    headers: Mapping[str, str]
    body: bytes | None  # None if it is not in memory
    timeout: float | None  # the client's own bound on a wait for a connection
    priority: Priority | None = None


class Gate:
    """`adapter` names the class that the user called, and `refusal` is its error."""

    def __init__(
        self,
        adapter: str,
        refusal: type[BulkheadFull],
        *,
        group: BulkheadGroup | None,
        key: Callable[[Any], str | None] | None,
        kind: Callable[[Any], str | None] | None,
        tenant: Callable[[Any], Hashable] | None,
        priority: Callable[[Any], Priority] | None,
        cost: CostOf | None,
        classify_response: Callable[[Any], Outcome | None] | None,
        max_total: int,
        respect_retry_after: bool,
        respect_rate_limits: bool,
        options: Mapping[str, Any],
    ) -> None:
        _checks.optional_function("classify_response", classify_response)
        self.group = group_for(adapter, group, options, HostGroup)
        self._router = Router(self.group, key, priority, kind, tenant, host_defaults)
        self._costs = Costs(cost, self.group)
        self._follows_quotas = _checks.flag("respect_rate_limits", respect_rate_limits)
        pauses = _checks.flag("respect_retry_after", respect_retry_after) or respect_rate_limits
        self._total = Total(_checks.whole("max_total", max_total))
        self._routes, self._lenders = Routes(), Lenders()
        self._settings = ClientSettings(refusal, classify_response, pauses, self._lenders)
        after_fork(self._total)
        after_fork(self._lenders)

    def call(self, request: object, outgoing: Outgoing, loop: EventLoop | None) -> HttpCall:
        """`loop` is None if the client blocks."""
        if (bulkhead := self._router.bulkhead(request, outgoing.host)) is None:
            return HttpCall(self._settings)
        method, target, body, timeout = (
            outgoing.method,
            outgoing.target,
            outgoing.body,
            outgoing.timeout,
        )
        runtime = runtime_of(bulkhead)
        limiter, cost = runtime.limiter, self._costs.of(request, body, runtime)
        if (max_wait := bulkhead.max_wait) is AS_THE_REQUEST_SAYS:
            # It may have been worked out from a deadline that has passed.
            max_wait = timeout if timeout is None or timeout > 0 else 0
        kind = self._routes.kind(method, target.partition("?")[0], limiter.name)
        call = self._router.call(request, bulkhead, kind, outgoing.priority, max_wait, cost)
        claim = None
        if self._follows_quotas:
            claim = follow(limiter, method, target, outgoing.headers, body or b"")
        if loop is None:
            caller = holder(threading.current_thread(), limiter.name)
        else:
            caller = holder(loop.current_task() or loop, limiter.name)
            self._router.keep_ticking(loop)
        call.needs(claim, self._total, self._lenders.find(caller))
        return HttpCall(self._settings, call, limiter, caller, body, claim)
