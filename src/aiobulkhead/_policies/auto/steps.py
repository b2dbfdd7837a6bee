"""Tells a queue from calls that have merely become slower, without refusing any.

Slower calls raise latency once, and then it levels off. A queue raises it again and again, since
each call waits behind more than the last. So each clear rise is a step, and one step is no news.
"""

from __future__ import annotations

from .timing import MEMORY, Cohort

STEP = 0.05  # a step is this many holds, plus the tolerance, above the last
CLEAR = 1.5  # standard errors by which it must clear that; more is late to see a queue
# Holds after which a step has levelled off. Fewer overlooks a mild overload; more takes a slow
# drift for one.
LEVELLED = 8
MOST_STEPS = 6  # so many call for an experiment, however slowly they were climbed


class StepDetector:
    __slots__ = ("_fresh", "_step", "levels")

    def __init__(self, baseline: Cohort, tolerance: float) -> None:
        self.levels, self._step, self._fresh = [baseline], STEP + tolerance, False

    def note(self, cohort: Cohort, hold: float) -> None:
        levels, fresh, self._fresh = self.levels, self._fresh, False
        while levels[1:] and cohort.over(levels[-2]).seconds < self._step * levels[-2].hold / 2:
            levels.pop()
            fresh = False
        top = levels[-1]
        shift, clears = cohort.over(top), self._clears(cohort)
        if fresh or clears:
            cohort.hold = max(cohort.hold, top.hold + shift.seconds)
        if fresh:  # it may straddle a step, whose rest would pass for another
            levels[-1] = cohort
        elif clears:
            levels.append(cohort)
            self._fresh = len(levels) == 2
        elif shift.most < 0:
            top.latencies, top.hold = cohort.latencies, max(cohort.hold, hold)
        elif shift.least <= 0:
            top.hold = max(cohort.hold, hold - max(0.0, shift.seconds))
            if len(top.latencies) < MEMORY:  # and no further, or it would get used to a queue
                top.add(cohort)

    def climb(self, pending: Cohort | None, eager: bool) -> tuple[Cohort, Cohort] | None:
        """A rise that looks like a queue, and where it has got to. If `eager`, any rise does."""
        levels = self.levels
        if pending and not self._fresh and self._clears(pending):
            levels = [*levels, pending]
        if levels[2:] and levels[-1].first - levels[-2].first < LEVELLED * levels[-2].hold:
            return levels[-2], levels[-1]
        return (levels[1], levels[-1]) if len(levels) > (1 if eager else MOST_STEPS) else None

    def _clears(self, cohort: Cohort) -> bool:
        shift = cohort.over(self.levels[-1])
        return shift.seconds - CLEAR * shift.error > self._step * self.levels[-1].hold
