"""The steady state: the dependency is full, and the limit keeps a short queue in front of it.

Callers who fail fast are steered by each cohort's delay, and dips renew their baseline. A backlog's
limit moves only after a dip, by the rules in `backlog`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from . import peers
from .backlog import JumpDetector
from .demand import Demand
from .estimates import Cohort, Estimate
from .knowledge import SAME, Knowledge

# Calls behind each step: one for each slot, within these bounds. Fewer are noisy; more are slow.
FEWEST_CALLS, MOST_CALLS = 8, 32
RECENT_CALLS = 150  # that a dip is compared with; fewer are noisy, more are out of date
GAIN = 0.3  # the part of the error that one round corrects; more oscillates, less is slow
DRIFT = 0.66  # how far the limit may fall between dips; further, and a stale baseline starves it
SAG = 0.85  # a fall to this part brings the next dip forward; less is late to see a stale baseline
IN_USE = 1.5  # a limit grows to this many times its peak; more is no limit when the load returns
PEAK_KEPT = 0.9  # the part of that peak which each look keeps; less forgets it between bursts
# Call times for which a limit is not reached before it opens; fewer open between bursts.
UNUSED = 16
# A limit is neither cut nor dipped unless it was reached within so many call times. More refuses
# healthy calls after a false alarm; fewer leave a limit that is seldom reached too high.
BUSY = 2
# After CALM_STEPS in a row with under CALM of the delay allowed, the limit climbs. Sooner
# overshoots the knee; later is slow to use capacity that returns.
CALM, CALM_STEPS = 0.5, 4


class Move(Enum):
    CLIMB = auto()
    RETEST = auto()  # latency has jumped under a backlog
    OPEN = auto()


@dataclass(slots=True)
class Steady:
    slots: float
    reason: str
    anchor: float  # the slots after the last dip
    peak: float  # the most calls in flight of late
    reached_at: float  # when a caller last found no slot
    wall: float  # at the last look
    waited_at: float = -math.inf  # when callers last waited
    has_backlog: bool = False
    trust: int = 0  # dips in a row that changed nothing
    unexplained: Cohort | None = None  # slow calls of the last dips, which showed no queue
    calm: int = 0  # steps in a row with hardly any delay
    may_climb: bool = True  # a backlog's baseline shows room only if it is from the last dip
    recent: Cohort | None = None
    jumps: JumpDetector = field(default_factory=JumpDetector)

    @staticmethod
    def begin(
        slots: float, reason: str, known: Knowledge, demand: Demand, eager: bool = False
    ) -> Steady:
        """If `eager`, one calm step is enough for a climb."""
        known.good_slots, known.timeline.cursor = slots, demand.now
        calm = CALM_STEPS - 1 if eager else 0
        return Steady(slots, reason, slots, slots, demand.now, demand.wall, calm=calm)

    def note_demand(self, known: Knowledge, demand: Demand) -> None:
        """Call it at each look, in dips and climbs too."""
        self.peak = max(PEAK_KEPT * self.peak, demand.peak - known.timeline.parked, 1)
        if demand.unmet:
            self.reached_at = demand.now
        if demand.waiting:
            self.waited_at = demand.now
        self.has_backlog = demand.now < self.waited_at + BUSY * known.call_time

    def step(self, known: Knowledge, demand: Demand) -> Move | None:
        while cohort := known.next_under_limit(step_calls(self.slots)):
            if self.has_backlog and self.jumps.sees_jump(cohort):
                return Move.RETEST
            delay = cohort.delay_over(known.baseline)
            self._learn(cohort, delay, known)
            in_force = known.in_force(demand) + 1 > self.slots  # no ceiling is lower
            allowed = known.allowance(self.slots, 0.0 if self.has_backlog else delay.error)
            self.calm = self.calm + 1 if delay.value < CALM * allowed else 0
            if not self.has_backlog:
                self._steer(len(cohort.latencies), delay.value, allowed, known, demand)
            wanted = in_force and self.reached_at >= cohort.first_began and self.may_climb
            if wanted and self.calm >= CALM_STEPS and self.slots < demand.max_limit:
                return Move.CLIMB
        return Move.OPEN if demand.now > self.reached_at + UNUSED * known.call_time else None

    def dip_began(self, known: Knowledge, demand: Demand) -> float | None:
        """When the dip that is due began, if one is. Under a ceiling there is no queue to time."""
        last_look, self.wall = self.wall, demand.wall
        if demand.capped or not self._is_busy(known, demand):
            return None
        return peers.dip_began(demand, last_look, known.call_time, self.trust)

    def resume(self, reason: str, demand: Demand, may_climb: bool) -> None:
        """After an experiment."""
        self.reason, self.recent, self.wall, self.may_climb = reason, None, demand.wall, may_climb

    def _is_busy(self, known: Knowledge, demand: Demand) -> bool:
        return demand.now <= self.reached_at + BUSY * known.call_time

    def _learn(self, cohort: Cohort, delay: Estimate, known: Knowledge) -> None:
        if delay.high < -SAME:
            known.baseline, self.trust, self.recent = cohort, 0, None
            self.may_climb = not self.has_backlog
        self.recent = self.recent.pooled_with(cohort, RECENT_CALLS) if self.recent else cohort
        self.jumps.before = self.recent  # which it keeps through dips and climbs

    def _steer(
        self, calls: int, delay: float, allowed: float, known: Knowledge, demand: Demand
    ) -> None:
        slots, error = self.slots, (1 + allowed) / (1 + max(delay, -allowed))
        factor = error ** (GAIN * min(1, calls / slots))
        if factor < 1 and not self._is_busy(known, demand):
            return
        if factor < 1:
            slots = max(DRIFT * self.anchor, min(slots, self.peak + 1) * factor)
        elif slots <= IN_USE * self.peak + 1:
            slots *= factor
        self.slots = demand.bounded(slots)
        if slots <= SAG * self.anchor:
            self.trust = 0
        self.reason = f"latency is {1 + delay:.2f}x normal, aiming at {1 + allowed:.2f}x"


def step_calls(slots: float) -> float:
    return max(FEWEST_CALLS, min(MOST_CALLS, slots))
