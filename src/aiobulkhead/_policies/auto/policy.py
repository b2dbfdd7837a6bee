"""`Auto`, and the controller that joins its two halves: latency's limit and pushback's ceiling."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ... import _checks
from ..._types import Outcome
from ..protocol import Controller, Decision, Load
from .gauges import Gauges
from .pushback import Pushback
from .states import HEADROOM, SPARE, Open, State, Steady, Warming

# Ticks in one hold time, and the fewest seconds between two. More often costs CPU; less blurs dips.
TICKS_PER_HOLD, SHORTEST_INTERVAL = 5, 0.001
# With room to spare, a tick can wait for this many calls, up to these seconds. Less costs CPU on
# every healthy call; more is late to see a surge.
LEISURELY_CALLS, LEISURELY_SECONDS = 40, 0.05
# An overload that took this many unloaded calls' time is a timeout. Less overlooks slow 429s.
TIMEOUT_HOLDS = 4
# Overloads kept for the next tick, of which there is none while the limit is pinned.
MOST_OVERLOADS = 1000

_SUCCESS, _OVERLOAD = Outcome.SUCCESS, Outcome.OVERLOAD


@dataclass(frozen=True, kw_only=True)
class Auto:
    """Finds the limit at which calls begin to queue, and stays just above it.

    `tolerance` is the extra latency that is acceptable under overload: 0.25 is about a quarter.
    `overload_rate` is the share of calls that may get a 429 while it looks for more capacity.
    """

    tolerance: float = 0.25
    overload_rate: float = 0.02

    def __post_init__(self) -> None:
        _checks.number("tolerance", self.tolerance, positive=True, most=10)
        _checks.number("overload_rate", self.overload_rate, positive=True, most=0.25)

    def start(self) -> Controller:
        return _AutoController(self)


class _AutoController:
    __slots__ = ("_began", "_gauges", "_overloads", "_pushback", "_state", "_successes", "interval")

    def __init__(self, settings: Auto) -> None:
        self._gauges, self._pushback = Gauges(settings.tolerance), Pushback(settings.overload_rate)
        self._state: State = Warming(self._gauges)
        self._successes, self._began = 0, 0.0  # since the last tick, and when the last one began
        self._overloads: list[tuple[float, float]] = []  # (began, latency), since the last tick
        self.interval = SHORTEST_INTERVAL

    @property
    def state(self) -> str:
        return "pushed back" if self._pushback.ceiling < self._gauges.target else self._state.name

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        if outcome is _SUCCESS:
            gauges = self._gauges
            self._successes += 1
            self._began = began
            gauges.tally.add(latency, held)
            for cohort in gauges.cohorts:
                if cohort.since <= began < cohort.until:
                    cohort.ended.add(latency, held)
        elif outcome is _OVERLOAD and len(self._overloads) < MOST_OVERLOADS:
            self._overloads.append((began, latency))

    def tick(self, load: Load) -> Decision | None:
        gauges, pushback = self._gauges, self._pushback
        if load.overridden or not gauges.target:
            self._start_from(load)
        successes, self._successes, old_ceiling = self._successes, 0, pushback.ceiling
        self._push_back(load, successes)
        gauges.note(load)
        self._state = self._state.tick(gauges, load, successes)
        gauges.target = max(load.min_limit, min(load.max_limit, gauges.target))
        gauges.last_wall = load.wall
        self.interval = self._next_tick(load)
        if (limit := int(min(gauges.target + 0.5, pushback.ceiling))) == load.limit:
            return None
        if pushback.ceiling < gauges.target or pushback.ceiling == math.inf != old_ceiling:
            return Decision(limit, *pushback.explain(old_ceiling))
        return Decision(limit, gauges.reason, gauges.routine)

    def _next_tick(self, load: Load) -> float:
        hold = self._gauges.tally.hold if isinstance(self._state, Warming) else self._gauges.hold
        interval = max(SHORTEST_INTERVAL, hold / TICKS_PER_HOLD)
        if isinstance(self._state, Open) and 2 * load.peak < load.limit:
            return max(interval, min(LEISURELY_SECONDS, LEISURELY_CALLS * hold / max(1, load.peak)))
        return interval

    def _start_from(self, load: Load) -> None:
        """Take the limit as given, and drop whatever experiment it has spoilt."""
        gauges = self._gauges
        gauges.aim(load.limit, "going on from the limit that was set", routine=True)
        self._pushback.lift()
        self._overloads.clear()
        self._successes = 0
        if isinstance(self._state, Open):
            self._state = Open(gauges, load, load.limit)
        elif not isinstance(self._state, Warming):
            self._state = Steady(gauges, load)

    def _push_back(self, load: Load, successes: int) -> None:
        gauges, pushback, warm = self._gauges, self._pushback, not isinstance(self._state, Warming)
        if successes:
            pushback.succeeded(successes, self._began, gauges.target)
        for began, latency in self._overloads:
            slow = warm and latency > TIMEOUT_HOLDS * gauges.baseline.tally.hold
            pushback.overloaded(began, slow, load)
        self._overloads.clear()
        if gauges.ceiling < pushback.ceiling == math.inf and isinstance(self._state, Open):
            # No call has tested the room above the ceiling, so grow into it.
            gauges.target = min(gauges.target, HEADROOM * load.limit + SPARE)
        gauges.ceiling = pushback.ceiling
        if warm and pushback.outage:  # the few calls that get through say nothing of a queue
            gauges.restart(load.now)
