"""When to dip. Processes that never talk must do it together, so they go by the wall clock."""

from __future__ import annotations

import math

# Seconds by which wall clocks may differ. More makes dips of quick calls longer, and so rarer.
SKEW = 0.1
# Hold times that a dip lasts. Fewer measures too few calls; more idles the dependency.
DIP_HOLDS = 2.5
# The least time between dips, in dips: with the baseline in dispute, usually, and once it is
# trusted. Less costs goodput; more leaves a wrong baseline standing.
HURRIED, USUAL, RELAXED = 3, 6.4, 20


def dip_length(hold: float) -> float:
    return DIP_HOLDS * hold + 2 * SKEW


def period(hold: float, pace: float) -> float:
    """A power of two, so that a process that dips less often still dips with the others."""
    return 2.0 ** math.ceil(math.log2(pace * dip_length(hold)))


def lateness(earlier: float, wall: float, hold: float, pace: float) -> float | None:
    """Seconds since a dip began, if one did after `earlier` and it is not too late to join."""
    late = wall % period(hold, pace)
    return late if wall - late > earlier and late < dip_length(hold) / 2 else None
