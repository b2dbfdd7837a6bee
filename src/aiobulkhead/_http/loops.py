"""The event loops that requests run on, so that one which closes takes no slot with it."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from .._group import BulkheadGroup, keep_ticking
from .._runtime.waiters import current_task, trio_task

# Beyond this many, loops that were stopped and never closed lose their idle connections.
MOST_LOOPS = 100
IDLE_CHECK = 5  # seconds between looks at all of a group's members, to see if it still needs ticks

Closer = Callable[[], Awaitable[object]]


class OpenCall(Protocol):
    def abandon(self) -> None: ...


class Loop:
    """One run of asyncio or trio."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self.calls: set[OpenCall] = set()
        self.clients: set[object] = set()  # that were entered on it and have yet to leave

    @property
    def closed(self) -> bool:
        raise NotImplementedError

    @property
    def abandoned(self) -> bool:
        """Nothing of ours is left on it, and it may never run again."""
        return False

    def current_task(self) -> object:
        raise NotImplementedError

    def keep_ticking(self, group: BulkheadGroup) -> None:
        """Have the group's members ticked while calls hang, though its client was never entered."""
        raise NotImplementedError

    def close_soon(self, close: Closer) -> None:
        """Run `close` in a task of its own. Safe on any thread, and in a finalizer."""
        raise NotImplementedError

    async def finish_closing(self) -> None:
        """Wait for those tasks, if the loop would otherwise drop them."""


class _Asyncio(Loop):
    def __init__(self, native: asyncio.AbstractEventLoop) -> None:
        super().__init__(native)
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def closed(self) -> bool:
        return bool(self._native.is_closed())

    @property
    def abandoned(self) -> bool:
        return not (self._native.is_running() or self.calls or self.clients)

    def current_task(self) -> object:
        return current_task(self._native) or self

    def keep_ticking(self, group: BulkheadGroup) -> None:
        keep_ticking(group)

    def close_soon(self, close: Closer) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._native.call_soon_threadsafe(self._spawn, close)

    def _spawn(self, close: Closer) -> None:
        task = asyncio.create_task(_quietly(close), name="aiobulkhead clean-up")
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def finish_closing(self) -> None:
        while self._closing:
            await asyncio.wait(self._closing)


class _Trio(Loop):
    def __init__(self, token: object) -> None:
        super().__init__(token)
        self._ticking: set[BulkheadGroup] = set()

    @property
    def closed(self) -> bool:
        try:
            self._native.run_sync_soon(bool, idempotent=True)  # a token has no other way to say
        except RuntimeError:
            return True
        return False

    def current_task(self) -> object:
        return trio_task()

    def keep_ticking(self, group: BulkheadGroup) -> None:
        if group not in self._ticking:
            self._ticking.add(group)
            self._spawn(partial(self._tick_while_busy, group))  # trio ends it with the run

    async def _tick_while_busy(self, group: BulkheadGroup) -> None:
        async with group:
            while True:
                await sys.modules["trio"].sleep(IDLE_CHECK)
                if not any(member.in_flight or member.waiting for member in group.values()):
                    break
            self._ticking.discard(group)

    def close_soon(self, close: Closer) -> None:
        with suppress(RuntimeError):  # the run is over
            self._native.run_sync_soon(self._spawn, close)

    def _spawn(self, close: Closer) -> None:
        with suppress(RuntimeError):  # the run is ending
            sys.modules["trio"].lowlevel.spawn_system_task(_quietly, close)


async def _quietly(close: Closer) -> None:
    with suppress(Exception):  # nobody is left to hear of it, and trio would crash
        await close()


_loops: dict[object, Loop] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loops.clear)


def current_loop() -> Loop:
    kind: type[Loop]
    try:
        native: Any = asyncio.get_running_loop()
        kind = _Asyncio
    except RuntimeError:
        if trio_task() is None:
            raise
        native, kind = sys.modules["trio"].lowlevel.current_trio_token(), _Trio
    if (loop := _loops.get(native)) is None:
        forget_closed_loops()
        loop = _loops[native] = kind(native)
    return loop


def forget_closed_loops() -> None:
    """End their requests, which nothing else ever will."""
    for native, loop in _loops.copy().items():
        if loop.closed or (len(_loops) > MOST_LOOPS and loop.abandoned):
            _loops.pop(native, None)
            for call in loop.calls.copy():
                call.abandon()
