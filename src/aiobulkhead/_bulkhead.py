"""The bulkhead as its user sees it: the settings, the ways in, and the operator's controls."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from sys import _getframe
from threading import get_ident
from types import EllipsisType, TracebackType
from typing import Any, Literal, ParamSpec, TypeVar, overload

from . import _checks
from ._batch import Batch
from ._classifier import Classifier, Classify, ExceptionTypes
from ._core import NORMAL, Core
from ._governor import Governor
from ._hooks import Shared
from ._journal import Adjustment, Journal, Stats
from ._permit import Permit, find_entering_frame
from ._policies.auto import Auto
from ._policies.protocol import Policy
from ._rehearsal import Rehearsal
from ._semaphore import Priority, Semaphore
from ._window import Window, quantile

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

WINDOW = 100  # calls behind the quantiles and the error rate of stats()

if sys.version_info >= (3, 12):
    _current_task = asyncio.current_task
else:  # where current_task is this look-up, wrapped in a Python function that costs five times more
    _current_task = vars(asyncio.tasks)["_current_tasks"].get


class Bulkhead(Core):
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
        self._max_wait = _checks.wait("max_wait", max_wait)
        slots, window, journal = Semaphore(0), Window(WINDOW), Journal(name)
        classifier = Classifier(overload_on, classify, window)
        limits = initial_limit, min_limit, max_limit, max_step
        governor = Governor(Auto() if policy is None else policy, *limits, slots, window, journal)
        super().__init__(
            name, slots, window, journal, classifier, governor, max_waiting, shed_early, enforce
        )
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
        return self._rehearsal is None

    @enforce.setter
    def enforce(self, enforce: bool) -> None:
        if _checks.flag("enforce", enforce) != self.enforce:
            self._rehearsal, self._governor.overridden = None if enforce else Rehearsal(), True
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
        frame, slots, now = _getframe(1), self._slots, time.monotonic()
        # The short path: `_admit`, for a call that needs nothing but a free slot. A task of our
        # loop in our thread shows that the loop is the running one; asking costs a system call.
        if (
            self._plain
            and (taken := slots.in_flight + 1) <= slots.size
            and now < self._governor.due
            and get_ident() == self._thread
            and (task := _current_task(self._loop)) is not None
        ):
            slots.in_flight = taken
            if taken > slots.peak:
                slots.peak = taken
            self._admitted += 1
            permit = Permit()
            permit._began = now
            permit._latency = permit._outcome = None
        else:
            permit = await self._admit(NORMAL, self._max_wait)
            task = _current_task(self._loop)
        permit._task = task
        permit._outer = None
        if (outer := self._permits.setdefault(frame, permit)) is not permit:
            self._permits[frame], self._permits[outer], permit._outer = permit, outer, outer
        return permit

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        frame, permits = _getframe(1), self._permits
        if (permit := permits.pop(frame, None)) is None:
            if (entered := find_entering_frame(permits, kind is GeneratorExit)) is None:
                return
            frame, permit = entered, permits.pop(entered)
        if permit._outer is not None:
            permits[frame] = permits.pop(permit._outer)
        self._finish(permit, exc)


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
