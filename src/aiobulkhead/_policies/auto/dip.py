"""A dip: a short spell at a lower limit, which shows how much of the latency was a queue."""

from __future__ import annotations

import math
from dataclasses import dataclass

from . import backlog
from .demand import Demand
from .estimates import Cohort, Effect, Level
from .experiment import Experiment, skip_burst
from .knowledge import SAME, Knowledge, normal_margin
from .peers import DIP_CALL_TIMES
from .search import FEWEST_TO_SEARCH, Search
from .steady import CALM_STEPS, Steady

DEPTH = 0.62  # of a service's limit; deeper idles the dependency, shallower lets baselines creep up
FEWEST_TIMED = 3  # calls; fewer show nothing, and more keep a small process down after the others
# Call times for which the limit stays down after the last timed call began. Fewer let the calls
# that come back slow the timed ones; more idle the dependency.
LINGER = 0.5
NO_QUEUE = 0.5  # there was none if latency fell by under this share of the cut; more excuses one
STILL_QUEUED = 0.85  # calls did if latency fell by this share of the cut; less searches by chance
STALE = 0.1  # the baseline is, if calls with no queue are this much slower; more starves the limit
FEWEST_FOR_BASELINE = 5  # calls with which one dip alone can replace it; fewer are noisy


@dataclass(slots=True)
class Dip(Experiment):
    """It ends on time, so that processes stay in step, and is judged once its calls have ended."""

    steady: Steady
    high: int  # the steady slots that were in use
    low: int
    timed_until: float
    ends_at: float = math.inf  # known once enough calls have begun
    is_over: bool = False

    @staticmethod
    def if_due(steady: Steady, known: Knowledge, demand: Demand) -> Dip | None:
        if (began := steady.dip_began(known, demand)) is None:
            return None
        high = round(min(steady.slots, steady.peak))
        low = max(demand.min_limit, min(high - 1, round(depth(steady, known) * high)))
        known.timeline.cursor = max(began, demand.now)
        until = began + DIP_CALL_TIMES * known.call_time
        return Dip(low, "dipping, to see how much calls queue", steady, high, low, until)

    def step(self, known: Knowledge, demand: Demand) -> Steady | Search | None:
        if self.ends_at == math.inf:
            if (first := known.timeline.next(FEWEST_TIMED, known.call_time)) is None:
                return None
            self.ends_at = max(self.timed_until, first.last_began) + LINGER * known.call_time
        if demand.now < self.ends_at:
            return None
        self.is_over, self.slots, self.reason = True, self.steady.slots, "the dip is over"
        if (calls := known.next_under_limit(FEWEST_TIMED, self.timed_until)) is None:
            return None
        if (before := self.steady.recent) and self.still_queued(calls, known.baseline):
            return Search.below(self.steady, before, "calls queued even in a dip", demand)
        self.conclude(calls, known, demand)
        skip_burst(known, self.ends_at)
        return self.steady

    def still_queued(self, calls: Cohort, baseline: Cohort) -> bool:
        """Whether the knee is surely below even the dip, which steps would be slow to reach."""
        effect = self._effect(calls)
        if effect is None or self.high < FEWEST_TO_SEARCH:
            return False
        is_slow = calls.delay_over(baseline).low > SAME
        return is_slow and effect.latency.low > STILL_QUEUED * effect.slots

    def conclude(self, calls: Cohort, known: Knowledge, demand: Demand) -> None:
        steady, effect = self.steady, self._effect(calls)
        steady.resume(self.reason, demand, may_climb=True)
        if calls.timed_out:
            return
        if not steady.has_backlog:
            self._renew_baseline(calls, effect, known)
        elif effect:
            self._correct(calls, effect, known, demand)
        steady.anchor = steady.slots

    def _effect(self, calls: Cohort) -> Effect | None:
        """None if the calls cannot be compared with those before the dip."""
        before = self.steady.recent
        if before is None or before.timed_out or self.high <= self.low:
            return None
        return Effect.between(Level(self.high, before), Level(self.low, calls))

    def _renew_baseline(self, calls: Cohort, effect: Effect | None, known: Knowledge) -> None:
        steady, delay = self.steady, calls.delay_over(known.baseline)
        if slower := self._slower_at_any_limit(calls, effect, known.baseline):
            # What looked like a queue was none, so undo the cuts that it caused.
            known.baseline = slower
            steady.slots, steady.trust = max(steady.slots, known.good_slots), 0
            steady.reason = "calls are slower at any limit: back to one that worked"
        elif delay.value >= normal_margin(delay):
            steady.trust = 0
        else:
            known.bear_out(calls, delay)
            steady.trust, known.good_slots = steady.trust + 1, steady.slots

    def _slower_at_any_limit(
        self, calls: Cohort, effect: Effect | None, baseline: Cohort
    ) -> Cohort | None:
        """The calls of the last dips, once they show that the baseline is out of date.

        A dip with no `effect` counts too, or a limit that is too low to dip would never rise again.
        """
        earlier, self.steady.unexplained = self.steady.unexplained, None
        if effect and effect.latency.value >= NO_QUEUE * effect.slots:
            return None
        calls = earlier.pooled_with(calls) if earlier else calls
        if (delay := calls.delay_over(baseline)).value < STALE:
            return None
        # Other processes' queue would shift every call, and so it takes a second dip to rule out.
        is_scaled = len(calls.latencies) >= FEWEST_FOR_BASELINE and not calls.is_shifted_from(
            baseline
        )
        if delay.value - delay.error > STALE and (earlier or (effect and is_scaled)):
            return calls
        self.steady.unexplained = calls
        return None

    def _correct(self, calls: Cohort, effect: Effect, known: Knowledge, demand: Demand) -> None:
        steady, miss = self.steady, backlog.miss(effect, backlog.aim(self.steady.slots, known))
        if effect.latency.high >= 0:  # no dip raises latency, so otherwise something else did
            factor = backlog.correction(miss)
            steady.slots = demand.bounded(steady.slots * factor)
            added = "still add to" if factor > 1 else "add little to"
            steady.reason = f"the dip showed that the last slots {added} throughput"
        steady.trust = steady.trust + 1 if backlog.is_on_target(miss) else 0
        steady.calm = CALM_STEPS - 1 if _shows_no_queue(effect) and not steady.trust else 0
        delay = calls.delay_over(known.baseline)
        known.baseline = known.baseline.pooled_with(calls) if delay.low < 0 < delay.high else calls


def depth(steady: Steady, known: Knowledge) -> float:
    """The part of the slots in use to dip to."""
    return backlog.dip_depth(steady.slots, steady.recent, known) if steady.has_backlog else DEPTH


def _shows_no_queue(effect: Effect) -> bool:
    return effect.latency.value + effect.latency.error < NO_QUEUE * effect.slots
