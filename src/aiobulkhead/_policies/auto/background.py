"""Whether load causes the overloads, or they are a background that no limit would reduce.

A trial at a lower ceiling is the first test. In a fleet it can mislead, since the others take up
the slack. So a background is believed only while its share holds still, as one that load causes
does not once the ceiling is lifted or the others give way.
"""

from __future__ import annotations

import math

# A share of overloads above this is never a background. More would learn to ignore a real limit.
MOST_STRAY = 0.35
# A trial lasts for as many calls as would bring this many overloads, and each that comes adds this
# many. Fewer is quicker, and more often blames load for a background.
EXPECTED, EXTENSION = 5, 2
# Overloads in a trial that show a background. Fewer takes a real limit for one.
TELLING = 3
# The changes in a background's share that are watched for, as factors.
FALL, RISE = 1 / 3, 2
# The evidence for a change that is needed, as a log-likelihood ratio, beyond the logarithm of the
# overloads seen. Less drops a true background by chance; more lets a fleet waste calls.
CHANGE = 4.9
# Overloads after which a background's share is known well. Fewer judges it on chance.
KNOWN = 40


class Count:
    __slots__ = ("calls", "overloads")

    def __init__(self, calls: int = 0, overloads: int = 0) -> None:
        self.calls, self.overloads = calls, overloads

    @property
    def share(self) -> float:
        return self.overloads / self.calls

    def succeeded(self, calls: int) -> None:
        self.calls += calls

    def overloaded(self) -> None:
        self.calls += 1
        self.overloads += 1


class Trial(Count):
    """A spell at a ceiling so low that overloads caused by load would stop."""

    __slots__ = ("_before", "_draining", "began", "restore")

    def __init__(self, began: float, before: Count, restore: float, level: float) -> None:
        super().__init__()
        self.began, self.restore, self._before = began, restore, before
        self._draining = restore - level  # older calls, which end before the level takes effect

    @property
    def _length(self) -> float:
        return EXPECTED / self._before.share + self._draining

    @property
    def over(self) -> bool:
        if self.overloads > TELLING:
            return self.calls > self._length / 2
        return self.calls >= self._length * (1 + EXTENSION / EXPECTED * self.overloads)

    def verdict(self) -> Background | None:
        """None if load is the cause."""
        if self.overloads < TELLING or self.share >= MOST_STRAY:
            return None
        return Background(self._before.calls + self.calls, self._before.overloads + self.overloads)


class Background(Count):
    """Watches its own share for a change, with a cumulative sum for each direction."""

    __slots__ = ("_fall", "_rise")

    def __init__(self, calls: int, overloads: int) -> None:
        super().__init__(calls, overloads)
        self._fall = self._rise = 0.0

    @property
    def changed(self) -> bool:
        if self.overloads > KNOWN and self.share > MOST_STRAY:
            return True
        return max(self._fall, self._rise) > CHANGE + math.log(self.overloads)

    def succeeded(self, calls: int) -> None:
        share = min(MOST_STRAY, self.share)
        self._fall += calls * math.log((1 - FALL * share) / (1 - share))
        self._rise = max(0.0, self._rise + calls * math.log((1 - RISE * share) / (1 - share)))
        super().succeeded(calls)

    def overloaded(self) -> None:
        self._fall = max(0.0, self._fall + math.log(FALL))
        self._rise += math.log(RISE)
        super().overloaded()
