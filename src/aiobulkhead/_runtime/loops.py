"""The event loops that calls run on. One that ends takes no slot with it."""

from __future__ import annotations

import asyncio
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol

from .._engine.lock import lock
from .fork import on_fork
from .tasks import AsyncioTasks, TaskSet, TrioTasks, Work
from .waiters import (
    AsyncioWaiter,
    TaskWaiter,
    TrioWaiter,
    current_task,
    run_in_trio,
    running_loop,
    trio_task,
)

PATROL = 0.25  # seconds between a waiter's looks for loops that have ended while holding slots
# Beyond this many, loops that were stopped and never closed lose their idle connections.
MOST_LOOPS = 100


class Event(Protocol):
    def set(self) -> None: ...
    async def wait(self) -> object: ...


class LoopUser(Protocol):
    """A bulkhead that has had calls on a loop."""

    def has_calls_on(self, loop: EventLoop) -> bool: ...
    def abandon(self, loop: EventLoop) -> None: ...


class EventLoop(ABC):
    """One asyncio loop, or one run of trio."""

    enters_with_checkpoint = False

    def __init__(self, native: object) -> None:
        self.native: Callable[[], Any] = weakref.ref(native)  # so that one left unclosed is freed
        self.thread: threading.Thread | None = None  # that last ran it, until it is abandoned
        self.thread_id = 0
        self.users: dict[weakref.ref[LoopUser], None] = {}
        self.clients: set[object] = set()  # that were entered on it, and have yet to leave
        self.waiting: set[object] = set()  # for each task in a queue, what it first slept on
        self._patrols = False
        self._clean_ups = self.tasks("aiobulkhead clean-up")

    @property
    @abstractmethod
    def is_closed(self) -> bool: ...

    @property
    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def current_task(self) -> object:
        """None unless the caller is one of this loop's tasks."""

    @abstractmethod
    def checkpoint(self) -> Awaitable[object]:
        """Let the other tasks run."""

    @abstractmethod
    def waiter(self) -> TaskWaiter: ...

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def tasks(self, name: str) -> TaskSet: ...

    @abstractmethod
    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        """Safe on any thread, in a signal handler and in a finalizer. A closed loop ignores it."""

    @abstractmethod
    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        """Only on the loop's own thread."""

    def clean_up_soon(self, work: Work) -> None:
        """Run `work` in a task of its own. Safe wherever `call_soon` is."""
        self.call_soon(self._clean_ups.spawn, work)

    async def finish_clean_ups(self) -> None:
        await self._clean_ups.join()

    def add_user(self, user: LoopUser) -> None:
        users = self.users
        if weakref.ref(user) not in users:
            users[weakref.ref(user, lambda gone: users.pop(gone, None))] = None

    def patrol(self) -> None:
        """Look for other loops that have ended, now and while tasks wait. One timer serves all."""
        if len(_loops) > 1 and self.waiting:
            reclaim(self)
            if not self._patrols:
                self._patrols = True
                self.call_later(PATROL, self._on_patrol)

    def _on_patrol(self) -> None:
        self._patrols = False
        self.patrol()


class AsyncioLoop(EventLoop):
    @property
    def is_closed(self) -> bool:
        return (native := self.native()) is None or native.is_closed()

    @property
    def is_running(self) -> bool:
        return (native := self.native()) is not None and native.is_running()

    def current_task(self) -> object:
        if self.thread_id == threading.get_ident() and (native := self.native()) is not None:
            return current_task(native)
        return None

    def checkpoint(self) -> Awaitable[object]:
        return asyncio.sleep(0)

    def waiter(self) -> TaskWaiter:
        return AsyncioWaiter(self.native(), self.thread_id)

    def event(self) -> Event:
        return asyncio.Event()

    def tasks(self, name: str) -> TaskSet:
        return AsyncioTasks(name)

    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        if (native := self.native()) is not None:
            with suppress(RuntimeError):
                native.call_soon_threadsafe(callback, *args)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        self.native().call_later(seconds, callback, context=Context())


class TrioLoop(EventLoop):
    enters_with_checkpoint = True  # as trio promises of everything that is awaited

    def __init__(self, token: object) -> None:
        super().__init__(token)
        self._trio, self._timers = sys.modules["trio"], self.tasks("aiobulkhead timer")

    @property
    def is_closed(self) -> bool:
        if (token := self.native()) is None:
            return True
        if lock.is_deciding():  # asking takes trio's lock, so leave it to the next look
            return False
        try:
            token.run_sync_soon(bool, idempotent=True)  # a token has no other way to say
        except RuntimeError:
            return True
        return False

    @property
    def is_running(self) -> bool:
        return not self.is_closed

    def current_task(self) -> object:
        task = trio_task()
        return task if task and self._trio.lowlevel.current_trio_token() is self.native() else None

    async def checkpoint(self) -> None:
        await self._trio.lowlevel.checkpoint()

    def waiter(self) -> TaskWaiter:
        return TrioWaiter()

    def event(self) -> Event:
        event: Event = self._trio.Event()
        return event

    def tasks(self, name: str) -> TaskSet:
        return TrioTasks(name)

    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        def call() -> None:
            with suppress(RuntimeError):  # the run is ending, and starts no more tasks
                callback(*args)

        if (token := self.native()) is not None:
            run_in_trio(token, call)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        async def sleep_and_call() -> None:
            await self._trio.sleep(seconds)
            callback()

        with suppress(RuntimeError):  # likewise
            self._timers.spawn(sleep_and_call, context=Context())


_loops: dict[int, EventLoop] = {}  # by the id of the native loop
on_fork(_loops.clear)


def current_loop() -> EventLoop | None:
    """The loop that is running on this thread, if any is."""
    if len(_loops) == 1:  # as in most programs, and then this is quicker to confirm
        for only in _loops.copy().values():
            if only.current_task() is not None:
                return only
    sort: Callable[[object], EventLoop]
    if trio_task() is not None:
        native, sort = sys.modules["trio"].lowlevel.current_trio_token(), TrioLoop
    elif (native := running_loop()) is not None:
        sort = AsyncioLoop
    else:
        return None
    if (loop := _loops.get(id(native))) is None or loop.native() is not native:
        reclaim()
        loop = _loops[id(native)] = sort(native)
        for other in _loops.copy().values():
            if other.waiting:  # until now it may have been alone, with nothing to look out for
                other.call_soon(other.patrol)
    loop.thread, loop.thread_id = threading.current_thread(), threading.get_ident()
    return loop


def require_loop() -> EventLoop:
    if (loop := current_loop()) is None:
        raise RuntimeError("no running event loop: this needs asyncio or trio")
    return loop


def reclaim(running: object = None) -> None:
    """Take back the slots, and the places in queues, of loops that have ended.

    A loop has ended if it is closed, or if it is stopped and its thread is gone. `running` is one
    that is known not to have.
    """
    for key, loop in _loops.copy().items():
        if loop is running or loop.is_running:
            continue
        if loop.is_closed or (len(_loops) > MOST_LOOPS and _is_unused(loop)):
            if _loops.get(key) is loop:
                _loops.pop(key, None)
            _abandon(loop)
        elif loop.thread is not None and not loop.thread.is_alive():
            _abandon(loop)


def _users_of(loop: EventLoop) -> list[LoopUser]:
    return [user for alive in loop.users.copy() if (user := alive()) is not None]


def _is_unused(loop: EventLoop) -> bool:
    return not (loop.clients or any(user.has_calls_on(loop) for user in _users_of(loop)))


def _abandon(loop: EventLoop) -> None:
    users, loop.thread, loop.thread_id = _users_of(loop), None, 0
    loop.users.clear()
    for user in users:
        user.abandon(loop)
