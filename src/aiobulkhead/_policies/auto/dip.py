"""A dip: a short spell at a lower limit, which shows how much of the latency was a queue."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from .demand import Demand
from .estimates import Cohort, Estimate
from .knowledge import SAME, Knowledge

FEWEST_TIMED = 3  # calls; fewer show nothing, and more keep a small process down after the others
# Call times for which the limit stays down after the last timed call began. Fewer let the calls
# that come back slow the timed ones; more idle the dependency.
LINGER = 0.5
NO_QUEUE = 0.5  # there was none if latency fell by under this share of the cut; more excuses one
STILL_QUEUED = 0.85  # calls did if latency fell by this share of the cut; less searches by chance


class Fall(NamedTuple):
    """How latency answered to a cut in the limit. Both are measured as logarithms of ratios."""

    latency: Estimate
    cut: float

    @property
    def share(self) -> Estimate:
        """By Little's law, 1 if the slots taken away added no throughput, and 0 if none queued."""
        return Estimate(self.latency.value / self.cut, self.latency.error / self.cut)

    @property
    def shows_no_queue(self) -> bool:
        return self.share.value + self.share.error < NO_QUEUE


@dataclass(slots=True)
class Dip:
    """It ends on time, so that processes stay in step, and is judged once its calls have ended."""

    steady_slots: float  # that it goes back to
    high: int  # as many of those as were in use
    low: int
    timed_until: float
    ends_at: float = math.inf  # known once enough calls have begun
    is_over: bool = False

    @property
    def slots(self) -> float:
        return self.steady_slots if self.is_over else self.low

    @property
    def reason(self) -> str:
        return "the dip is over" if self.is_over else "dipping, to see how much calls queue"

    def step(self, known: Knowledge, demand: Demand) -> Cohort | None:
        """The calls that were timed, once they have settled."""
        if self.ends_at == math.inf:
            if (first := known.timeline.next(FEWEST_TIMED, known.call_time)) is None:
                return None
            self.ends_at = max(self.timed_until, first.last_began) + LINGER * known.call_time
        self.is_over = demand.now >= self.ends_at
        return known.next_under_limit(FEWEST_TIMED, self.timed_until) if self.is_over else None

    def still_queued(self, before: Cohort, during: Cohort, baseline: Cohort) -> bool:
        """Whether the knee is surely below even the dip."""
        fall = self.fall(before, during)
        slow = during.delay_over(baseline).low > SAME
        return slow and fall is not None and fall.share.low > STILL_QUEUED

    def fall(self, before: Cohort | None, during: Cohort) -> Fall | None:
        """None if the two cannot be compared."""
        if before is None or before.timed_out or self.high <= self.low:
            return None
        return Fall(before.delay_over(during).as_log_ratio(), math.log(self.high / self.low))
