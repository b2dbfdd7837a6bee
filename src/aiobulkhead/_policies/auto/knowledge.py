"""What the latency law has learnt about a dependency, which outlasts any one of its states."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .estimates import Cohort, Usual
from .timing import Timeline

SAME = 0.15  # latencies nearer than this are the same; less chases noise, more gets used to a queue
# The delay aimed at is tolerance x (FLAT + STEEP / (slots + SMALL)). A small limit needs more to
# keep the dependency busy, and that also evens out a fleet. Less idles; more adds latency.
FLAT, STEEP, SMALL = 0.22, 10.0, 4
# Standard errors that are added to that, for callers who fail fast and for a backlog, which minds
# latency less. Fewer starve a dependency whose calls vary; more let a fleet's queue grow.
NOISE, BACKLOG_NOISE = 0.5, 0.8
MOST_NOISE = 0.15  # that they add; less starves a contended server, more queues at a small one


@dataclass(slots=True)
class Knowledge:
    tolerance: float
    timeline: Timeline
    baseline: Cohort  # calls that met no queue
    usual: Usual
    started_busy: bool = False  # the first cohort began within one call time
    good_slots: float = 0.0  # a limit that worked before the present trouble
    unloaded_slots: float = math.inf  # one at which calls were last seen to meet no queue

    @property
    def call_time(self) -> float:
        """Mean seconds for which a call holds its slot as things are, queue and all."""
        return self.timeline.call_time or self.baseline.call_time

    def next_cohort(self, size: float, until: float = -math.inf) -> Cohort | None:
        """The next calls, once they have settled."""
        cohort = self.timeline.next(size, self.baseline.call_time, until)
        if cohort is None or not cohort.settled:
            return None
        self.timeline.take(cohort)
        return cohort

    def allowance(self, slots: float, error: float = 0.0, backlog: bool = False) -> float:
        """The delay to aim at, given the `error` with which it is measured."""
        noise = BACKLOG_NOISE if backlog else NOISE
        return self.tolerance * (FLAT + STEEP / (slots + SMALL)) + min(MOST_NOISE, noise * error)
