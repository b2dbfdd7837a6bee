"""What takes a renewer's rounds to Redis: a task, or a thread if the client is a blocking one."""

import asyncio
import contextvars
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import BoundedSemaphore, Event, Thread

import anyio
from redis.exceptions import RedisError

from .._runtime.tasks import cancel_and_wait
from .ledger import Grant, Ledger
from .renewer import CONNECTIONS, Batch, Renewer

NAME = "aiobulkhead lease renewer"


class TaskDriver:
    def __init__(self, ledger: Ledger, renewer: Renewer) -> None:
        self._ledger, self.renewer, self.loop = ledger, renewer, asyncio.get_running_loop()
        self._woken, self._settled, self.running = asyncio.Event(), asyncio.Event(), True
        # Last of all, since an eager task starts to run here.
        self._task = self.loop.create_task(self._run(), name=NAME, context=contextvars.Context())
        self._task.add_done_callback(self._ended)

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self._woken.set)

    async def settle(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.renewer.terms.time_to_settle):
                await self._settled.wait()

    async def stop(self) -> None:
        self.renewer.stop(time.monotonic())
        self._woken.set()
        try:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._task], timeout=self.renewer.time_to_stop)
        finally:
            await cancel_and_wait([self._task])

    async def _run(self) -> None:
        renewer = self.renewer
        while not renewer.finished:
            self._woken.clear()
            if seconds := renewer.rest(time.monotonic()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._woken.wait()
                continue
            async with asyncio.TaskGroup() as requests:
                for batch in renewer.begin_round(time.monotonic()):
                    requests.create_task(self._send(batch), name=NAME)
            if renewer.settled:
                self._settled.set()

    async def _send(self, batch: Batch) -> None:
        try:
            async with asyncio.timeout(self.renewer.timeout) as deadline:
                grants = await self._ledger.renew(batch.asks)
        except Exception as error:
            cause = _unanswered(self.renewer.timeout, error) if deadline.expired() else error
            self.renewer.failed(batch, cause, time.monotonic())
        else:
            self.renewer.answered(batch, grants, time.monotonic())

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.renewer.stop(time.monotonic())  # even if it was cancelled from outside
        self.running = False
        self._settled.set()


class ThreadDriver:
    """A blocking request cannot be cancelled, so each has a thread that can be left behind."""

    def __init__(self, ledger: Ledger, renewer: Renewer) -> None:
        self._ledger, self.renewer, self.running = ledger, renewer, True
        self._wake_ups: SimpleQueue[None] = SimpleQueue()  # safe in a finalizer, unlike an Event
        self._settled, self._requests = Event(), BoundedSemaphore(2 * CONNECTIONS)
        self._thread = Thread(target=self._run, name=NAME, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake_ups.put(None)

    def settle(self) -> None:
        self._settled.wait(self.renewer.terms.time_to_settle)

    def stop(self) -> None:
        self.renewer.stop(time.monotonic())
        self.wake()
        self._thread.join(2 * self.renewer.time_to_stop)  # each round has a timeout of its own

    def _run(self) -> None:
        renewer = self.renewer
        try:
            while not renewer.finished:
                if seconds := renewer.rest(time.monotonic()):
                    with suppress(Empty):
                        self._wake_ups.get(timeout=seconds)
                    continue
                self._exchange(renewer.begin_round(time.monotonic()))
                if renewer.settled:
                    self._settled.set()
        finally:
            renewer.stop(time.monotonic())
            self.running = False
            self._settled.set()

    def _exchange(self, batches: list[Batch]) -> None:
        requests = [self._send(batch) for batch in batches]
        wait(requests, self.renewer.timeout)
        for batch, request in zip(batches, requests, strict=True):
            if (
                error := request.exception()
                if request.done()
                else _unanswered(self.renewer.timeout)
            ):
                self.renewer.failed(batch, error, time.monotonic())
            else:
                self.renewer.answered(batch, request.result(), time.monotonic())

    def _send(self, batch: Batch) -> Future[list[Grant]]:
        request: Future[list[Grant]] = Future()

        def run() -> None:
            try:
                request.set_result(self._ledger.renew_blocking(batch.asks))
            except Exception as error:
                request.set_exception(error)

        if self._requests.acquire(blocking=False):
            request.add_done_callback(lambda _: self._requests.release())
            try:
                Thread(target=run, name=NAME, daemon=True).start()
            except RuntimeError as error:  # too many threads, or the interpreter is shutting down
                request.set_exception(error)
        return request


def _unanswered(seconds: float, error: BaseException | None = None) -> BaseException:
    """What the client was retrying when its time ran out, if anything."""
    while error is not None and not isinstance(error, RedisError):
        error = error.__context__
    return error or TimeoutError(f"no reply within {seconds:.2g} s")
