"""Tasks of our own, on asyncio or trio, none of which outlives the block that started it.

They are in no task group, which would wrap the user's exceptions and have to be left by the task
that entered it.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, Protocol

import anyio

Work = Callable[..., Coroutine[Any, Any, object]]
Cancel = Callable[[], object]


class TaskSet(Protocol):
    """Whoever starts a task deals with its exceptions. Any that get out are dropped."""

    def spawn(self, work: Work, *args: object, context: Context | None = None) -> Cancel:
        """Start a task, by default in a copy of this context."""

    async def keep_order(self) -> None:
        """See that the tasks spawned so far begin before any that is spawned later."""

    async def join(self) -> None:
        """Wait for every task to end by itself."""

    async def cancel_all(self) -> None:
        """Returns when every task has ended, even if the caller is cancelled."""


class AsyncioTasks:
    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: set[asyncio.Task[object]] = set()

    def spawn(self, work: Work, *args: object, context: Context | None = None) -> Cancel:
        task = asyncio.create_task(work(*args), name=self._name, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task.cancel

    async def keep_order(self) -> None:
        pass

    async def join(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel_all(self) -> None:
        await cancel_and_wait(self._tasks)

    def _ended(self, task: asyncio.Task[object]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it


class TrioTasks:
    def __init__(self, name: str) -> None:
        self._name, self._trio = name, sys.modules["trio"]
        self._tasks: dict[Any, Any] = {}  # each one's cancel scope, and an event for its end

    def spawn(self, work: Work, *args: object, context: Context | None = None) -> Cancel:
        scope, context = self._trio.CancelScope(), copy_context() if context is None else context
        self._trio.lowlevel.spawn_system_task(
            self._run, scope, work, args, name=self._name, context=context
        )
        self._tasks[scope] = self._trio.Event()
        cancel: Cancel = scope.cancel
        return cancel

    async def keep_order(self) -> None:
        await self._trio.lowlevel.checkpoint()  # trio shuffles the tasks of one turn

    async def join(self) -> None:
        for ended in list(self._tasks.values()):
            await ended.wait()

    async def cancel_all(self) -> None:
        for scope in self._tasks:
            scope.cancel()
        with self._trio.CancelScope(shield=True):
            await self.join()

    async def _run(self, scope: Any, work: Work, args: tuple[object, ...]) -> None:
        with suppress(BaseException), scope:  # from a system task, it would bring trio down
            await work(*args)
        self._tasks.pop(scope).set()


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Return once all have ended. A cancellation meanwhile is passed to them, and raised after."""
    pending, cancellation = set(tasks), None
    with anyio.CancelScope(shield=True):  # anyio would cancel again at every turn of the loop
        while pending := {task for task in pending if task.cancel()}:
            try:
                await asyncio.wait(pending)
            except asyncio.CancelledError as exc:
                cancellation = exc
    if cancellation is not None:
        raise cancellation
