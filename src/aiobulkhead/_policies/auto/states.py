"""The states of the law. Each one's `tick` aims the limit and returns the state to go on in.

warming -> open <-> probing -> steady <-> dipping
             ^---------------------'
"""

from __future__ import annotations

import math
from typing import Protocol

from ..protocol import Load
from . import schedule
from .baseline import Baseline
from .gauges import ROUND_CALLS, Gauges, Round
from .lookout import Lookout
from .tally import Cohort, Tally

WARM_PATIENCE = 8.0
PATIENCE = 1.5
UNIFORM = 0.12
GROWTH = 1.0
HEADROOM, SPARE = 2.5, 4
FENCE = 2.2
SLOW = 0.3
CALM = 0.12
FORGET = 0.998
DEEPEST, SHALLOWEST = 0.25, 0.55
HELD = 0.75
FLAT, SMALL = 0.35, 2.2
MOST_ALLOWED = 1.4
GAIN = 0.4
STEADY_HOLDS = 1.5
FLOOR = 0.7
ALARM = 0.35
DIP_UNSURE, DIP_SURE = 0.5, 0.85
TRUST = 3
CALM_SHARE = 0.4
HASTE = 1.8


class State(Protocol):
    name: str

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State: ...


def allowance(gauges: Gauges) -> float:
    share = min(MOST_ALLOWED, FLAT + SMALL / math.sqrt(gauges.target))
    return math.log1p(gauges.tolerance * share)


def times(excess: float) -> str:
    return f"{math.exp(excess):.2f}x"


def grow(gauges: Gauges, slots: float, peak: float) -> None:
    target = min(gauges.target + GROWTH * slots, HEADROOM * peak + SPARE)
    if target > gauges.target:
        gauges.aim(target, "latency is normal: making room for more calls", routine=True)


class Warming:
    name = "warming up"

    def __init__(self, gauges: Gauges) -> None:
        self._cohort = gauges.cohort = Cohort(-math.inf)
        self._peak, self._credited = 0, 0.0

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        cohort, self._peak = self._cohort, max(self._peak, load.peak)
        if not cohort.ended.calls:
            return self
        if cohort.until == math.inf and cohort.ended.calls + load.in_flight >= ROUND_CALLS:
            cohort.until = load.now
        credit = gauges.tally.calls - cohort.ended.calls * (cohort.ended.variance > UNIFORM)
        if credit > self._credited:
            grow(gauges, credit - self._credited, self._peak)
            self._credited = credit
        if (first := cohort.result(load, WARM_PATIENCE)) is None:
            return self
        gauges.baseline, gauges.recent, gauges.usual_peak = Baseline(first), first, self._peak
        return Open(gauges, load, calm=first.variance <= UNIFORM or credit > first.calls)


class Open:
    name = "open"

    def __init__(self, gauges: Gauges, load: Load, calm: bool = True) -> None:
        gauges.restart(load.now)
        gauges.cohort = None
        self._calm = calm
        self._suspicion = 0
        self._fenced_from = 0.0
        self._peak = 0
        self._lookout = Lookout()
        self._before: Tally | None = None
        self._during: Tally | None = None
        self._after = Tally()

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline, tally = gauges.baseline, gauges.tally
        self._peak = max(self._peak, load.peak)
        slow = SLOW * gauges.tolerance / 0.25
        if successes and tally.calls >= gauges.enough / 2:
            excess, error = baseline.excess(tally), baseline.error(tally)
            if excess - error > slow:
                self._calm = False
            elif excess + error < slow:
                self._calm = True
        if self._calm:
            grow(gauges, successes, self._peak)
        self._watch(gauges, load)
        if (last := gauges.take_round(load)) is None:
            return self
        excess, error = baseline.excess(last.tally), baseline.error(last.tally)
        self._peak = last.peak
        if excess - 1.5 * error > slow:
            fence = FENCE * gauges.usual_peak + SPARE
            if fence < gauges.target:
                self._fenced_from = max(self._fenced_from, gauges.target)
                gauges.aim(fence, f"latency is {times(excess)} normal: taking in the slack")
            self._suspicion += 1
            if last.blocked and self._suspicion >= 2:
                return Probing(gauges, load, last)
        else:
            self._suspicion = 0
            self._calm = excess - error <= slow
            baseline.observe(last.tally)
            if excess < CALM + error:
                gauges.usual_peak = max(gauges.usual_peak * FORGET, last.peak)
                if self._fenced_from > gauges.target:
                    gauges.aim(self._fenced_from, "latency is back to normal")
                self._fenced_from = 0.0
            elif last.blocked:
                gauges.usual_peak = max(gauges.usual_peak, last.peak / math.exp(excess))
        if self._during and self._before:
            self._after = self._after.merged(last.tally)
            if self._after.calls >= 1.5 * self._during.calls:
                before, during, after = self._before, self._during, self._after
                self._before, self._during, self._after = None, None, Tally()
                if self._lookout.convinced_by(
                    baseline.excess(before, during),
                    baseline.excess(after, during),
                    baseline.error(during, after),
                ):
                    baseline.tally, gauges.proven = during, True
                    gauges.aim(
                        min(gauges.target, last.throughput * last.tally.hold + 1),
                        "other processes are holding back for this dependency: joining them",
                    )
                    return Steady(gauges, load)
        return self

    def _watch(self, gauges: Gauges, load: Load) -> None:
        if gauges.cohort:
            if (during := gauges.cohort.result(load, PATIENCE)) is not None:
                gauges.cohort = None
                self._during = during if during.calls >= 4 else None
        elif (cohort := due(gauges, load, schedule.USUAL)) is not None:
            gauges.cohort, self._before = cohort, gauges.recent
            self._during, self._after = None, Tally()


SETTLE = 0.3


def due(gauges: Gauges, load: Load, pace: float) -> Cohort | None:
    hold = gauges.hold
    if (late := schedule.lateness(gauges.last_wall, load.wall, hold, pace)) is None:
        return None
    start = load.now - late
    since = max(load.now, start + schedule.SKEW + SETTLE * hold)
    return Cohort(since, start + schedule.dip_length(hold) - schedule.SKEW)


class Probing:
    name = "probing"

    def __init__(self, gauges: Gauges, load: Load, last: Round) -> None:
        excess = gauges.baseline.excess(last.tally)
        self._restore = self._above = min(gauges.target, load.limit)
        self._before, self._throughput = last.tally, last.throughput
        self._first = last.tally
        self._deadline = 0.0
        part = max(DEEPEST, min(SHALLOWEST, 0.8 * math.exp(-excess)))
        self._lower(gauges, load, part, f"latency is {times(excess)} normal")

    def _lower(self, gauges: Gauges, load: Load, part: float, why: str) -> None:
        level = max(load.min_limit, round(self._above * part))
        gauges.aim(level, f"{why}: trying a lower limit")
        gauges.cohort = None
        self._deadline = load.now + self._before.hold * (10 + 4 * gauges.enough / level)

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline, level, cohort = gauges.baseline, gauges.target, gauges.cohort
        if load.now > self._deadline:
            gauges.aim(self._restore, "too few calls ended to judge the lower limit")
            return Steady(gauges, load)
        if cohort is None:
            if load.limit <= level or load.in_flight <= level:
                gauges.cohort = Cohort(load.now)
            return self
        if cohort.until == math.inf and cohort.ended.calls >= gauges.enough:
            cohort.until = load.now
        if (dip := cohort.result(load, PATIENCE)) is None:
            return self
        fall, error = baseline.excess(self._before, dip), baseline.error(self._before, dip)
        held = level / dip.hold > HELD * self._throughput
        held = held or fall - error > 0.7 * math.log(self._above / level)
        normal = gauges.proven and not baseline.differs(dip)
        if held and not normal and level > load.min_limit:
            self._above, self._before = level, dip
            self._throughput = max(self._throughput, level / dip.hold)
            self._lower(gauges, load, 0.5, "throughput held, so calls still queue")
            return self
        responded = baseline.excess(self._first, dip) > 0.15 + 2 * baseline.error(self._first, dip)
        baseline.measure(dip, may_rise=not gauges.proven)
        gauges.proven = gauges.proven or responded
        knee = max(level, self._above * math.exp(-max(0.0, fall)))
        gauges.aim(knee, "")
        gauges.aim(
            knee * math.exp(allowance(gauges)),
            f"calls take {dip.hold * 1000:.3g} ms unloaded, and queue beyond about {knee:.0f}",
        )
        return Steady(gauges, load, streak=0 if responded else 3)


class Steady:
    name = "steady"

    def __init__(self, gauges: Gauges, load: Load, streak: int = 0) -> None:
        self.anchor = gauges.target
        self.trust = 0
        self.busy = gauges.target
        self._streak = streak
        self._alarms = 0
        self._blocked = True
        self.resume(gauges, load)

    def resume(self, gauges: Gauges, load: Load) -> State:
        gauges.restart(load.now)
        gauges.cohort = None
        return self

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline = gauges.baseline
        pace = schedule.RELAXED if self.trust >= TRUST else schedule.USUAL
        if cohort := due(gauges, load, schedule.HURRIED if baseline.disputed else pace):
            blocked, self._blocked = self._blocked, False
            if blocked or baseline.excess(gauges.recent) > CALM + baseline.error(gauges.recent):
                return Dipping(gauges, load, self, cohort)
            gauges.usual_peak = self.busy
            return Open(gauges, load)
        if (last := gauges.take_round(load, STEADY_HOLDS)) is None:
            return self
        self.busy += (min(last.throughput * last.tally.hold, last.peak) - self.busy) / 2
        self._blocked = self._blocked or last.blocked
        excess, error = baseline.excess(last.tally), baseline.error(last.tally)
        allowed = allowance(gauges)
        if excess < -SLOW - 2 * error:
            baseline.observe(last.tally)
        if baseline.disputed:
            if excess < allowed:
                baseline.disputed = None
            return self
        self._alarms = self._alarms + 1 if excess - 1.5 * error > allowed + ALARM else 0
        if self._alarms >= 2 and last.blocked:
            return Probing(gauges, load, last)
        self._streak = self._streak + 1 if excess < CALM_SHARE * allowed else 0
        step = GAIN * (allowed - max(excess, -error))
        if step > 0:
            if not last.blocked and last.peak * 1.3 < gauges.target:
                return self
            step = min(0.7, step * HASTE ** min(8, max(0, self._streak - 2)))
            target = gauges.target * math.exp(step)
        else:
            target = min(gauges.target, last.peak) * math.exp(step)
            target = min(gauges.target, max(target, FLOOR * self.anchor))
        if not 0.8 < target / self.anchor < 1.4:
            self.trust = min(self.trust, 1)
        gauges.aim(target, f"latency is {times(excess)} normal, aiming at {times(allowed)}", True)
        return self


class Dipping:
    name = "dipping"

    def __init__(self, gauges: Gauges, load: Load, steady: Steady, cohort: Cohort) -> None:
        self._steady, self._restore = steady, gauges.target
        self._cohort = gauges.cohort = cohort
        self._until = cohort.until + schedule.SKEW
        baseline = gauges.baseline
        excess = max(allowance(gauges), baseline.excess(gauges.recent))
        part = max(DIP_UNSURE, DIP_SURE * math.exp(-excess)) if steady.trust else DIP_UNSURE
        busy = min(gauges.target, load.limit, steady.busy * 1.15)
        self._level = max(load.min_limit, int(busy * part + 0.3))
        gauges.aim(self._level, "dipping, to measure unloaded latency", routine=True)

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        steady, baseline, cohort = self._steady, gauges.baseline, self._cohort
        if load.now < self._until:
            if load.limit > self._level:
                cohort.since = max(cohort.since, load.now)
            return self
        gauges.aim(self._restore, "the dip is over", routine=True)
        if (dip := cohort.result(load, PATIENCE)) is None:
            return self
        if dip.calls >= 2:
            disputed = baseline.disputed is not None
            fall = baseline.excess(gauges.recent, dip)
            if fall > 0.05 + 2 * baseline.error(gauges.recent, dip):
                gauges.proven = True
            if baseline.measure(dip, may_rise=disputed or not gauges.proven):
                steady.trust += 1
            else:
                steady.trust = 0
            if baseline.disputed:
                gauges.aim(max(gauges.target, steady.anchor), "latency did not fall in the dip")
            steady.anchor = gauges.target
        return steady.resume(gauges, load)
