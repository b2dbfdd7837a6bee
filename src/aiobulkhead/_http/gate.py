"""An HTTP client adapter's settings, and how they turn a request into a call."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._bulkhead import Bulkhead, runtime_of
from .._engine.total import Total
from .._group import BulkheadGroup, members_of
from .._permit import Cost
from .._router import Router, group_for
from .._runtime.call import BalancedCall
from .._runtime.fork import after_fork
from .._runtime.loops import EventLoop
from .._types import BulkheadFull, Outcome, Priority
from .call import ClientSettings, HttpCall
from .costs import CostOf, Costs
from .endpoints.call import Candidate, EndpointCall
from .endpoints.directory import Destination, Directory, Endpoints, Service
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
        method, target, body = outgoing.method, outgoing.target, outgoing.body
        runtime = runtime_of(bulkhead)
        limiter, cost = runtime.limiter, self._costs.of(request, body, runtime)
        max_wait = _max_wait(bulkhead, outgoing.timeout)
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

    # Requests that have several endpoints.

    def directory(self, library: Any, endpoints: Endpoints) -> Directory:
        return Directory(library, endpoints, self._router.member)

    def endpoint_call(
        self,
        request: object,
        outgoing: Outgoing,
        loop: EventLoop | None,
        service: Service,
        rest: str,
    ) -> EndpointCall:
        """`rest` is what follows the service's prefix in the request's path and query."""
        call, body = self._balanced_call(request, outgoing, service), outgoing.body
        owner = threading.current_thread() if loop is None else loop.current_task() or loop
        candidates, misfits = [], []
        costs: dict[Hashable, Cost | None] = {}  # by quotas, which are seldom different
        for bulkhead, forwarder in service.destinations:
            runtime, claim = runtime_of(bulkhead), None
            limiter, caller = runtime.limiter, holder(owner, bulkhead.name)
            if (units := tuple(limiter.slots.units.items())) not in costs:
                costs[units] = self._costs.of(request, body, runtime)
            if self._follows_quotas:
                target, headers = forwarder.target(rest), forwarder.headers(outgoing.headers)
                claim = follow(limiter, outgoing.method, target, headers, body or b"")
            try:
                lender = self._lenders.find(caller)
                call.add_option(bulkhead, runtime, costs[units], claim, self._total, lender)
            except ValueError as misfit:  # another endpoint's quota may be large enough
                misfits.append(misfit)
            else:
                candidates.append(Candidate(Destination(bulkhead, forwarder), claim, caller))
        if not candidates:
            raise misfits[0]
        if loop is not None:
            self._router.keep_ticking(loop)
        return EndpointCall(self._settings, call, candidates, rest, body)

    def _balanced_call(self, request: object, outgoing: Outgoing, service: Service) -> BalancedCall:
        if (key := self._router.key(request, outgoing.host)) not in (None, outgoing.host):
            members_of(self.group).warnings.once(
                "key",
                "key= does not name the bulkhead of a request to %r, since each of its endpoints"
                " has its own; use kind= or tenant= to tell such requests apart",
                service.prefix.origin,
            )
        waits = [_max_wait(bulkhead, outgoing.timeout) for bulkhead, _ in service.destinations]
        max_wait = None if None in waits else max(filter(None, waits), default=0)
        kind = self._routes.kind(outgoing.method, outgoing.target.partition("?")[0], outgoing.host)
        first = service.destinations[0].bulkhead
        like = self._router.call(request, first, kind, outgoing.priority, max_wait)
        return BalancedCall(service.runtime, like, exempt=key is None)


def _max_wait(bulkhead: Bulkhead, timeout: float | None) -> float | None:
    if (max_wait := bulkhead.max_wait) is not AS_THE_REQUEST_SAYS:
        return max_wait
    # It may have been worked out from a deadline that has passed.
    return timeout if timeout is None or timeout > 0 else 0
