"""When to probe the baseline. Processes that never talk must do it together, so by the clock."""

from __future__ import annotations

import math

from ..protocol import Load
from .timing import Cohort

SKEW = 0.1  # seconds by which wall clocks may differ
PROBE_HOLDS = 2  # hold times for which a probe's calls are timed
# The least time between probes, in probes, by how many in a row have borne the baseline out.
PACES = (3, 6, 6, 6, 20)
# Standard errors of evidence that others are probing, which takes at least two of their probes.
CONVINCING = 5
NOISE = 0.02  # holds by which latency is taken to wander, until it has been seen to


def period(hold: float, trust: int = 0) -> float:
    """A power of two, so that a process that probes less often still probes with the others."""
    pace = PACES[min(trust, len(PACES) - 1)]
    return 2.0 ** math.ceil(math.log2(pace * (PROBE_HOLDS * hold + 2 * SKEW)))


class PeerDetector:
    """Sees latency fall on schedule, which means that others have filled the dependency."""

    __slots__ = ("_evidence", "_noise", "_probing", "_seen", "_spells")

    def __init__(self) -> None:
        self._evidence, self._probing = 0.0, False
        self._noise, self._seen = NOISE**2, 1
        self._spells: list[Cohort] = []  # the last two: one in a probe and one between probes

    def sees_probe(self, cohort: Cohort, load: Load, hold: float) -> Cohort | None:
        """The calls made in the last probe, once it is sure."""
        late = ((cohort.first + cohort.last) / 2 + load.wall - load.now) % period(hold)
        edge, end = SKEW + hold / 2, SKEW + PROBE_HOLDS * hold
        if late < edge or end < late < end + edge or cohort.last - cohort.first > hold + SKEW:
            return None
        spells, probing = self._spells, late <= end
        if spells and cohort.first - spells[-1].first > period(hold):
            self._evidence, spells[:] = 0.0, []
        if spells[1:] and probing != self._probing:
            rest, probe = spells if self._probing else reversed(spells)
            fall = rest.over(probe)
            if fall.seconds < 0:  # no probe does that, so it shows what chance can do
                self._seen += 1
                self._noise += ((fall.seconds / hold) ** 2 - self._noise) / self._seen
            score = min(CONVINCING / 2, fall.seconds / max(fall.error, self._noise**0.5 * hold) - 1)
            self._evidence = max(0.0, self._evidence + score)
            # The bar rises with every look, or chance would clear it in the end.
            if self._evidence > CONVINCING + 2 * math.log(self._seen):
                self._evidence, spells[:] = 0.0, []
                return probe
        if not spells or probing != self._probing:
            self._probing, spells[:] = probing, [*spells[-1:], Cohort((), hold, cohort.first)]
        spells[-1].add(cohort)
        return None
