"""Large steps up from a steady limit, each timed before the next, until calls queue."""

from __future__ import annotations

from dataclasses import dataclass

from .demand import Demand
from .estimates import Cohort
from .knowledge import SAME, Knowledge
from .steady import CALM, Steady, step_calls

STEP_UP = 1.45  # the factor of each step; more overshoots the knee, less is slow
BURST = 0.25  # call times after a step that are not timed; fewer take its own burst for a queue
RETEST_CALLS = 6  # at the least, at each limit; fewer are noisy, more are slow in a fleet
JUMP = 0.25  # a rise that is not surely more needs no retest; less has one process climb alone
LONGEST_STEP = 2  # of a retest; more floods a server that has lost workers, less is slow
# A step is kept if latency rose by less than the power FREE of it, with DOUBT standard errors to
# spare. Laxer takes other clients' share for room; stricter idles behind a longer route.
FREE, DOUBT = 0.25, 1.1


@dataclass(slots=True)
class Climb:
    """Calls take no longer than the baseline, so there may be room for more."""

    steady: Steady
    slots: float = 0.0
    reason = "there may be more capacity: trying a higher limit"

    def step_up(self, known: Knowledge, demand: Demand) -> None:
        self.slots = _step_up(self.steady, STEP_UP, known, demand)

    def step(self, known: Knowledge, demand: Demand) -> float | None:
        """The slots to go on with, once the climb is over."""
        if not (calls := known.next_under_limit(step_calls(self.slots))):
            return None
        steady, in_force = self.steady, demand.limit - known.timeline.parked
        used = _is_used(self.slots, known, demand)
        self.slots = min(self.slots, max(steady.slots, in_force))  # max_step may have held it back
        delay = calls.delay_over(known.baseline)
        allowed = known.allowance(self.slots, delay.error)
        if delay.value < CALM * allowed and used and self.slots < demand.max_limit:
            steady.slots = self.slots
            self.step_up(known, demand)
            return None
        return max(steady.slots, self.slots * min(1, (1 + allowed) / (1 + delay.value)))


@dataclass(slots=True)
class Retest:
    """A backlog's latency has jumped. If the cause is a longer route, more slots win it all back.

    That adds the same time to every call. So does a queue, which then grows with the first step up.
    """

    steady: Steady
    slots: float
    earlier: Cohort  # calls from before the jump
    calls: Cohort | None = None  # since the jump, at limits that it has kept
    ratio: float = 1.0  # by which latency has risen further than the limit
    may_queue: bool = False  # the jump was real, and no step up has paid
    reason = "calls take longer, perhaps for a longer route: trying a higher limit"

    def step(self, known: Knowledge, demand: Demand) -> float | None:
        """The slots to go on with, once the retest is over."""
        size = max(RETEST_CALLS, self.slots)
        if self.calls is None:
            calls = known.next_under_limit(size)
            return None if calls is None else self._judge_jump(calls, known, demand)
        factor = self.slots / self.steady.slots
        free = factor**FREE - 1
        if (calls := known.next_under_limit(size)) is None:
            pending = known.timeline.next(size, known.baseline.call_time)
            queued = pending is not None and pending.delay_over(self.calls).value > free
            return self.steady.slots if queued else None
        rise = calls.delay_over(self.calls)
        if calls.timed_out or rise.value + DOUBT * rise.error > free:
            return self.steady.slots
        self.steady.slots, self.calls = self.slots, self.calls.pooled_with(calls)
        self.ratio, self.may_queue = self.ratio / factor, False
        return self._go_on(known, demand)

    def _judge_jump(self, calls: Cohort, known: Knowledge, demand: Demand) -> float | None:
        if calls.timed_out or not _is_used(self.slots, known, demand):
            return self.slots
        self.calls, jump = calls, calls.delay_over(self.earlier)
        if jump.low < JUMP:
            return self.slots
        self.ratio, self.may_queue = 1 + jump.value, True
        return self._go_on(known, demand) if calls.is_shifted_from(self.earlier) else self.slots

    def _go_on(self, known: Knowledge, demand: Demand) -> float | None:
        has_room = self.slots < demand.max_limit and _is_used(self.slots, known, demand)
        if self.ratio < 1 + SAME or not has_room:
            return self.slots
        factor = max(STEP_UP, min(LONGEST_STEP, self.ratio))
        self.slots = _step_up(self.steady, factor, known, demand)
        return None


def skip_burst(known: Knowledge, raised_at: float) -> None:
    known.timeline.cursor = raised_at + BURST * known.baseline.call_time


def _step_up(steady: Steady, factor: float, known: Knowledge, demand: Demand) -> float:
    skip_burst(known, demand.now)
    return min(demand.max_limit, max(round(steady.slots) + 1, factor * steady.slots))


def _is_used(slots: float, known: Knowledge, demand: Demand) -> bool:
    return demand.unmet and demand.limit - known.timeline.parked >= int(slots)
