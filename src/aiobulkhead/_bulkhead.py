"""The bulkhead: admits a call, times it, and lets the governor move the limit."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import time
from asyncio import _get_running_loop, current_task
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from types import EllipsisType, TracebackType
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload

from . import _checks
from ._batch import Batch
from ._classifier import Classifier, Classify, ExceptionTypes
from ._errors import BulkheadFull, Reason
from ._governor import Governor
from ._hooks import Ceiling, Observer, Shared
from ._journal import Adjustment, Journal, Stats
from ._outcome import Outcome
from ._permit import UNSURE, OpenPermits, Permit, find_entering_frame
from ._policies.auto import Auto
from ._policies.protocol import Policy
from ._semaphore import Priority, Semaphore
from ._shedding import EarlyShedder, Headroom
from ._window import Window, quantile

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

WINDOW = 100  # calls behind the quantiles and the error rate of stats()
HOLD_MEMORY = 50  # calls over which the mean hold time is taken

# Looking up an enum member costs more than a global does, and these are on every call's path.
_SUCCESS, _IGNORE, _NORMAL = Outcome.SUCCESS, Outcome.IGNORE, int(Priority.NORMAL)
_NO_LOOP: Any = object()


class Bulkhead:
    """Limits concurrent calls to one dependency, and finds the limit from latency and errors."""

    def __init__(
        self,
        name: str,
        *,
        initial_limit: int | None = None,
        min_limit: int = 1,
        max_limit: int = 1000,
        max_step: int | None = None,
        max_wait: float | None = 0,
        max_waiting: int = 1_000_000,
        policy: Policy | None = None,
        overload_on: ExceptionTypes = (),
        classify: Classify | None = None,
        shed_early: bool = False,
        enforce: bool = True,
        shared: Shared | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if shared is not None and not hasattr(shared, "_attach"):
            raise TypeError(f"shared must be a SharedLimit, not {shared!r}")
        self._name = name
        self._max_wait = _checks.wait("max_wait", max_wait)
        self._max_waiting = _checks.whole("max_waiting", max_waiting, minimum=0)
        self._shedder = EarlyShedder() if _checks.flag("shed_early", shed_early) else None
        self._enforce = _checks.flag("enforce", enforce)
        self._slots, self._window, self._journal = Semaphore(0), Window(WINDOW), Journal(name)
        self._classifier = Classifier(overload_on, classify, self._window)
        self._governor = Governor(
            Auto() if policy is None else policy,
            *(initial_limit, min_limit, max_limit, max_step),
            *(self._slots, self._window, self._journal),
        )
        self._loop: asyncio.AbstractEventLoop = _NO_LOOP
        self._permits: OpenPermits = {}
        self._admitted = self._would_reject = self._holds = 0
        self._mean_hold = 0.0  # kept only while not `_plain`
        self._headroom: Headroom | None = None
        self._unenforced: dict[Permit, None] = {}  # in flight, but would have been refused
        self._ceilings: tuple[Ceiling, ...] = ()
        self._observers: tuple[Observer, ...] = ()
        self._on_tick: tuple[Callable[[Bulkhead], None], ...] = ()
        self._plain = True  # none of the optional features is in use, so calls take the short path
        self._refresh()
        if shared is not None:
            shared._attach(self, None)

    def __repr__(self) -> str:
        return (
            f"<Bulkhead {self._name!r}: {self.in_flight} of {self.limit}, {self.waiting} waiting>"
        )

    @property
    def name(self) -> str:
        return self._name

    @property
    def limit(self) -> int:
        """How many calls may be in flight now: the capacity, not what is free."""
        return self._tightest()[0]

    @property
    def in_flight(self) -> int:
        return self._slots.in_flight

    @property
    def waiting(self) -> int:
        return self._slots.waiting

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        """The latest changes of limit, oldest first."""
        return self._journal.adjustments

    @property
    def enforce(self) -> bool:
        """While false, every call is admitted, and `stats().would_reject` counts the excess."""
        return self._enforce

    @enforce.setter
    def enforce(self, enforce: bool) -> None:
        if _checks.flag("enforce", enforce) != self._enforce:
            self._enforce, self._governor.overridden = enforce, True
            self._refresh()

    def stats(self) -> Stats:
        """A snapshot. Safe to take from any thread."""
        latencies, refusals = self._window.latencies(), dict(self._journal.refusals)
        starts = [permit._began for permit in list(self._permits.values())]
        return Stats(
            name=self._name,
            limit=self.limit,
            in_flight=self.in_flight,
            waiting=self.waiting,
            samples=len(latencies),
            p50=quantile(latencies, 0.5),
            p95=quantile(latencies, 0.95),
            p99=quantile(latencies, 0.99),
            error_rate=self._window.error_rate,
            admitted=self._admitted,
            rejected=sum(refusals.values()),
            rejected_by_reason=refusals,
            would_reject=self._would_reject,
            state=self._governor.controller.state if self._governor.pinned is None else "pinned",
            oldest_call_age=time.monotonic() - min(starts) if starts else 0.0,
        )

    def resize(self, limit: int) -> None:
        """Set the limit now, within the bounds. The policy goes on from there."""
        self._governor.resize(_checks.whole("limit", limit, minimum=0))
        self._refresh()

    def pin(self, limit: int) -> None:
        """Hold the limit, whatever the policy and the bounds, until `unpin()`. 0 closes it."""
        self._governor.pin(_checks.whole("limit", limit, minimum=0))
        self._refresh()

    def unpin(self) -> None:
        """Hand the limit back to the policy, where the policy left it."""
        self._governor.pin(None)
        self._refresh()

    def acquire(
        self, *, max_wait: float | EllipsisType | None = ..., priority: Priority = Priority.NORMAL
    ) -> AbstractAsyncContextManager[Permit, None]:
        """`async with` this, to give one call its own options."""
        wait = self._max_wait if max_wait is ... else _checks.wait("max_wait", max_wait)
        return _Acquisition(self, _checked(priority), wait)

    @overload
    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = ...,
        retries: int = ...,
        return_exceptions: Literal[False] = ...,
        priority: Priority = ...,
    ) -> AbstractAsyncContextManager[AsyncIterator[T], None]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = ...,
        retries: int = ...,
        return_exceptions: bool,
        priority: Priority = ...,
    ) -> AbstractAsyncContextManager[AsyncIterator[T | Exception], None]: ...

    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = True,
        retries: int = 0,
        return_exceptions: bool = False,
        priority: Priority = Priority.NORMAL,
    ) -> AbstractAsyncContextManager[AsyncIterator[T | Exception], None]:
        """Await `fn(item)` for each item, each in a slot. `async with` this, and iterate.

        Items are pulled lazily and always wait for a slot. One that ends in `OVERLOAD` is tried
        again up to `retries` times. Leaving the block cancels whatever is unfinished.
        """
        return Batch(self, fn, items, ordered, retries, return_exceptions, _checked(priority))

    def __call__(self, function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        """Decorate a coroutine function, so that each call of it takes a slot."""
        if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            raise TypeError(f"function must be defined with async def and not yield: {function!r}")

        @functools.wraps(function)
        async def limited(*args: P.args, **kwargs: P.kwargs) -> T:
            async with self:
                return await function(*args, **kwargs)

        return limited

    async def __aenter__(self) -> Permit:
        # __aexit__ gets no token, but an `async with` statement enters and leaves from one frame.
        frame, loop, now = sys._getframe(1), self._loop, time.monotonic()
        if (
            self._plain
            and _get_running_loop() is loop
            and now < self._governor.due
            and self._slots.try_acquire(_NORMAL)
        ):
            self._admitted += 1
            permit = Permit()
            permit._began = now
            permit._latency = permit._outcome = None
        else:
            permit, loop = await self._admit(_NORMAL, self._max_wait), self._loop
        permits = self._permits
        permit._task = current_task(loop)
        permit._outer = outer = permits.get(frame)
        if outer is not None:
            permits[outer] = outer
        permits[frame] = permit
        return permit

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        frame, permits = sys._getframe(1), self._permits
        if frame not in permits:
            loop = _get_running_loop()
            entered = find_entering_frame(
                permits, loop and current_task(loop), kind is GeneratorExit
            )
            if entered is None:
                return
            frame = entered
            if permits[frame]._task is UNSURE:
                permits[frame]._outcome = _IGNORE
        permit = permits.pop(frame)
        if permit._outer is not None:
            permits[frame] = permits.pop(permit._outer)
        self._finish(permit, exc)

    # For adapters, whose calls do not end in the block in which they began.

    async def _enter(self, priority: int, max_wait: float | None, patient: bool = False) -> Permit:
        """Take a slot. A `patient` caller is exempt from `max_waiting`."""
        permit = await self._admit(priority, max_wait, patient)
        self._permits[permit] = permit
        return permit

    def _leave(self, permit: Permit, exc: BaseException | None) -> None:
        """End a call begun with `_enter`. A second time does nothing."""
        if self._permits.pop(permit, None) is not None:
            self._finish(permit, exc)

    def _add_ceiling(self, ceiling: Ceiling) -> None:
        self._ceilings += (ceiling,)
        self._refresh()

    def _observe(self, observer: Observer) -> None:
        self._observers += (observer,)
        self._refresh()

    def _unobserve(self, observer: Observer) -> None:
        self._observers = tuple(other for other in self._observers if other is not observer)
        self._refresh()

    # The life of a call.

    async def _admit(self, priority: int, max_wait: float | None, patient: bool = False) -> Permit:
        if _get_running_loop() is not self._loop:
            self._bind()
        slots, arrived = self._slots, time.monotonic()
        if arrived >= self._governor.due:
            self._tick(arrived)
        if priority != _NORMAL and self._headroom is None:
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
            if reason := reason or await slots.wait(priority, max_wait, patient):
                await self._refuse(reason)
        self._admitted += 1
        permit = Permit()
        permit._began = time.monotonic()
        permit._latency = permit._outcome = None
        if not self._plain:
            if self._headroom:
                self._headroom.admitted(priority)
            if not self._enforce:
                self._rehearse(permit, priority, max_wait)
            for observer in self._observers:
                observer.admitted(permit._began - arrived)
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

    def _rehearse(self, permit: Permit, priority: int, max_wait: float | None) -> None:
        """Count the call if it would have been refused, had the earlier such calls been."""
        limit, reason = self._tightest()
        excess = self.in_flight - len(self._unenforced) + self._slots.reserve[priority] - limit
        if excess <= 0:
            return
        self._governor.blocked += 1
        if max_wait is None or (limit and excess * self._mean_hold / limit < max_wait):
            return
        self._unenforced[permit] = None
        self._would_reject += 1
        for observer in self._observers:
            observer.refused(
                Reason.TIMEOUT if max_wait and reason is Reason.FULL else reason, False
            )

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
            if now >= governor.due:
                self._tick(now)
            if not self._plain:
                self._unenforced.pop(permit, None)
                if outcome is not _IGNORE:
                    self._holds += 1
                    self._mean_hold += (held - self._mean_hold) / min(self._holds, HOLD_MEMORY)
                self._refresh()
                for observer in self._observers:
                    observer.ended(outcome, latency)
        finally:
            self._slots.release()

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
        if loop is not _NO_LOOP and loop is not _get_running_loop() and loop.is_running():
            loop.call_soon_threadsafe(self._refresh)  # an operator's call from another thread
            return
        if self._ceilings:
            self._ceilings = tuple(c for c in self._ceilings if c.slots(now) is not None)
        extras = self._headroom or self._shedder or self._ceilings or self._observers
        self._plain = self._enforce and not extras and not self._unenforced
        limit = self.limit
        if self._headroom:
            slots.reserve = self._headroom.reserve(limit, now)
        slots.resize(limit if self._enforce else sys.maxsize)

    def _bind(self) -> None:
        loop, previous = _get_running_loop(), self._loop
        if loop is previous:
            return
        if loop is None:
            raise RuntimeError(f"bulkhead {self._name!r} needs asyncio; trio is not supported")
        if previous is not _NO_LOOP:
            if previous.is_running():
                raise RuntimeError(
                    f"bulkhead {self._name!r} is in use by an event loop in another thread;"
                    " give each thread a bulkhead of its own"
                )
            if previous.is_closed():  # its calls will never end
                abandoned, self._permits, self._unenforced = self._permits, {}, {}
                abandoned.clear()
                self._slots.reset()
        self._loop = loop
        self._tick(time.monotonic())


def _checked(priority: Priority) -> Priority:
    if not isinstance(priority, Priority):
        raise TypeError(f"priority must be a Priority, not {priority!r}")
    return priority


class _Acquisition:
    __slots__ = ("_bulkhead", "_max_wait", "_permit", "_priority", "_used")
    _permit: Permit

    def __init__(self, bulkhead: Bulkhead, priority: Priority, max_wait: float | None) -> None:
        self._bulkhead, self._priority, self._max_wait = bulkhead, priority, max_wait
        self._used = False

    async def __aenter__(self) -> Permit:
        if self._used:
            raise RuntimeError("call acquire() anew for each `async with`")
        self._used = True
        self._permit = await self._bulkhead._enter(self._priority, self._max_wait)
        return self._permit

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self._bulkhead._leave(self._permit, exc)
