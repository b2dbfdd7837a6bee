"""Ticking bulkheads on a timer, for what no finished call would trigger."""

import time
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from weakref import ref

import anyio

from .._engine.limiter import Limiter
from .._journal import logger
from .fork import after_fork
from .loops import EventLoop, require_loop
from .tasks import TaskSet
from .waiters import TaskWaiter

PERIOD = 0.25  # seconds between rounds, while any bulkhead is busy


@dataclass(slots=True)
class _Entered:
    """The adjuster's task in one event loop, and how many blocks there are using it."""

    tasks: TaskSet
    blocks: int = 0


class Adjuster:
    """Runs one task in each event loop that has entered it."""

    def __init__(self) -> None:
        self._busy: dict[ref[Limiter], None] = {}
        self.forked()
        after_fork(self)

    def forked(self) -> None:
        self._entered: dict[EventLoop, _Entered] = {}
        self._asleep: dict[TaskWaiter, None] = {}
        self._timer_loop: EventLoop | None = None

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
        for loop in self._entered.copy():
            if loop.is_closed:
                self._entered.pop(loop, None)  # whoever entered there will never leave
        if (loop := require_loop()) not in self._entered:
            self._entered[loop] = _Entered(tasks := loop.tasks("aiobulkhead adjuster"))
            loop.clients.add(self)
            tasks.spawn(self._run, loop, after_round, context=Context())
        self._entered[loop].blocks += 1

    async def leave(self) -> None:
        if (entered := self._entered.get(loop := require_loop())) is not None:
            entered.blocks -= 1
            if not entered.blocks:
                del self._entered[loop]
                loop.clients.discard(self)
                await entered.tasks.cancel_all()

    def keep_ticking(self, loop: EventLoop) -> None:
        """Make the rounds from a timer, for a client never entered: nobody would end a task."""
        timed = self._timer_loop
        if not (self._entered or timed is loop or (timed is not None and timed.is_running)):
            self._timer_loop = loop
            loop.call_later(PERIOD, lambda: self._on_timer(loop))

    def _on_timer(self, loop: EventLoop) -> None:
        if self._timer_loop is loop:
            self._timer_loop = None
        if self._busy:
            self.keep_ticking(loop)
            self._round()

    async def _run(self, loop: EventLoop, after_round: Callable[[], None]) -> None:
        while True:
            self._asleep[waiter := loop.waiter()] = None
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
            if (limiter := reference()) is not None:
                limiter.tick(now)
            if limiter is None or limiter.resting:
                self._busy.pop(reference, None)
