"""What the states share: the calls of this round and the last few, and the limit asked for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..protocol import Load
from . import schedule
from .baseline import Baseline
from .tally import Cohort, Tally

# The fewest calls in a round, and how many more for each unit of variance. Fewer is noisier.
ROUND_CALLS, ROUND_CALLS_PER_VARIANCE = 12, 6
# The shortest round, in seconds. Less would judge a single turn of the event loop.
ROUND_SECONDS = 0.003
# Rounds that `recent` remembers besides the last. More is slow to see a change.
RECENT_ROUNDS = 2
# Calls over which the mean hold time is taken. Fewer has processes disagree on when to dip.
RHYTHM_CALLS = 150
# Load is standing while calls in flight average this part of their peak. Less cuts into bursts
# that the dependency has time to work off; more lets uneven overload pass for bursts.
STANDING = 0.25
# The weight that each round leaves to earlier ones in that average, and the most hold times that a
# lull counts for. Less forgets the lull before a burst; more is slow to see overload after one.
STANDING_MEMORY, LONGEST_LULL = 0.8, 20
# The allowance, in tolerances, is FLAT + SMALL / sqrt(limit). A small limit needs more, to keep
# the dependency busy. That is also all that evens out a fleet: less SMALL is less fair.
FLAT, SMALL = 0.1, 2.7


@dataclass(frozen=True)
class Round:
    """The calls that ended in about one hold time."""

    tally: Tally
    busy: float  # calls in flight, on average
    peak: int
    blocked: bool  # a caller was turned away, or made to wait


class Gauges:
    __slots__ = (
        "_area", "_blocked", "_opened", "_peak", "_rhythm", "_room", "_ticked", "_used",
        "baseline", "ceiling", "cohorts", "last_wall", "proven", "reason", "recent", "routine",
        "tally", "target", "tolerance",
    )  # fmt: skip
    baseline: Baseline  # set when warming ends

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.target, self.reason, self.routine = 0.0, "", True  # the limit that latency allows
        self.ceiling = math.inf  # the limit that overloads allow
        self.tally, self.recent, self._rhythm = Tally(), Tally(), Tally()
        self.cohorts: tuple[Cohort, ...] = ()  # those being timed
        self.proven = False  # latency has been seen to follow the limit
        self.last_wall = self._ticked = math.inf
        self._opened, self._peak, self._blocked = -math.inf, 0, False
        self._area = self._used = self._room = 0.0  # in slot-seconds

    def aim(self, target: float, reason: str, routine: bool = False) -> None:
        self.target, self.reason, self.routine = target, reason, routine

    def allowance(self, limit: float) -> float:
        """The excess to aim for at this limit."""
        return math.log1p(self.tolerance * (FLAT + SMALL / math.sqrt(limit)))

    @property
    def hold(self) -> float:
        """The mean hold time of late, queue and all, on which a fleet's processes agree."""
        return self._rhythm.merged(self.tally).hold if self._rhythm.calls else self.recent.hold

    @property
    def enough(self) -> float:
        return ROUND_CALLS + ROUND_CALLS_PER_VARIANCE * self.baseline.variance

    @property
    def standing(self) -> bool:
        """If not, calls come in bursts, and a lower limit would only lose some."""
        return self._used >= STANDING * self._room

    def dip_due(self, load: Load, pace: float) -> Cohort | None:
        return schedule.due(self.last_wall, load, self.hold, pace)

    def note(self, load: Load) -> None:
        self._area += load.in_flight * max(0.0, load.now - self._ticked)
        self._ticked, self._peak = load.now, max(self._peak, load.peak)
        self._blocked = self._blocked or load.blocked > 0 or load.waiting > 0

    def restart(self, now: float) -> None:
        self.tally, self._opened, self._peak, self._blocked = Tally(), now, 0, False
        self._area = 0.0

    def take_round(self, load: Load, holds: float = 1.0) -> Round | None:
        tally, seconds = self.tally, load.now - self._opened
        if tally.calls < self.enough:
            return None
        if seconds < max(ROUND_SECONDS, holds * self.baseline.tally.hold):
            return None
        last = Round(tally, self._area / seconds, self._peak, self._blocked)
        seconds = min(seconds, LONGEST_LULL * tally.hold)
        self._used = self._used * STANDING_MEMORY + last.busy * seconds
        self._room = self._room * STANDING_MEMORY + last.peak * seconds
        self.recent = self.recent.merged(tally, RECENT_ROUNDS * tally.calls)
        self._rhythm = self._rhythm.merged(tally, RHYTHM_CALLS)
        self.restart(load.now)
        return last
