"""The steady state: the dependency is full, and small steps keep a short queue in front of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from .demand import Demand
from .estimates import Cohort, Estimate
from .experiment import Verdict
from .knowledge import SAME, Knowledge
from .peers import dip_began

# Calls behind each step: one for each slot, within these bounds. Fewer are noisy; more are slow.
FEWEST_CALLS, MOST_CALLS = 8, 32
RECENT_CALLS = 48  # that an experiment is compared with; fewer are noisy, more are out of date
GAIN = 0.4  # the part of the error that one round corrects; more oscillates, less is slow
DRIFT = 0.75  # how far the limit may fall between dips; further, and a stale baseline starves it
IN_USE = 1.5  # a limit grows to this many times its peak; more is no limit when the load returns
PEAK_KEPT = 0.9  # the part of that peak which each look keeps; less forgets it between bursts
# The part by which each step lowers the baseline's call time. Less keeps one that a pile-up has
# spoilt; more is noisy.
TRACKING = 0.2
# A delay above JUMP, which is SUDDEN more than that of the calls before, calls for a dip at once.
# That is for a backlog only, since a newcomer to a fleet of services looks the same.
# Every process sees it together. Less has some dip alone; more waits with the limit far off.
JUMP, SUDDEN = 1.0, 0.5
# Call times for which a limit is not reached before it opens; fewer open between bursts.
UNUSED = 15
# A limit is neither cut nor dipped unless it was reached within so many call times. More refuses
# healthy calls after a false alarm; fewer leave a limit that is seldom reached too high.
BUSY = 2
# A dip goes to BELOW of the knee that the delay implies, and to between DEEP and SHALLOW of the
# limit. Deeper idles the dependency; shallower still queues, and lets the baseline creep up.
BELOW, DEEP, SHALLOW = 0.85, 0.55, 0.7
# After CALM_STEPS in a row with under CALM of the delay aimed at, the limit climbs by the factor
# CLIMB. Sooner or further overshoots the knee; later or less is slow to use capacity that returns.
CALM, CALM_STEPS, CLIMB = 0.5, 4, 1.5
FURTHER_CLIMB = 2  # and by this while it stays calm; more overshoots further, less is slow
# After each dip a backlog tries a climb, until this many in a row have not paid. Fewer give up on a
# batching server by chance; more queue at any other.
TRIALS = 2
FEWEST_SLOTS = 4  # below this, throughput is too noisy for a trial; fewer lets a fleet creep up
BURST = 0.25  # call times after a step up that are not timed; fewer take its own burst for a queue
# A climb pays if latency rose by less than this power of the rise in the limit. More queues at a
# time-shared server; less starves a batching one.
PAYS = 0.75
# If latency rose by less than this, the gain was other clients' loss. Less lets a fleet creep up.
OWN_RISE = 0.1
CLIMB_CALLS = 64  # that a climb times at most while it is in doubt; more queue for longer


class Move(Enum):
    DIP = auto()  # now, and not on the schedule
    CLIMB = auto()
    OPEN = auto()


@dataclass(slots=True)
class Steady:
    slots: float
    reason: str
    anchor: float  # the slots after the last dip
    peak: float  # the most calls in flight of late
    reached_at: float  # when a caller last found no slot
    wall: float  # at the last look
    trust: int = 0  # dips in a row that bore the baseline out
    trials: int = 0  # that are left
    calm: int = 0  # steps in a row with hardly any delay
    recent: Cohort | None = None
    doubt: Cohort | None = None  # the last dip's calls, if they were slower than the baseline

    @staticmethod
    def begin(slots: float, reason: str, demand: Demand, eager: bool = False) -> Steady:
        """If `eager`, one calm step is enough for a climb."""
        calm = CALM_STEPS - 1 if eager else 0
        return Steady(
            slots, reason, slots, slots, demand.now, demand.wall, trials=TRIALS, calm=calm
        )

    @property
    def busy_slots(self) -> float:
        return min(self.slots, self.peak)

    def dip_slots(self, baseline: Cohort) -> float:
        """As deep as it goes while the baseline is in doubt."""
        if not (self.trust and self.recent):
            return DEEP * self.busy_slots
        part = BELOW / (1 + max(0.0, self.recent.delay_over(baseline).value))
        return max(DEEP, min(SHALLOW, part)) * self.busy_slots

    def step(self, known: Knowledge, demand: Demand) -> Move | None:
        self.peak = max(PEAK_KEPT * self.peak, demand.peak - known.timeline.parked, 1)
        if demand.unmet:
            self.reached_at = demand.now
        while cohort := known.next_cohort(_step_calls(self.slots)):
            delay = cohort.delay_over(known.baseline)
            if (
                demand.waiting
                and delay.low > JUMP
                and (not self.recent or cohort.delay_over(self.recent).low > SUDDEN)
            ):
                self.recent = cohort
                return Move.DIP
            self._learn(cohort, delay, known)
            in_force = demand.limit - known.timeline.parked + 1 > self.slots  # no ceiling is lower
            self._steer(len(cohort.latencies), delay, known, demand)
            wanted = in_force and self.reached_at >= cohort.first_began
            if wanted and self.calm >= CALM_STEPS and self.slots < demand.max_limit:
                return Move.CLIMB
        return Move.OPEN if demand.now > self.reached_at + UNUSED * known.call_time else None

    def scheduled_dip(self, known: Knowledge, demand: Demand) -> float | None:
        """When the dip that is due began, if one is."""
        if demand.unmet:
            self.reached_at = demand.now
        last_look, self.wall = self.wall, demand.wall
        if demand.now > self.reached_at + BUSY * known.call_time:
            return None
        return dip_began(demand, last_look, known.call_time, self.trust)

    def end_dip(self, verdict: Verdict, calls: Cohort, known: Knowledge, demand: Demand) -> None:
        self.reason, self.wall = "the dip is over", demand.wall
        earlier, self.doubt = self.doubt, None
        if verdict is Verdict.NORMAL:
            self.trust, known.good_slots = self.trust + 1, self.slots
        else:
            self.trust, self.recent = 0, None
        if verdict is Verdict.DOUBTFUL and earlier is None:
            self.doubt = calls
        elif verdict is Verdict.DOUBTFUL and earlier:
            known.baseline = earlier if calls.delay_over(earlier).value > 0 else calls
        if verdict is Verdict.SLOWER or (verdict is Verdict.DOUBTFUL and earlier):
            # What looked like a queue was none, so undo the cuts that it caused.
            self.slots, self.calm = max(self.slots, known.good_slots), CALM_STEPS - 1
        self.anchor = self.slots

    def end_climb(self, slots: float, demand: Demand) -> None:
        self.slots = self.peak = slots
        self.reason, self.reached_at = "a higher limit only makes calls queue", demand.now
        self.calm, self.recent = 0, None

    def wants_trial(self, demand: Demand) -> bool:
        """Whether to try a climb after a dip. Other processes then try theirs at the same time."""
        return self.trials > 0 and demand.waiting and FEWEST_SLOTS <= self.slots < demand.max_limit

    def _learn(self, cohort: Cohort, delay: Estimate, known: Knowledge) -> None:
        baseline = known.baseline
        if delay.high < -SAME:
            known.baseline, self.trust, self.recent = cohort, 0, None
        else:
            unloaded = cohort.call_time / (1 + max(0.0, delay.value))
            baseline.call_time += TRACKING * min(0.0, unloaded - baseline.call_time)
        self.recent = self.recent.pooled_with(cohort, RECENT_CALLS) if self.recent else cohort

    def _steer(self, calls: int, delay: Estimate, known: Knowledge, demand: Demand) -> None:
        slots, allowed = self.slots, known.allowance(self.slots, delay.error, demand.waiting)
        self.calm = self.calm + 1 if delay.value < CALM * allowed else 0
        error = (1 + allowed) / (1 + max(delay.value, -allowed))
        factor = error ** (GAIN * min(1, calls / slots))
        if factor < 1 and demand.now > self.reached_at + BUSY * known.call_time:
            return
        if factor < 1:
            slots = max(DRIFT * self.anchor, min(slots, self.peak + 1) * factor)
        elif slots <= IN_USE * self.peak + 1:
            slots *= factor
        self.slots = max(demand.min_limit, min(demand.max_limit, slots))
        if slots <= DRIFT * self.anchor:
            self.trust = 0
        self.reason = f"latency is {1 + delay.value:.2f}x normal, aiming at {1 + allowed:.2f}x"


@dataclass(slots=True)
class Climb:
    """Large steps up from a steady limit, each timed before the next, until calls queue."""

    steady: Steady
    before: Cohort  # calls at the steady limit
    is_trial: bool = False  # if so, it accepts more latency for more throughput
    slots: float = 0.0
    calls: Cohort | None = None  # at this one
    reason = "there may be more capacity: trying a higher limit"

    def step_up(self, known: Knowledge, demand: Demand, factor: float = CLIMB) -> None:
        self.slots, self.calls = min(demand.max_limit, factor * self.steady.slots), None
        known.timeline.cursor = demand.now + BURST * known.baseline.call_time

    def step(self, known: Knowledge, demand: Demand) -> float | None:
        """The slots to go on with, once the climb is over."""
        if not (cohort := known.next_cohort(_step_calls(self.slots))):
            return None
        steady, in_force = self.steady, demand.limit - known.timeline.parked
        used = demand.unmet and in_force >= int(self.slots)
        self.slots = min(self.slots, max(steady.slots, in_force))  # max_step may have held it back
        calls = self.calls = self.calls.pooled_with(cohort) if self.calls else cohort
        delay = calls.delay_over(known.baseline)
        allowed = known.allowance(self.slots, delay.error, demand.waiting)
        if delay.value < CALM * allowed and used and self.slots < demand.max_limit:
            steady.slots, self.before = self.slots, calls
            self.step_up(known, demand, CLIMB if self.is_trial else FURTHER_CLIMB)
            return None
        if delay.value < allowed:
            return self.slots
        if used and self.is_trial:
            rise, most = calls.delay_over(self.before), (self.slots / steady.slots) ** PAYS - 1
            if OWN_RISE + rise.error < rise.value < most - rise.error:
                known.baseline = self.before  # slower than unloaded, but worth it
                steady.slots, steady.trials, self.before = self.slots, TRIALS, calls
                self.step_up(known, demand)
                return None
            if rise.value < most and len(calls.latencies) < CLIMB_CALLS:
                return None
            steady.trials -= 1
        return max(steady.slots, self.slots * (1 + allowed) / (1 + delay.value))


def _step_calls(slots: float) -> float:
    return max(FEWEST_CALLS, min(MOST_CALLS, slots))
