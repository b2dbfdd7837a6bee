"""The ceiling that 429s and timeouts set, unless they turn out to have nothing to do with load."""

from __future__ import annotations

import math

# Overloads beyond the accepted share that bring the ceiling in. Fewer lets chance do it.
TRIGGER = 6
# Successes in a row, plus this many for each slot, after which slots come back twice as fast.
# Fewer overshoots a quota; more is slow to use capacity that has returned.
RUN, RUN_PER_SLOT = 80, 3
# Overloads in a row that mean an outage, after which the ceiling doubles back up.
OUTAGE = 10
# Calls over which the recent share of overloads is taken.
RECENT = 30
# A share of overloads above this is never a background. More would learn to ignore a real limit.
MOST_STRAY = 0.35
# A stage of the descent ends at this part of its first ceiling, and this many overloads. Longer
# stages refuse more calls before a background is known; shorter ones imagine it.
STAGE_DEPTH, STAGE_OVERLOADS = 0.85, 4
# Overloads are rarer if their share falls to this part of the last stage's.
RARER = 0.4
# The accepted share is this many times the background, which few overloads have measured.
MARGIN = 1.8


class _Stage:
    __slots__ = ("calls", "earlier", "overloads", "top")

    def __init__(self, top: float, earlier: float = math.inf) -> None:
        self.top, self.earlier = top, earlier  # the ceiling at its start; the last stage's share
        self.calls = self.overloads = 0


class Pushback:
    """Each overload takes a slot and each success gives a little back, so their ratio settles."""

    __slots__ = ("_debt", "_rate", "_recent", "_run", "_stage", "_streak", "background", "ceiling")

    def __init__(self, rate: float) -> None:
        self.ceiling = math.inf
        self.background = 0.0  # the share of overloads that a lower limit does not reduce
        self._rate = rate
        self._debt = self._recent = 0.0
        self._run = self._streak = 0  # successes since an overload; overloads in the last run
        self._stage = _Stage(0)

    def succeeded(self, calls: int, limit: float) -> None:
        """`limit` is what latency allows: a ceiling well above it has no more to say."""
        share = min(0.6, self._rate + MARGIN * self.background)
        refund = share / (1 - share)
        self._debt = max(0.0, self._debt - refund * calls)
        self._recent *= (1 - 1 / RECENT) ** calls
        self._run += calls
        if self.ceiling == math.inf:
            self.background *= 1 - min(1.0, self._run * self.background / 1000) * min(1, calls)
            return
        haste = 1 + (self._run / (RUN + RUN_PER_SLOT * self.ceiling)) ** 2
        self.ceiling += calls * (1 if self._streak >= OUTAGE else min(1, refund * haste))
        self._stage.calls += calls
        if self.ceiling > limit + TRIGGER:
            self.ceiling = math.inf
        elif self.ceiling * STAGE_DEPTH > self._stage.top + 1:
            self._stage = _Stage(self.ceiling)

    def overloaded(self, slow: bool, in_flight: int, floor: int) -> None:
        self._recent += (1 - self._recent) / RECENT
        # Had a queue caused a few timeouts, the other calls would be slow, and latency would tell.
        if slow and self._recent < MOST_STRAY:
            return
        self._streak, self._run = 1 if self._run else self._streak + 1, 0
        if self.ceiling < math.inf:
            self.ceiling = max(floor, self.ceiling - 1)
            self._descend(floor)
            return
        self._debt += 1
        if self._debt > TRIGGER * (1 + 10 * self.background):
            self.ceiling, self.background, self._debt = max(floor, in_flight), 0.0, 0.0
            self._stage = _Stage(self.ceiling)

    def _descend(self, floor: int) -> None:
        """Two stages down with overloads no rarer: load is not their cause."""
        stage = self._stage
        stage.calls, stage.overloads = stage.calls + 1, stage.overloads + 1
        if stage.overloads < STAGE_OVERLOADS or self.ceiling > max(floor, STAGE_DEPTH * stage.top):
            return
        share = stage.overloads / stage.calls
        self._stage = _Stage(self.ceiling, share)
        if stage.earlier * RARER < share < MOST_STRAY and stage.earlier < MOST_STRAY:
            self.ceiling, self.background = math.inf, (share + stage.earlier) / 2
