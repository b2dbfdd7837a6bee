"""An adapter's settings, and how they turn a request into a call."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .. import _checks
from .._bulkhead import BulkheadOptions, runtime_of
from .._group import BulkheadGroup, defaults_of
from .._runtime.fork import after_fork
from .._types import BulkheadFull, Outcome, Priority
from .call import Call, Outgoing, Rules
from .hosts import AS_THE_REQUEST_SAYS, HostGroup, host_defaults
from .loops import Loop
from .rate_limits import follow
from .reply import content_length
from .routes import Routes
from .slots import BorrowedSlot, Lenders, OwnSlot, Slot
from .total import Total


class HostOptions(BulkheadOptions, total=False):
    max_size: int


class Gate:
    def __init__(
        self,
        refusal: type[BulkheadFull],
        *,
        group: BulkheadGroup | None,
        key: Callable[[Any], str | None] | None,
        kind: Callable[[Any], str | None] | None,
        tenant: Callable[[Any], Hashable] | None,
        priority: Callable[[Any], Priority] | None = None,
        classify_response: Callable[[Any], Outcome | None] | None,
        max_total: int,
        respect_retry_after: bool,
        respect_rate_limits: bool,
        options: Mapping[str, Any],
    ) -> None:
        functions = {"key": key, "kind": kind, "tenant": tenant, "priority": priority}
        for name, function in (*functions.items(), ("classify_response", classify_response)):
            _checks.optional_function(name, function)
        self._key, self._kind, self._tenant, self._priority = key, kind, tenant, priority
        if group is None:
            group = HostGroup(**options)
        elif not isinstance(group, BulkheadGroup):
            raise TypeError(f"group must be a BulkheadGroup, not {group!r}")
        elif options:
            raise TypeError(f"{', '.join(options)} would be ignored: set it on the group you gave")
        self.group = group
        self._follows_quotas = _checks.flag("respect_rate_limits", respect_rate_limits)
        pauses = _checks.flag("respect_retry_after", respect_retry_after) or respect_rate_limits
        self._rules = Rules(refusal, classify_response, pauses)
        self._total = Total(_checks.whole("max_total", max_total))
        self._routes = Routes()
        self._lenders: Lenders = {}
        after_fork(self)

    def forked(self) -> None:
        self._lenders = {}

    def call(
        self,
        request: object,
        outgoing: Outgoing,
        loop: Loop | None,
        timeout: float | None,
        priority: Priority = Priority.NORMAL,
    ) -> Call:
        """`loop` is None if the client blocks. `timeout` is its own bound on a wait to connect."""
        host, method, target, headers, body = outgoing
        name = host if self._key is None else self._key(request)
        if name is None:
            return Call(self._rules, None)
        if not isinstance(name, str):
            raise TypeError(f"key must return a str or None, not {name!r}")
        if self._kind is None:
            kind: str | None = self._routes.kind(method, target.partition("?")[0], name)
        else:
            kind = self._kind(request)
        tenant = None if self._tenant is None else self._tenant(request)
        if self._priority is not None:
            priority = self._priority(request)

        group = self.group
        defaults = {} if isinstance(group, HostGroup) else host_defaults(defaults_of(group))
        bulkhead = group.bulkhead(name, **defaults)
        if (max_wait := bulkhead.max_wait) is AS_THE_REQUEST_SAYS:
            # It may have been worked out from a deadline that has passed.
            max_wait = timeout if timeout is None or timeout > 0 else 0
        runtime = runtime_of(bulkhead)
        ticket = runtime.ticket(max_wait, priority, kind, tenant, None)
        ticket.sent = content_length(headers) if body is None else len(body)
        claim = None
        if self._follows_quotas:
            claim = ticket.constraint = follow(
                runtime.limiter, method, target, headers, body or b""
            )

        owner = threading.current_thread() if loop is None else loop.current_task()
        if loop is not None:
            loop.keep_ticking(group)
        # Weak, or a task whose result is a dropped response would keep it alive.
        holder = weakref.ref(owner), name
        slot: Slot
        for lender in tuple(self._lenders.get(holder, ())):
            if lender.borrower is None:
                slot = BorrowedSlot(bulkhead, ticket, lender)
                break
        else:
            slot = OwnSlot(bulkhead, ticket, self._total, self._lenders, holder)
        return Call(self._rules, slot, loop, body or b"", claim)
