"""What calls take when nothing is queued, and how far from it they are now."""

from __future__ import annotations

import math

from .tally import Tally

# Calls that a first baseline takes in from normal traffic. More would absorb a slowly rising queue.
FIRST_CALLS = 150
# Dips that the baseline remembers, and the bounds on that in calls. More is steadier, and slower to
# drift.
MEMORY_DIPS, LEAST_MEMORY, MOST_MEMORY = 6, 30, 1500
# Calls over which the spread is averaged. Fewer makes every threshold jitter.
SPREAD_MEMORY = 200
# Standard errors beyond which a difference is no accident. Fewer chases noise.
SIGNIFICANT = 3.0
# A smaller difference than this is never news, however many calls show it.
NEGLIGIBLE = 0.03
# How far the model's quick and slow call lie from the middle, in standard deviations. More lets a
# time-shared dependency queue; less leaves one with a cache idle.
MODEL_SPREAD = 0.8
# The most that the mean may be of the model's mean. More lets one outlier excuse a queue.
MOST_SKEW = 3.0


class Baseline:
    __slots__ = ("_measured", "_spread_calls", "disputed", "tally", "variance")

    def __init__(self, first: Tally) -> None:
        self.tally = first
        self.variance, self._spread_calls = first.variance, first.calls
        self.disputed: Tally | None = None  # a higher reading, which awaits a second opinion
        self._measured = False  # by an experiment, and not merely assumed

    def excess(self, tally: Tally, errors: float = 0.0) -> float:
        """The logarithm of mean latency over the baseline's, give or take standard `errors`."""
        return self.queueing(tally.over(self.tally) + errors * self.error(tally, self.tally))

    def queueing(self, shift: float) -> float:
        """The excess that a queue has caused, if it has shifted the mean logarithm by `shift`.

        A wait moves a quick call's logarithm far more than a slow one's. So this takes calls to be
        of just two kinds, quick and slow, and solves for the wait.
        """
        spread, tally = MODEL_SPREAD * math.sqrt(self.variance), self.tally
        middle = math.cosh(spread)
        wait = math.hypot(math.sinh(spread), math.exp(shift)) - middle
        mean = tally.hold / math.exp(tally.logs / tally.calls)
        return math.log1p(wait / max(middle * 1.000001, min(MOST_SKEW * middle, mean)))

    @property
    def uncertainty(self) -> float:
        """The excess that one standard error in the baseline itself amounts to."""
        return self.queueing(math.sqrt(self.variance / self.tally.calls))

    def error(self, one: Tally, other: Tally) -> float:
        return one.error(other, self.variance)

    def differs(self, tally: Tally, other: Tally | None = None) -> bool:
        other = other or self.tally
        return abs(tally.over(other)) > SIGNIFICANT * self.error(tally, other) + NEGLIGIBLE

    def confirmed_by(self, tally: Tally) -> bool:
        return self._measured and not self.differs(tally)

    def exceeded_by(self, tally: Tally) -> bool:
        return self.differs(tally) and tally.over(self.tally) > 0

    def observe(self, tally: Tally) -> None:
        """Learn from calls that showed no queue. They never raise an established baseline."""
        self._learn_spread(tally)
        if self.differs(tally):
            if tally.over(self.tally) < 0:
                self.reset(tally)
        elif self.tally.calls < FIRST_CALLS:
            self.tally = self.tally.merged(tally)

    def measure(self, dip: Tally, may_rise: bool, dips: int = 1) -> bool:
        """Learn from calls made at a lower limit. True if they bear the baseline out.

        `dips` have done so in a row. A rise needs two readings that agree, since one may have timed
        the queue of a process that was not dipping.
        """
        self._learn_spread(dip)
        disputed, self.disputed = self.disputed, None
        if not self.differs(dip):
            memory = dip.calls / 2
            if self._measured:
                memory = min(MEMORY_DIPS, max(1, dips)) * dip.calls
                memory = min(MOST_MEMORY, max(LEAST_MEMORY, memory))
            self.tally, self._measured = self.tally.merged(dip, memory), True
            return True
        if dip.over(self.tally) < 0:
            self.tally = dip
        elif may_rise and disputed and not self.differs(dip, disputed):
            self.tally = disputed.merged(dip)
        else:
            self.disputed = dip
        return False

    def reset(self, tally: Tally) -> None:
        self.tally, self.disputed, self._measured = tally, None, False

    def _learn_spread(self, tally: Tally) -> None:
        self._spread_calls = min(self._spread_calls, SPREAD_MEMORY) + tally.calls
        self.variance += (tally.variance - self.variance) * tally.calls / self._spread_calls
