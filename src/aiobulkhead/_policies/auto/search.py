"""The search: lower the limit until calls stop queueing, and see how long they then take."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from .demand import Demand
from .estimates import RESOLUTION, Cohort, Effect, Level
from .experiment import Experiment
from .knowledge import SAME, Knowledge, normal_margin
from .steady import Steady
from .timing import COHORT

# It begins at this many times the calls that the usual traffic keeps in flight with no queue. Less
# refuses more calls in a false alarm; more is slow to drain a pile-up.
USUAL_MARGIN = 1.55
# With no baseline to trust, it begins at this part of the calls in flight, and at MOST_UNTRUSTED at
# the most. Higher leaves a fleet that started together with its own queue for a baseline.
UNTRUSTED, MOST_UNTRUSTED = 0.045, 3
STEP_DOWN = 0.5  # a level is at most this part of the last; more is slow, less idles the dependency
LEVEL_CALLS = 6  # that are timed at each level; fewer are noisy, more keep the limit down
FEWEST_TO_SEARCH = 5  # steady slots; fewer are a fleet's share, whose cut shows nothing

# Calls still queue if throughput fell by less than this power of the cut in the limit. More goes
# needlessly deep on a batching server; less stops above the knee.
SATURATED = 0.3
NEAR_KNEE = 1.4  # and by less than this factor, however deep the cut; more goes too deep
# Two measurements agree within this factor. Less repeats them for long; more takes a pile-up that
# is still draining for the baseline.
AGREE = 1.5
# Calls are slower at any load only after this many measurements. Fewer take a queue that a fleet is
# still draining for the baseline; more refuse healthy calls for longer.
FEWEST_MEASUREMENTS = 3
# With no baseline to trust, one measurement will do if latency fell by CLEAR_FALL and the level has
# CLEAR_SLOTS. Less takes a fleet's draining queue for the baseline; more slows a small job.
CLEAR_FALL, CLEAR_SLOTS = 4, 3

# The knee is no more than this many times what the measured throughput keeps busy. More believes
# calls that sped up as a pile-up drained; less starts below the knee.
MOST_KNEE = 1.15
# After a false alarm, the limit is this part of the calls that had piled up. Less refuses healthy
# calls; more keeps a pile-up that other processes caused.
AFTER_FALSE_ALARM = 0.85


class Verdict(Enum):
    NORMAL = auto()  # calls took as long as the baseline
    FASTER = auto()  # they met no queue, and took less
    SLOWER = auto()  # they met no queue, and took longer


@dataclass(slots=True)
class Search(Experiment):
    began: float  # only calls that began after this are timed
    concurrency: float  # before the search
    trusts_baseline: bool = True
    throughput: float = math.inf  # successes a second, before it
    steady: Steady | None = None  # the state that it left, unless that was open
    levels: list[Level] = field(default_factory=list)  # the first is from before the search

    @staticmethod
    def begin(
        suspicion: str, busy: int, trusts_baseline: bool, known: Knowledge, demand: Demand
    ) -> Search:
        """From the open state, with `busy` calls loading the dependency."""
        if trusts_baseline:
            known.good_slots = USUAL_MARGIN * known.usual.rate * known.baseline.call_time
            slots = min(STEP_DOWN * busy, math.inf if demand.waiting else known.good_slots + 0.5)
        else:
            known.good_slots, slots = 0.0, min(UNTRUSTED * busy, MOST_UNTRUSTED)
        return Search(
            slots=demand.bounded(round(slots)),
            reason=_lower_because(suspicion),
            began=demand.now,
            concurrency=busy,
            trusts_baseline=trusts_baseline,
            throughput=known.timeline.throughput.estimate.value,
        )

    @staticmethod
    def below(steady: Steady, calls: Cohort, why: str, demand: Demand) -> Search:
        """From a steady limit, at which these `calls` were made."""
        high, slots = round(steady.slots), demand.bounded(round(STEP_DOWN * steady.slots))
        reason, levels = _lower_because(why), [Level(high, calls)]
        return Search(slots, reason, demand.now, high, steady=steady, levels=levels)

    @property
    def calls(self) -> Cohort:
        """The latest that were timed."""
        return self.levels[-1].calls

    @property
    def fall(self) -> float:
        """The factor by which latency has fallen since the search began."""
        return 1 + self.levels[0].calls.delay_over(self.calls).value

    def step(self, known: Knowledge, demand: Demand) -> Steady | None:
        verdict = self.measure(known, demand)
        return self.conclude(verdict, known, demand) if verdict else None

    def measure(self, known: Knowledge, demand: Demand) -> Verdict | None:
        """Returns None to time more calls, at this level or a lower one."""
        timeline = known.timeline
        timeline.cursor = max(timeline.cursor, self.began)
        if not (calls := known.next_cohort(max(LEVEL_CALLS, self.slots / 2))):
            return None
        if not self.levels:
            before = timeline.before(self.began, COHORT) or calls
            self.levels.append(Level(self.concurrency, before))
        self.levels.append(Level(self.slots, calls))
        return self._judge(known, demand)

    def conclude(self, verdict: Verdict, known: Knowledge, demand: Demand) -> Steady:
        unexplained = verdict is Verdict.SLOWER and self.fall <= AGREE
        # A job's processes start together, and the others may be keeping up a queue.
        in_doubt = unexplained and demand.waiting and not self.trusts_baseline
        known.limited_time = 0.0
        if verdict is Verdict.NORMAL:
            known.bear_out(self.calls, self.calls.delay_over(known.baseline))
        elif not in_doubt:
            known.baseline, known.proven_slots = self._calls_at_this_level(), math.inf

        if self.steady and verdict is not Verdict.NORMAL and self.slots == self.levels[1].slots:
            slots, reason = self.steady.slots, "a lower limit did not help: going back"
        elif unexplained and not demand.waiting:
            slots = AFTER_FALSE_ALARM * self.concurrency + 1
            reason = "latency did not fall, so load is not its cause"
        else:
            return self._settle_at_knee(verdict, known, demand)
        return Steady.begin(slots, reason, known, demand)

    def knee(self, baseline: Cohort) -> float:
        """By Little's law, the calls in service at the level that got the most done."""
        return max(
            level.slots / (1 + max(0.0, level.calls.delay_over(baseline).value))
            for level in self.levels
        )

    def _judge(self, known: Knowledge, demand: Demand) -> Verdict | None:
        above, calls = self.levels[-2], self.calls
        if calls.timed_out:
            self._lower("calls time out", known, demand)
            return None
        cut, delay = Effect.between(above, self.levels[-1]), calls.delay_over(known.baseline)
        cost_nothing = cut.throughput < min(SATURATED * cut.slots, math.log(NEAR_KNEE))
        saturated = self.slots > demand.min_limit and cut.slots > 0 and cost_nothing
        margin = normal_margin(delay)
        if self.trusts_baseline and -(SAME if saturated else margin) < delay.value < margin:
            return Verdict.NORMAL
        if saturated:
            self._lower("calls still queue", known, demand)
            return None
        fall = math.exp(cut.latency.value)
        clear = self.slots >= CLEAR_SLOTS and fall > CLEAR_FALL
        if delay.value <= 0 and (self.trusts_baseline or clear):
            return Verdict.FASTER
        if not (1 / AGREE < fall < AGREE and above.calls.call_time < 2 * calls.call_time):
            return None
        if delay.value <= 0:
            return Verdict.FASTER
        return Verdict.SLOWER if len(self.levels) > FEWEST_MEASUREMENTS else None

    def _lower(self, why: str, known: Knowledge, demand: Demand) -> None:
        self.slots = demand.bounded(round(STEP_DOWN * self.slots))
        self.reason, known.timeline.cursor = _lower_because(why), demand.now

    def _calls_at_this_level(self) -> Cohort:
        before = self.levels[-2]
        return before.calls.pooled_with(self.calls) if before.slots == self.slots else self.calls

    def _settle_at_knee(self, verdict: Verdict, known: Knowledge, demand: Demand) -> Steady:
        knee, call_time = self.knee(known.baseline), known.baseline.call_time
        knee = max(self.slots, min(knee, MOST_KNEE * self.throughput * call_time))
        slots = min(self.concurrency, knee * (1 + known.allowance(knee)))
        took = f"{(call_time - RESOLUTION) * 1000:,.{0 if call_time > 0.01 else 1}f} ms"
        reason = f"calls take {took} unloaded, and queue beyond about {knee:.0f}"
        if verdict is Verdict.NORMAL and self.fall > AGREE:
            known.proven_slots = slots
        hung = any(level.calls.timed_out for level in self.levels)
        if verdict is Verdict.NORMAL and hung and known.good_slots > slots:
            slots, reason = known.good_slots, f"calls take {took}: back to a limit that worked"
        return Steady.begin(slots, reason, known, demand, eager=True)


def _lower_because(why: str) -> str:
    return f"{why}: trying a lower limit"
