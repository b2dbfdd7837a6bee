"""Tells a queue from calls that have merely become slower, without refusing any.

Slower calls raise latency once, and then it levels off. A queue raises it again and again, since
each call waits behind more than the last. So each clear rise is a rung, and one rung is no news.
"""

from __future__ import annotations

from .timing import MEMORY, Cohort

STEP = 0.05  # a rung is this many holds, plus the tolerance, above the last
CLEAR = 1.5  # standard errors by which it must clear that; more is late to see a queue
# Holds after which a rung has levelled off. Fewer overlooks a mild overload; more takes a slow
# drift for one.
LEVELLED = 8
MOST_RUNGS = 6  # so many call for an experiment, however slowly they were climbed


class Ladder:
    __slots__ = ("_fresh", "_step", "rungs")

    def __init__(self, baseline: Cohort, tolerance: float) -> None:
        self.rungs, self._step, self._fresh = [baseline], STEP + tolerance, False

    def note(self, cohort: Cohort, hold: float) -> None:
        rungs, fresh, self._fresh = self.rungs, self._fresh, False
        while rungs[1:] and cohort.over(rungs[-2]).seconds < self._step * rungs[-2].hold / 2:
            rungs.pop()
            fresh = False
        top = rungs[-1]
        shift, clears = cohort.over(top), self._clears(cohort)
        if fresh or clears:
            cohort.hold = max(cohort.hold, top.hold + shift.seconds)
        if fresh:  # it may straddle a step, whose rest would pass for a second rung
            rungs[-1] = cohort
        elif clears:
            rungs.append(cohort)
            self._fresh = len(rungs) == 2
        elif shift.most < 0:
            top.latencies, top.hold = cohort.latencies, max(cohort.hold, hold)
        elif shift.least <= 0:
            top.hold = max(cohort.hold, hold - max(0.0, shift.seconds))
            if len(top.latencies) < MEMORY:  # and no further, or it would get used to a queue
                top.add(cohort)

    def climb(self, pending: Cohort | None, eager: bool) -> tuple[Cohort, Cohort] | None:
        """A rise that looks like a queue, and where it has got to. If `eager`, any rise does."""
        rungs = self.rungs
        if pending and not self._fresh and self._clears(pending):
            rungs = [*rungs, pending]
        if rungs[2:] and rungs[-1].first - rungs[-2].first < LEVELLED * rungs[-2].hold:
            return rungs[-2], rungs[-1]
        return (rungs[1], rungs[-1]) if len(rungs) > (1 if eager else MOST_RUNGS) else None

    def _clears(self, cohort: Cohort) -> bool:
        shift = cohort.over(self.rungs[-1])
        return shift.seconds - CLEAR * shift.error > self._step * self.rungs[-1].hold
