"""When to dip. Processes that never talk must dip together to empty the queue, so by the clock."""

from __future__ import annotations

import math

from .demand import Demand
from .estimates import Cohort

SKEW = 0.03  # seconds by which wall clocks may differ; more lengthens every dip
DIP_CALL_TIMES = 2.7  # for which a dip's calls are timed; fewer are noisy, more idle the dependency
# The fewest call times between dips, by how many in a row have changed nothing. Fewer idle the
# dependency; more are slow to notice that it has changed.
PACES = (10, 10, 20, 60)
# Standard errors of evidence that others are dipping, which takes at least two of their dips. Fewer
# limit a healthy dependency whose latency wanders; more leave a newcomer with an unfair share.
CONVINCING = 5
WANDER = 0.02  # by which latency is taken to wander until it has been seen to; less joins by chance


def period(call_time: float, trust: int = 0) -> float:
    """A power of two, so that a process that dips less often still dips with the others."""
    pace = PACES[min(trust, len(PACES) - 1)]
    return 2.0 ** math.ceil(math.log2(pace * (call_time + SKEW)))


def dip_began(demand: Demand, last_wall: float, call_time: float, trust: int) -> float | None:
    """When every process had begun the dip that has come due since `last_wall`, if one has."""
    late = demand.wall % period(call_time, trust)
    if demand.wall - late <= last_wall or late > call_time + SKEW:
        return None
    return demand.now - late + SKEW


class PeerDetector:
    """Sees latency fall on schedule, which means that others have filled the dependency."""

    __slots__ = ("_dipping", "_evidence", "_rises", "_spells", "_wander")

    def __init__(self) -> None:
        self._evidence, self._dipping = 0.0, False
        self._wander, self._rises = WANDER**2, 1  # a variance, and the samples behind it
        self._spells: list[Cohort] = []  # the last two: one in a dip and one between dips

    def sees_dip(self, cohort: Cohort, demand: Demand, call_time: float) -> Cohort | None:
        """Give it each cohort in turn. Returns the calls made in the last dip, once it is sure."""
        if (dipping := _in_dip(cohort, demand, call_time)) is None:
            return None
        spells = self._spells
        if spells and cohort.first_began - spells[-1].first_began > period(call_time):
            self._evidence, spells[:] = 0.0, []
        if spells and dipping == self._dipping:
            spells[-1] = spells[-1].pooled_with(cohort)
            return None
        if len(spells) == 2:
            rest, dip = spells if self._dipping else reversed(spells)
            if self._is_convinced(rest, dip):
                return dip
        self._dipping, spells[:] = dipping, [*spells[-1:], cohort]
        return None

    def _is_convinced(self, rest: Cohort, dip: Cohort) -> bool:
        fall = rest.delay_over(dip)
        if fall.value < 0:  # no dip raises latency, so this shows what chance can do
            self._rises += 1
            self._wander += (fall.value**2 - self._wander) / self._rises
        score = fall.value / max(fall.error, math.sqrt(self._wander)) - 1
        self._evidence = max(0.0, self._evidence + min(CONVINCING / 2, score))
        # The bar rises with every look, or chance would clear it in the end.
        return self._evidence > CONVINCING + 2 * math.log(self._rises)


def _in_dip(cohort: Cohort, demand: Demand, call_time: float) -> bool | None:
    """Whether the calls began during a scheduled dip. None if they began near an edge of one."""
    began = (cohort.first_began + cohort.last_began) / 2 + demand.wall - demand.now
    late = began % period(call_time)
    edge, end = SKEW + call_time / 2, SKEW + DIP_CALL_TIMES * call_time
    spread_out = cohort.last_began - cohort.first_began > call_time + SKEW
    return None if spread_out or late < edge or end < late < end + edge else late <= end
