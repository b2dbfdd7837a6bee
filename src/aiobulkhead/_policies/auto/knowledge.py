"""What the latency law has learnt about a dependency, which outlasts any one of its states."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .demand import Demand
from .estimates import Cohort, Estimate, Usual
from .timing import Timeline

SAME = 0.15  # latencies nearer than this are the same; less chases noise, more gets used to a queue
# Latency is normal within this many standard errors of SAME, but never beyond NORMAL_AT_MOST more.
# Less keeps changing the baseline; more takes a queue for normal.
NORMAL_ERRORS, NORMAL_AT_MOST = 1.5, 0.4
# Calls whose delay is below this plus half its error are pooled into the baseline. More lets the
# baseline creep up; less lets it creep down.
POOLED = 0.18
# The delay aimed at is tolerance x (FLAT + STEEP / (slots + SMALL)). A small limit needs more to
# keep the dependency busy, and that also evens out a fleet. Less idles; more adds latency.
FLAT, STEEP, SMALL = 0.22, 10.5, 4
# Standard errors that are added to that, up to MOST_NOISE. Less starves a dependency whose calls
# vary; more lets a fleet's queue grow.
NOISE, MOST_NOISE = 0.5, 0.22
# Under a limit, the call time may outgrow the latency of most calls by this factor. More lets a
# slow replica slow every decision; less shrinks it when calls vary widely.
SLACK = 1.08
LIMITED_CALLS = 45  # over which that call time is taken; fewer put a fleet's dips out of step


@dataclass(slots=True)
class Knowledge:
    tolerance: float
    timeline: Timeline
    baseline: Cohort  # calls that met no queue
    usual: Usual
    started_busy: bool = False  # the first cohort began within one call time
    good_slots: float = 0.0  # a limit that worked before the present trouble
    proven_slots: float = math.inf  # the last search found that more than these make calls queue
    limited_time: float = 0.0  # the call time at the present steady limit, if there is one

    @property
    def call_time(self) -> float:
        """Mean seconds for which a call holds its slot as things are, queue and all."""
        return self.limited_time or self.timeline.call_time or self.baseline.call_time

    def in_force(self, demand: Demand) -> int:
        """The slots of the limit in force, which also has the parked calls."""
        return demand.limit - self.timeline.parked

    def next_cohort(self, size: float, until: float = -math.inf) -> Cohort | None:
        """The next calls, once they have settled."""
        cohort = self.timeline.next(size, self.baseline.call_time, until)
        if cohort is None or not cohort.settled:
            return None
        self.timeline.take(cohort)
        return cohort

    def next_under_limit(self, size: float, until: float = -math.inf) -> Cohort | None:
        """The same in the steady state, where stragglers are kept out of the call time."""
        if (cohort := self.next_cohort(size, until)) is None or cohort.timed_out:
            return cohort
        ratio = 1 + cohort.delay_over(self.baseline).value
        cohort.call_time = min(cohort.call_time, SLACK * ratio * self.baseline.call_time)
        weight = min(1, len(cohort.latencies) / LIMITED_CALLS) if self.limited_time else 1
        self.limited_time += weight * (cohort.call_time - self.limited_time)
        return cohort

    def allowance(self, slots: float, error: float = 0.0) -> float:
        """The delay to aim at, given the `error` with which it is measured."""
        return self.tolerance * (FLAT + STEEP / (slots + SMALL)) + min(MOST_NOISE, NOISE * error)

    def bear_out(self, calls: Cohort, delay: Estimate) -> None:
        """Take in calls that met no queue, and took about as long as the baseline."""
        if delay.value < POOLED + delay.error / 2:
            self.baseline = self.baseline.pooled_with(calls)


def normal_margin(delay: Estimate) -> float:
    """How far from 0 this delay can be by chance."""
    return SAME + min(NORMAL_AT_MOST, NORMAL_ERRORS * delay.error)
