"""The search: lower the limit until calls stop queueing, and see how long they then take."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .demand import Demand
from .estimates import Cohort
from .knowledge import SAME, Knowledge, normal_margin
from .timing import COHORT

LEVEL_CALLS = 6  # that are timed at each level; fewer are noisy, more keep the limit down
STEP_DOWN = 0.5  # each level is this part of the last; more is slow, less idles the dependency
# Calls still queue if latency fell by this power of the cut in the limit: at 1, throughput was
# unchanged. Less goes needlessly deep on a batching server; more stops above the knee.
SATURATED = 0.7
# After a deep cut, they queue if the knee is within this factor; more goes too deep.
NEAR_KNEE = 1.4
# Two measurements agree within this factor. Less repeats them for long; more takes a pile-up that
# is still draining for the baseline.
AGREE = 1.5
# With no baseline to trust, one measurement will do if latency fell by CLEAR_FALL and the level has
# CLEAR_SLOTS. Less takes a fleet's draining queue for the baseline; more slows a small job.
CLEAR_FALL, CLEAR_SLOTS = 4, 3


class Verdict(Enum):
    NORMAL = auto()  # calls took as long as the baseline
    FASTER = auto()  # they met no queue, and took less
    SLOWER = auto()  # they met no queue, and took longer


class Level(NamedTuple):
    concurrency: float
    calls: Cohort


@dataclass(slots=True)
class Search:
    slots: float
    reason: str
    began: float  # only calls that began after this are timed
    concurrency: float  # before the search
    trusts_baseline: bool = True
    after_surge: bool = False
    throughput: float = math.inf  # successes a second, before it
    levels: list[Level] = field(default_factory=list)  # the first is from before the search

    @property
    def calls(self) -> Cohort:
        """The latest that were timed."""
        return self.levels[-1].calls

    @property
    def level_calls(self) -> Cohort:
        """The same, with the ones before them if those were timed at this level too."""
        before = self.levels[-2]
        return (
            before.calls.pooled_with(self.calls) if before.concurrency == self.slots else self.calls
        )

    @property
    def went_deeper(self) -> bool:
        return self.slots < self.levels[1].concurrency

    @property
    def latency_fell(self) -> bool:
        return 1 + self.levels[0].calls.delay_over(self.calls).value > AGREE

    @property
    def timed_out(self) -> bool:
        return any(level.calls.timed_out for level in self.levels)

    def knee(self, baseline: Cohort) -> float:
        """By Little's law, the calls in service at the level that got the most done."""
        return max(
            level.concurrency / (1 + max(0.0, level.calls.delay_over(baseline).value))
            for level in self.levels
        )

    def step(self, known: Knowledge, demand: Demand) -> Verdict | None:
        timeline = known.timeline
        timeline.cursor = max(timeline.cursor, self.began)
        if not (calls := known.next_cohort(max(LEVEL_CALLS, self.slots / 2))):
            return None
        if not self.levels:
            self.levels.append(
                Level(self.concurrency, timeline.before(self.began, COHORT) or calls)
            )
        self.levels.append(Level(self.slots, calls))
        return self._judge(known, demand)

    def _judge(self, known: Knowledge, demand: Demand) -> Verdict | None:
        """Returns None to time more calls, at this level or a lower one."""
        above, calls = self.levels[-2], self.calls
        if calls.timed_out:
            self._lower(known, demand, "calls time out")
            return None
        delay, fall = calls.delay_over(known.baseline), 1 + above.calls.delay_over(calls).value
        can_lower, cut = self.slots > demand.min_limit, above.concurrency / self.slots
        saturated = can_lower and cut > 1 and fall > cut / min(cut ** (1 - SATURATED), NEAR_KNEE)
        margin = normal_margin(delay)
        if self.trusts_baseline and -(SAME if saturated else margin) < delay.value < margin:
            return Verdict.NORMAL
        if saturated:
            self._lower(known, demand, "calls still queue")
            return None
        clear = self.slots >= CLEAR_SLOTS and fall > CLEAR_FALL
        if delay.value <= 0 and (self.trusts_baseline or clear):
            return Verdict.FASTER
        if 1 / AGREE < fall < AGREE and above.calls.call_time < 2 * calls.call_time:
            return Verdict.SLOWER if delay.value > 0 else Verdict.FASTER
        return None

    def _lower(self, known: Knowledge, demand: Demand, why: str) -> None:
        self.slots = max(demand.min_limit, round(STEP_DOWN * self.slots))
        self.reason, known.timeline.cursor = f"{why}: trying a lower limit", demand.now
