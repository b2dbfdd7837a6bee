"""The task that ticks bulkheads on a timer, for what no finished call would trigger."""

import asyncio
import contextvars
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf
from weakref import ref

import anyio

from .._engine.limiter import Limiter
from .._journal import logger
from .fork import after_fork
from .tasks import cancel_and_wait
from .waiters import TaskWaiter, running_loop, task_waiter, trio_task

PERIOD = 0.25  # seconds between rounds, while any bulkhead is busy


@dataclass(slots=True)
class _Run:
    """The adjuster's task in one event loop."""

    stop: Callable[[], Awaitable[None]]
    entered: int = 0


class Adjuster:
    """Runs one task in each event loop that has entered it."""

    def __init__(self) -> None:
        self._busy: dict[ref[Limiter], None] = {}
        self.forked()
        after_fork(self)

    def forked(self) -> None:
        self._runs: dict[object, _Run] = {}  # by asyncio loop or trio token
        self._asleep: dict[TaskWaiter, None] = {}
        self._timer_loop: asyncio.AbstractEventLoop | None = None

    def watch(self, limiter: Limiter) -> None:
        """Called after each of a member's ticks; the first call after a rest always ticks."""
        if limiter.resting:
            self._busy.pop(ref(limiter), None)
        elif ref(limiter) not in self._busy:
            busy = self._busy
            busy[ref(limiter, lambda gone: busy.pop(gone, None))] = None
            for waiter in self._asleep.copy():
                if not waiter.wake():
                    self._asleep.pop(waiter, None)

    def enter(self, after_round: Callable[[], None]) -> None:
        for loop in self._runs.copy():
            if isinstance(loop, asyncio.AbstractEventLoop) and loop.is_closed():
                self._runs.pop(loop, None)  # whoever entered there will never leave
        if (home := _home()) not in self._runs:
            start = _start_on_trio if trio_task() else _start_on_asyncio
            self._runs[home] = _Run(start(lambda: self._host(after_round)))
        self._runs[home].entered += 1

    async def leave(self) -> None:
        if (run := self._runs.get(home := _home())) is not None:
            run.entered -= 1
            if not run.entered:
                del self._runs[home]
                await run.stop()

    def keep_ticking(self) -> None:
        """Make the rounds from a timer, for a client never entered: nobody would end a task."""
        ticking = self._runs or (self._timer_loop is not None and self._timer_loop.is_running())
        if not ticking and (loop := running_loop()) is not None:
            self._timer_loop = loop
            loop.call_later(PERIOD, self._on_timer, context=contextvars.Context())

    def _on_timer(self) -> None:
        self._timer_loop = None
        if self._busy:
            self.keep_ticking()
            self._round()

    async def _host(self, after_round: Callable[[], None]) -> None:
        # A task group must be left by the task that entered it, and wraps exceptions that pass
        # through it. In a task of its own it does neither to the user.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._run, after_round)

    async def _run(self, after_round: Callable[[], None]) -> None:
        while True:
            self._asleep[waiter := task_waiter()] = None
            try:
                if not self._busy:
                    await waiter.sleep(None)
            finally:
                self._asleep.pop(waiter, None)
            await anyio.sleep(PERIOD)
            try:
                self._round()
                after_round()
            except Exception:
                logger.exception("the adjuster's round failed")

    def _round(self) -> None:
        now = time.monotonic()
        for reference in self._busy.copy():
            if (limiter := reference()) is None or limiter.tick(now) == inf:
                self._busy.pop(reference, None)


def _home() -> object:
    if trio_task() is not None:
        return sys.modules["trio"].lowlevel.current_trio_token()
    return asyncio.get_running_loop()


def _start_on_asyncio(host: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
    async def run() -> None:
        await host()

    task = asyncio.create_task(run(), name="aiobulkhead adjuster", context=contextvars.Context())
    return lambda: cancel_and_wait([task])


def _start_on_trio(host: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
    trio = sys.modules["trio"]
    scope, ended = trio.CancelScope(), trio.Event()

    async def run() -> None:
        try:
            with scope:
                await host()
        finally:
            ended.set()

    async def stop() -> None:
        scope.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()

    trio.lowlevel.spawn_system_task(run, name="aiobulkhead adjuster")
    return stop
