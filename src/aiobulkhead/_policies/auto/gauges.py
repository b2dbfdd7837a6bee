"""What the states share: the calls of this round and the last few, and the limit asked for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..protocol import Load
from .baseline import Baseline
from .tally import Cohort, Tally

# The fewest calls in a round, and how many more for each unit of variance. Fewer is noisier.
ROUND_CALLS, ROUND_CALLS_PER_VARIANCE = 12, 6
# The shortest round, in seconds. Less would judge a single pause of the event loop.
ROUND_SECONDS = 0.003
# Rounds that `recent` remembers besides the last.
RECENT_ROUNDS = 2
# Calls over which the rhythm is taken. Fewer has processes disagree on when to dip.
RHYTHM_CALLS = 150


@dataclass(frozen=True)
class Round:
    """The calls that ended in about one hold time."""

    tally: Tally
    seconds: float
    peak: int
    blocked: bool  # the limit that latency sets turned a caller away, or made one wait

    @property
    def throughput(self) -> float:
        return self.tally.calls / self.seconds


class Gauges:
    __slots__ = (
        "_blocked", "_opened", "_peak", "_rhythm", "baseline", "ceiling", "cohort", "last_wall", "proven",
        "reason", "recent", "routine", "tally", "target", "tolerance", "usual_peak",
    )  # fmt: skip
    baseline: Baseline  # set when warming ends

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.target, self.reason, self.routine = 0.0, "", True
        self.tally, self.recent, self._rhythm = Tally(), Tally(), Tally()
        self.cohort: Cohort | None = None
        self.proven = False  # latency has been seen to fall with the limit
        self.usual_peak = 0.0  # the most calls in flight that latency has been normal with
        self.last_wall = math.inf  # at the previous tick
        self._opened, self._peak, self._blocked = -math.inf, 0, False

    def aim(self, target: float, reason: str, routine: bool = False) -> None:
        self.target, self.reason, self.routine = target, reason, routine

    @property
    def hold(self) -> float:
        """The mean hold time of late, queue and all, on which a fleet's processes agree."""
        return self._rhythm.merged(self.tally).hold if self._rhythm.calls else self.baseline.tally.hold

    @property
    def enough(self) -> float:
        return ROUND_CALLS + ROUND_CALLS_PER_VARIANCE * self.baseline.variance

    def restart(self, now: float) -> None:
        self.tally, self._opened, self._peak, self._blocked = Tally(), now, 0, False

    def note(self, peak: int, blocked: bool) -> None:
        self._peak, self._blocked = max(self._peak, peak), self._blocked or blocked

    def take_round(self, load: Load, holds: float = 1.0) -> Round | None:
        tally, seconds = self.tally, load.now - self._opened
        if tally.calls < self.enough:
            return None
        if seconds < max(ROUND_SECONDS, holds * self.baseline.tally.hold):
            return None
        taken = Round(tally, seconds, self._peak, self._blocked)
        self.recent = self.recent.merged(tally, RECENT_ROUNDS * tally.calls)
        self._rhythm = self._rhythm.merged(tally, RHYTHM_CALLS)
        self.restart(load.now)
        return taken
