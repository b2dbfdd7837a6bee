"""What takes a renewer's rounds to Redis: a task, or a thread if the client is a blocking one."""

import asyncio
import contextvars
import queue
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

import anyio
from redis.exceptions import RedisError

from .._runtime.tasks import cancel_and_wait
from .ledger import Grant, RedisLedger
from .renewer import CONNECTIONS, RenewalBatch, Renewer

NAME = "aiobulkhead lease renewer"
TIMEOUT_STEPS = 10  # turns of the event loop that a request is sure to get


class TaskDriver:
    def __init__(self, ledger: RedisLedger, renewer: Renewer) -> None:
        self._ledger, self.renewer, self.loop = ledger, renewer, asyncio.get_running_loop()
        self._woken, self._settled, self.running = asyncio.Event(), asyncio.Event(), True
        self.loop_thread: int | None = threading.get_ident()
        self._out_of_time = False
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
        await asyncio.sleep(0)  # under an eager task factory, let __init__ finish first
        renewer = self.renewer
        while not renewer.finished:
            self._woken.clear()
            if seconds := renewer.time_to_next_round(time.monotonic()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._woken.wait()
                continue
            await self._exchange(renewer.begin_round(time.monotonic()))
            if renewer.settled:
                self._settled.set()

    async def _exchange(self, batches: list[RenewalBatch]) -> None:
        requests = [self.loop.create_task(self._send(batch), name=NAME) for batch in batches]
        try:
            # In steps, so that a stall of this event loop is not taken for an outage of Redis.
            for _ in range(TIMEOUT_STEPS):
                if not all(request.done() for request in requests):
                    await asyncio.wait(requests, timeout=self.renewer.timeout / TIMEOUT_STEPS)
            self._out_of_time = True
        finally:
            await cancel_and_wait(requests)
            self._out_of_time = False
        for request in requests:
            request.result()

    async def _send(self, batch: RenewalBatch) -> None:
        try:
            grants = await self._ledger.renew(batch.asks)
        except asyncio.CancelledError as error:
            if not self._out_of_time:
                raise
            self._failed(batch, _unanswered(self.renewer, error))
        except Exception as error:
            self._failed(batch, error)
        else:
            self.renewer.answered(batch, grants, time.monotonic())

    def _failed(self, batch: RenewalBatch, error: BaseException) -> None:
        self.renewer.failed(batch, self._ledger.describe(error), time.monotonic())

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.renewer.stop(time.monotonic())  # even if it was cancelled from outside
        self.running = False
        self._settled.set()


class ThreadDriver:
    """A blocking request cannot be cancelled, so each has a thread that can be left behind.

    The classes of `queue` and `threading` are looked up at use, since gevent may replace them
    after this module is imported.
    """

    loop_thread = None  # it needs no event loop

    def __init__(self, ledger: RedisLedger, renewer: Renewer) -> None:
        self._ledger, self.renewer, self.running = ledger, renewer, True
        # A SimpleQueue is safe to use in a finalizer, unlike an Event.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._settled = threading.Event()
        self._requests = threading.BoundedSemaphore(2 * CONNECTIONS)
        self._thread = threading.Thread(target=self._run, name=NAME, daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:  # too many threads; the next call tries again
            self.running = False
            raise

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
                if seconds := renewer.time_to_next_round(time.monotonic()):
                    with suppress(queue.Empty):
                        self._wake_ups.get(timeout=seconds)
                    continue
                self._exchange(renewer.begin_round(time.monotonic()))
                if renewer.settled:
                    self._settled.set()
        finally:
            renewer.stop(time.monotonic())
            self.running = False
            self._settled.set()
        self._never_end_if_abandoned()

    def _never_end_if_abandoned(self) -> None:
        """A greenlet that has survived a fork is unknown to `threading`, and would raise."""
        while self.renewer.abandoned:
            self._wake_ups.get()

    def _exchange(self, batches: list[RenewalBatch]) -> None:
        renewer, requests = self.renewer, [self._send(batch) for batch in batches]
        wait([reply for reply, _ in requests], renewer.timeout)
        for batch, (reply, thread) in zip(batches, requests, strict=True):
            error = reply.exception() if reply.done() else _unanswered(renewer, _handled_by(thread))
            if error is None:
                renewer.answered(batch, reply.result(), time.monotonic())
            else:
                renewer.failed(batch, self._ledger.describe(error), time.monotonic())

    def _send(self, batch: RenewalBatch) -> tuple[Future[list[Grant]], threading.Thread]:
        reply: Future[list[Grant]] = Future()

        def run() -> None:
            self._never_end_if_abandoned()
            try:
                reply.set_result(self._ledger.renew_blocking(batch.asks))
            except Exception as error:
                reply.set_exception(error)
            self._never_end_if_abandoned()

        thread = threading.Thread(target=run, name=NAME, daemon=True)
        if self._requests.acquire(blocking=False):
            reply.add_done_callback(lambda _: self._requests.release())
            try:
                thread.start()
            except RuntimeError as error:  # too many threads, or the interpreter is shutting down
                if self.renewer.stopping:
                    run()  # from Python 3.12 on, the only way to return a share at exit
                else:
                    reply.set_exception(error)
        return reply, thread


def _handled_by(thread: threading.Thread) -> BaseException | None:
    """The exception that the thread is handling, if any."""
    handled = sys._current_exceptions().get(thread.ident or 0)  # noqa: SLF001 (it is documented)
    return handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12


def _unanswered(renewer: Renewer, error: BaseException | None) -> BaseException:
    """The error to log for a request that timed out.

    That is the one the client was retrying, if any: redis-py 8 retries even a wrong password.
    """
    while error is not None and not isinstance(error, RedisError):
        error = error.__context__
    return error or TimeoutError(f"no reply within {renewer.timeout:.2g} s")
