"""How a batch is getting on: its figures, and when to put them in the log."""

import math
from dataclasses import dataclass

from .jobs import JobTable

REPORT_SECONDS = 30.0  # between two lines of progress; the rate is over one or two of these
STALL_SECONDS = 60.0  # without a success, before the warning
ERROR_LENGTH = 300  # characters of an error's message, in the log


@dataclass(frozen=True, slots=True)
class BatchStats:
    """A batch at one moment, as `Batch.stats()` returns it.

    Attributes:
        done: Items that have succeeded, whether or not they were yielded yet.
        failed: Items that have failed, and will not be tried again.
        retried: Calls that were not an item's first.
        in_flight: Calls of `fn` that are running.
        rate: Successes a second, over the last 30 to 60 s.
    """

    done: int
    failed: int
    retried: int
    in_flight: int
    rate: float


class Progress:
    """Measures the rate, and notices a stall. It is told the time, and reads no clock."""

    def __init__(self, jobs: JobTable, now: float) -> None:
        self._jobs = jobs
        self._reports = ((now, 0), (now, 0))  # the time and the successes at the last two
        self._stall_after = STALL_SECONDS
        self.stalled = False
        self.ended_at = math.inf
        self.quiet_since = now
        self.last_error: str | None = None  # since the last success

    def stats(self, now: float) -> BatchStats:
        jobs, (since, done_then) = self._jobs, self._reports[0]
        seconds = min(now, self.ended_at) - since
        rate = (jobs.done - done_then) / seconds if seconds > 0 else 0.0
        return BatchStats(jobs.done, jobs.failed, jobs.retried, jobs.running, rate)

    def pulled(self, now: float) -> None:
        if not self._jobs.unfinished and self.last_error is None:
            self.quiet_since = now  # time spent waiting for items or the consumer is no stall

    def succeeded(self, now: float, seconds: float) -> None:
        self.quiet_since, self.last_error, self.stalled = now, None, False
        self._stall_after = max(STALL_SECONDS, 2 * seconds)  # a slow call is no stall

    def failed(self, error: BaseException) -> None:
        self.last_error = describe(error)

    def report_is_due(self, now: float) -> bool:
        if now < self._next_report():
            return False
        self._reports = self._reports[1], (now, self._jobs.done)
        return True

    def warning_is_due(self, now: float) -> bool:
        trying = bool(self._jobs.unfinished) or self.last_error is not None
        if self.stalled or not trying or now < self.quiet_since + self._stall_after:
            return False
        self.stalled = True
        return True

    def next_due(self, now: float) -> float:
        report, warning = self._next_report(), self.quiet_since + self._stall_after
        return min(report, warning) if warning > now else report

    def _next_report(self) -> float:
        """In a stall there is no news, so each gap is as long as the stall so far."""
        last = self._reports[1][0]
        return last + max(REPORT_SECONDS, last - self.quiet_since if self.stalled else 0.0)


def describe(error: BaseException) -> str:
    try:
        message = str(error)[:ERROR_LENGTH]
    except Exception:  # a broken __str__ must not lose the item
        message = ""
    return f"{type(error).__name__}({message!r})"
