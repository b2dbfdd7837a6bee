"""Sleeping until woken, as an asyncio task, a trio task or a thread.

Each is used as `reset()`, look at the state, `sleep()`. A `wake()` from any thread after the reset
ends the sleep, so none is lost. `sleep` returns whether the time ran out.
"""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from typing import Any

from .._engine.lock import lock

current_task: Callable[[Any], Any]
if sys.version_info >= (3, 12):
    current_task = asyncio.current_task
else:  # where current_task is this look-up, wrapped in a Python function that costs five times more
    current_task = vars(asyncio.tasks)["_current_tasks"].get


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def trio_task() -> object | None:
    if (trio := sys.modules.get("trio")) is None:
        return None
    try:
        return trio.lowlevel.current_task()  # type: ignore[no-any-return]
    except (RuntimeError, AttributeError):  # or another thread is still importing it
        return None


def run_in_trio(token: Any, callback: Callable[[], object]) -> None:
    """From any thread. It does nothing if the run has finished."""

    def submit() -> None:
        with suppress(RuntimeError):
            token.run_sync_soon(callback)

    lock.outside(submit)


def current_owner() -> int:
    """Identifies the running task, or else the thread, without keeping it alive."""
    task = trio_task() or ((loop := running_loop()) and current_task(loop))
    return id(task) if task else threading.get_ident()


class AsyncioWaiter:
    __slots__ = ("_thread", "loop", "signal")

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: int) -> None:
        self.loop, self._thread = loop, thread
        self.reset()

    def reset(self) -> None:
        self.signal: asyncio.Future[bool] = self.loop.create_future()

    def wake(self) -> bool:
        # Inside a task the loop is awake. A signal handler, on the same thread, must wake it.
        if self._thread == threading.get_ident() and current_task(self.loop) is not None:
            self._end(False)
            return True
        try:
            self.loop.call_soon_threadsafe(self._end, False)
        except RuntimeError:  # the loop is closed
            return False
        return True

    def sleep(self, seconds: float | None) -> Awaitable[bool]:
        # No coroutine unless it is needed: a long queue's main cost is the collector's work.
        return self.signal if seconds is None else self._sleep_at_most(seconds)

    async def _sleep_at_most(self, seconds: float) -> bool:
        timer = self.loop.call_later(seconds, self._end, True)
        try:
            return await self.signal
        finally:
            timer.cancel()

    def _end(self, timed_out: bool) -> None:
        if not self.signal.done():
            self.signal.set_result(timed_out)


class TrioWaiter:
    __slots__ = ("_token", "_trio", "signal")

    def __init__(self) -> None:
        self._trio = sys.modules["trio"]
        self._token = self._trio.lowlevel.current_trio_token()
        self.reset()

    def reset(self) -> None:
        self.signal = self._trio.Event()

    def wake(self) -> bool:
        run_in_trio(self._token, self.signal.set)
        return True  # a run does not finish while one of its tasks is waiting

    async def sleep(self, seconds: float | None) -> bool:
        with self._trio.move_on_after(inf if seconds is None else seconds):
            await self.signal.wait()
            return False
        return True


class ThreadWaiter:
    """A bare lock, since an Event would deadlock if a finalizer set it inside its own wait."""

    __slots__ = ("_asleep",)

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self._asleep.acquire(blocking=False)

    def wake(self) -> bool:
        with suppress(RuntimeError):  # it has been woken already
            self._asleep.release()
        return True

    def sleep(self, seconds: float | None) -> bool:
        timeout = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        return not self._asleep.acquire(timeout=timeout)


TaskWaiter = AsyncioWaiter | TrioWaiter
