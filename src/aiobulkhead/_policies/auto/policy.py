"""`Auto`, and the controller that joins its two halves: latency's limit and pushback's ceiling."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from types import SimpleNamespace
from typing import cast

from ... import _checks
from ..._types import Outcome
from ..detail import AdmittedCall, DetailedLoad
from ..protocol import Controller, Decision, Load
from .ceiling import Ceiling
from .kinds import Kinds
from .law import HEADROOM, SPARE, Law
from .timing import MEMORY, Timed

LOOKS_PER_HOLD = 4  # more cost CPU; fewer blur a probe
LOOK_COST = 4e-5  # the fewest seconds between looks, for each call that a look has to walk
IDLE = 0.02  # the fewest seconds between looks while it is open and nobody is held back
TICKS = (0.002, 0.05)  # seconds between ticks; longer is late to make room for a surge
BLIND = 128  # slots that are added while no call succeeds

_SUCCESS = Outcome.SUCCESS
_NONE: Mapping[str | None, int] = {}  # shared, since an empty dict takes memory too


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
    __slots__ = (
        *("_backlog_at", "_blocked", "_ceiling", "_ended", "_in_flight", "_interval", "_kinds"),
        *("_law", "_look_at", "_most_ended", "_peak", "_room", "_times", "_tolerance"),
        "kind_limits",
    )

    def __init__(self, settings: Auto) -> None:
        self._tolerance = settings.tolerance
        self._law, self._ceiling = Law(settings.tolerance), Ceiling(settings.overload_rate)
        self._kinds: Kinds | None = None
        self.kind_limits: Mapping[str | None, int] = _NONE
        # Since the last look, like the peak and the callers blocked: three numbers and a kind each.
        self._times = array("d")
        self._ended: list[str | None] = []
        self._peak = self._blocked = self._in_flight = self._room = 0
        self._most_ended, self._interval = MEMORY, TICKS[0]
        self._look_at = self._backlog_at = -math.inf

    @property
    def state(self) -> str:
        return "pushed back" if self._ceiling.limit < self._law.target else self._law.state

    @property
    def interval(self) -> float:
        return min(self._interval, self._ceiling.interval)

    @property
    def wants_fewer(self) -> bool:
        return self._ceiling.limit < 2

    @property
    def baseline(self) -> float | None:
        if self._law.state == "warming up":
            return None
        return sum(self._law.baseline.latencies) / len(self._law.baseline.latencies)

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        call = SimpleNamespace(began=began, kind=None, concurrency=self._in_flight)
        self.observe(cast(AdmittedCall, call), latency, held, outcome)

    def observe(self, call: AdmittedCall, latency: float, held: float, outcome: Outcome) -> None:
        if outcome is not _SUCCESS:
            self._ceiling.failed(call, held, outcome)
            return
        if self._ceiling.watching:
            self._ceiling.succeeded(call, held)
        if len(self._ended) < self._most_ended:
            self._times.fromlist([call.began, latency, held])
            self._ended.append(call.kind)

    def tick(self, load: Load) -> Decision | None:
        law, ceiling = self._law, self._ceiling
        if load.overridden or not law.target:
            ceiling.reset()
            law.override(load)
        was_held, self._in_flight = ceiling.limit < math.inf, load.in_flight
        ceiling.tick(load, law.target)
        self._peak, self._blocked = max(self._peak, load.peak), self._blocked + load.blocked
        if self._kinds and isinstance(load, DetailedLoad):
            self._kinds.blocked.update(load.blocked_by_kind)
        if self._ended:
            self._room = int(HEADROOM * load.peak) + BLIND
        if load.waiting and load.peak >= load.limit:
            self._backlog_at = load.now
        # A backlog takes any room at once, though its queue is empty for a moment after each rise.
        if not law.limiting and load.now > self._backlog_at + law.timeline.hold:
            law.make_room(load.peak, self._room)
        if load.now >= self._look_at:
            self._look(load)
        most = load.max_limit if law.limiting else min(load.max_limit, 2 * ceiling.level + SPARE)
        law.target = max(load.min_limit, min(most, law.target))
        if (limit := int(min(law.target + 0.5, ceiling.limit))) == load.limit:
            return None
        if ceiling.limit < law.target or (was_held and ceiling.limit == math.inf):
            return Decision(limit, ceiling.reason, ceiling.routine)
        return Decision(limit, law.reason, law.routine)

    def _look(self, load: Load) -> None:
        law, now, numbers = self._law, load.now, iter(self._times)
        ended: list[Timed] = list(zip(numbers, numbers, numbers, repeat(True), self._ended))
        self._times, self._ended = array("d"), []
        if isinstance(load, DetailedLoad):
            calls = [(call.began, call.latency, call.kind) for call in load.calls()]
        else:
            calls = [(began, latency, None) for began, latency in load.running()]
        running: list[Timed] = [
            (began, now - began if took is None else took, now - began, took is not None, kind)
            for began, took, kind in calls
        ]
        seen = replace(load, peak=self._peak, blocked=self._blocked)
        if self._ceiling.limit < law.target:  # it is not latency that holds callers back
            seen.blocked = seen.waiting = 0
        self._peak = self._blocked = 0
        law.look(seen, ended, running)
        if law.timeline.count and not self._ceiling.watching:
            self._ceiling.hold = law.timeline.hold
        if law.limiting:
            self._kinds = None
        elif self._kinds is None and any(call[4] is not None for call in ended):
            self._kinds = Kinds(self._tolerance)
        kinds = self._kinds
        if kinds.look(seen, ended, running, law) if kinds else law.rise:
            law.search(seen)
            kinds = self._kinds = None
        self.kind_limits = kinds.limits if kinds else _NONE
        lanes = [lane.law for lane in kinds.busy(now)] if kinds else []
        holds = [each.timeline.hold for each in (law, *lanes) if each.timeline.count]
        hold = min(holds, default=max((call[2] for call in running), default=0.0))
        quiet = law.state == "open" and not (seen.blocked or seen.waiting or self.kind_limits)
        least = IDLE if quiet else TICKS[0]
        wait = max(least, hold / LOOKS_PER_HOLD, LOOK_COST * (len(ended) + len(running)))
        self._look_at, self._interval = now + wait - 1e-9, min(TICKS[1], wait)
        self._most_ended = MEMORY + 2 * load.limit
