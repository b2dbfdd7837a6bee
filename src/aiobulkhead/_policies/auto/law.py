"""The limit that latency allows, as a state machine in which each state judges its own calls.

    warming up -> open       half of the first cohort has been answered
    open       -> probing    it suspects a queue
    open       -> steady     other processes are dipping
    probing    -> steady     the search has a verdict
    steady     -> dipping    on schedule, and back
    steady     -> probing    calls queued even in a dip, or a backlog's latency has jumped
    steady     -> open       the limit is no longer reached

Probing is a `Search`, and dipping a `Dip`. A `Climb` and a `Retest` count as steady. All four are
an `Experiment`, which says itself what follows it.
"""

from __future__ import annotations

import math

from .climb import Climb, Retest
from .demand import Demand
from .dip import Dip
from .estimates import Estimate, Usual
from .experiment import Experiment
from .knowledge import Knowledge
from .search import Search
from .steady import Move, Steady
from .timing import COHORT, Sample, Timeline
from .watch import Headroom, Open

STRAINED = 2  # times the usual calls in flight; less happens by chance, more misses a surge
# One more call is let in when none has begun or succeeded for this many call times, and then at
# growing intervals. Fewer let more calls hang; more are slow to see a hang end.
SILENCE = 3
# Open streams that have all been answered are parked after this many seconds in which callers wait
# and no call ends. Fewer overshoots on a server of long streams; more holds up their callers.
STANDSTILL = 0.25

ROOM = "no queue shows: making room for more calls"


class LatencyLaw:
    """Sets `limit`, `reason` and `routine` whenever it is told anything."""

    __slots__ = (
        *("_headroom", "_known", "_slots", "_state", "_succeeded_at", "_timeline", "_tolerance"),
        *("_tries_one_more", "limit", "reason", "routine"),
    )

    def __init__(self, tolerance: float, limit: int) -> None:
        self._tolerance, self._timeline, self._headroom = tolerance, Timeline(), Headroom(limit)
        self._known: Knowledge | None = None  # until it has warmed up
        self._state: Open | Steady | Experiment = Open(self._headroom)
        self._succeeded_at, self._tries_one_more = -math.inf, False
        self._slots = self.limit = limit  # the limit has the parked calls on top of the slots
        self.reason, self.routine = ROOM, True

    @property
    def name(self) -> str:
        if isinstance(self._state, Open):
            return "open" if self._known else "warming up"
        if isinstance(self._state, Search):
            return "probing"
        return "dipping" if isinstance(self._state, Dip) and not self._state.is_over else "steady"

    @property
    def limiting(self) -> bool:
        return not isinstance(self._state, Open)

    @property
    def suspicion(self) -> str | None:
        """Why it would `search`, if it would."""
        return self._state.suspicion if isinstance(self._state, Open) else None

    @property
    def call_time(self) -> float:
        """Seconds for which a call holds its slot with no queue, or 0 until one has succeeded."""
        return self._known.baseline.call_time if self._known else self._timeline.call_time

    @property
    def baseline(self) -> float | None:
        return self._known.baseline.latency if self._known else None

    def is_strained(self, demand: Demand) -> bool:
        """Whether load is above what is usual, or nothing is known to be usual yet."""
        state, known = self._state, self._known
        if known is None or not isinstance(state, Open) or demand.now < state.young_until:
            return True
        usual = known.usual.rate * known.usual.call_time
        return demand.waiting or demand.in_flight > STRAINED * usual + 1

    def waited(self, now: float, within: float = math.inf) -> Estimate | None:
        """Seconds for which the latest calls queued, if some began `within` about that long."""
        if self._known is None:
            return None
        age = 2 * self.call_time
        calls = self._timeline.before(now - age, COHORT // 2) or self._timeline.before(
            now, COHORT // 2
        )
        if calls is None or calls.last_began < now - age - 2 * within:
            return None
        delay = calls.delay_over(self._known.baseline)
        if delay.low <= 0 and not calls.settled:
            return None
        return Estimate(delay.value * self.call_time, delay.error * self.call_time)

    def tick(self, demand: Demand) -> None:
        if not self.limiting:
            self._headroom.keep_clear(demand, self._timeline.call_time)
            self._publish(self.name, ROOM)

    def look(self, demand: Demand, ended: list[Sample], running: list[Sample]) -> None:
        """Judge the calls. Then `search` if there is a `suspicion`, and `rest`."""
        self._timeline.read(ended, running)
        if any(not call.timed_out for call in ended):
            self._succeeded_at = demand.now
            self._headroom.note_success(demand)
        elif self._timeline.stream_time:
            self._headroom.note_success(demand)
        self._known = self._known or self._warm_up(demand)
        if known := self._known:
            was, reason = self.name, self._step(known, demand)
            self._publish(was, reason or ROOM)
            steady = self._steady
            self._timeline.backlog_time = known.call_time if steady and steady.has_backlog else 0.0
            if running and demand.unmet and len(running) >= self.limit:
                self._break_standstill(known, demand, running)

    def rest(self, in_flight: int) -> None:
        keep = 0
        if isinstance(self._state, Open):
            keep = COHORT // 2 + in_flight // 2
        elif isinstance(self._state, Steady) and in_flight <= 1 and self._slots > COHORT // 2:
            self._timeline.cursor = self._succeeded_at  # going idle, so keep no part of a cohort
        elif isinstance(self._state, Search) and not self._state.levels:
            keep = len(self._timeline.calls)  # it has yet to time the calls from before it began
        self._timeline.rest(keep)

    def search(self, demand: Demand, suspicion: str) -> None:
        state, known, timeline = self._state, self._known, self._timeline
        if known is None or not isinstance(state, Open):
            return
        busy = max(1, demand.in_flight - timeline.parked)
        if busy > demand.min_limit:
            trusts = state.trusts_baseline(demand)
            self._state = Search.begin(suspicion, busy, trusts, known, demand)
            self._publish("open", ROOM)

    def rule_out_queue(self) -> None:
        """Another law has explained any delay, so take the latest calls for the baseline."""
        if self._known and isinstance(self._state, Open):
            self._state.rule_out_queue(self._known)

    def override(self, demand: Demand) -> None:
        """Go on from a limit that an operator has set, and drop any measurement that it spoilt."""
        reason = "going on from the limit that was set"
        if self.limiting and (known := self._known):
            self._state = Steady.begin(max(1, known.in_force(demand)), reason, known, demand)
        else:
            self._headroom.slots = demand.limit
        self._publish(self.name, reason)

    @property
    def _steady(self) -> Steady | None:
        """The steady state, also while it dips or climbs."""
        if isinstance(self._state, Dip | Climb | Retest):
            return self._state.steady
        return self._state if isinstance(self._state, Steady) else None

    def _warm_up(self, demand: Demand) -> Knowledge | None:
        timeline = self._timeline
        first = timeline.next(COHORT, timeline.call_time)
        if first is None or first.answered < 0.5:
            return None
        first.call_time = max(first.call_time, timeline.call_time)
        self._state = Open.after_warm_up(self._headroom, first, demand)
        busy = first.last_began - first.first_began < first.call_time
        return Knowledge(self._tolerance, timeline, first, Usual(first), busy)

    def _step(self, known: Knowledge, demand: Demand) -> str | None:
        """Let the state judge its calls, and move on if it says so. Returns why, if it opened."""
        state = self._state
        if isinstance(state, Search | Dip) and demand.limit > self.limit:
            self._timeline.cursor = demand.now  # max_step has yet to let the limit down
        if steady := self._steady:
            steady.note_demand(known, demand)
        if isinstance(state, Steady):
            return self._step_steady(state, known, demand)
        if isinstance(state, Experiment):
            self._state = state.step(known, demand) or state
        elif dip := state.step(known, demand):
            known.baseline, busy = dip, max(1, demand.peak - self._timeline.parked)
            reason = "other processes are dipping: joining them"
            self._state = Steady.begin(busy, reason, known, demand)
        return None

    def _step_steady(self, steady: Steady, known: Knowledge, demand: Demand) -> str | None:
        if (move := steady.step(known, demand)) is Move.OPEN:
            known.usual.resume(demand.now)
            known.limited_time = 0.0
            self._headroom.slots = max(self._headroom.slots, demand.limit)
            self._state = Open(self._headroom)
            return "the limit is no longer reached"
        if move is Move.RETEST and steady.jumps.before:
            self._state = Retest.begin(steady, steady.jumps.before)
        elif dip := Dip.if_due(steady, known, demand):
            self._state = dip
        elif move is Move.CLIMB:
            self._state = Climb.begin(steady, known, demand)
        return None

    def _break_standstill(self, known: Knowledge, demand: Demand, running: list[Sample]) -> None:
        """Every slot is taken. If no call ends, only a new one can show a change."""
        youngest, silence = min(call.held for call in running), demand.now - self._succeeded_at
        if all(call.answered for call in running):
            if youngest > max(STANDSTILL, 2 * self._timeline.call_time) and not self.suspicion:
                self._timeline.park(demand.now)
                self._headroom.grow(math.inf, demand)
                self._publish(self.name, ROOM)
        elif self.limiting:
            # A busier process can afford to try more often.
            interval = silence / (1 + known.usual.rate * self.call_time)
            if min(silence, youngest) >= max(SILENCE * self.call_time, interval):
                self.limit, self._tries_one_more = len(running) + 1, True
                self.reason, self.routine = "no call is being answered: trying one more", True

    def _publish(self, was: str, reason_if_open: str) -> None:
        """Work out the limit, and a true reason for any change in it."""
        state, parked = self._state, self._timeline.parked
        if isinstance(state, Open):
            slots, reason, parked = round(self._headroom.slots), reason_if_open, 0
        else:
            slots, reason = round(state.slots), state.reason
        limit, names = slots + parked, {was, self.name}
        if slots != self._slots and (slots > self._slots) == (limit > self.limit):
            self.reason = reason
            self.routine = "probing" not in names and names != {"open", "steady"}
        elif limit < self.limit and self._tries_one_more:
            self.reason, self.routine = "one more call has had its turn: going back", True
        elif limit != self.limit:
            self.reason, self.routine = "following the calls that are stuck in flight", True
        self.limit, self._slots, self._tries_one_more = limit, slots, False
