"""When to dip. Processes that never talk must do it together, so they go by the wall clock."""

from __future__ import annotations

import math

from ..protocol import Load
from .tally import Cohort

# Seconds by which wall clocks may differ. More makes dips of quick calls longer, and so rarer.
SKEW = 0.1
# Hold times that a dip lasts. Fewer measures too few calls; more idles the dependency.
DIP_HOLDS = 2.5
# Hold times that a dip's first calls are left out for. Fewer times the queue as it drains.
SETTLE = 0.3
# The least time between dips, in dips: with the baseline in doubt, usually, and once it is
# trusted. Less costs goodput; more leaves a wrong baseline standing.
HURRIED, USUAL, RELAXED = 3.0, 6.4, 20.0


def dip_length(hold: float) -> float:
    return DIP_HOLDS * hold + 2 * SKEW


def period(hold: float, pace: float) -> float:
    """A power of two, so that a process that dips less often still dips with the others."""
    return 2.0 ** math.ceil(math.log2(pace * dip_length(hold)))


def due(last_wall: float, load: Load, hold: float, pace: float) -> Cohort | None:
    """The calls to time, if a dip has begun since `last_wall` and it is not too late to join."""
    late, length = load.wall % period(hold, pace), dip_length(hold)
    if load.wall - late <= last_wall or late >= length / 2:
        return None
    start = load.now - late
    return Cohort(max(load.now, start + SKEW + SETTLE * hold), start + length - SKEW)
