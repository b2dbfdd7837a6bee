"""Plain `with`: worker threads make the calls, and the caller's thread pulls the items.

That keeps an iterable which belongs to one thread, such as a database cursor, on its own.
"""

import contextvars
import inspect
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

from .._runtime.loops import EventLoop, current_loop
from .._runtime.waiters import ThreadWaiter
from .closing import ExitGuard
from .jobs import Job, Phase
from .run import END, IDLE, IDLE_PAUSE, NOT_READY, BatchRun

MOST_THREADS = 1000  # whatever the limit; each has a stack, and systems cap their number
# Seconds that the caller's thread sleeps at most. A signal that comes just before a wait, or on
# Windows, is handled only after it.
SIGNAL_CHECK = 0.2
# A source that took this many seconds over its last item is likely to block again.
SLOW_PULL = 0.05
THREAD_NAME = "aiobulkhead batch"


class JobDropped(Exception):
    """Ends the wait of a job that will not be called."""


class JobWaiter(ThreadWaiter):
    """How a worker waits. It holds the turnstile until its job has a place in the queue."""

    def __init__(self, run: BatchRun, job: Job, turnstile: threading.Lock) -> None:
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
            raise JobDropped
        return super().sleep(seconds)

    def sleep_through(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.reset()
            self.sleep(left)


class ThreadRunner:
    def __init__(self, run: BatchRun, items: Iterator[Any], batch: object) -> None:
        self._run, self._items = run, items
        self._exit_guard = ExitGuard(batch, run.request_close)
        self._context, self._entered_on = contextvars.copy_context(), threading.get_ident()
        self._changed, self._alarm = ThreadWaiter(), ThreadWaiter()
        self._source_is_slow = False
        self._handoff: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None ends the workers
        self._dispatching = threading.Lock()  # keeps the hand-off in order, and guards `_workers`
        self._turnstile = threading.Lock()  # so that jobs join the bulkhead's queue in order
        self._watcher = threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True)
        self._workers: list[threading.Thread] = []
        run.most_workers = MOST_THREADS
        run.begin(self._changed.wake, self._alarm.wake)

    # On the caller's thread

    def start(self) -> None:
        try:
            self._watcher.start()
            self._add_worker()  # here, where the caller hears of it if there are no threads at all
            while not self._run.jobs.has_result and self._pull():
                pass
        except BaseException:  # nobody will call __exit__
            self.leave()
            raise

    def next(self) -> Any:
        """The next result, or `END`. After a KeyboardInterrupt in its wait it can go on."""
        if self._run.jobs.has_result and not self._source_is_slow:
            self._pull()  # an item for each result keeps calls going behind a slow consumer
        try:
            while True:
                self._changed.reset()
                if (result := self._run.take()) is not NOT_READY:
                    break
                if not self._pull():
                    self._wait_for_a_change()
        except Exception:
            self.leave()
            raise
        if result is END:
            self.leave()
        return result

    def leave(self, generator_closed: bool = False) -> None:
        """Close the batch, and wait for the calls in flight if that is safe. Ctrl-C abandons them.

        The watcher does the closing, since this thread may be inside one of the locks.
        """
        self._run.request_close()
        if threading.current_thread() in (self._watcher, *self._workers):
            return
        if generator_closed and threading.get_ident() != self._entered_on:
            return  # most likely by the garbage collector
        if self._exit_guard.may_wait():
            _join(self._watcher)  # first, since no worker is added once it has ended
            for worker in self._workers:
                _join(worker)

    def _pull(self) -> bool:
        """Pull an item if there is room. Returns whether it is worth trying again at once."""
        run = self._run
        if not run.has_room():
            return False
        began, item = time.monotonic(), END
        try:
            item = next(self._items)
        except StopIteration:
            run.items_ended()
        except Exception as error:
            run.items_ended(error)
        self._source_is_slow = item is IDLE or time.monotonic() - began > SLOW_PULL
        if item is not IDLE and item is not END:
            run.add(item)
        self._dispatch()
        return item is not IDLE

    def _wait_for_a_change(self) -> None:
        self._dispatch()
        source_is_idle = self._source_is_slow and self._run.has_room()
        timed_out = self._changed.sleep(IDLE_PAUSE if source_is_idle else SIGNAL_CHECK)
        if timed_out and (loop := current_loop()) is not None:
            self._check_can_end(loop)

    def _check_can_end(self, loop: EventLoop) -> None:
        """Raise if the batch might wait for ever on `loop`, which this thread is blocking."""
        if self._run.jobs.running:  # so a slot is sure to come free
            return
        try:
            for call in self._run.waiting_calls():
                call.check_can_end(loop, threading.get_ident())
        except RuntimeError:
            # A worker may have been handed a slot just now, and then it is about to say so.
            if self._changed.sleep(SIGNAL_CHECK):
                raise

    # On any thread

    def _dispatch(self) -> None:
        with self._dispatching:
            while (job := self._run.next_job()) is not None:
                self._handoff.put(job)
                if len(self._workers) < len(self._run.scheduler.active):
                    self._add_worker()

    def _add_worker(self) -> None:
        # A daemon, so that a call that hangs cannot keep an interrupted program from ending.
        worker = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        self._workers.append(worker)
        try:
            worker.start()
        except RuntimeError:  # the system has no more to give
            self._workers.pop()
            if not self._workers:
                raise
            self._run.most_workers = len(self._workers)

    # On the batch's own threads

    def _watch(self) -> None:
        run = self._run
        while True:
            self._alarm.reset()
            if run.jobs.closed:
                break
            seconds = run.watch()
            self._dispatch()
            self._alarm.sleep(seconds)
        with self._dispatching:
            run.close()
            run.end_unwanted_jobs()
            self._handoff.put(None)

    def _serve(self) -> None:
        while self._turnstile.acquire() and (job := self._handoff.get()) is not None:
            self._context.copy().run(self._work, job)
            del job  # or an idle thread would keep its last item and result
            self._dispatch()
        self._handoff.put(None)  # for the next thread
        self._turnstile.release()

    def _work(self, job: Job) -> None:
        waiter = JobWaiter(self._run, job, self._turnstile)
        job.interrupt = waiter.wake
        try:
            while (pause := self._attempt(job, waiter)) is not None:
                self._dispatch()  # if it was a probe, another may now be due
                waiter.sleep_through(pause)
        except BaseException as error:
            waiter.let_next_job_in()
            self._run.failed(job, error)
        if job.phase is Phase.DROPPED:  # perhaps before `interrupt` was set
            job.interrupt = None  # a cycle would keep the item until the collector runs

    def _attempt(self, job: Job, waiter: JobWaiter) -> float | None:
        run = self._run
        call = run.new_call(job)
        call.admit_blocking(waiter)
        waiter.let_next_job_in()
        if not run.admitted(job, call):
            return None
        try:
            result = run.options.fn(job.item)
            if inspect.isawaitable(result):
                if inspect.iscoroutine(result):
                    result.close()
                raise TypeError("fn returned an awaitable, so use `async with bulkhead.map(...)`")
        except BaseException as error:
            return run.raised(job, call, error)
        run.succeeded(job, call, result)
        return None


def _join(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(SIGNAL_CHECK)
