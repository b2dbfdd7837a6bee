"""The limit that latency allows. Each state judges its own calls, and every move is made here.

    warming up -> open       half of the first cohort has been answered
    open       -> probing    it suspects a queue
    open       -> steady     other processes are dipping
    probing    -> steady     the experiment has a verdict
    steady     -> dipping    on schedule, or latency has jumped
    dipping    -> steady     the experiment has a verdict
    steady     -> open       the limit is no longer reached

Probing and dipping are both an `Experiment`. A `Climb` is part of the steady state.
"""

from __future__ import annotations

import math

from .demand import Demand
from .estimates import Estimate, Usual
from .experiment import Experiment, Level, Verdict
from .knowledge import Knowledge
from .peers import DIP_CALL_TIMES
from .steady import Climb, Move, Steady
from .timing import COHORT, RESOLUTION, Sample, Timeline
from .watch import Headroom, Open

# A search begins at this many times the calls that the usual traffic keeps in flight with no queue.
# Less refuses more calls in a false alarm; more is slow to drain a pile-up.
USUAL_MARGIN = 1.3
# With a backlog it begins at BELOW of the knee that latency implies, and at DEEPEST of the calls in
# flight at the least. Lower idles the dependency; higher takes another step.
BELOW, DEEPEST = 0.85, 0.3
HALF = 0.5  # it never begins above this part of them, or the fall in latency would be lost in noise
# With no baseline to trust, it begins at this part of them, and at MOST_UNTRUSTED at the most.
# Higher leaves a fleet that started together with its own queue for a baseline; lower is slow.
UNTRUSTED, MOST_UNTRUSTED = 0.06, 3
# The knee is no more than this many times what the measured throughput keeps busy. More believes
# calls that sped up as a pile-up drained; less starts below the knee.
MOST_KNEE = 1.15
# After a false alarm, the limit is this many times the calls; less refuses healthy ones.
AMPLE = 1.5
# A dip whose delay is below this plus half its error is pooled into the baseline. More lets the
# baseline creep up; less lets it creep down.
POOLED = 0.15
STRAINED = 2  # times the usual calls in flight; less happens by chance, more misses a surge
# One more call is let in when none has begun or succeeded for this many call times, and then at
# growing intervals. Fewer let more calls hang; more are slow to see a hang end.
SILENCE = 4
# Open streams that have all been answered are parked after this many seconds in which callers wait
# and no call ends. Fewer overshoots on a server of long streams; more holds up their callers.
STANDSTILL = 0.25

ROOM = "no queue shows: making room for more calls"


class LatencyLaw:
    """Sets `limit`, `reason` and `routine` whenever it is told anything."""

    __slots__ = (
        *("_headroom", "_known", "_slots", "_state", "_steady", "_succeeded_at", "_timeline"),
        *("_tolerance", "limit", "reason", "routine"),
    )

    def __init__(self, tolerance: float, limit: int) -> None:
        self._tolerance, self._timeline, self._headroom = tolerance, Timeline(), Headroom(limit)
        self._known: Knowledge | None = None  # until it has warmed up
        self._state: Open | Experiment | Steady | Climb = Open(self._headroom)
        self._steady: Steady | None = None  # what a dip goes back to
        self._succeeded_at = -math.inf
        self._slots = self.limit = limit  # the limit has the parked calls on top of the slots
        self.reason, self.routine = ROOM, True

    @property
    def name(self) -> str:
        if isinstance(self._state, Open):
            return "open" if self._known else "warming up"
        if isinstance(self._state, Experiment):
            return "dipping" if self._steady else "probing"
        return "steady"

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
            if running and demand.unmet and len(running) >= self.limit:
                self._break_standstill(known, demand, running)

    def rest(self, in_flight: int) -> None:
        keep = 0
        if isinstance(self._state, Open):
            keep = COHORT // 2 + in_flight // 2
        elif isinstance(self._state, Steady) and in_flight <= 1 and self._slots > COHORT // 2:
            self._timeline.cursor = self._succeeded_at  # going idle, so keep no part of a cohort
        elif isinstance(self._state, Experiment) and not self._state.levels:
            keep = len(self._timeline.calls)  # it has yet to time the calls from before it began
        self._timeline.rest(keep)

    def search(self, demand: Demand, why: str) -> None:
        state, known, timeline = self._state, self._known, self._timeline
        if known is None or not isinstance(state, Open):
            return
        busy = max(1, demand.in_flight - timeline.parked)
        if busy <= demand.min_limit:
            return
        trusts = state.trusts_baseline(demand)
        usual = USUAL_MARGIN * known.usual.rate * known.baseline.call_time if trusts else 0.0
        if not trusts:
            slots = min(UNTRUSTED * busy, MOST_UNTRUSTED)
        elif demand.waiting and (calls := timeline.before(demand.now - self.call_time, COHORT)):
            ratio = 1 + max(0.0, calls.delay_over(known.baseline).value)
            slots = max(DEEPEST, BELOW / ratio) * busy
        else:
            slots = usual + 0.5
        slots = max(demand.min_limit, round(min(slots, HALF * busy)))
        known.good_slots, known.unloaded_slots = usual, slots
        self._state = Experiment(slots, f"{why}: trying a lower limit", demand.now, busy, trusts)
        self._state.throughput = timeline.throughput.estimate.value
        self._publish("open", ROOM)

    def dismiss_suspicion(self) -> None:
        if self._known and isinstance(self._state, Open):
            self._state.dismiss_suspicion(self._known)

    def override(self, demand: Demand) -> None:
        """Go on from a limit that an operator has set, and drop any experiment that it spoilt."""
        reason = "going on from the limit that was set"
        if self.limiting:
            self._settle(max(1, demand.limit - self._timeline.parked), reason, demand)
        else:
            self._headroom.slots = demand.limit
        self._publish(self.name, reason)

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
        if isinstance(state, Open):
            if dip := state.step(known, demand):
                known.baseline, busy = dip, max(1, demand.peak - self._timeline.parked)
                self._settle(busy, "other processes are dipping: joining them", demand)
        elif isinstance(state, Experiment):
            if demand.limit > self.limit:  # max_step has yet to let it down
                self._timeline.cursor = demand.now
            if verdict := state.step(known, demand):
                self._conclude(state, verdict, known, demand)
        elif isinstance(state, Climb):
            if began := state.steady.scheduled_dip(known, demand):
                self._dip(state.steady, known, demand, began, DIP_CALL_TIMES * known.call_time)
            elif slots := state.step(known, demand):
                state.steady.end_climb(slots, demand)
                self._state, self._timeline.cursor = state.steady, demand.now
        elif (move := state.step(known, demand)) is Move.OPEN:
            known.usual.resume(demand.now)
            self._headroom.slots = max(self._headroom.slots, demand.limit)
            self._state, self._steady = Open(self._headroom), None
            return "the limit is no longer reached"
        elif move is Move.DIP:
            self._dip(state, known, demand, demand.now)
        elif began := state.scheduled_dip(known, demand):
            self._dip(state, known, demand, began, DIP_CALL_TIMES * known.call_time)
        elif move is Move.CLIMB and state.recent:
            self._state = climb = Climb(state, state.recent)
            climb.step_up(known, demand)
        return None

    def _dip(
        self, steady: Steady, known: Knowledge, demand: Demand, began: float, seconds: float = 0.0
    ) -> None:
        slots, busy = (
            max(demand.min_limit, round(steady.dip_slots(known.baseline))),
            round(steady.busy_slots),
        )
        reason = "dipping, to measure unloaded latency"
        self._state = dip = Experiment(slots, reason, max(began, demand.now), busy)
        if seconds:
            dip.until = began + seconds
        if steady.recent:
            dip.levels.append(Level(busy, steady.recent))

    def _conclude(
        self, experiment: Experiment, verdict: Verdict, known: Knowledge, demand: Demand
    ) -> None:
        calls = experiment.calls
        if verdict is Verdict.NORMAL:
            delay = calls.delay_over(known.baseline)
            if delay.value < POOLED + delay.error / 2:
                known.baseline = known.baseline.pooled_with(calls)
        elif verdict is Verdict.SLOWER and not (
            experiment.trusts_baseline or experiment.latency_fell
        ):
            verdict = Verdict.DOUBTFUL  # a newcomer cannot tell a fleet's queue from slow calls
        elif verdict is not Verdict.DOUBTFUL:
            known.baseline = experiment.level_calls
        if verdict in (Verdict.NORMAL, Verdict.FASTER):
            known.unloaded_slots = experiment.slots

        if self._steady and not experiment.went_deeper:
            steady = self._state = self._steady
            steady.end_dip(verdict, calls, known, demand)
            self._timeline.cursor = demand.now
            if steady.recent and steady.wants_trial(demand):
                self._state = climb = Climb(steady, steady.recent, is_trial=True)
                climb.step_up(known, demand)
        elif verdict is Verdict.SLOWER and not (demand.waiting or experiment.latency_fell):
            # Other processes may be filling the dependency all the same, so it does not open yet.
            slots = AMPLE * experiment.concurrency + 1
            self._settle(slots, "latency did not fall, so load is not its cause", demand)
        else:
            self._settle_at_knee(experiment, verdict, known, demand)

    def _settle_at_knee(
        self, experiment: Experiment, verdict: Verdict, known: Knowledge, demand: Demand
    ) -> None:
        knee, call_time = experiment.knee(known.baseline), known.baseline.call_time
        knee = max(experiment.slots, min(knee, MOST_KNEE * experiment.throughput * call_time))
        slots = min(experiment.concurrency, knee * (1 + known.allowance(knee)))
        took = f"{(call_time - RESOLUTION) * 1000:,.{0 if call_time > 0.01 else 1}f} ms"
        reason = f"calls take {took} unloaded, and queue beyond about {knee:.0f}"
        recovered = verdict is Verdict.NORMAL and experiment.timed_out
        if known.good_slots > slots and (recovered or (verdict is Verdict.SLOWER and self._steady)):
            slots, reason = known.good_slots, f"calls take {took}: back to a limit that worked"
        self._settle(slots, reason, demand, eager=True)

    def _settle(self, slots: float, reason: str, demand: Demand, eager: bool = False) -> None:
        self._state = self._steady = Steady.begin(slots, reason, demand, eager)
        self._timeline.cursor = demand.now
        if self._known:
            self._known.good_slots = slots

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
                self.limit = len(running) + 1
                self.reason, self.routine = "no call is being answered: trying one more", True

    def _publish(self, was: str, reason_if_open: str) -> None:
        """Work out the limit, and a true reason for any change in it."""
        if isinstance(self._state, Open):
            slots, reason, parked = round(self._headroom.slots), reason_if_open, 0
        else:
            slots, reason = round(self._state.slots), self._state.reason
            parked = self._timeline.parked
        limit, names = slots + parked, {was, self.name}
        if slots != self._slots and (slots > self._slots) == (limit > self.limit):
            self.reason = reason
            self.routine = "probing" not in names and names != {"open", "steady"}
        elif limit != self.limit:
            self.reason, self.routine = "following the calls that are stuck in flight", True
        self.limit, self._slots = limit, slots
