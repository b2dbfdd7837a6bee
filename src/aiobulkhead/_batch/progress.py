"""How a batch is getting on: its figures, and when to put them in the log."""

import math
from dataclasses import dataclass

from .ledger import Ledger

REPORT_SECONDS = 30.0  # between two lines of progress; the rate is over one or two of these
STALL_SECONDS = 60.0  # without a success, before the warning


@dataclass(frozen=True, slots=True)
class BatchStats:
    """A batch at one moment.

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
    """Is told the time, and reads no clock."""

    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger = ledger
        self._marks = ((now, 0), (now, 0))  # the time and the successes, at the last two reports
        self._patience = STALL_SECONDS
        self.stalled = False
        self.ended_at = math.inf
        self.quiet_since = now
        self.last_error: str | None = None  # since the last success

    def stats(self, now: float) -> BatchStats:
        ledger, (since, done_then) = self._ledger, self._marks[0]
        seconds = min(now, self.ended_at) - since
        rate = (ledger.done - done_then) / seconds if seconds > 0 else 0.0
        return BatchStats(ledger.done, ledger.failed, ledger.retried, ledger.running, rate)

    def pulled(self, now: float) -> None:
        if not self._ledger.under_way and self.last_error is None:
            self.quiet_since = now  # it waited for its items or its consumer, which is no stall

    def succeeded(self, now: float, seconds: float) -> None:
        self.quiet_since, self.last_error, self.stalled = now, None, False
        self._patience = max(STALL_SECONDS, 2 * seconds)  # or slow calls would each be a stall

    def report_is_due(self, now: float) -> bool:
        if now < self._next_report():
            return False
        self._marks = self._marks[1], (now, self._ledger.done)
        return True

    def warning_is_due(self, now: float) -> bool:
        trying = bool(self._ledger.under_way) or self.last_error is not None
        if self.stalled or not trying or now < self.quiet_since + self._patience:
            return False
        self.stalled = True
        return True

    def next_due(self, now: float) -> float:
        report, warning = self._next_report(), self.quiet_since + self._patience
        return min(report, warning) if warning > now else report

    def _next_report(self) -> float:
        """In a stall there is no news, so each gap is as long as the stall so far."""
        last = self._marks[1][0]
        return last + max(REPORT_SECONDS, last - self.quiet_since if self.stalled else 0.0)
