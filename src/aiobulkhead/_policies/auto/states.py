"""The states of the law. Each one's `tick` aims the limit and returns the state to go on in.

warming -> open <-> probing -> steady <-> dipping
             ^---------------------'
"""

from __future__ import annotations

import math
from typing import Protocol

from ..protocol import Load
from . import schedule
from .baseline import YOUNG, Baseline
from .gauges import ROUND_CALLS, Gauges, Round
from .lookout import Lookout
from .tally import Cohort, Tally

WARM_PATIENCE = 8.0
PATIENCE = 1.5
UNIFORM = 0.12
GROWTH = 1.0
HEADROOM, SPARE = 2.5, 4
FENCE = 1.7
SLOW = 0.3
CALM = 0.12
FORGET = 0.998
DEEPEST, SHALLOWEST = 0.3, 0.55
HELD = 0.75
FLAT, SMALL = 0.18, 2.3
TINY = 2.0
GAIN = 0.4
STEADY_HOLDS = 1.5
FLOOR = 0.7
ALARM = 0.35
DIP_UNSURE, DIP_SURE = 0.5, 0.85
TRUST = 3
LOWEST = 1
AGAIN = 0
STRICT = 1
EAGER = 1
DISCOUNT = 0
WATCH_PACE = 6.4
FUTILE = 0.08
SECOND = 1
YOUTH = 25
RISE_Z = 2.5
RISE = 0.1
JOIN = 1.0
REBOUND_ROUNDS = 8
SUNK = 4
PROBE_HOLDS = 4
DEEPER = 0.5
QUEUED = 0.6
YIELD = 0.7
CALM_SHARE = 0.4
HASTE = 1.8


class State(Protocol):
    name: str

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State: ...


def allowance(gauges: Gauges) -> float:
    share = FLAT + SMALL / math.sqrt(gauges.target) + TINY / gauges.target**2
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
        return Open(gauges, load, calm=first.variance <= UNIFORM or credit > first.calls, first=first)


class Open:
    name = "open"

    def __init__(self, gauges: Gauges, load: Load, calm: bool = True, first=None) -> None:
        self._first, self._rounds, self._waited = first, 0, 0
        self._since_first = Tally()
        gauges.restart(load.now)
        gauges.cohort = None
        self._calm = calm
        self._suspicion = 0
        self._fenced_from = 0.0
        self._peak = self._last_peak = 0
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
        growing = last.peak > 1.25 * self._last_peak
        self._peak = self._last_peak = last.peak
        self._rounds += 1
        if self._first and self._rounds <= YOUTH:
            if LOWEST and not growing and baseline.excess(last.tally, self._first) < -RISE - RISE_Z * baseline.error(last.tally, self._first):
                self._first = last.tally
                gauges.recent = last.tally
                self._rounds = min(self._rounds, YOUTH - AGAIN)
            rise = baseline.excess(gauges.recent, self._first)
            if rise - RISE_Z * baseline.error(gauges.recent, self._first) > RISE:
                baseline.tally = self._first
                if excess > 2 * slow:
                    gauges.proven = True
                    gauges.aim(min(gauges.target, last.peak), "")
                    return probe(gauges, load, last)
                gauges.aim(min(gauges.target, last.peak / math.exp(rise) * JOIN), "latency rose with the first calls")
                return Steady(gauges, load)
        if excess - 1.5 * error > slow:
            fence = FENCE * gauges.usual_peak + SPARE
            if fence < gauges.target:
                self._fenced_from = max(self._fenced_from, gauges.target)
                gauges.aim(fence, f"latency is {times(excess)} normal: taking in the slack")
            self._suspicion += 1
            if last.blocked and self._suspicion >= 2:
                return probe(gauges, load, last)
        else:
            self._suspicion = 0
            self._calm = excess - error <= slow
            if not growing:
                baseline.observe(last.tally)
            if excess < CALM + error:
                gauges.usual_peak = max(gauges.usual_peak * FORGET, last.peak)
                if self._fenced_from > gauges.target:
                    gauges.aim(self._fenced_from, "latency is back to normal")
                self._fenced_from = 0.0
            elif last.blocked:
                gauges.usual_peak = max(gauges.usual_peak, last.peak / math.exp(excess))
        if self._during and self._before:
            self._after = self._after.merged(last.tally, self._during.calls)
            self._waited += 1
            rebound = baseline.excess(self._after, self._during) > 0.6 * baseline.excess(self._before, self._during)
            if self._after.calls >= 1.2 * self._during.calls and (rebound or self._waited > REBOUND_ROUNDS):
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
        elif (cohort := due(gauges, load, WATCH_PACE)) is not None:
            gauges.cohort, self._before = cohort, gauges.recent
            self._during, self._after, self._waited = None, Tally(), 0


SETTLE = 0.3


def due(gauges: Gauges, load: Load, pace: float) -> Cohort | None:
    hold = gauges.hold
    if (late := schedule.lateness(gauges.last_wall, load.wall, hold, pace)) is None:
        return None
    start = load.now - late
    since = max(load.now, start + schedule.SKEW + SETTLE * hold)
    return Cohort(since, start + schedule.dip_length(hold) - schedule.SKEW)


def probe(gauges, load, last):
    excess = gauges.baseline.excess(last.tally)
    part = max(DEEPEST, min(SHALLOWEST, 0.8 * math.exp(-excess)))
    above = min(gauges.target, last.peak)
    return Probing(gauges, load, last.tally, last.throughput, above, part, f"latency is {times(excess)} normal")


class Probing:
    name = "probing"

    def __init__(self, gauges, load, before, throughput, above, part, why, start=None) -> None:
        self._start = start or (before, above)
        self._first = start is None
        self._before, self._throughput, self._above = before, throughput, above
        level = max(load.min_limit, round(above * part))
        gauges.aim(level, f"{why}: trying a lower limit")
        gauges.cohort = None
        self._deadline = load.now + before.hold * (10 + 4 * gauges.enough / level)

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline, level, cohort = gauges.baseline, gauges.target, gauges.cohort
        if load.now > self._deadline or gauges.ceiling < level:
            gauges.aim(self._start[1], "too few calls ended to judge the lower limit")
            return Steady(gauges, load)
        if cohort is None:
            if load.limit <= level or load.in_flight <= level:
                gauges.cohort = Cohort(load.now)
            return self
        if cohort.until == math.inf and (calls := cohort.ended.calls) >= 3:
            if calls >= gauges.enough or load.now - cohort.since > PROBE_HOLDS * cohort.ended.hold:
                cohort.until = load.now
        if (dip := cohort.result(load, PATIENCE)) is None:
            return self
        fall, error = baseline.excess(self._before, dip), baseline.error(self._before, dip)
        held = level / dip.hold > HELD * self._throughput
        held = held or fall - error > QUEUED * math.log(self._above / level)
        high = baseline.differs(dip) and baseline.excess(dip) > 0
        if level > load.min_limit and (held and (baseline.differs(dip) or not baseline.measured) or high and self._first and SECOND):
            throughput = max(self._throughput, level / dip.hold)
            return Probing(gauges, load, dip, throughput, level, DEEPER, "calls still queue", self._start)
        top, limit = self._start
        relief = baseline.excess(top, dip)
        responded = relief - 2 * baseline.error(top, dip) > 0.15
        if not gauges.proven and high:
            baseline.tally = dip
            agrees = False
        else:
            agrees = baseline.measure(dip, may_rise=False)
        gauges.proven = gauges.proven or responded
        knee = max(level, self._above * math.exp(-max(0.0, fall)))
        if fall < 2 * error + 0.05:
            knee = max(knee, min(limit * math.exp(-max(0.0, relief)), 2 * self._above if responded else limit))
        if not responded and gauges.proven:
            knee = min(knee, limit / math.exp(allowance(gauges)))
        gauges.aim(knee, "")
        gauges.aim(
            knee * math.exp(allowance(gauges)),
            f"calls take {dip.hold * 1000:.3g} ms unloaded, and queue beyond about {knee:.0f}",
        )
        gauges.recent = dip
        return Steady(gauges, load, trust=int(agrees))


class Steady:
    name = "steady"

    def __init__(self, gauges: Gauges, load: Load, trust: int = 0) -> None:
        self.anchor = gauges.target
        self.trust = trust
        self.busy = gauges.target
        self._streak = 0
        self._alarms = self._sunk = 0
        self._blocked = True
        self.resume(gauges, load)

    def resume(self, gauges: Gauges, load: Load) -> State:
        gauges.restart(load.now)
        gauges.cohort = None
        return self

    def tick(self, gauges: Gauges, load: Load, successes: int) -> State:
        baseline = gauges.baseline
        pace = schedule.RELAXED if self.trust >= TRUST else schedule.USUAL
        if cohort := due(gauges, load, schedule.HURRIED if baseline.disputed or EAGER and not self.trust else pace):
            blocked, self._blocked = self._blocked, False
            if blocked and gauges.ceiling >= gauges.target or baseline.excess(gauges.recent) > CALM + baseline.error(gauges.recent):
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
        self._sunk = self._sunk + 1 if gauges.target <= FLOOR * self.anchor * 1.02 and excess > allowed else 0
        if (self._alarms >= 2 or self._sunk >= SUNK) and last.blocked:
            return probe(gauges, load, last)
        self._streak = self._streak + 1 if excess < CALM_SHARE * allowed else 0
        step = GAIN * (allowed - max(excess, -2 * error))
        if step > 0:
            if last.peak * 1.3 + 1 < gauges.target:
                return self
            step = min(0.7, step * HASTE ** min(8, max(0, self._streak - 2)))
            target = gauges.target * math.exp(step)
        else:
            target = min(gauges.target, last.peak + 1) * math.exp(step)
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
        self._usual = due(gauges, load, schedule.USUAL) is not None
        self._until = cohort.until + schedule.SKEW
        baseline = gauges.baseline
        excess = max(allowance(gauges), baseline.excess(gauges.recent))
        part = max(DIP_UNSURE, DIP_SURE * math.exp(-excess)) if steady.trust else DIP_UNSURE
        busy = min(gauges.target, load.limit, steady.busy * 1.15)
        self._level = max(load.min_limit, int(busy * part + 0.3))
        self._depth = math.log(max(1.2, busy / self._level))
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
            fall, error = baseline.excess(gauges.recent, dip), baseline.error(gauges.recent, dip)
            queued = fall - error > max(QUEUED * self._depth, allowance(gauges) + 0.1)
            if queued and self._level > load.min_limit and (baseline.differs(dip) or not steady.trust):
                throughput = self._level / dip.hold
                return Probing(gauges, load, dip, throughput, self._level, DEEPER, "calls still queue", (gauges.recent, self._restore))
            gauges.proven = gauges.proven or fall > FUTILE + error
            if not gauges.proven and fall < FUTILE:
                baseline.tally, gauges.usual_peak = dip, self._restore
                return Open(gauges, load)
            if baseline.measure(dip, may_rise=self._usual or not STRICT):
                steady.trust += 1
            else:
                steady.trust = 0
            if baseline.disputed and fall < error:
                gauges.aim(max(gauges.target, steady.anchor), "latency did not fall in the dip")
            steady.anchor = gauges.target
        return steady.resume(gauges, load)
