"""`async with`: a feeder task starts a task for each item, while there is room."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

import anyio

from .._runtime.loops import Event, EventLoop
from .ledger import Job
from .run import END, NOT_READY, Run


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


class TaskDriver:
    def __init__(self, run: Run, loop: EventLoop) -> None:
        self._run, self._loop, self._tasks = run, loop, loop.tasks("aiobulkhead batch")
        self._changed, self._watcher = Bell(loop), Bell(loop)
        self._pulling = self._closed = False
        run.begin(self._changed.ring, self._wake_watcher)
        self._cancel_feeder = self._tasks.spawn(self._feed)
        self._tasks.spawn(self._watch)

    async def next(self) -> Any:
        """The next result, or `END`."""
        while True:
            try:
                result = self._run.take()
            except BaseException:
                await self.close()
                raise
            if result is END:
                await self.close()
            if result is not NOT_READY:
                return result
            await self._changed.wait()

    async def close(self) -> None:
        self._closed = True
        self._run.close()
        await self._tasks.cancel_all()

    def _wake_watcher(self) -> None:
        self._loop.call_soon(self._watcher.ring)

    async def _watch(self) -> None:
        while not self._closed:  # anyio can swallow a cancellation that comes with its timeout
            if self._pulling and self._run.ledger.halted:
                self._pulling = False
                self._cancel_feeder()  # or it would take one more item, only to drop it
            with anyio.move_on_after(self._run.watch()):
                await self._watcher.wait()

    async def _feed(self) -> None:
        run, items = self._run, self._run.options.items
        try:
            if isinstance(items, AsyncIterable):
                await self._feed_async(items)
            elif await self._room():
                for item in items:
                    self._start(item)
                    if not await self._room():
                        break
        except BaseException as error:
            interrupted = run.ledger.halted and not isinstance(error, Exception)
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
                self._start(item)
        finally:
            if isinstance(items, AsyncGenerator):  # or the collector would, in a new task
                await items.aclose()

    async def _room(self) -> bool:
        """Wait until another item may be pulled. False if none ever will."""
        await self._tasks.keep_order()
        while not self._run.ledger.halted:
            if self._run.has_room():
                return True
            await self._changed.wait()
        return False

    def _start(self, item: object) -> None:
        if not self._run.ledger.halted:
            job = self._run.add(item)
            job.interrupt = self._tasks.spawn(self._work, job)

    async def _work(self, job: Job) -> None:
        try:
            while (pause := await self._attempt(job)) is not None:
                await anyio.sleep(pause)
        except BaseException as error:
            self._run.failed(job, error)
            if not isinstance(error, Exception):
                raise

    async def _attempt(self, job: Job) -> float | None:
        run = self._run
        ticket = run.ticket(job)
        if not run.runtime.try_acquire(ticket):
            await run.runtime.wait(ticket)
        if not run.admitted(job, ticket):
            return None
        try:
            call = run.options.fn(job.item)
            if not inspect.isawaitable(call):
                raise TypeError("fn is not async: use a plain `with` to call it on threads")
            result = await call
        except Exception as error:
            return run.raised(job, ticket, error)
        except BaseException as error:
            run.runtime.release(ticket, error)
            raise
        run.succeeded(job, ticket, result)
        return None
