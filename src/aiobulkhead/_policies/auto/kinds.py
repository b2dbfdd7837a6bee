"""A law for each busy kind of call, and whether a queue is one kind's own or shared by all."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from ..protocol import Load
from .law import Law
from .timing import COHORT, Cohort, Timed

MOST_KINDS = 64  # with a law of their own; the others count only towards the whole
SIGHTINGS = 4  # calls that earn a kind its law, so that a crawler's paths do not
STALE = 10.0  # seconds without a call, after which a kind gives way to a new one


@dataclass(slots=True)
class Lane:
    law: Law
    load: Load  # as this kind last saw it
    recent: list[Timed] = field(default_factory=list)


class Kinds:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self.lanes: dict[str | None, Lane] = {}
        self.blocked: Counter[str | None] = Counter()
        self._sightings: Counter[str | None] = Counter()

    @property
    def limits(self) -> dict[str | None, int]:
        laws = ((kind, lane.law) for kind, lane in self.lanes.items())
        return {kind: round(law.target) for kind, law in laws if law.limiting}

    def busy(self, now: float) -> list[Lane]:
        """The kinds that had calls in the look at `now`."""
        return [lane for lane in self.lanes.values() if lane.load.now == now]

    def look(self, load: Load, ended: list[Timed], running: list[Timed], whole: Law) -> bool:
        """Let each kind's law look, and search if it is alone. Returns whether `whole` should."""
        calls: defaultdict[str | None, tuple[list[Timed], list[Timed]]]
        calls = defaultdict(lambda: ([], []))
        for index, some in enumerate((ended, running)):
            for call in some:
                calls[call[4]][index].append(call)
        for kind, (done, open_) in calls.items():
            if lane := self.lanes.get(kind) or self._admit(kind, len(done), len(open_), load):
                law, blocked = lane.law, self.blocked[kind]
                limit = round(law.target) if law.limiting else load.limit
                full = load.peak >= load.limit or len(open_) >= limit
                lane.load = replace(
                    load,
                    limit=limit,
                    min_limit=1,
                    in_flight=len(open_),
                    peak=limit if blocked else len(open_),
                    waiting=load.waiting if full else 0,
                    blocked=blocked,
                )
                lane.recent = (lane.recent + done)[-COHORT:]
                law.detects_peers = len(self.lanes) > 1
                law.look(lane.load, done, open_)
        whole.detects_peers = len(self.lanes) < 2
        self.blocked.clear()
        suspects = [each for each in self.busy(load.now) if each.law.rise]
        if any(self._is_shared(law, load.now) for law in (whole, *(each.law for each in suspects))):
            return whole.state == "open"
        for lane in suspects:
            lane.law.search(lane.load)
        return False

    def _is_shared(self, suspect: Law, now: float) -> bool:
        """Whether no kind is spared the wait, and those that show it hold most of the slots."""
        if not suspect.rise:
            return False
        wait, votes = suspect.rise.over(suspect.baseline).seconds, 0
        for lane in self.lanes.values():
            waits = lane.law is suspect
            since = [call[1] for call in lane.recent if call[0] >= suspect.rise.first]
            if since and not waits and lane.law.state != "warming up":
                shift = Cohort(since, 0.0).over(lane.law.baseline)
                if shift.most < wait / 2:
                    return False
                waits = shift.least > 0
            if lane.load.now == now:
                votes += lane.load.in_flight if waits else -lane.load.in_flight
        return votes >= 0

    def _admit(self, kind: str | None, ended: int, running: int, load: Load) -> Lane | None:
        if len(self._sightings) > SIGHTINGS * MOST_KINDS:
            self._sightings.clear()
        self._sightings[kind] += ended
        if self._sightings[kind] + running < SIGHTINGS:
            return None
        if len(self.lanes) >= MOST_KINDS:
            stalest = min(self.lanes, key=lambda kind: self.lanes[kind].load.now)
            if load.now - self.lanes[stalest].load.now < STALE:
                return None
            del self.lanes[stalest]
        self.lanes[kind] = Lane(Law(self._tolerance), load)
        return self.lanes[kind]
