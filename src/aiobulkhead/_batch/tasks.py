"""`async with`: one task pulls the items, one starts a task for each, and one keeps time."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

import anyio

from .._runtime.loops import Event, EventLoop
from .closing import ExitGuard
from .jobs import Job
from .run import END, IDLE, IDLE_PAUSE, NOT_READY, BatchRun

PULLS_PER_TURN = 100  # of the event loop, which a long look-ahead would otherwise hold up


class Bell:
    """Wakes whoever is waiting. Check the condition first, with no await in between."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._event: Event | None = None

    def ring(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = self._loop.event()
        await self._event.wait()


class TaskRunner:
    def __init__(self, run: BatchRun, loop: EventLoop, batch: object) -> None:
        self._run, self._loop, self._tasks = run, loop, loop.tasks("aiobulkhead batch")
        self._exit_guard = ExitGuard(batch, run.request_close)
        # The first is for the consumer and the feeder. Only the dispatcher waits on the second.
        self._changed, self._may_dispatch, self._alarm = Bell(loop), Bell(loop), Bell(loop)
        self._user_code_tasks: set[object] = set()  # those that may be inside `fn` or the items
        self._pulling = self._cancelling = False
        run.begin(self._on_change, self._wake_watcher)
        self._cancel_feeder = self._tasks.spawn(self._feed)
        self._tasks.spawn(self._dispatch)
        self._tasks.spawn(self._watch)

    async def next(self) -> Any:
        """The next result, or `END`."""
        while True:
            try:
                result = self._run.take()
            except BaseException:
                await self.leave()
                raise
            if result is END:
                await self.leave()
            if result is not NOT_READY:
                return result
            await self._changed.wait()

    async def leave(self) -> None:
        """Close the batch, and wait for its tasks if that is safe. If not, the watcher does."""
        task = self._loop.current_task()
        if task is None or task in self._user_code_tasks or not self._exit_guard.may_wait():
            self._run.request_close()
        else:
            await self._close()

    async def _close(self) -> None:
        self._cancelling = True
        self._run.close()
        await self._tasks.cancel_all()

    def _on_change(self) -> None:
        self._changed.ring()
        if self._run.scheduler.has_queued_jobs:
            self._may_dispatch.ring()

    def _wake_watcher(self) -> None:
        self._loop.call_soon(self._alarm.ring)

    # The watcher

    async def _watch(self) -> None:
        jobs = self._run.jobs
        while not jobs.closed:  # anyio can swallow a cancellation that comes with its timeout
            if self._pulling and jobs.halted:
                self._pulling = False
                self._cancel_feeder()  # or it would take one more item, only to drop it
            with anyio.move_on_after(self._run.watch()):
                await self._alarm.wait()
            self._may_dispatch.ring()
        if not self._cancelling:
            self._loop.clean_up_soon(self._close)  # in a task that is not among those to cancel

    # The feeder

    async def _feed(self) -> None:
        run, items = self._run, self._run.options.items
        self._user_code_tasks.add(self._loop.current_task())
        try:
            if isinstance(items, AsyncIterable):
                await self._feed_async(items)
            elif await self._room():
                for item in items:
                    await self._add(item)
                    if not await self._room():
                        break
        except GeneratorExit:  # the loop is gone, and the collector is closing this coroutine
            raise
        except BaseException as error:
            interrupted = run.jobs.halted and not isinstance(error, Exception)
            run.items_ended(None if interrupted else error)
            if not isinstance(error, Exception):
                raise
        else:
            run.items_ended()

    async def _feed_async(self, items: AsyncIterable[Any]) -> None:
        iterator = aiter(items)
        try:
            while await self._room():
                self._pulling = True
                try:
                    item = await anext(iterator, END)
                finally:
                    self._pulling = False
                if item is END:
                    return
                await self._add(item)
        finally:
            if isinstance(items, AsyncGenerator):  # or the collector would, in a new task
                await items.aclose()

    async def _room(self) -> bool:
        """Wait until another item may be pulled. False if none ever will."""
        while not self._run.jobs.halted:
            if self._run.has_room():
                return True
            await self._changed.wait()
        return False

    async def _add(self, item: object) -> None:
        if item is IDLE:
            await anyio.sleep(IDLE_PAUSE)
        elif not self._run.jobs.halted:
            self._run.add(item)
            self._may_dispatch.ring()
            if self._run.jobs.pulled % PULLS_PER_TURN == 0:
                await self._loop.checkpoint()

    # The dispatcher, and the tasks that it starts

    async def _dispatch(self) -> None:
        while True:
            while (job := self._run.next_job()) is not None:
                job.interrupt = self._tasks.spawn(self._work, job)
                await self._tasks.keep_order()
            self._changed.ring()  # jobs that were set aside have left room for more
            await self._may_dispatch.wait()

    async def _work(self, job: Job) -> None:
        self._user_code_tasks.add(task := self._loop.current_task())
        try:
            while (pause := await self._attempt(job)) is not None:
                await anyio.sleep(pause)
        except BaseException as error:
            if self._loop.current_task() is task:  # or the collector is closing this coroutine
                self._run.failed(job, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._user_code_tasks.remove(task)

    async def _attempt(self, job: Job) -> float | None:
        run = self._run
        call = run.new_call(job)
        await call.admit()
        if not run.admitted(job, call):
            return None
        try:
            awaitable = run.options.fn(job.item)
            if not inspect.isawaitable(awaitable):
                raise TypeError("fn is not async: use a plain `with` to call it on threads")
            result = await awaitable
        except Exception as error:
            return run.raised(job, call, error)
        except BaseException as error:
            call.end(error)
            raise
        run.succeeded(job, call, result)
        return None
