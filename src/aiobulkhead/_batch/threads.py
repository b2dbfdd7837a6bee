"""Plain `with`: worker threads make the calls, and the caller's thread pulls the items.

That keeps an iterable which belongs to one thread, such as a database cursor, on its own.
"""

import contextvars
import inspect
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from .._runtime.waiters import ThreadWaiter
from .ledger import Job
from .run import END, NOT_READY, Run

MOST_THREADS = 1000  # whatever the limit; each has a stack, and systems cap their number
# Seconds that the caller's thread sleeps at most. A signal that comes just before a wait, or on
# Windows, is handled only after it.
SIGNAL_CHECK = 0.2
THREAD_NAME = "aiobulkhead batch"


class GivenUp(Exception):
    """Ends the wait of a job that will not be called."""


class JobWaiter(ThreadWaiter):
    """Is made by the holder of the turnstile, and frees that once the job has its place."""

    def __init__(self, run: Run, job: Job, turnstile: threading.Lock) -> None:
        super().__init__()
        self._run, self._job = run, job
        self._turnstile: threading.Lock | None = turnstile

    def let_next_job_in(self) -> None:
        if self._turnstile is not None:
            self._turnstile.release()
            self._turnstile = None

    def sleep(self, seconds: float | None) -> bool:
        self.let_next_job_in()
        if not self._run.still_waits(self._job):
            raise GivenUp
        return super().sleep(seconds)

    def sit_out(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.reset()
            self.sleep(left)


class ThreadDriver:
    def __init__(self, run: Run, items: Iterator[Any]) -> None:
        self._run, self._items = run, items
        self._context = contextvars.copy_context()
        self._changed, self._alarm = ThreadWaiter(), ThreadWaiter()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._turnstile = threading.Lock()  # so that jobs join the bulkhead's queue in order
        self._watcher = threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True)
        self._workers: list[threading.Thread] = []
        self._most_workers = MOST_THREADS
        run.begin(self._changed.wake, self._alarm.wake)

    def start(self) -> None:
        try:
            self._watcher.start()
            while not self._run.ledger.has_result and self._pull():
                pass
        except BaseException:  # nobody will call __exit__
            self.close()
            raise

    def next(self) -> Any:
        """The next result, or `END`. After a KeyboardInterrupt in its wait it can go on."""
        if self._run.ledger.has_result:
            self._pull()  # one for one keeps calls going behind a slow consumer
        while True:
            self._changed.reset()
            try:
                result = self._run.take()
            except Exception:
                self.close()
                raise
            if result is END:
                self.close()
            if result is not NOT_READY:
                return result
            if not self._pull():
                self._changed.sleep(SIGNAL_CHECK)

    def close(self) -> None:
        """Waits for the calls in flight, which nothing can cancel. Ctrl-C abandons them."""
        self._run.close()
        self._run.sweep()
        self._alarm.wake()
        self._jobs.put(None)
        for thread in (self._watcher, *self._workers):
            while thread.is_alive():
                thread.join(SIGNAL_CHECK)

    def _pull(self) -> bool:
        run = self._run
        if len(run.ledger.under_way) >= self._most_workers or not run.has_room():
            return False
        try:
            item = next(self._items)
        except StopIteration:
            run.items_ended()
        except Exception as error:
            run.items_ended(error)
        else:
            self._jobs.put(run.add(item))
            if len(self._workers) < len(run.ledger.under_way):
                self._hire()
        return True

    def _hire(self) -> None:
        # A daemon, so that a call that hangs cannot keep an interrupted program from ending.
        worker = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        try:
            worker.start()
        except RuntimeError:  # the system has no more to give
            if not self._workers:
                raise
            self._most_workers = len(self._workers)
        else:
            self._workers.append(worker)

    def _watch(self) -> None:
        while True:
            self._alarm.reset()
            if self._run.ledger.closed:
                return
            self._alarm.sleep(self._run.watch())

    def _serve(self) -> None:
        while self._turnstile.acquire() and (job := self._jobs.get()) is not None:
            self._context.copy().run(self._work, job)
            del job  # or an idle thread would keep its last item and result
        self._jobs.put(None)  # for the next thread
        self._turnstile.release()

    def _work(self, job: Job) -> None:
        waiter = JobWaiter(self._run, job, self._turnstile)
        job.interrupt = waiter.wake
        try:
            while (pause := self._attempt(job, waiter)) is not None:
                waiter.sit_out(pause)
        except BaseException as error:
            waiter.let_next_job_in()
            self._run.failed(job, error)
        job.interrupt = None  # a cycle would keep the item until the collector runs

    def _attempt(self, job: Job, waiter: JobWaiter) -> float | None:
        run = self._run
        ticket = run.ticket(job)
        run.runtime.acquire_blocking(ticket, waiter)
        waiter.let_next_job_in()
        if not run.admitted(job, ticket):
            return None
        try:
            result = run.options.fn(job.item)
            if inspect.isawaitable(result):
                if inspect.iscoroutine(result):
                    result.close()
                raise TypeError("fn returned an awaitable, so use `async with bulkhead.map(...)`")
        except BaseException as error:
            return run.raised(job, ticket, error)
        run.succeeded(job, ticket, result)
        return None
