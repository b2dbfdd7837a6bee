"""The task that ticks bulkheads on a timer, for what no finished call would trigger."""

import asyncio
import contextvars
import math
import time
import weakref
from collections.abc import Callable

import anyio

from ._core import Core
from ._journal import logger
from ._tasks import cancel_and_wait

PERIOD = 0.25  # seconds between rounds, while any bulkhead is busy


class Adjuster:
    def __init__(self) -> None:
        self._busy: weakref.WeakSet[Core] = weakref.WeakSet()
        self._task: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()

    def watch(self, bulkhead: Core) -> None:
        """Called at each of a member's ticks; the first call after a rest always ticks."""
        self._busy.add(bulkhead)
        if self._task is not None and self._task.get_loop() is bulkhead._loop:
            self._wanted.set()

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.get_loop().is_closed()

    def start(self, after_round: Callable[[], None]) -> None:
        # A task group must be left by the task that entered it, and wraps exceptions that pass
        # through it. In a task of its own it does neither to the user.
        self._wanted = asyncio.Event()
        self._task = asyncio.get_running_loop().create_task(
            self._host(after_round), name="aiobulkhead adjuster", context=contextvars.Context()
        )

    async def stop(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            await cancel_and_wait([task])

    async def _host(self, after_round: Callable[[], None]) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._run, after_round)

    async def _run(self, after_round: Callable[[], None]) -> None:
        while True:
            if not self._busy:
                self._wanted.clear()
                await self._wanted.wait()
            await asyncio.sleep(PERIOD)
            try:
                self._round()
                after_round()
            except Exception:
                logger.exception("the adjuster's round failed")

    def _round(self) -> None:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        for bulkhead in list(self._busy):
            if bulkhead._loop is loop:
                if now < bulkhead._governor.due:
                    continue  # even if idle: its policy has yet to see its last calls
                bulkhead._tick(now)
                slots = bulkhead._slots
                if slots.in_flight or slots.waiting or bulkhead._journal.episode:
                    continue
            self._busy.discard(bulkhead)
            bulkhead._governor.due = -math.inf
