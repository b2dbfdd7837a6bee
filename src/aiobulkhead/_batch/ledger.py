"""Which item is pulled, called and yielded. No I/O, no clock and no lock."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .options import Options

# Items under way, in limits. Those beyond the limit queue, which shows the policy their demand.
# Items that are backing off count, so a dependency that refuses everything stops the batch.
UNDER_WAY = 2
# Items pulled and not yet yielded, in limits, while the next result is not ready. Fewer lets a
# slow call idle the dependency sooner; more holds more results in memory.
LOOK_AHEAD = 8
# Further items, while the next result waits on a retry. A server's pause has nothing to do with
# the time of a call, so no multiple of the limit would do. This is 5 minutes at 33 calls a second.
LOOK_PAST_RETRY = 10_000


class Phase(Enum):
    WAITING = auto()  # for a slot, or for the time of its retry
    RUNNING = auto()
    ENDED = auto()  # with a result or an error to yield
    DROPPED = auto()  # with nothing to yield


@dataclass(slots=True, eq=False)
class Job:
    """One item, from when it is pulled until it is yielded."""

    index: int
    item: Any
    phase: Phase = Phase.WAITING
    attempts: int = 0
    result: Any = None
    error: BaseException | None = None  # of the latest attempt
    terms: list[Any] | None = None  # its kind, tenant and cost
    interrupt: Callable[[], object] | None = None  # gets its task or thread out of a wait


class Ledger:
    def __init__(self, options: Options) -> None:
        self._ordered, self._return_exceptions = options.ordered, options.return_exceptions
        self._one_queue = not (callable(options.kind) or callable(options.tenant))
        self._line: deque[Job] = deque()  # in the order of yielding
        self._pulled = 0
        self._furthest_started = -1
        self._last_wanted = math.inf  # after an error, the index past which nothing is yielded
        self.under_way: set[Job] = set()
        self.done = self.failed = self.retried = self.running = self.skipped = 0
        self.exhausted = self.stopped = self.closed = False

    @property
    def halted(self) -> bool:
        """Whether it is ending before its items have."""
        return self.stopped or self.closed or self._last_wanted < math.inf

    @property
    def finished(self) -> bool:
        drained = not (self._line or self.under_way)
        return self.closed or (drained and (self.exhausted or self.stopped))

    @property
    def has_result(self) -> bool:
        return bool(self._line) and self._line[0] not in self.under_way

    def has_room(self, limit: int) -> bool:
        """Whether to pull another item."""
        line, under_way = self._line, len(self.under_way)
        if self.halted or self.exhausted or under_way >= UNDER_WAY * limit:
            return False
        held = len(line) if self._ordered else len(line) + under_way
        if self.has_result:  # the consumer is behind
            return held < UNDER_WAY * limit
        behind_retry = bool(line) and line[0].error is not None
        return held < LOOK_AHEAD * limit + (LOOK_PAST_RETRY if behind_retry else 0)

    def add(self, item: object) -> Job:
        job = Job(self._pulled, item)
        self._pulled += 1
        self.under_way.add(job)
        if self._ordered:
            self._line.append(job)
        return job

    def start(self, job: Job) -> bool:
        """The job has a slot. Whether to make its call."""
        if self.give_up(job) or job.phase is not Phase.WAITING:
            return False
        job.phase = Phase.RUNNING
        self.retried += job.attempts > 0
        job.attempts += 1
        self.running += 1
        self._furthest_started = max(self._furthest_started, job.index)
        return True

    def succeed(self, job: Job, result: object) -> None:
        job.result, job.error = result, None
        self.done += 1
        self._end(job, Phase.ENDED)

    def back_off(self, job: Job, error: BaseException) -> None:
        job.phase, job.error = Phase.WAITING, error
        self.running -= 1
        self.give_up(job)

    def fail(self, job: Job, error: BaseException) -> None:
        if job not in self.under_way:  # it was given up, and this is its interruption
            return
        job.error = error
        self.failed += not self.closed
        if self.raises(error):
            self._last_wanted = min(self._last_wanted, job.index if self._ordered else -1)
        self._end(job, Phase.ENDED)

    def raises(self, error: BaseException) -> bool:
        return not (self._return_exceptions and isinstance(error, Exception))

    def give_up(self, job: Job) -> bool:
        """End the job if it waits for a call that will never be made."""
        if job.phase is not Phase.WAITING or self._wants(job):
            return False
        if job.error is not None and self._return_exceptions:
            self.fail(job, job.error)
        else:
            self._end(job, Phase.DROPPED)
        return True

    def take(self) -> Job | None:
        """The next job to yield, if it has ended."""
        while self.has_result:
            if (job := self._line.popleft()).phase is Phase.ENDED:
                return job
            self.skipped += 1
        return None

    def close(self) -> None:
        self.closed = True
        self._line.clear()

    def _wants(self, job: Job) -> bool:
        if self.closed or job.index > self._last_wanted:
            return False
        # Threads can pass each other between slot and call. A stop must leave no gap for that.
        overtaken = job.index < self._furthest_started and not job.attempts
        return not self.stopped or (overtaken and self._ordered and self._one_queue)

    def _end(self, job: Job, phase: Phase) -> None:
        self.running -= job.phase is Phase.RUNNING
        job.phase = phase
        self.under_way.remove(job)
        if phase is Phase.ENDED and not (self._ordered or self.closed):
            self._line.append(job)
