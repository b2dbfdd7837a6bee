"""Tasks of our own on asyncio or trio.

They are in no task group, which would wrap the user's exceptions and have to be left by the task
that entered it.
"""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from .._runtime.tasks import cancel_and_wait
from .._runtime.waiters import running_loop, trio_task

Work = Callable[..., Coroutine[Any, Any, None]]

TASK_NAME = "aiobulkhead batch"


class Event(Protocol):
    def set(self) -> None: ...
    async def wait(self) -> object: ...


class Loop(Protocol):
    def event(self) -> Event: ...

    def spawn(self, work: Work, *args: object) -> Callable[[], object]:
        """Start a task in a copy of this context. Returns what cancels it."""

    async def keep_order(self) -> None:
        """See that the tasks spawned so far begin before any that is spawned later."""

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Safe from any thread and from a signal handler; RuntimeError once the loop is closed."""

    async def cancel_all(self) -> None:
        """Returns when every task has ended, even if the caller is cancelled."""


class Asyncio:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def event(self) -> Event:
        return asyncio.Event()

    def spawn(self, work: Work, *args: object) -> Callable[[], object]:
        task = self._loop.create_task(work(*args), name=TASK_NAME)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task.cancel

    async def keep_order(self) -> None:
        pass

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(callback)

    async def cancel_all(self) -> None:
        await cancel_and_wait(self._tasks)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # the consumer gets it, so asyncio need not log it


class Trio:
    def __init__(self, trio: Any) -> None:
        self._trio, self._token = trio, trio.lowlevel.current_trio_token()
        self._tasks: dict[Any, Event] = {}  # each one's cancel scope, and its end

    def event(self) -> Event:
        event: Event = self._trio.Event()
        return event

    def spawn(self, work: Work, *args: object) -> Callable[[], object]:
        scope = self._trio.CancelScope()
        self._tasks[scope] = self.event()
        self._trio.lowlevel.spawn_system_task(
            self._run, scope, work, args, name=TASK_NAME, context=contextvars.copy_context()
        )
        cancel: Callable[[], None] = scope.cancel
        return cancel

    async def keep_order(self) -> None:
        await self._trio.lowlevel.checkpoint()  # trio shuffles the tasks of one turn

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._token.run_sync_soon(callback)

    async def cancel_all(self) -> None:
        for scope in self._tasks:
            scope.cancel()
        with self._trio.CancelScope(shield=True):
            for ended in list(self._tasks.values()):
                await ended.wait()

    async def _run(self, scope: Any, work: Work, args: tuple[object, ...]) -> None:
        # The consumer gets any exception. From a system task, it would bring trio down.
        with suppress(BaseException), scope:
            await work(*args)
        self._tasks.pop(scope).set()


def current_loop() -> Loop | None:
    if trio_task() is not None:
        return Trio(sys.modules["trio"])
    return Asyncio() if running_loop() else None
