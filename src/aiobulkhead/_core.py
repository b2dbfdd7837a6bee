"""The life of a call: it is admitted or refused, it is timed, and its end may move the limit."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from asyncio import _get_running_loop
from collections.abc import Callable
from threading import get_ident
from typing import Any, NoReturn

from . import _checks
from ._classifier import Classifier
from ._errors import BulkheadFull, Reason
from ._governor import Governor
from ._hooks import Ceiling, Observer
from ._journal import Journal
from ._outcome import Outcome
from ._permit import OpenPermits, Permit
from ._rehearsal import Rehearsal
from ._semaphore import Priority, Semaphore
from ._shedding import EarlyShedder, Headroom
from ._window import Window

HOLD_MEMORY = 50  # calls over which the mean hold time is taken

# Looking up an enum member costs more than a global does, and these are on every call's path.
_SUCCESS, _OVERLOAD, _IGNORE = Outcome.SUCCESS, Outcome.OVERLOAD, Outcome.IGNORE
NORMAL = int(Priority.NORMAL)
_NO_LOOP: Any = object()


class Core:
    """What `Bulkhead`, batches and the adapters build on. None of it is public."""

    def __init__(
        self,
        name: str,
        slots: Semaphore,
        window: Window,
        journal: Journal,
        classifier: Classifier,
        governor: Governor,
        max_waiting: int,
        shed_early: bool,
        enforce: bool,
    ) -> None:
        self._name, self._slots, self._window, self._journal = name, slots, window, journal
        self._classifier, self._governor = classifier, governor
        self._max_waiting = _checks.whole("max_waiting", max_waiting, minimum=0)
        self._shedder = EarlyShedder() if _checks.flag("shed_early", shed_early) else None
        self._rehearsal = None if _checks.flag("enforce", enforce) else Rehearsal()
        self._headroom: Headroom | None = None
        self._loop: asyncio.AbstractEventLoop = _NO_LOOP
        self._thread = self._process = 0  # in which the loop runs
        self._permits: OpenPermits = {}
        self._admitted = self._would_reject = self._holds = 0
        self._mean_hold = 0.0  # kept only while not `_plain`
        self._ceilings: tuple[Ceiling, ...] = ()
        self._observers: tuple[Observer, ...] = ()
        self._on_tick: tuple[Callable[[Core], None], ...] = ()
        self._plain = True  # none of the optional features is in use, so calls take the short path
        self._refresh()

    # For calls that do not end in the block in which they began.

    async def _enter(self, priority: int, max_wait: float | None, patient: bool = False) -> Permit:
        """Take a slot. A `patient` caller is exempt from `max_waiting`."""
        permit = await self._admit(priority, max_wait, patient)
        self._permits[permit] = permit
        return permit

    def _leave(self, permit: Permit, exc: BaseException | None) -> None:
        """End a call begun with `_enter`. A second time does nothing."""
        if self._permits.pop(permit, None) is not None:
            self._finish(permit, exc)

    # For adapters.

    def _add_ceiling(self, ceiling: Ceiling) -> None:
        self._ceilings += (ceiling,)
        self._refresh()

    def _observe(self, observer: Observer) -> None:
        self._observers += (observer,)
        self._refresh()

    def _unobserve(self, observer: Observer) -> None:
        self._observers = tuple(other for other in self._observers if other is not observer)
        self._refresh()

    # A call.

    async def _admit(self, priority: int, max_wait: float | None, patient: bool = False) -> Permit:
        self._bind()
        slots = self._slots
        began = arrived = time.monotonic()
        if arrived >= self._governor.due:
            self._tick(arrived)
        if priority != NORMAL and self._headroom is None:
            self._headroom, self._plain = Headroom(), False
        if not self._plain:
            # Whoever can wait for a call to end is served first anyway, and needs no headroom.
            if self._headroom and max_wait is not None and max_wait <= self._mean_hold:
                self._headroom.wanted(priority, arrived, self._mean_hold)
            self._refresh()
        found_slot = slots.try_acquire(priority)
        for ceiling in self._ceilings:
            ceiling.notice(found_slot)
        if not found_slot:
            self._governor.blocked += 1
            reason = None if patient else self._reason_not_to_queue(priority, max_wait, arrived)
            if reason := reason or await slots.wait(priority, max_wait, patient, self._loop):
                await self._refuse(reason)
            began = time.monotonic()
        self._admitted += 1
        permit = Permit()
        permit._began = began
        permit._latency = permit._outcome = None
        if not self._plain:
            rehearsal = self._rehearsal
            deserved = (
                patient or not rehearsal or self._rehearse(rehearsal, permit, priority, max_wait)
            )
            if self._headroom and deserved:
                self._headroom.admitted(priority)
            for observer in self._observers:
                observer.admitted(began - arrived)
        return permit

    def _reason_not_to_queue(
        self, priority: int, max_wait: float | None, now: float
    ) -> Reason | None:
        slots = self._slots
        if max_wait == 0:
            return Reason.RESERVED if slots.in_flight < slots.size else self._tightest()[1]
        if self._shedder and max_wait is not None and slots.size:
            gap = self._mean_hold / slots.size
            if self._shedder.refuses(priority, slots.ahead_of(priority), gap, max_wait, now):
                return Reason.SHED
        if slots.waiting >= self._max_waiting and not slots.displace(priority):
            return Reason.QUEUE_FULL
        return None

    async def _refuse(self, reason: Reason) -> NoReturn:
        limit, obstacle = self._tightest()
        if reason is Reason.TIMEOUT and obstacle is not Reason.FULL:
            reason = obstacle
        self._journal.refused(reason, limit, time.monotonic())
        for observer in self._observers:
            observer.refused(reason, True)
        await asyncio.sleep(0)  # or a retry loop would never let the calls in flight end
        raise BulkheadFull(self._name, limit, reason)

    def _rehearse(
        self, rehearsal: Rehearsal, permit: Permit, priority: int, max_wait: float | None
    ) -> bool:
        """Whether the call would have been admitted. If not, count it."""
        limit, reason = self._tightest()
        in_flight = self._slots.in_flight - len(rehearsal.refused)
        excess = in_flight + self._slots.reserve[priority] - limit
        self._governor.blocked += excess > 0
        if rehearsal.admits(permit, excess, limit, self._mean_hold, max_wait, self._max_waiting):
            return True
        if max_wait is None:
            reason = Reason.QUEUE_FULL
        elif max_wait and reason is Reason.FULL:
            reason = Reason.TIMEOUT
        elif not max_wait and in_flight <= limit:
            reason = Reason.RESERVED
        self._would_reject += 1
        for observer in self._observers:
            observer.refused(reason, False)
        return False

    def _finish(self, permit: Permit, exc: BaseException | None) -> None:
        now, governor = time.monotonic(), self._governor
        held = now - permit._began
        latency, outcome = permit._latency, permit._outcome
        if latency is None:
            latency = held
        try:
            if outcome is None:
                if exc is None:
                    outcome = _SUCCESS
                else:
                    outcome = permit._outcome = self._classifier.outcome(exc, latency)
            if outcome is not _IGNORE:
                self._window.record(latency, outcome is not _SUCCESS)
                try:
                    governor.controller.record(permit._began, latency, held, outcome)
                except Exception:
                    self._journal.policy_failed(now)
            # A 429 returns at once, and its slot must not be reused before the policy has seen it.
            if now >= governor.due or outcome is _OVERLOAD:
                self._tick(now)
            if not self._plain:
                if self._rehearsal:
                    self._rehearsal.ended(permit, now)
                if outcome is not _IGNORE:
                    self._holds += 1
                    self._mean_hold += (held - self._mean_hold) / min(self._holds, HOLD_MEMORY)
                self._refresh()
                for observer in self._observers:
                    observer.ended(outcome, latency)
        finally:
            slots = self._slots  # `release`, without the cost of calling it
            slots.in_flight -= 1
            if slots.waiting:
                slots.wake()
            elif not slots.in_flight:
                self._permits.clear()  # an empty dict keeps the memory of its busiest moment

    # The limit.

    def _tick(self, now: float) -> None:
        self._journal.tick(now)
        self._governor.tick(now, self._permits)
        self._refresh()
        for callback in self._on_tick:
            callback(self)

    def _tightest(self) -> tuple[int, Reason]:
        """The limit in force, and what to tell a caller whom it stops."""
        limit = self._governor.limit
        reason = Reason.FULL if limit else Reason.CLOSED
        for ceiling in self._ceilings:
            allowed = ceiling.slots(time.monotonic())
            if allowed is not None and allowed < limit:
                limit, reason = allowed, ceiling.reason
        return limit, reason

    def _refresh(self) -> None:
        """Bring the semaphore into line with the limit, the ceilings and the headroom."""
        now, loop, slots = time.monotonic(), self._loop, self._slots
        elsewhere = self._thread not in (0, get_ident()) and loop is not _get_running_loop()
        if elsewhere and loop.is_running():
            loop.call_soon_threadsafe(self._refresh)  # an operator's call from another thread
            return
        if self._ceilings:
            self._ceilings = tuple(c for c in self._ceilings if c.slots(now) is not None)
        self._plain = not (
            self._headroom or self._shedder or self._rehearsal or self._ceilings or self._observers
        )
        limit = self._tightest()[0]
        if self._headroom:
            slots.reserve = self._headroom.reserve(limit, now)
        slots.resize(sys.maxsize if self._rehearsal else limit)

    def _bind(self) -> None:
        """Adopt the running event loop, unless another is using the bulkhead."""
        loop, previous = _get_running_loop(), self._loop
        if loop is previous:
            return
        if loop is None:
            raise RuntimeError(f"bulkhead {self._name!r} needs asyncio; trio is not supported")
        if previous is not _NO_LOOP:
            if previous.is_closed() or self._process != os.getpid():  # its calls will never end
                abandoned, self._permits = self._permits, {}
                abandoned.clear()
                self._slots.reset()
                self._rehearsal = self._rehearsal and Rehearsal()
            elif previous.is_running():
                raise RuntimeError(
                    f"bulkhead {self._name!r} is in use by an event loop in another thread;"
                    " give each thread a bulkhead of its own"
                )
        self._loop, self._thread, self._process = loop, get_ident(), os.getpid()
        self._tick(time.monotonic())
