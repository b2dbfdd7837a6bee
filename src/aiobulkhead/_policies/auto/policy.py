"""`Auto`, and the controller that joins its two halves: latency's limit and pushback's ceiling."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ... import _checks
from ..._outcome import Outcome
from ..protocol import Controller, Decision, Load
from .gauges import Gauges
from .pushback import Pushback
from .states import Open, State, Steady, Warming

# Ticks in one hold time, and the fewest seconds between two. More often costs CPU; less blurs dips.
TICKS_PER_HOLD, SHORTEST_INTERVAL = 5, 0.001
# An overload that took this many hold times is a timeout, and not a refusal.
TIMEOUT_HOLDS = 4
CEILING_ROOM = 1.5

_SUCCESS, _OVERLOAD = Outcome.SUCCESS, Outcome.OVERLOAD


@dataclass(frozen=True, kw_only=True)
class Auto:
    """Finds the limit at which calls begin to queue, and stays just above it."""

    tolerance: float = 0.25
    overload_rate: float = 0.02

    def __post_init__(self) -> None:
        _checks.number("tolerance", self.tolerance, positive=True, most=10)
        _checks.number("overload_rate", self.overload_rate, positive=True, most=0.25)

    def start(self) -> Controller:
        return _AutoController(self)


class _AutoController:
    __slots__ = ("_gauges", "_overloads", "_pushback", "_state", "_successes", "interval")

    def __init__(self, settings: Auto) -> None:
        self._gauges, self._pushback = Gauges(settings.tolerance), Pushback(settings.overload_rate)
        self._state: State = Warming(self._gauges)
        self._successes = 0
        self._overloads: list[float] = []
        self.interval = SHORTEST_INTERVAL

    @property
    def state(self) -> str:
        return "pushed back" if self._pushback.ceiling < self._gauges.target else self._state.name

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        if outcome is _SUCCESS:
            gauges = self._gauges
            self._successes += 1
            gauges.tally.add(latency, held)
            if (cohort := gauges.cohort) is not None and cohort.since <= began < cohort.until:
                cohort.ended.add(latency, held)
        elif outcome is _OVERLOAD:
            self._overloads.append((began, latency))

    def tick(self, load: Load) -> Decision | None:
        gauges, pushback = self._gauges, self._pushback
        warming = isinstance(self._state, Warming)
        if not gauges.target:
            gauges.target = load.limit
        successes, self._successes = self._successes, 0
        ceiling = pushback.ceiling
        if successes:
            pushback.succeeded(successes, gauges.target)
        hold = gauges.tally.hold if warming and gauges.tally.calls else 0 if warming else gauges.hold
        for began, latency in self._overloads:
            slow = not warming and latency > TIMEOUT_HOLDS * gauges.baseline.tally.hold
            pushback.overloaded(began, load.now, slow, min(load.limit, load.in_flight), load.min_limit)
        self._overloads.clear()
        blocked = bool(load.blocked or load.waiting)
        gauges.ceiling = pushback.ceiling
        if pushback.outage and not warming:
            gauges.restart(load.now)
        gauges.note(load.peak, blocked)
        self._state = self._state.tick(gauges, load, successes)
        gauges.last_wall = load.wall
        gauges.target = max(load.min_limit, min(load.max_limit, gauges.target))
        self.interval = max(SHORTEST_INTERVAL, hold / TICKS_PER_HOLD)
        limit = int(min(gauges.target + 0.5, pushback.ceiling))
        if limit == load.limit:
            return None
        if pushback.ceiling < gauges.target:
            return Decision(limit, "overloads", True)
        return Decision(limit, gauges.reason, gauges.routine)
