"""Large steps up from a steady limit, each timed before the next, until calls queue."""

from __future__ import annotations

from dataclasses import dataclass

from .demand import Demand
from .dip import Dip
from .estimates import Cohort, Effect, Level
from .experiment import Experiment, skip_burst
from .knowledge import SAME, Knowledge
from .search import FEWEST_TO_SEARCH, Search
from .steady import CALM, Steady, step_calls

STEP_UP = 1.45  # the factor of each step; more overshoots the knee, less is slow
RETEST_CALLS = 6  # at the least, at each limit; fewer are noisy, more are slow in a fleet
JUMP = 0.25  # a rise that is not surely more needs no retest; less has one process climb alone
LONGEST_STEP = 2  # of a retest; more floods a server that has lost workers, less is slow
# A step is kept if latency rose by less than the power FREE of it, with DOUBT standard errors to
# spare. Laxer takes other clients' share for room; stricter idles behind a longer route.
FREE, DOUBT = 0.25, 1.1


@dataclass(slots=True)
class Climb(Experiment):
    """Calls take no longer than the baseline, so there may be room for more."""

    steady: Steady

    @staticmethod
    def begin(steady: Steady, known: Knowledge, demand: Demand) -> Climb:
        slots = _step_up(steady, STEP_UP, known, demand)
        return Climb(slots, "there may be more capacity: trying a higher limit", steady)

    def step(self, known: Knowledge, demand: Demand) -> Steady | Experiment | None:
        steady = self.steady
        if dip := Dip.if_due(steady, known, demand):
            return dip
        if not (calls := known.next_under_limit(step_calls(self.slots))):
            return None
        has_room = _has_room(self.slots, known, demand)
        slots = min(self.slots, max(steady.slots, known.in_force(demand)))  # max_step may be lower
        delay = calls.delay_over(known.baseline)
        allowed = known.allowance(slots, delay.error)
        if delay.value < CALM * allowed and has_room:
            steady.slots = slots
            return Climb.begin(steady, known, demand)
        slots *= min(1, (1 + allowed) / (1 + delay.value))
        return _go_on_from(max(steady.slots, slots), steady, known, demand)


@dataclass(slots=True)
class Retest(Experiment):
    """A backlog's latency has jumped. If the cause is a longer route, more slots win it all back.

    That adds the same time to every call. So does a queue, which then grows with the first step up.
    """

    steady: Steady
    earlier: Cohort  # calls from before the jump
    calls: Cohort | None = None  # since the jump, at limits that it has kept
    ratio: float = 1.0  # by which latency has risen further than the limit
    may_queue: bool = False  # the jump was real, and no step up has paid

    @staticmethod
    def begin(steady: Steady, earlier: Cohort) -> Retest:
        reason = "calls take longer, perhaps for a longer route: trying a higher limit"
        return Retest(steady.slots, reason, steady, earlier)

    def step(self, known: Knowledge, demand: Demand) -> Steady | Experiment | None:
        size = max(RETEST_CALLS, self.slots)
        calls = known.next_under_limit(size)
        if self.calls is None:
            return None if calls is None else self._judge_jump(calls, known, demand)
        kept = Level(self.steady.slots, self.calls)
        if calls is None:  # a queue shows in the ages of calls long before they end
            pending = known.timeline.next(size, known.baseline.call_time)
            queued = pending and not _is_free(Effect.between(Level(self.slots, pending), kept), 0)
            return self._conclude(known, demand) if queued else None
        if calls.timed_out or not _is_free(Effect.between(Level(self.slots, calls), kept), DOUBT):
            return self._conclude(known, demand)
        self.ratio, self.may_queue = self.ratio * kept.slots / self.slots, False
        self.steady.slots, self.calls = self.slots, self.calls.pooled_with(calls)
        return self._try_more(known, demand)

    def _judge_jump(
        self, calls: Cohort, known: Knowledge, demand: Demand
    ) -> Steady | Experiment | None:
        if calls.timed_out or not _is_used(self.slots, known, demand):
            return self._conclude(known, demand)
        self.calls, jump = calls, calls.delay_over(self.earlier)
        self.ratio, self.may_queue = 1 + jump.value, jump.low >= JUMP
        if self.may_queue and calls.is_shifted_from(self.earlier):
            return self._try_more(known, demand)
        return self._conclude(known, demand)

    def _try_more(self, known: Knowledge, demand: Demand) -> Steady | Experiment | None:
        if self.ratio < 1 + SAME or not _has_room(self.slots, known, demand):
            return self._conclude(known, demand)
        factor = max(STEP_UP, min(LONGEST_STEP, self.ratio))
        self.slots = _step_up(self.steady, factor, known, demand)
        return None

    def _conclude(self, known: Knowledge, demand: Demand) -> Steady | Experiment:
        steady = _go_on_from(self.steady.slots, self.steady, known, demand)
        if self.calls and self.may_queue and steady.slots >= FEWEST_TO_SEARCH:
            return Search.below(steady, self.calls, "latency has jumped", demand)
        if self.calls:
            known.baseline = steady.jumps.before = self.calls
            steady.trust = 0
        return steady


def _step_up(steady: Steady, factor: float, known: Knowledge, demand: Demand) -> float:
    skip_burst(known, demand.now)
    return demand.bounded(max(round(steady.slots) + 1, factor * steady.slots))


def _go_on_from(slots: float, steady: Steady, known: Knowledge, demand: Demand) -> Steady:
    steady.slots = steady.peak = slots
    steady.calm, steady.reached_at, known.timeline.cursor = 0, demand.now, demand.now
    steady.resume("a higher limit only makes calls queue", demand, may_climb=not steady.has_backlog)
    return steady


def _is_free(step: Effect, errors: float) -> bool:
    return step.latency.value + errors * step.latency.error <= FREE * step.slots


def _is_used(slots: float, known: Knowledge, demand: Demand) -> bool:
    return demand.unmet and known.in_force(demand) >= int(slots)


def _has_room(slots: float, known: Knowledge, demand: Demand) -> bool:
    return slots < demand.max_limit and _is_used(slots, known, demand)
