"""A lane for each busy kind of call, and whether trouble is one kind's own or shared by all."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from ..._types import Outcome
from .demand import Demand
from .lane import Lane
from .law import LatencyLaw
from .timing import Sample

MOST_KINDS = 64  # with a lane of their own; the others count only towards the whole
SIGHTINGS = 4  # calls that earn a kind its lane; fewer lets a crawler's paths take them all
STALE = 10.0  # idle seconds after which a kind gives way to a new one; fewer loses baselines
ERROR_CALLS = 16  # over which a kind's share of errors is taken; fewer are noisy, more are late
# A kind fails alone if its share of errors is above FAILING while another's is below HEALTHY. The
# nearer the two are, the more often a cap that all kinds share is taken for one kind's.
FAILING, HEALTHY = 0.3, 0.05


@dataclass(slots=True)
class Kind:
    lane: Lane
    demand: Demand  # as it was at the last look in which this kind had calls
    blocked: bool = False  # by its own limit, since then
    error_share: float = 0.0
    blamed: bool = False  # for errors of its own, since it was last healthy
    healthy_at: float = -math.inf  # when a call last ended with `error_share` below HEALTHY


class Kinds:
    def __init__(self, new_lane: Callable[[int], Lane]) -> None:
        self._new_lane = new_lane
        self._kinds: dict[str | None, Kind] = {}
        self._sightings: Counter[str | None] = Counter()
        self._whole_was_limiting = False

    @property
    def limits(self) -> dict[str | None, int]:
        return {name: kind.lane.limit for name, kind in self._kinds.items() if kind.lane.limiting}

    def busy(self, now: float) -> list[Kind]:
        """The kinds that had calls in the look at `now`."""
        return [kind for kind in self._kinds.values() if kind.demand.now == now]

    def note_blocked(self, blocked: Mapping[str | None, int]) -> None:
        for name in blocked.keys() & self._kinds.keys():
            self._kinds[name].blocked = True

    def add(self, call: Sample, in_flight: int, whole_lane: Lane, whole: Demand) -> None:
        """Give a call that has ended to both of its lanes, and its error to one of them."""
        if (kind := self._find(call.kind, whole, ended=1)) is None:
            whole_lane.add(call, whole)
            return
        failed = call.outcome is not Outcome.SUCCESS
        kind.error_share += (failed - kind.error_share) / ERROR_CALLS
        if kind.error_share < HEALTHY:
            kind.healthy_at, kind.blamed = whole.now, False
        own = failed and (kind.lane.capped or self._fails_alone(kind))
        if own and not kind.blamed:
            kind.blamed = True
            whole_lane.forget_errors()  # they were this kind's
        whole_lane.add(call, whole, judge_error=not own)
        # The call's own count of the calls in flight includes other kinds.
        call = replace(call, concurrency=in_flight + 1)
        kind.lane.add(call, _demand(kind, whole, in_flight) if own else whole, judge_error=own)

    def look(
        self, whole: Demand, ended: Iterable[str | None], running: list[Sample], queued: bool
    ) -> None:
        """`queued` is whether any caller is waiting, if only for its kind's limit."""
        by_kind = defaultdict(list, {name: list[Sample]() for name in ended})
        for call in running:
            by_kind[call.kind].append(call)
        for name, calls in by_kind.items():
            if kind := self._find(name, whole, running=len(calls)):
                kind.demand, kind.blocked = _demand(kind, whole, len(calls), queued), False
                kind.lane.tick(kind.demand)
                kind.lane.look(kind.demand, calls)

    def search(self, whole: LatencyLaw, demand: Demand) -> None:
        """Have each law that suspects a queue search for it, or `whole` if all kinds share it."""
        was_limiting, self._whole_was_limiting = self._whole_was_limiting, whole.limiting
        if whole.limiting:
            return  # a kind's delay is then the whole's, or what is left of it
        if was_limiting:  # any delay that is left would start the same search again
            for kind in self._kinds.values():
                kind.lane.law.rule_out_queue()
            return
        suspects = [kind for kind in self.busy(demand.now) if kind.lane.law.suspicion]
        laws = [kind.lane.law for kind in suspects] + [whole] * bool(whole.suspicion)
        if shared := next((law for law in laws if self._is_shared(law, demand)), None):
            if shared.suspicion:
                whole.search(demand, shared.suspicion)
                self._kinds = {
                    name: k for name, k in self._kinds.items() if not k.lane.law.limiting
                }
            return
        for kind in suspects:
            if suspicion := kind.lane.law.suspicion:
                kind.lane.law.search(kind.demand, suspicion)
        if whole.suspicion:
            whole.rule_out_queue()

    def _fails_alone(self, kind: Kind) -> bool:
        return kind.error_share > FAILING and any(
            other.error_share < HEALTHY and other.healthy_at > kind.healthy_at
            for other in self._kinds.values()
        )

    def _is_shared(self, suspect: LatencyLaw, demand: Demand) -> bool:
        """Whether no kind is spared the wait, as far as shows, and no kind alone explains it."""
        if not (wait := suspect.waited(demand.now)):
            return False
        unsure, waiting = 0, []
        for kind in self._kinds.values():
            if kind.lane.law is suspect:
                waiting.append(kind)
                continue
            own = kind.lane.law.waited(demand.now, wait.value)
            if own and own.high < wait.value / 2:
                return False
            if own and own.low > 0:
                waiting.append(kind)
            elif kind.demand.now == demand.now:
                unsure += kind.demand.in_flight
        # A quiet kind may have had no call since the trouble began, so silence is no proof.
        is_lone_cause = len(waiting) == 1 and 2 * waiting[0].demand.in_flight > demand.in_flight
        return 2 * unsure <= demand.in_flight and not is_lone_cause

    def _find(
        self, name: str | None, whole: Demand, ended: int = 0, running: int = 0
    ) -> Kind | None:
        """The kind's record, if it has had enough calls to earn one."""
        if name in self._kinds:
            return self._kinds[name]
        if len(self._sightings) > SIGHTINGS * MOST_KINDS:
            self._sightings.clear()
        self._sightings[name] += ended
        if self._sightings[name] + running < SIGHTINGS:
            return None
        if len(self._kinds) >= MOST_KINDS:
            stalest = min(self._kinds, key=lambda name: self._kinds[name].demand.now)
            if whole.now - self._kinds[stalest].demand.now < STALE:
                return None
            del self._kinds[stalest]
        self._kinds[name] = Kind(self._new_lane(whole.limit), whole)
        return self._kinds[name]


def _demand(kind: Kind, whole: Demand, in_flight: int, queued: bool = False) -> Demand:
    limit = kind.lane.limit if kind.lane.limiting else whole.limit
    full = kind.blocked or in_flight >= limit
    return replace(
        whole,
        limit=limit,
        min_limit=1,
        kinds_limited=False,
        in_flight=in_flight,
        peak=max(limit, in_flight) if kind.blocked else in_flight,
        blocked=kind.blocked,
        waiting=whole.waiting or (full and queued),
    )
