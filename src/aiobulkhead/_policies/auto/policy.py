"""`Auto`, and the controller that feeds its lanes and decides how often they look."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ... import _checks
from ..._types import Outcome
from ..detail import AdmittedCall, DetailedLoad
from ..protocol import Controller, Decision, Load
from .demand import Demand
from .kinds import Kinds
from .lane import Lane
from .timing import Sample

LOOKS_PER_CALL_TIME = 4  # more cost CPU; fewer are late to see a queue, and blur a dip
# The fewest seconds between looks, for each call in flight and each that has ended. Fewer cost CPU
# at high rates; more are late to see a queue of short calls.
RUNNING_COST, ENDED_COST = 4e-5, 1e-4
QUIET_INTERVAL = 0.02  # the fewest seconds between looks while nobody is held back
SHORTEST_INTERVAL = 0.002  # between ticks; shorter costs CPU
LONGEST_INTERVAL = 0.05  # between ticks; longer is late to make room for a surge
# Successes that are timed between two ticks, on top of one for each call in flight. More cost time
# and memory; fewer slow the estimates down.
SAMPLED = 24
MOST_UNREAD = 10_000  # calls that are kept while there are no ticks, as under `pin()`

_SUCCESS = Outcome.SUCCESS  # a global is quicker to look up than an enum's member
_NO_LIMITS: Mapping[str | None, int] = {}  # shared, since an empty dict takes memory too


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
    """A *tick* is cheap, and judges errors. A *look* walks the calls in flight, for latency."""

    __slots__ = (
        *("_blocked", "_ended", "_ended_kinds", "_in_flight", "_kinds", "_look_at", "_most_ended"),
        *("_peak", "_settings", "_whole", "interval", "kind_limits"),
    )

    def __init__(self, settings: Auto) -> None:
        self._settings = settings
        self._whole = self._new_lane(0)  # the first tick gives it the bulkhead's limit
        self._kinds: Kinds | None = None  # until calls of two kinds have been seen
        self.kind_limits = _NO_LIMITS
        self.interval, self._look_at = SHORTEST_INTERVAL, -math.inf
        self._in_flight, self._most_ended = 0, SAMPLED
        self._ended: list[Sample] = []  # since the last tick
        # Since the last look.
        self._ended_kinds: tuple[str | None, ...] = ()
        self._peak, self._blocked = 0, False

    @property
    def state(self) -> str:
        return self._whole.state

    @property
    def baseline(self) -> float | None:
        return self._whole.law.baseline

    @property
    def wants_fewer(self) -> bool:
        return self._whole.wants_fewer

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        if len(self._ended) < (self._most_ended if outcome is _SUCCESS else MOST_UNREAD):
            self._ended.append(Sample(began, latency, held, None, outcome, self._in_flight))

    def observe(self, call: AdmittedCall, latency: float, held: float, outcome: Outcome) -> None:
        if len(self._ended) < (self._most_ended if outcome is _SUCCESS else MOST_UNREAD):
            self._ended.append(
                Sample(
                    call.began,
                    latency,
                    held,
                    call.kind,
                    outcome,
                    call.concurrency,
                    call.unreachable,
                )
            )

    def tick(self, load: Load) -> Decision | None:
        whole, demand = self._whole, _demand(load)
        if load.overridden or not whole.limit:
            whole.override(demand)
        self._take_in_ended(load, demand)
        whole.tick(demand)
        self._in_flight = load.in_flight
        self._peak, self._blocked = max(self._peak, load.peak), self._blocked or demand.blocked
        going_idle = load.in_flight <= 1 < load.peak  # unread calls would stay in memory
        if load.now >= self._look_at or going_idle:
            demand.peak, demand.blocked = self._peak, self._blocked
            demand.kinds_limited = bool(self.kind_limits)
            self._look(load, demand)
        if self._kinds:
            self.kind_limits = self._kinds.limits
        counts_all = whole.watches_errors or self.kind_limits
        self._most_ended = MOST_UNREAD if counts_all else SAMPLED + load.peak
        return whole.decide(load.limit)

    def _take_in_ended(self, load: Load, demand: Demand) -> None:
        ended, self._ended = self._ended, []
        self._ended_kinds = tuple({*self._ended_kinds, *(call.kind for call in ended)})
        if self._kinds and isinstance(load, DetailedLoad):
            self._kinds.note_blocked(load.blocked_by_kind)
            for call in ended:
                self._kinds.add(call, load.in_flight_by_kind.get(call.kind, 0), self._whole, demand)
        else:
            for call in ended:
                self._whole.add(call, demand)

    def _look(self, load: Load, demand: Demand) -> None:
        whole, running = self._whole, _running(load)
        ended = whole.look(demand, running)
        if not self._kinds and len({*self._ended_kinds, *(c.kind for c in running)}) > 1:
            self._kinds = Kinds(self._new_lane)
        laws = [whole.law]
        if self._kinds:
            self._kinds.look(demand, self._ended_kinds, running, load.waiting > 0)
            self._kinds.search(whole.law, demand)
            laws += [kind.lane.law for kind in self._kinds.busy(load.now)]
            self._ended_kinds = ()
        elif whole.law.suspicion:
            whole.law.search(demand, whole.law.suspicion)
        for law in laws:
            law.rest(demand.in_flight)
        oldest = max((call.held for call in running), default=0.0)
        call_time = min((law.call_time for law in laws if law.call_time), default=oldest)
        quiet = not (whole.limiting or self.kind_limits or demand.blocked or load.waiting)
        wait = max(
            QUIET_INTERVAL if quiet else SHORTEST_INTERVAL,
            call_time / LOOKS_PER_CALL_TIME,
            RUNNING_COST * len(running) + ENDED_COST * ended,
        )
        self._look_at, self.interval = load.now + wait - 1e-9, min(LONGEST_INTERVAL, wait)
        self._peak, self._blocked = 0, False

    def _new_lane(self, limit: int) -> Lane:
        return Lane(self._settings.tolerance, self._settings.overload_rate, limit)


def _demand(load: Load) -> Demand:
    return Demand(
        now=load.now,
        wall=load.wall,
        limit=load.limit,
        min_limit=load.min_limit,
        max_limit=load.max_limit,
        in_flight=load.in_flight,
        peak=load.peak,
        blocked=load.blocked > 0,
        waiting=load.waiting > 0 and load.peak >= load.limit,
    )


def _running(load: Load) -> list[Sample]:
    if isinstance(load, DetailedLoad):
        return [Sample.in_flight(c.began, c.latency, c.kind, load.now) for c in load.calls()]
    return [Sample.in_flight(began, latency, None, load.now) for began, latency in load.running()]
