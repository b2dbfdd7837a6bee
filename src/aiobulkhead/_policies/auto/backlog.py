"""Steering a backlog, which is after throughput. Each dip shows what its last slots add to that.

No baseline is needed, so the limit stays put when the dependency only becomes slower, and finds the
best batch size of a server at which more calls are each slower and yet get more done.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .estimates import Cohort, Effect, Estimate
from .knowledge import Knowledge

# The limit settles where 10% more slots add this part of 10% to throughput. Less queues at a
# time-shared server; more starves a batching one.
ELASTICITY = 0.24
# A dip takes away the delay that is allowed, plus NOISE times the spread of latencies, up to
# MOST_NOISE. Less is lost in that spread; more leaves a longer queue.
NOISE, MOST_NOISE = 0.4, 0.25
# Or it takes away this part of the delay that shows. Less is slow to come down from a long queue.
SUSPECT = 0.7
DEEPEST, SHALLOWEST = 0.5, 0.82  # parts of the limit; deeper idles it, shallower shows too little
GAIN = 1.4  # of the miss in one dip; less is slow to reach a batch size, more oscillates
HALF_WEIGHT = 0.2  # a dip with this error counts half; more follows noise, less is slow in a fleet
MOST_DOWN, MOST_UP = 0.75, 1.27  # factors, in one step; wider follows a change that came mid-dip
ON_TARGET = 0.07  # a miss that is surely less lets dips grow rarer; more is slow to correct one
# Latency has jumped once calls are e^JUMP_EVIDENCE times likelier to be JUMP_SIZE slower, as a
# logarithm, than unchanged. Less retests by chance; more idles behind a longer route.
JUMP_SIZE, JUMP_EVIDENCE = 0.34, 9
WANDER = 0.1  # an error that no count of calls removes; less takes a drift for a jump


def aim(slots: float, known: Knowledge) -> float:
    """The delay that a dip should take away."""
    return known.allowance(slots) + min(MOST_NOISE, NOISE * known.baseline.spread)


def dip_depth(slots: float, recent: Cohort | None, known: Knowledge) -> float:
    """The part of the limit at which the delay should be gone, if the limit is about right."""
    delay = recent.delay_over(known.baseline).value if recent else 0.0
    to_remove = max(aim(slots, known), SUSPECT * delay)
    return max(DEEPEST, min(SHALLOWEST, math.pow(1 + to_remove, -1 / (1 - ELASTICITY))))


def miss(dip: Effect, aim: float) -> Estimate:
    """Above 0 if latency fell by less than it should have, so that more slots would pay."""
    expected = min((1 - ELASTICITY) * dip.slots, math.log1p(aim))
    return Estimate(expected - dip.latency.value, dip.latency.error)


def correction(miss: Estimate) -> float:
    """The factor by which to move the limit after a dip."""
    weight = 1 / (1 + (miss.error / HALF_WEIGHT) ** 2)
    return max(MOST_DOWN, min(MOST_UP, math.exp(GAIN * weight * miss.value)))


def is_on_target(miss: Estimate) -> bool:
    return abs(miss.value) + miss.error < ON_TARGET


@dataclass(slots=True)
class JumpDetector:
    """A CUSUM test for a sudden rise in latency at one limit."""

    before: Cohort | None = None  # the calls to compare with
    evidence: float = 0.0

    def sees_jump(self, cohort: Cohort) -> bool:
        if self.before is None:
            return False
        rise = cohort.delay_over(self.before).as_log_ratio()
        score = JUMP_SIZE * (rise.value - JUMP_SIZE / 2) / (rise.error**2 + WANDER**2)
        self.evidence = max(0.0, self.evidence + score)
        if self.evidence <= JUMP_EVIDENCE:
            return False
        self.evidence = 0.0
        return True
