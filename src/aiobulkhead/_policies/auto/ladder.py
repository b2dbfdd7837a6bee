"""Tells a queue from calls that have merely become slower, without refusing any.

Slower calls raise latency once, and then it levels off. A queue raises it again and again, since
each call waits behind more than the last. So each clear rise is a rung, and one rung is no news.
"""

from __future__ import annotations

from .timing import MEMORY, Cohort

# A rung is higher than the last by the tolerance and this much, in hold times. Less takes uneven
# requests for a queue; more lets a queue grow longer first.
STEP = 0.05
# Hold times after which a rung has levelled off. Fewer overlooks a mild overload; more takes a slow
# drift for one.
LEVELLED = 8
Z = 1.5
MOST_RUNGS = 6  # so many call for an experiment, however slowly they were climbed


class Ladder:
    __slots__ = ("rungs", "step")

    def __init__(self, baseline: Cohort, tolerance: float) -> None:
        self.rungs, self.step = [baseline], STEP + tolerance

    def note(self, cohort: Cohort, hold: float) -> None:
        rungs = self.rungs
        while rungs[1:] and cohort.over(rungs[-2]).seconds < self.step * rungs[-2].hold / 2:
            rungs.pop()
        top = rungs[-1]
        shift = cohort.over(top)
        if shift.seconds - Z * shift.error > self.step * top.hold:
            # Its first calls may be from before a step, whose rest would pass for a second rung.
            later = cohort.latencies[len(cohort.latencies) // 2 :]
            rungs.append(Cohort(later, max(cohort.hold, top.hold + shift.seconds), cohort.first))
        elif shift.most < 0:
            top.latencies, top.hold = cohort.latencies, max(cohort.hold, hold)
        elif shift.least <= 0:
            top.hold = max(cohort.hold, hold - max(0.0, shift.seconds))
            if len(top.latencies) < MEMORY:  # and no further, or it would get used to a queue
                top.add(cohort)

    def climb(self, pending: Cohort | None, eager: bool) -> tuple[Cohort, Cohort] | None:
        """A rise that looks like a queue, and where it has got to. If `eager`, any rise does."""
        rungs = self.rungs
        if (
            pending
            and (s := pending.over(rungs[-1])).seconds - Z * s.error > self.step * rungs[-1].hold
        ):
            rungs = [*rungs, pending]
        if rungs[2:] and rungs[-1].first - rungs[-2].first < LEVELLED * rungs[-2].hold:
            return rungs[-2], rungs[-1]
        return (rungs[1], rungs[-1]) if len(rungs) > (1 if eager else MOST_RUNGS) else None
