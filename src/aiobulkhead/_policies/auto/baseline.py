"""What calls take when nothing is queued, and how far from it they are now."""

from __future__ import annotations

import math

from .tally import Tally

# Calls that the baseline remembers, or dips if that is more. More is steadier, and slower to drift.
MEMORY, MEMORY_DIPS = 1500, 6
YOUNG = 150
# Calls over which the spread is averaged. Fewer makes every threshold jitter.
SPREAD_MEMORY = 200
# Standard errors beyond which a difference is no accident. Fewer chases noise.
SIGNIFICANT = 3.0
# A smaller difference than this is never news, however many calls show it.
NEGLIGIBLE = 0.03
# A queue moves the logarithm of quick calls most, so spread magnifies it by about this much for
# each unit of variance. More lets a time-shared dependency queue; less leaves a small one idle.
MAGNIFICATION = 0.65


class Baseline:
    __slots__ = ("_spread_calls", "disputed", "measured", "tally", "variance")

    def __init__(self, first: Tally) -> None:
        self.tally, self.measured = first, False
        self.variance, self._spread_calls = first.variance, first.calls
        self.disputed: Tally | None = None  # a higher reading, which awaits a second opinion

    @property
    def _gain(self) -> float:
        return 1 + MAGNIFICATION * self.variance

    def excess(self, tally: Tally, over: Tally | None = None) -> float:
        """About the logarithm of the ratio of mean latencies, to the baseline unless `over`."""
        return tally.over(over or self.tally) / self._gain

    def error(self, tally: Tally, over: Tally | None = None) -> float:
        """The standard error of `excess`."""
        variance = max(self.variance, tally.variance)
        return math.sqrt(variance / tally.calls + variance / (over or self.tally).calls) / self._gain

    def differs(self, tally: Tally, over: Tally | None = None) -> bool:
        return abs(self.excess(tally, over)) > SIGNIFICANT * self.error(tally, over) + NEGLIGIBLE

    def observe(self, tally: Tally) -> None:
        """Learn from calls that showed no queue. They never raise an established baseline."""
        self._learn_spread(tally)
        if self.differs(tally):
            if self.excess(tally) < 0:
                self.tally, self.disputed = tally, None
        elif self.tally.calls < YOUNG:
            self.tally = self.tally.merged(tally)

    def measure(self, dip: Tally, may_rise: bool) -> bool:
        """Learn from calls made at a lower limit. True if they bear the baseline out."""
        self._learn_spread(dip)
        disputed, self.disputed = self.disputed, None
        if not self.differs(dip):
            memory = min(MEMORY, MEMORY_DIPS * dip.calls) if self.measured else dip.calls / 2
            self.tally, self.measured = self.tally.merged(dip, memory), True
            return True
        if self.excess(dip) < 0:
            self.tally = dip
        elif may_rise and disputed and not self.differs(dip, disputed):
            self.tally = disputed.merged(dip)
        else:
            self.disputed = dip
        return False

    def _learn_spread(self, tally: Tally) -> None:
        self._spread_calls = min(self._spread_calls, SPREAD_MEMORY) + tally.calls
        self.variance += (tally.variance - self.variance) * tally.calls / self._spread_calls
