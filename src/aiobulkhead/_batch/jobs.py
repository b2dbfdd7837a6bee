"""A batch's items: when another may be pulled, and which is yielded next. No clock and no lock."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .._runtime.call import Call
from .options import Options

# Items pulled and not yet yielded, as a multiple of the limit, while the consumer is behind.
WINDOW_BEHIND_CONSUMER = 2
# The same while the next result is not ready. With fewer, one slow call idles the dependency
# sooner; with more, more results wait in memory.
WINDOW = 8
# Further items that may be pulled to get past those that wait for a retry or for their host. Such
# waits have nothing to do with the time of a call, so no multiple of the limit would do. This is
# 5 minutes at 33 calls a second.
EXTRA_WINDOW = 10_000


class Phase(Enum):
    QUEUED = auto()  # in the scheduler, with no task or thread
    WAITING = auto()  # its task or thread waits for a slot, or for the time of its retry
    RUNNING = auto()
    ENDED = auto()  # with a result or an error to yield
    DROPPED = auto()  # with nothing to yield


@dataclass(slots=True, eq=False)
class Job:
    """One item, from when it is pulled until it is yielded."""

    index: int
    item: Any
    kind: str | None = None
    tenant: Hashable = None
    destination: Hashable = None  # jobs that share one are expected to connect or fail together
    cost: Any = None
    phase: Phase = Phase.QUEUED
    attempts: int = 0
    connect_failures: int = 0
    was_held: bool = False  # by an outage
    result: Any = None
    error: BaseException | None = None  # of the latest attempt

    # The current attempt.
    call: Call | None = None
    serial: int = 0  # its place among all of the batch's attempts, in the order of their starts
    sent_at: float = 0.0
    interrupt: Callable[[], object] | None = None  # gets its task or thread out of a wait

    def __lt__(self, other: "Job") -> bool:
        return self.index < other.index


class JobTable:
    def __init__(self, options: Options) -> None:
        self._ordered, self._return_exceptions = options.ordered, options.return_exceptions
        self._lookahead, self._starts_in_order = options.lookahead, not options.has_labels
        self._to_yield: deque[Job] = deque()  # if not `ordered`, only those that have ended
        self.pulled = 0
        self._furthest_started = -1
        self._last_wanted = math.inf  # after an error, the index past which nothing is yielded
        self.unfinished: set[Job] = set()
        self.done = self.failed = self.retried = self.running = self.skipped = 0
        self.exhausted = self.stopped = self.closed = False

    @property
    def halted(self) -> bool:
        """Whether the batch is ending before its items have."""
        return self.stopped or self.closed or self._last_wanted < math.inf

    @property
    def finished(self) -> bool:
        drained = not (self._to_yield or self.unfinished)
        return self.closed or (drained and (self.exhausted or self.stopped))

    @property
    def has_result(self) -> bool:
        return bool(self._to_yield) and self._to_yield[0] not in self.unfinished

    def has_room(self, limit: int, most_active: int, set_aside: int) -> bool:
        """Whether to pull another item. `set_aside` unfinished jobs leave their room to others."""
        if self.halted or self.exhausted or self.is_clogged(limit, set_aside):
            return False
        if (in_hand := len(self.unfinished) - set_aside) >= most_active + self._lookahead:
            return False
        not_yielded = len(self._to_yield) + (0 if self._ordered else in_hand)
        if self.has_result:
            return not_yielded < WINDOW_BEHIND_CONSUMER * limit + self._lookahead
        return not_yielded < WINDOW * limit + self._lookahead or self._next_is_delayed()

    def is_clogged(self, limit: int, set_aside: int) -> bool:
        """Whether jobs that wait for a retry or for their host have used up `EXTRA_WINDOW`."""
        most = WINDOW * limit + self._lookahead + EXTRA_WINDOW
        return set_aside >= EXTRA_WINDOW or (
            len(self._to_yield) >= most and self._next_is_delayed()
        )

    def add(self, item: object) -> Job:
        job = Job(self.pulled, item)
        self.pulled += 1
        self.unfinished.add(job)
        if self._ordered:
            self._to_yield.append(job)
        return job

    def start(self, job: Job) -> None:
        job.phase = Phase.RUNNING
        self.retried += job.attempts > 0
        job.attempts += 1
        self.running += 1
        self._furthest_started = max(self._furthest_started, job.index)

    def succeed(self, job: Job, result: object) -> None:
        job.result, job.error = result, None
        self.done += 1
        self._end(job, Phase.ENDED)

    def back_off(self, job: Job, error: BaseException) -> None:
        job.phase, job.error = Phase.WAITING, error
        self.running -= 1

    def fail(self, job: Job, error: BaseException) -> None:
        if job not in self.unfinished:  # it was dropped, and `error` is only its interruption
            return
        job.error = error
        self.failed += not self.closed
        if self.raises(error):
            self._last_wanted = min(self._last_wanted, job.index if self._ordered else -1)
        self._end(job, Phase.ENDED)

    def raises(self, error: BaseException) -> bool:
        return not (self._return_exceptions and isinstance(error, Exception))

    def end_if_unwanted(self, job: Job) -> bool:
        """End the job, and return True, if it waits for a call that will never be made."""
        if job.phase not in (Phase.QUEUED, Phase.WAITING) or self._wants(job):
            return False
        if job.error is not None and self._return_exceptions:
            self.fail(job, job.error)
        else:
            self._end(job, Phase.DROPPED)
        return True

    def take(self) -> Job | None:
        """The next job to yield, if it has ended."""
        while self.has_result and not self.closed:
            if (job := self._to_yield.popleft()).phase is Phase.ENDED:
                return job
            self.skipped += 1
        return None

    def discard_results(self) -> None:
        self._to_yield.clear()

    def _next_is_delayed(self) -> bool:
        if not self._to_yield or self.has_result:
            return False
        return self._to_yield[0].error is not None or self._to_yield[0].was_held

    def _wants(self, job: Job) -> bool:
        if self.closed or job.index > self._last_wanted:
            return False
        if not self.stopped:
            return True
        # Between getting its slot and making its call, a thread can be passed by a later item's.
        # Its call is still made, so that a stop leaves no gap in ordered results.
        overtaken = job.index < self._furthest_started and not job.attempts
        return overtaken and job.phase is Phase.WAITING and self._ordered and self._starts_in_order

    def _end(self, job: Job, phase: Phase) -> None:
        self.running -= job.phase is Phase.RUNNING
        job.phase = phase
        self.unfinished.remove(job)
        if phase is Phase.ENDED and not (self._ordered or self.closed):
            self._to_yield.append(job)
