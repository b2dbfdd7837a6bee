"""One batch on one bulkhead: every step that tasks and threads share. None of them waits."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from .._runtime.call import Call
from .._runtime.runtime import Runtime
from .._types import Outcome, is_refusal
from .jobs import Job, JobTable, Phase
from .options import Options
from .progress import Progress
from .reporter import Reporter
from .retries import Retries
from .scheduler import Scheduler

NOT_READY, END, IDLE = object(), object(), object()

# Jobs that have a task or a thread, as a multiple of the limit. Those beyond the limit queue, which
# shows the policy their demand. Jobs that are backing off count, so a dependency that refuses
# everything stops the batch.
ACTIVE = 2
# Seconds that the first jobs wait, at most, for `lookahead` to fill. If they did not, the first
# tenant of a sorted source would take every slot before any other had been seen.
LONGEST_FILL = 0.25
SHORTEST_WATCH = 0.01  # seconds; a timer that fires a hair early must not spin
IDLE_PAUSE = 0.01  # seconds before a source that was idle is asked again, if nothing else happens


class BatchRun:
    def __init__(self, runtime: Runtime, options: Options) -> None:
        self._retries = Retries(options.retries, options.retry_on)
        runtime.ticket(None, options.priority, *options.constants())  # which checks them
        self.runtime, self.options = runtime, options
        self.jobs, self.scheduler = JobTable(options), Scheduler(fair=options.lookahead > 0)
        self.progress = Progress(self.jobs, time.monotonic())
        self.most_workers: float = math.inf  # tasks or threads, whatever the limit
        self._reporter = Reporter(runtime.limiter, self.jobs)
        self._lock = threading.Lock()
        self._items_error: BaseException | None = None
        self._filling_until: float | None = None
        self._dispatch_due = self._watch_due = math.inf
        # The runner's. Called when there may be room, a job or a result, and when `watch` has work.
        self.on_change: Callable[[], object] = lambda: None
        self.wake_watcher: Callable[[], object] = lambda: None

    def begin(self, on_change: Callable[[], object], wake_watcher: Callable[[], object]) -> None:
        self.options.check_effect(self.runtime)  # only now, since quotas can be set at any time
        self.on_change, self.wake_watcher = on_change, wake_watcher
        self.progress = Progress(self.jobs, now := time.monotonic())
        self._filling_until = now + LONGEST_FILL if self.options.lookahead else None

    def stop(self) -> None:
        """Takes no lock, since a signal handler may have interrupted its holder."""
        self.jobs.stopped = True
        self.wake_watcher()

    def request_close(self) -> None:
        """Takes no lock, since a finalizer may have interrupted its holder. `close` must follow."""
        if not self.jobs.closed:
            self.jobs.closed = True
            self.progress.ended_at = time.monotonic()
            self.wake_watcher()

    def close(self) -> None:
        self.request_close()
        with self._lock:
            self.jobs.discard_results()
        self.on_change()

    # Items in

    def has_room(self) -> bool:
        """Whether to pull another item."""
        limit = self._limit()
        with self._lock:
            return self._has_room(limit)

    def add(self, item: object) -> None:
        with self._lock:
            self.progress.pulled(time.monotonic())
            job = self.jobs.add(item)
        try:
            job.kind, job.tenant, job.destination = self.options.labels_of(item)
        except BaseException as error:
            self.failed(job, error)
            if not isinstance(error, Exception):
                raise
        else:
            with self._lock:
                if not self.jobs.end_if_unwanted(job) and job.phase is Phase.QUEUED:
                    self.scheduler.add(job)

    def items_ended(self, error: BaseException | None = None) -> None:
        """An error is raised after the results of the items before it."""
        self._items_error, self.jobs.exhausted = error, True
        self.on_change()

    # Jobs to tasks or threads

    def next_job(self) -> Job | None:
        """A job to give to a task or a thread. Ask until there is none, after every change."""
        now, limit = time.monotonic(), self._limit()
        with self._lock:
            given_up = self.scheduler.outages_given_up
            job, self._dispatch_due = self._next_job(limit, now)
            has_given_up = self.scheduler.outages_given_up > given_up
        if has_given_up:
            self._reporter.gave_up_on_outage()
        if now < self._dispatch_due < self._watch_due:
            self._watch_due = self._dispatch_due
            self.wake_watcher()
        return job

    def _next_job(self, limit: int, now: float) -> tuple[Job | None, float]:
        """A job, or else the time at which to ask again even if nothing has changed."""
        jobs, scheduler, limiter = self.jobs, self.scheduler, self.runtime.limiter
        if jobs.closed or len(scheduler.active) >= self._most_active(limit):
            return None, math.inf
        if not limiter.enforce and len(scheduler.active) >= limit:  # nothing else would hold it
            if scheduler.backlog:
                limiter.note_demand()
            return None, math.inf
        if self._filling_until is not None:
            if now < self._filling_until and self._has_room(limit):
                return None, self._filling_until
            self._filling_until = None
        while (job := scheduler.next_job(now)) is None:
            more_items = not (jobs.exhausted or jobs.halted)
            if more_items and not jobs.is_clogged(limit, len(scheduler.set_aside)):
                break
            if not scheduler.give_up_on_dead_hosts(more_items):
                break
        return job, scheduler.due if job is None else math.inf

    # One attempt

    def new_call(self, job: Job) -> Call:
        if job.cost is None and not job.attempts:
            job.cost = self.options.cost_of(job.item)
        ticket = self.runtime.ticket(None, self.options.priority, job.kind, job.tenant, job.cost)
        call = job.call = Call(None, self.runtime, ticket)
        call.be_patient()
        return call

    def still_waits(self, job: Job) -> bool:
        with self._lock:
            ended = self._end_if_unwanted(job)
        if ended:
            self.on_change()
        return job.phase is Phase.WAITING

    def waiting_calls(self) -> list[Call]:
        with self._lock:
            calls = [job.call for job in self.scheduler.active if job.phase is Phase.WAITING]
        return [call for call in calls if call is not None]

    def admitted(self, job: Job, call: Call) -> bool:
        """Whether to make the call. If not, its slot and its cost have been given back."""
        with self._lock:
            wanted = not self._end_if_unwanted(job) and job.phase is Phase.WAITING
            if wanted and not (wanted := self.scheduler.may_send(job)):
                self.scheduler.remove(job)
                self.scheduler.add(job)
                self._end_if_unwanted(job)
            if wanted:
                self.jobs.start(job)
                self.scheduler.sent(job, time.monotonic())
        if not wanted:
            call.cancel()
        self.on_change()  # the limit may have grown
        return wanted

    def succeeded(self, job: Job, call: Call, result: object) -> None:
        try:
            self._charge(call, result)
        finally:
            call.end()
        with self._lock:
            self.scheduler.connected(job)
            self.scheduler.remove(job)
            self.jobs.succeed(job, result)
            recovered = self.progress.stalled
            self.progress.succeeded(now := time.monotonic(), now - job.sent_at)
        if recovered:
            self.wake_watcher()
        self.on_change()

    def raised(self, job: Job, call: Call, error: BaseException) -> float | None:
        """Seconds that its task or thread waits before the next attempt, or None if it is free."""
        try:
            call.failed(error)
            outcome = call.outcome
            self._note_connection(job, call, error)  # before the slot goes to the next job
        finally:
            call.end()
        if call.unreachable:
            with self._lock:
                circuit = self.scheduler.state_of(job)
            pause = self._retries.pause_to_reconnect(job, error, outcome, circuit)
        else:
            pause = self._retries.pause(job, error, outcome)
        if pause is None:
            self.failed(job, error)
            return None
        with self._lock:
            self.jobs.back_off(job, error)
            if call.unreachable:  # it waits in the scheduler, and takes no room from live hosts
                self.scheduler.retry_at(job, time.monotonic() + pause)
            self._end_if_unwanted(job)
            keeps_worker = job.phase is Phase.WAITING
        self.progress.failed(error)
        self.on_change()
        return pause if keeps_worker else None

    def failed(self, job: Job, error: BaseException) -> None:
        with self._lock:
            self.scheduler.remove(job)
            self.jobs.fail(job, error)
        if job.error is error:
            self.progress.failed(error)
            if self.jobs.raises(error):
                self.wake_watcher()
        self.on_change()

    def _charge(self, call: Call, result: object) -> None:
        if self.options.charge is None:
            return
        call.answered()  # the time that `charge` takes is not latency
        try:
            if (cost := self.options.charge(result)) is not None:
                call.charge(cost)
        except Exception:  # the result has been paid for, so it is not thrown away
            self._reporter.charge_failed()

    def _note_connection(self, job: Job, call: Call, error: BaseException) -> None:
        unsent = is_refusal(error) or not isinstance(error, Exception)
        with self._lock:
            outages = self.scheduler.outages
            if call.unreachable:
                self.scheduler.failed_to_connect(job, time.monotonic())
                # A dead host's items fail in a bunch, which the policy would take for an outage.
                if self.scheduler.is_down_alone(job):
                    call.answered(Outcome.IGNORE)
            elif unsent:
                self.scheduler.inconclusive(job)
            else:
                self.scheduler.connected(job)
            outage_began = self.scheduler.outages > outages
        if outage_began:
            self._reporter.outage_began(job, error)

    # Results out

    def take(self) -> Any:
        """What to yield next, `NOT_READY` or `END`. If it raises, the batch is over."""
        jobs = self.jobs
        with self._lock:
            job, finished = jobs.take(), jobs.finished
        if job is None:
            if finished and not jobs.closed and self._items_error is not None:
                raise self._items_error
            return END if finished else NOT_READY
        self.on_change()
        if job.error is not None and jobs.raises(job.error):
            if isinstance(job.error, StopIteration | StopAsyncIteration):  # would pass for the end
                raise RuntimeError(f"fn raised {type(job.error).__name__}") from job.error
            raise job.error
        result = job.result if job.error is None else job.error
        if self.options.with_items:
            return job.item, result
        if jobs.skipped:
            self._reporter.skipped_an_item()
        return result

    # In the background

    def end_unwanted_jobs(self) -> None:
        """End the waits of the jobs that a halted batch will not call."""
        interrupts = []
        with self._lock:
            for job in sorted(self.jobs.unfinished):
                interrupt = job.interrupt
                if self._end_if_unwanted(job) and interrupt is not None:
                    interrupts.append(interrupt)
        for interrupt in interrupts:
            interrupt()
        self.on_change()

    def watch(self) -> float:
        """Do what is due. Returns the seconds until it should be called again."""
        now, progress = time.monotonic(), self.progress
        if self.jobs.halted:
            self.end_unwanted_jobs()
        with self._lock:
            warn, report = progress.warning_is_due(now), progress.report_is_due(now)
            self._watch_due = progress.next_due(now)
            if self._dispatch_due > now:
                self._watch_due = min(self._watch_due, self._dispatch_due)
        if warn:
            self._reporter.stalled(progress, now)
        if report:
            self._reporter.figures(progress, now)
        return max(SHORTEST_WATCH, self._watch_due - now)

    # Under the lock, or needing none

    def _limit(self) -> int:
        return max(1, self.runtime.limiter.limit)

    def _most_active(self, limit: int) -> int:
        return int(min(ACTIVE * limit, self.most_workers))

    def _has_room(self, limit: int) -> bool:
        return self.jobs.has_room(limit, self._most_active(limit), len(self.scheduler.set_aside))

    def _end_if_unwanted(self, job: Job) -> bool:
        if ended := self.jobs.end_if_unwanted(job):
            self.scheduler.remove(job)
        return ended
