"""One batch on one bulkhead: every step that tasks and threads share. None of them waits."""

import threading
import time
from collections.abc import Callable
from typing import Any

from .._engine.readings import held_by_quota
from .._engine.ticket import Ticket
from .._journal import logger
from .._runtime.runtime import Runtime
from .ledger import Job, Ledger, Phase
from .options import Options
from .progress import Progress
from .retries import Retries

NOT_READY, END = object(), object()

ERROR_LENGTH = 300  # characters of an error's message, in the log
SHORTEST_WATCH = 0.01  # seconds; a timer that fires a hair early must not spin


class Run:
    def __init__(self, runtime: Runtime, options: Options) -> None:
        runtime.ticket(None, options.priority, *options.constant_terms())  # checks them
        self.runtime, self.options = runtime, options
        self.ledger = Ledger(options)
        self.progress = Progress(self.ledger, time.monotonic())
        self._retries = Retries(options.retries, options.retry_on)
        self._lock = threading.Lock()
        self._items_error: BaseException | None = None
        self._warned_of_gap = False
        # The driver's. Called when there may be room or a result, and when `watch` has work.
        self.on_change: Callable[[], object] = lambda: None
        self.wake_watcher: Callable[[], object] = lambda: None

    def begin(self, on_change: Callable[[], object], wake_watcher: Callable[[], object]) -> None:
        self.on_change, self.wake_watcher = on_change, wake_watcher
        self.progress = Progress(self.ledger, time.monotonic())

    def stop(self) -> None:
        """Takes no lock, since a signal handler may have interrupted its holder."""
        self.ledger.stopped = True
        self.wake_watcher()

    def close(self) -> None:
        with self._lock:
            self.ledger.close()
        self.progress.ended_at = min(self.progress.ended_at, time.monotonic())
        self.on_change()

    # Items in

    def has_room(self) -> bool:
        limiter = self.runtime.limiter
        limit = max(1, limiter.limit)
        with self._lock:
            room = self.ledger.has_room(limit)
        if room and not limiter.enforce and len(self.ledger.under_way) >= limit:
            limiter.note_demand()  # nothing else would hold the batch to the limit
            return False
        return room

    def add(self, item: object) -> Job:
        with self._lock:
            self.progress.pulled(time.monotonic())
            return self.ledger.add(item)

    def items_ended(self, error: BaseException | None = None) -> None:
        """An error is raised after the results of the items before it."""
        self._items_error, self.ledger.exhausted = error, True
        self.on_change()

    # One attempt

    def ticket(self, job: Job) -> Ticket:
        if job.terms is None:
            job.terms = self.options.terms(job.item)
        ticket = self.runtime.ticket(None, self.options.priority, *job.terms)
        ticket.be_patient()
        return ticket

    def still_waits(self, job: Job) -> bool:
        with self._lock:
            gave_up = self.ledger.give_up(job)
        if gave_up:
            self.on_change()
        return job.phase is Phase.WAITING

    def admitted(self, job: Job, ticket: Ticket) -> bool:
        """Whether to make the call. If not, its slot and its cost have been given back."""
        with self._lock:
            wanted = self.ledger.start(job)
        if not wanted:
            self.runtime.cancel(ticket)
        self.on_change()  # the limit may have grown
        return wanted

    def succeeded(self, job: Job, ticket: Ticket, result: object) -> None:
        self.runtime.release(ticket)
        with self._lock:
            self.ledger.succeed(job, result)
            recovered = self.progress.stalled
            self.progress.succeeded(now := time.monotonic(), now - ticket.began)
        if recovered:
            self.wake_watcher()
        self.on_change()

    def raised(self, job: Job, ticket: Ticket, error: BaseException) -> float | None:
        """Seconds until the job's next attempt, or None if it has ended."""
        self.runtime.release(ticket, error)
        if (pause := self._retries.pause(job.attempts, error, ticket.outcome)) is None:
            self.failed(job, error)
            return None
        self.progress.last_error = _describe(error)
        with self._lock:
            self.ledger.back_off(job, error)
        self.on_change()
        return pause if job.phase is Phase.WAITING else None

    def failed(self, job: Job, error: BaseException) -> None:
        with self._lock:
            self.ledger.fail(job, error)
        if job.error is error:
            self.progress.last_error = _describe(error)
            if self.ledger.raises(error):
                self.wake_watcher()
        self.on_change()

    # Results out

    def take(self) -> Any:
        """What to yield next, `NOT_READY` or `END`. If it raises, the batch is over."""
        ledger = self.ledger
        with self._lock:
            job, finished = ledger.take(), ledger.finished
        if job is None:
            if finished and not ledger.closed and self._items_error is not None:
                raise self._items_error
            return END if finished else NOT_READY
        self.on_change()
        if job.error is not None and ledger.raises(job.error):
            if isinstance(job.error, StopIteration | StopAsyncIteration):  # would pass for the end
                raise RuntimeError(f"fn raised {type(job.error).__name__}") from job.error
            raise job.error
        result = job.result if job.error is None else job.error
        if self.options.with_items:
            return job.item, result
        if ledger.skipped and not self._warned_of_gap:
            self._warned_of_gap = True
            logger.warning(
                "bulkhead %r: a stopped batch has skipped an item, so its results no longer "
                "line up with its items; pass with_items=True",
                self.runtime.limiter.name,
            )
        return result

    # In the background

    def sweep(self) -> None:
        """End the waits of the jobs that a halted batch will not call."""
        with self._lock:
            jobs = [job for job in list(self.ledger.under_way) if self.ledger.give_up(job)]
        for job in jobs:
            if (interrupt := job.interrupt) is not None:
                interrupt()
        self.on_change()

    def watch(self) -> float:
        """Sweep and log, as needed. Returns the seconds until it should be called again."""
        now, progress, limiter = time.monotonic(), self.progress, self.runtime.limiter
        if self.ledger.halted:
            self.sweep()
        with self._lock:
            warn, report = progress.warning_is_due(now), progress.report_is_due(now)
        if warn:
            logger.warning(
                "bulkhead %r: a batch has had no success for %.0f s: %s",
                *(limiter.name, now - progress.quiet_since, self._cause_of_stall(now)),
            )
        if report:
            stats = progress.stats(now)
            logger.info(
                "bulkhead %r: a batch has %d done, %d failed, %d retried, "
                "%d in flight at a limit of %d, %.3g a second",
                *(limiter.name, stats.done, stats.failed, stats.retried),
                *(stats.in_flight, limiter.limit, stats.rate),
            )
        return max(SHORTEST_WATCH, progress.next_due(now) - now)

    def _cause_of_stall(self, now: float) -> str:
        limiter, running = self.runtime.limiter, self.ledger.running
        causes = [
            f"the quota {label!r} holds calls for {seconds:.0f} s more"
            for label, seconds in held_by_quota(limiter, now).items()
        ]
        if limiter.limit == 0:
            causes.append(
                "the bulkhead is pinned at 0" if limiter.governor.pinned == 0 else "the limit is 0"
            )
        if self.progress.last_error is not None:
            causes.append(f"the last error was {self.progress.last_error}")
        if running:
            causes.append(f"calls in flight have not answered ({running})")
        return "; ".join(causes) or "its items are waiting for slots that other callers hold"


def _describe(error: BaseException) -> str:
    try:
        message = str(error)[:ERROR_LENGTH]
    except Exception:  # a broken __str__ must not lose the item
        message = ""
    return f"{type(error).__name__}({message!r})"
