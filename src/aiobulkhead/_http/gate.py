"""The life of a request: its host's slot, a share of the total, and the outcome."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._adjuster import PERIOD
from .._bulkhead import Bulkhead
from .._engine.permit import Permit
from .._group import BulkheadGroup
from .._journal import logger
from .._outcome import outcome_of_status
from .._retry_after import retry_after
from .._types import Outcome, Reason
from .hosts import AS_THE_REQUEST_SAYS, HostGroup, host_defaults
from .pause import pause
from .total import Total

# A task and a host. Weak, or a task whose result is a dropped response would keep it alive.
_Holder = tuple[weakref.ref[Any], str]


@dataclass(slots=True, eq=False)
class _Slot:
    bulkhead: Bulkhead
    permit: Permit
    holder: _Holder
    total: Total | None = None  # once it has a share
    requests: int = 1
    answered: bool = False


class Gate:
    def __init__(
        self,
        group: BulkheadGroup | None,
        key: Callable[[Any], str | None],
        classify_response: Callable[[Any], Outcome | None] | None,
        max_total: int,
        respect_retry_after: bool,
        options: Mapping[str, Any],
    ) -> None:
        _checks.optional_function("key", key)
        _checks.optional_function("classify_response", classify_response)
        if group is None:
            group = HostGroup(**options)
        elif not isinstance(group, BulkheadGroup):
            raise TypeError(f"group must be a BulkheadGroup, not {group!r}")
        elif options:
            raise TypeError(f"{', '.join(options)} would be ignored: set it on the group you gave")
        self.group, self._key, self._classify = group, key, classify_response
        self._defaults = {} if isinstance(group, HostGroup) else host_defaults(group._defaults)
        self._max_total = _checks.whole("max_total", max_total)
        self._respect_retry_after = _checks.flag("respect_retry_after", respect_retry_after)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._total = Total(max_total)
        self._slots: dict[_Holder, list[_Slot]] = {}

    async def enter(self, request: object, priority: int, max_wait: float | None) -> Call | None:
        """Admit a request, or return None if its key lets it past."""
        host = self._key(request)
        if host is None:
            return None
        if not isinstance(host, str):
            raise TypeError(f"key must return a str or None, not {host!r}")
        bulkhead = self.group.bulkhead(host, **self._defaults)
        loop = asyncio._get_running_loop()
        if loop is None or loop is not self._loop:
            loop = self._bind(bulkhead)
        if self._timer is None and not self.group._entered:
            self._timer = loop.call_later(PERIOD, self._tick)
        holder = weakref.ref(asyncio.current_task(loop) or loop), host
        # An auth flow runs while its response is open, and would wait for its own slot.
        for slot in self._slots.get(holder, ()):
            if slot.answered and slot.requests == 1:
                slot.requests += 1
                return Call(self, slot, None)
        if bulkhead._max_wait is not AS_THE_REQUEST_SAYS:
            max_wait = bulkhead._max_wait
        arrived = time.monotonic()
        slot = _Slot(bulkhead, await bulkhead._enter(priority, max_wait), holder)
        self._slots.setdefault(holder, []).append(slot)
        if bulkhead.enforce:
            total = self._total
            if not total.try_acquire(host):
                left = None if max_wait is None else arrived + max_wait - time.monotonic()
                await self._wait_for_total(slot, priority, left)
            slot.total = total
        return Call(self, slot, slot.permit)

    async def _wait_for_total(self, slot: _Slot, priority: int, timeout: float | None) -> None:
        bulkhead, permit = slot.bulkhead, slot.permit
        # Off the books meanwhile, or the policy would take it for a call that hangs.
        running = bulkhead._permits
        del running[permit]
        try:
            may_wait = timeout is None or timeout > 0
            if not (may_wait and await self._total.wait(bulkhead.name, priority, timeout)):
                await bulkhead._refuse(Reason.MAX_TOTAL)
        except BaseException:
            running[permit] = permit
            permit.report(Outcome.IGNORE)
            self._leave(slot, None)
            raise
        running[permit] = permit
        permit._restart_clock()

    def _leave(self, slot: _Slot, exc: BaseException | None) -> None:
        slot.requests -= 1
        if slot.requests:
            return
        held = self._slots[slot.holder]
        held.remove(slot)
        if not held:
            del self._slots[slot.holder]
        if slot.total is not None:
            slot.total.release(slot.bulkhead.name)
        slot.bulkhead._leave(slot.permit, exc)

    def _outcome(self, response: object, status: int) -> Outcome:
        if self._classify is not None:
            try:
                if (outcome := self._classify(response)) is not None:
                    return Outcome(outcome)
            except Exception:
                logger.exception("classify_response failed on a %d; using the default", status)
        return outcome_of_status(status)

    def _bind(self, bulkhead: Bulkhead) -> asyncio.AbstractEventLoop:
        bulkhead._bind()  # refuses trio
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("this client is in use by an event loop in another thread")
        if self._loop is not None and self._loop.is_closed():  # its requests will never end
            self._total = Total(self._max_total)
        self._loop, self._timer = asyncio.get_running_loop(), None
        return self._loop

    def _tick(self) -> None:
        """The adjuster's round, for a client never entered: nobody would end a task of ours."""
        self._timer = None
        if not self.group._entered:
            if self.group._adjuster._busy:
                self._timer = asyncio.get_running_loop().call_later(PERIOD, self._tick)
            self.group._adjuster._round()


class Call:
    """One request. One that rides on another's slot has no permit, and so records nothing."""

    __slots__ = ("_gate", "_permit", "_slot")

    def __init__(self, gate: Gate, slot: _Slot, permit: Permit | None) -> None:
        self._gate, self._permit = gate, permit
        self._slot: _Slot | None = slot

    def answered(self, response: object, status: int, headers: Mapping[str, str]) -> None:
        """The headers are in, which stops the latency clock."""
        gate, slot = self._gate, self._slot
        assert slot is not None
        outcome = gate._outcome(response, status)
        slot.answered = True
        self.report(outcome)
        may_pause = gate._respect_retry_after and outcome is Outcome.OVERLOAD
        if may_pause and (seconds := retry_after(headers)):
            pause(slot.bulkhead, seconds)

    def report(self, outcome: Outcome) -> None:
        if self._permit is not None:
            self._permit.report(outcome)

    def end(self, exc: BaseException | None = None) -> None:
        """A second time does nothing."""
        # Let go of the bulkhead, or a response that the user keeps would keep its host too.
        slot, self._slot = self._slot, None
        if slot is None:
            return
        # A body that breaks off undoes a success. A caller who stops reading does not.
        if isinstance(exc, Exception) and self._permit and self._permit._outcome is Outcome.SUCCESS:
            self._permit.report(slot.bulkhead._classifier.outcome(exc, 0.0))
        self._gate._leave(slot, exc)
