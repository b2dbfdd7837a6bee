"""The states of the law. Each one's `tick` aims the limit and returns the state to go on in.

Warming leads to Open, where a healthy dependency stays. A queue leads through Probing to Steady,
which leaves for Dipping on schedule, and goes back to Open once the limit is no longer reached.
"""

from __future__ import annotations

import math
from typing import Protocol

from ..protocol import Load
from . import schedule
from .baseline import Baseline
from .gauges import ROUND_CALLS, Gauges, Round
from .lookout import Lookout, Newcomer
from .steering import Steering
from .tally import Cohort, Tally

# Mean calls for which the first cohort is awaited. Fewer takes cache hits for the whole story.
WARM_PATIENCE = 8.0
# First calls with less variance than this were not queued behind each other. More doubles a limit
# that began too high; less delays a healthy start.
UNIFORM = 0.12
# An open limit is this many times the peak, and this many more. Less refuses bursts.
HEADROOM, SPARE = 2.5, 4
# The excess at which calls are slow, beyond the tolerance's own, and the rounds of it that start a
# probe. Less probes a healthy dependency; more lets a queue build first.
SLOW, SLOW_ROUNDS = 0.08, 2
# While calls are slow, the limit is this many times the usual peak. Less refuses calls whose
# latency merely wanders; more lets the queue grow longer before a probe.
FENCE = 1.9
# The excess up to which a peak counts as usual, and what is left of the usual peak after a round.
CALM, FORGET = 0.12, 0.998
# A peak this many times the last means growth, in which slow calls are missing from a round.
GROWING = 1.25
# The part of its peak that a process keeps when it finds others there. More lets each newcomer add
# to their queue; less refuses calls whose latency merely wanders.
JOIN = 0.6
# The bounds on a probe's first level, and each further level, as parts of the one before. Lower
# idles the dependency; higher needs more levels.
DEEPEST, SHALLOWEST, DEEPER = 0.3, 0.55, 0.5
# Hold times after which a level has taken all the calls it needs, and after which it is given up.
PROBE_HOLDS, PROBE_DEADLINE = 3.0, 25.0
# The fewest successes by which a probe's level or a dip is judged. Fewer have no spread.
FEWEST_TIMED = 2
# Calls still queue if latency fell by this part of the limit's fall. Less goes needlessly deep.
QUEUED = 0.6
# A smaller fall in latency than this does not show that load is the cause.
FUTILE = 0.08
# Latency is flat if it fell by less than this part of what a queue would give. More takes the queue
# of a fleet for normal; less idles a dependency that has become slower.
FLAT = 0.5
# Dips too noisy to tell that are forgiven before load is ruled out. Fewer drops out of a fleet.
SECOND_CHANCES = 2
# The part of a disputed rise in the baseline that is taken for a queue meanwhile. Less lets a fleet
# pile up; more idles a dependency that has merely become slower.
WARY = 0.7
# Hold times in a steady round. Fewer steers before the last step has taken effect.
STEADY_HOLDS = 1.5
# A dip's level: as a part of the load at first, and then of the knee. Higher times a queue.
DIP_UNSURE, DIP_SURE = 0.5, 0.85
# The load is at most this many times the mean in flight. More leaves a dip of a half-used limit
# too shallow.
BUSY = 1.15
# A limit this many times the peak no longer binds. Less has one process of a fleet miss a dip; more
# refuses calls in a dip after the dependency has recovered.
ROOMY = 2.0
# Dips in a row that must bear the baseline out before they become rare. Fewer leaves a fleet's
# baselines, and so its shares, uneven.
TRUST = 6
# The limit's range around its anchor within which trust is kept. Wider sleeps through a newcomer.
SETTLED = (0.8, 1.4)


class State(Protocol):
    name: str

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State: ...


def _latency(excess: float) -> str:
    return f"latency is {math.exp(excess):.2f}x normal"


def _grow(gauges: Gauges, slots: float, peak: float) -> None:
    """A slot for each success doubles the limit in a hold time, and adds none while calls hang."""
    if (target := min(gauges.target + slots, HEADROOM * peak + SPARE)) > gauges.target:
        gauges.aim(target, "no queue shows: making room for more calls", routine=True)


class Warming:
    """Times the first calls, for a first baseline."""

    name = "warming up"

    def __init__(self, gauges: Gauges) -> None:
        self._cohort, self._peak, self._credited = Cohort(-math.inf), 0, 0.0
        gauges.cohorts = (self._cohort,)

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        cohort, self._peak = self._cohort, max(self._peak, load.peak)
        if not cohort.ended.calls:
            return self
        cohort.close_at(ROUND_CALLS, load)
        # First calls that end one after another may be a queue. Later ones overtaking them are not.
        credit = gauges.tally.calls - cohort.ended.calls * (cohort.ended.variance > UNIFORM)
        _grow(gauges, credit - self._credited, self._peak)
        self._credited = max(self._credited, credit)
        if (first := cohort.result(load, WARM_PATIENCE)) is None:
            return self
        gauges.baseline, gauges.recent = Baseline(first), first
        calm = first.variance <= UNIFORM or credit > first.calls
        return Open(gauges, load, self._peak, calm, Newcomer(first))


class Open:
    """Nothing is queued, so the limit keeps well clear of the calls."""

    name = "open"

    def __init__(
        self,
        gauges: Gauges,
        load: Load,
        usual_peak: float,
        calm: bool = True,
        newcomer: Newcomer | None = None,
    ) -> None:
        gauges.restart(load.now)
        gauges.cohorts = ()
        self._usual_peak, self._calm, self._newcomer = usual_peak, calm, newcomer
        self._slow = math.log1p(gauges.tolerance) + SLOW
        self._lookout = Lookout()
        self._slow_rounds = self._peak = self._last_peak = 0
        self._unfenced = 0.0

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline, tally, self._peak = gauges.baseline, gauges.tally, max(self._peak, load.peak)
        if successes and tally.calls >= gauges.enough / 2:
            # It changes its mind only when sure.
            self._calm = baseline.excess(tally, -1 if self._calm else 1) < self._slow
        if self._calm or not gauges.standing:
            _grow(gauges, successes, self._peak)
        self._lookout.watch(gauges, load)
        last = gauges.take_round(load)
        return self if last is None else self._judge(gauges, load, last)

    def _judge(self, gauges: Gauges, load: Load, last: Round) -> State:
        baseline, growing = gauges.baseline, last.peak > GROWING * self._last_peak
        excess, self._peak, self._last_peak = baseline.excess(last.tally), last.peak, last.peak
        newcomer, dip = self._newcomer, self._lookout.sees_fleet(gauges, last)
        if newcomer and newcomer.sees_rise(gauges, last, growing) and gauges.standing:
            baseline.reset(newcomer.lowest)
            gauges.aim(
                min(gauges.target, last.peak * JOIN), f"{_latency(excess)}, just after the start"
            )
            if excess <= 2 * self._slow:
                return Steady(gauges, load)
            gauges.proven = True
            return Probing(gauges, load, last)
        if dip and gauges.standing:
            baseline.reset(dip)
            gauges.proven = True
            gauges.aim(
                min(gauges.target, last.peak * JOIN), "other processes are dipping: joining them"
            )
            return Steady(gauges, load)
        if baseline.excess(last.tally, -1.5) > self._slow and gauges.standing:
            self._slow_rounds += 1
            if (fence := FENCE * self._usual_peak + SPARE) < gauges.target:
                self._unfenced = max(self._unfenced, gauges.target)
                gauges.aim(fence, f"{_latency(excess)}: taking in the slack")
            probe = last.blocked and self._slow_rounds >= SLOW_ROUNDS
            return Probing(gauges, load, last, sceptical=True) if probe else self
        self._slow_rounds, self._calm = 0, baseline.excess(last.tally, -1) <= self._slow
        if not growing and gauges.standing:
            baseline.observe(last.tally)
        if baseline.excess(last.tally, -1) < CALM or not gauges.standing:
            self._usual_peak = max(self._usual_peak * FORGET, last.peak)
            if self._unfenced > gauges.target:
                gauges.aim(self._unfenced, "latency is back to normal")
            self._unfenced = 0.0
        elif last.blocked:
            self._usual_peak = max(self._usual_peak, last.peak / math.exp(excess))
        return self


class Probing:
    """Times one cohort at the limit, then others ever lower, until latency stops falling."""

    name = "probing"

    def __init__(self, gauges: Gauges, load: Load, last: Round, sceptical: bool = False) -> None:
        """If `sceptical`, latency that a lower limit does not cure becomes the new baseline."""
        self._sceptical = sceptical and not gauges.proven
        self._limit, self._excess = gauges.target, gauges.baseline.excess(last.tally)
        self._levels = [min(gauges.target, max(1.0, last.peak))]
        self._times: list[Tally] = []  # one for each level, once its calls have ended
        self._since = load.now
        gauges.target = self._levels[0]
        gauges.cohorts = (Cohort(load.now),)

    def go_on_from(self, gauges: Gauges, load: Load, level: int, times: list[Tally]) -> State:
        """Take over from a dip, whose `times` are from before it and from its `level`."""
        self._levels, self._times, gauges.cohorts = [*self._levels, level], times, ()
        return self._lower(gauges, load, DEEPER, "calls still queue")

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        level, hold = self._levels[-1], gauges.hold
        deadline = self._since + PROBE_DEADLINE * hold * max(1, gauges.enough / level / 4)
        if load.now > deadline or gauges.ceiling < level / 2:
            return self._give_up(gauges, load)
        cohort, first = gauges.cohorts[-1], len(self._levels) == 1
        if min(load.limit, load.in_flight) > level + 0.5:  # max_step has yet to let it down
            cohort.since = max(cohort.since, load.now)
        long_enough = load.now > cohort.since + PROBE_HOLDS * hold
        calls = 4 if long_enough else gauges.enough if first else max(gauges.enough, level / 2)
        if not cohort.close_at(calls, load):
            return self
        if first:  # no need to wait for its calls to end: they are already in the queue
            part = max(DEEPEST, min(SHALLOWEST, DIP_SURE * math.exp(-self._excess)))
            return self._lower(gauges, load, part, _latency(self._excess))
        times = [tally for cohort in gauges.cohorts if (tally := cohort.result(load))]
        if len(times) < len(gauges.cohorts):
            return self
        if any(tally.calls < FEWEST_TIMED for tally in times):  # the others failed
            return self._give_up(gauges, load)
        self._times, gauges.cohorts = self._times + times, ()
        return self._judge(gauges, load)

    def _give_up(self, gauges: Gauges, load: Load) -> State:
        gauges.aim(self._limit, "too few calls succeeded to judge a lower limit")
        return Steady(gauges, load)

    def _lower(self, gauges: Gauges, load: Load, part: float, why: str) -> State:
        self._levels.append(max(load.min_limit, round(self._levels[-1] * part)))
        gauges.aim(self._levels[-1], f"{why}: trying a lower limit")
        gauges.cohorts, self._since = (*gauges.cohorts, Cohort(load.now)), load.now
        return self

    def _judge(self, gauges: Gauges, load: Load) -> State:
        baseline, (above, level), (before, low) = (
            gauges.baseline,
            self._levels[-2:],
            self._times[-2:],
        )
        queued = before.over(low) - before.error(low) / 2 > QUEUED * math.log(above / level)
        if baseline.exceeded_by(low):
            queued |= before.over(low) - 2 * before.error(low) > FUTILE
        if queued and level > load.min_limit and not baseline.confirmed_by(low):
            return self._lower(gauges, load, DEEPER, "calls still queue")
        top, gauges.recent = self._times[0], low
        responded = top.over(low) - 2 * top.error(low) > FUTILE
        if baseline.exceeded_by(low) and self._is_flat(baseline):
            baseline.reset(before.merged(low))
        if self._sceptical and baseline.exceeded_by(low):
            baseline.reset(low)
            if not responded:
                gauges.aim(self._limit, "latency did not fall, so load is not its cause")
                return Open(gauges, load, self._limit, newcomer=Newcomer(low))
        agreed, gauges.proven = baseline.measure(low, may_rise=False), gauges.proven or responded
        knee = max(level, above * math.exp(-baseline.queueing(max(0, before.over(low)))))
        if baseline.disputed:
            knee = max(level, knee * math.exp(-WARY * baseline.excess(low)))
        reason = f"calls take {low.hold * 1000:,.4g} ms unloaded, and queue beyond about {knee:.0f}"
        gauges.aim(min(self._limit, knee * math.exp(gauges.allowance(knee))), reason)
        return Steady(gauges, load, trust=int(agreed))

    def _is_flat(self, baseline: Baseline) -> bool:
        """Whether no queue is left, not even of others: each slot was worth far more higher up."""
        top, (above, level), (before, low) = self._levels[0], self._levels[-2:], self._times[-2:]
        if top <= above:
            return False
        slowest = self._times[0]
        per_slot = math.expm1(slowest.over(before) - slowest.error(before)) / (top - above)
        most = abs(before.over(low)) + 2 * baseline.error(before, low)
        return most < FLAT * per_slot * (above - level)


class Steady:
    """The limit is in use, and is steered to keep latency at its allowance."""

    name = "steady"

    def __init__(self, gauges: Gauges, load: Load, trust: int = 0) -> None:
        self.steering, self.trust = Steering(gauges.target), trust
        self.last = Round(gauges.recent, gauges.target, round(gauges.target), blocked=True)
        self.second_chances = SECOND_CHANCES
        self._blocked = True  # since the last dip
        self.resume(gauges, load)

    def resume(self, gauges: Gauges, load: Load) -> State:
        gauges.restart(load.now)
        gauges.cohorts = ()
        return self

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline = gauges.baseline
        pace = schedule.RELAXED if self.trust >= TRUST else schedule.USUAL
        in_doubt = baseline.disputed or not self.trust
        if cohort := gauges.dip_due(load, schedule.HURRIED if in_doubt else pace):
            binding, self._blocked = self._blocked and gauges.target <= gauges.ceiling, False
            binding &= self.last.blocked or gauges.target < ROOMY * self.last.peak
            if binding or baseline.excess(gauges.recent, -1) > CALM:
                return Dipping(gauges, load, self, cohort)
            return Open(gauges, load, self.last.peak)
        if (last := gauges.take_round(load, STEADY_HOLDS)) is None:
            return self
        if not gauges.standing:
            return Open(gauges, load, last.peak)
        self.last, self._blocked = last, self._blocked or last.blocked
        excess, allowed = baseline.excess(last.tally), gauges.allowance(gauges.target)
        if last.tally.over(baseline.tally) < -2 * CALM and baseline.differs(last.tally):
            baseline.observe(last.tally)
            gauges.recent = last.tally
        if baseline.disputed:  # hold still until a dip has settled it
            baseline.disputed = None if excess < allowed else baseline.disputed
            return self
        target = self.steering.steer(gauges, last)
        if self.steering.lost and last.blocked:
            return Probing(gauges, load, last)
        if not SETTLED[0] < target / self.steering.anchor < SETTLED[1]:
            self.trust = min(self.trust, 1)
        reason = f"{_latency(excess)}, aiming at {math.exp(allowed):.2f}x"
        gauges.aim(target, reason, routine=True)
        return self


class Dipping:
    """A short spell below the knee, at the same time in every process, to renew the baseline."""

    name = "dipping"

    def __init__(self, gauges: Gauges, load: Load, steady: Steady, cohort: Cohort) -> None:
        self._steady, self._limit, gauges.cohorts = steady, gauges.target, (cohort,)
        # Only then is a whole fleet sure to dip, so only then is a higher reading believed.
        self._shared = gauges.dip_due(load, schedule.USUAL) is not None
        excess = max(gauges.allowance(gauges.target), gauges.baseline.excess(gauges.recent))
        part = max(DIP_UNSURE, DIP_SURE * math.exp(-excess)) if steady.trust else DIP_UNSURE
        self._busy = max(1.0, min(gauges.target, load.limit, BUSY * steady.last.busy))
        self._level = max(load.min_limit, int(self._busy * part + 0.3))
        gauges.aim(self._level, "dipping, to measure unloaded latency", routine=True)

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        [cohort] = gauges.cohorts
        if load.now < cohort.until + schedule.SKEW:
            if load.limit > self._level:  # max_step has yet to let it down
                cohort.since = max(cohort.since, load.now)
            return self
        gauges.aim(self._limit, "the dip is over", routine=True)
        if (dip := cohort.result(load)) is None:
            return self
        if dip.calls < FEWEST_TIMED:
            return self._steady.resume(gauges, load)
        return self._judge(gauges, load, dip)

    def _judge(self, gauges: Gauges, load: Load, dip: Tally) -> State:
        steady, baseline, before = self._steady, gauges.baseline, gauges.recent
        fall, error = before.over(dip), baseline.error(before, dip)
        queued = fall - error > QUEUED * math.log(self._busy / self._level)
        queued &= baseline.queueing(fall - error) > gauges.allowance(self._limit) + FUTILE
        responded = fall - error > FUTILE
        # With others in the queue, latency falls by less than the limit does.
        queued |= responded and baseline.exceeded_by(dip)
        gauges.proven = gauges.proven or responded
        if queued and self._level > load.min_limit and not baseline.confirmed_by(dip):
            probing = Probing(gauges, load, steady.last)
            return probing.go_on_from(gauges, load, self._level, [before, dip])
        if not gauges.proven and fall < FUTILE:
            if steady.second_chances and fall + error > FUTILE:
                steady.second_chances -= 1
                return steady.resume(gauges, load)
            baseline.reset(dip)
            return Open(gauges, load, self._limit)
        agreed = baseline.measure(dip, may_rise=self._shared, dips=steady.trust)
        steady.trust = steady.trust + 1 if agreed else 0
        if baseline.disputed and fall < error:
            gauges.aim(max(self._limit, steady.steering.anchor), "latency did not fall in the dip")
        steady.steering.anchor = gauges.target
        return steady.resume(gauges, load)
