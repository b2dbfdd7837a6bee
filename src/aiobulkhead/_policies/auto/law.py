"""The limit that latency allows, for a whole bulkhead or for one kind of call."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..protocol import Load
from .ladder import Ladder
from .schedule import DIP_HOLDS, SKEW, Lookout, period
from .timing import COHORT, RESOLUTION, Cohort, Tape, Timed

TRANSITIONS = {
    ("warming up", "timed"): "open",
    ("open", "queue"): "probing",
    ("open", "others dip"): "steady",
    ("probing", "knee"): "steady",
    ("probing", "no queue"): "open",
    ("probing", "overridden"): "steady",
    ("steady", "dip due"): "dipping",
    ("steady", "unused"): "open",
    ("dipping", "timed"): "steady",
    ("dipping", "overridden"): "steady",
}

HEADROOM, SPARE = 2.5, 4  # an open limit is this many times the peak, and this many more
GROWTH = 1.5  # slots that each call with no wait adds, while callers wait for them
DEEPEST = 0.3  # the least part of the calls in flight that a probe begins with
BELOW = 0.8  # the part of the knee that an experiment aims for
# Calls still queued if halving the limit took this many hold times off their latency. Less goes
# needlessly deep; more stops above the knee.
QUEUED = 0.45
FUTILE = 0.08  # a smaller change than this, in hold times, is none
# The wait aimed at, in tolerances, is FLAT + SMALL / sqrt(limit + SPARE). A small limit needs more,
# to keep the dependency busy. That is also all that evens out a fleet.
FLAT, SMALL = 0.15, 3.0
GAIN = 0.3  # the part of the error that one cohort corrects
FLOOR = 0.7  # the least part of the limit that is left before a dip has confirmed the baseline
HASTE = 1.6  # each cohort in a row with no wait multiplies the next step up by this
UNUSED = 100  # hold times for which a limit is not reached before it opens
RESP = 0.25
DQ = 0.4
DIFF = 0.03
IN_USE = 1.5
BURNT = 1
WAITED = 8


@dataclass(slots=True)
class Experiment:
    """A spell at a lower limit."""

    start: int  # calls in flight before it, and at the last two levels
    above: int
    level: int
    since: float  # calls that began after this are timed
    until: float = math.inf
    restore: float = 0.0
    top: Cohort | None = None  # the calls from before it, and from the level above
    before: Cohort | None = None


class Law:
    ladder: Ladder  # from the end of warming up
    _last: Cohort  # the latest cohort
    _trial: Experiment

    def __init__(self, tolerance: float) -> None:
        self.state, self.tape, self._tolerance = "warming up", Tape(), tolerance
        self.target, self.reason, self.routine = 0.0, "", True
        self.rise: Cohort | None = None  # set while it would like to probe
        self._lookout, self.looks_out = Lookout(), True
        self._slots = self._anchor = 0.0  # the target less parked calls: now, and after a dip
        self._wall, self._blocked_at = math.inf, -math.inf
        self._excess, self._calm, self._trust, self._peak, self._disputed = 0.0, 0, 0, 0, False

    @property
    def limiting(self) -> bool:
        return self.state not in ("warming up", "open")

    @property
    def baseline(self) -> Cohort:
        return self.ladder.rungs[0]

    def look(self, load: Load, ended: list[Timed], running: list[Timed]) -> None:
        self.tape.read(ended, running)
        self.rise, self._peak = None, max(self._peak, load.peak - self.tape.parked)
        if load.blocked or load.waiting:
            self._blocked_at = load.now
        if load.waiting:
            self._waited_at = load.now
        if event := _STEPS[self.state](self, load):
            self.state = TRANSITIONS[self.state, event]
        self._wall = load.wall
        self.tape.rest()

    def override(self, load: Load) -> None:
        """Take the limit as given, and drop whatever experiment it has spoilt."""
        self._aim(load.limit, "going on from the limit that was set")
        self.state = TRANSITIONS.get((self.state, "overridden"), self.state)
        if self.limiting:
            self._settle(load, load.limit - self.tape.parked, self.reason)

    def make_room(self, peak: int, most: float) -> None:
        if (room := min(most, HEADROOM * peak + SPARE)) > self.target:
            self._aim(room, "no queue shows: making room for more calls")

    def probe(self, load: Load) -> None:
        self.state = TRANSITIONS[self.state, "queue"]
        busy = max(1, load.in_flight - self.tape.parked)
        self._trial = Experiment(busy, busy, busy, load.now, load.now, self.target)
        ratio = 1 + max(0.0, self._last.over(self.baseline).seconds) / self.baseline.hold
        part = max(DEEPEST, min(0.5, BELOW / ratio))
        self._lower(load, part, f"latency is {ratio:.2f}x normal: trying a lower limit")

    def _aim(self, target: float, reason: str, routine: bool = True) -> None:
        self.target, self.reason, self.routine = target, reason, routine

    def _allowance(self, slots: float) -> float:
        return self._tolerance * (FLAT + SMALL / math.sqrt(slots + SPARE))

    def _lower(self, load: Load, part: float, reason: str) -> None:
        trial, self._peak = self._trial, 0
        trial.above, trial.level = trial.level, max(load.min_limit, int(trial.level * part + 0.4))
        trial.since = max(trial.since, load.now)
        self._aim(trial.level + self.tape.parked, reason, routine=self.state != "probing")

    def _settle(self, load: Load, slots: float, reason: str) -> None:
        self._anchor = self._slots = max(1.0, slots)
        self._trust = self._calm = 0
        self._used = round(self._slots)
        self.tape.cursor = self._blocked_at = load.now
        self._aim(self._slots + self.tape.parked, reason, routine=False)

    def _warm_up(self, load: Load) -> str | None:
        if not ((cohort := self.tape.next()) and cohort.settled):
            return None
        self.tape.take(cohort)
        cohort.hold = max(cohort.hold, self.tape.hold)
        self.ladder, self._last = Ladder(cohort, self._tolerance), cohort
        if max(cohort.latencies) < 3 * min(cohort.latencies):
            self.make_room(load.peak, self.target + GROWTH * len(cohort.latencies))
        return "timed"

    def _watch(self, load: Load) -> str | None:
        tape, ladder = self.tape, self.ladder
        while (cohort := tape.next()) and cohort.settled:
            tape.take(cohort)
            ladder.note(cohort, tape.hold)
            if len(ladder.rungs) == 1:
                self.make_room(load.peak, self.target + GROWTH * len(cohort.latencies))
            if self.looks_out and (dip := self._lookout.sees_dip(cohort, load, tape.hold)):
                ladder.rungs, self._last = [dip], cohort
                self._settle(load, load.peak - tape.parked, "other processes dip: joining them")
                return "others dip"
        busy = load.in_flight - tape.parked
        # An experiment costs little if callers wait, or if calls have queued at this level before.
        eager = load.now - self._waited_at < WAITED * tape.hold or (
            BURNT and busy > self._slots > 0
        )
        if busy > load.min_limit and (climb := ladder.climb(cohort, eager)):
            self.rise, self._last = climb
        return None

    def _probe(self, load: Load) -> str | None:
        tape, trial = self.tape, self._trial
        if load.limit > self.target:  # max_step has yet to let it down
            trial.since = load.now
        if not (trial.top and trial.before):
            top = tape.until(trial.until, COHORT)
            if top and not top.settled:
                return None
            trial.top = trial.before = top or self._last
        tape.cursor, before = trial.since, trial.before
        low = tape.next(trial.level / 2)
        if low is None and load.now > trial.since + 4 * before.hold:
            low = tape.until(load.now - before.hold)
        if not (low and low.settled):
            return None
        tape.take(low)
        fall, total, self._last = (
            before.over(low, low.softness),
            trial.top.over(low, low.softness),
            low,
        )
        trial.level = max(1, min(trial.level, self._peak))
        if fall.seconds - fall.error > QUEUED * low.hold and trial.level > load.min_limit:
            trial.before = low
            self._lower(load, 0.5, "calls still queue: trying a lower limit")
            return None
        if total.seconds - total.error < FUTILE * low.hold:
            self.ladder.rungs, self._slots = [low], 0.0
            self.ladder.step *= 2
            self._aim(trial.restore, "latency did not fall, so load is not its cause", False)
            return "no queue"
        knee, baseline = trial.level, self.baseline
        # If latency is still high and never fell by much, the rest may be other processes' queue.
        if before is not trial.top or low.over(baseline).least <= 0:
            above, start = (max(0.0, each.seconds) / low.hold + 1 for each in (fall, total))
            knee, baseline = (
                max(knee, trial.above / above, min(2 * trial.above, trial.start / start)),
                low,
            )
        self.ladder = Ladder(baseline, self._tolerance)
        tape.hold, tape.count = low.hold, len(low.latencies)
        reason = f"calls take {(low.hold - RESOLUTION) * 1000:,.4g} ms unloaded, and queue beyond about {knee:.0f}"
        self._settle(load, min(trial.start, knee * (1 + self._allowance(knee))), reason)
        return "knee"

    def _hold(self, load: Load) -> str | None:
        tape = self.tape
        while (cohort := tape.next(self._slots, self.baseline.softness)) and cohort.settled:
            tape.take(cohort)
            self._steer(load, cohort)
        unused = (load.now - self._blocked_at) / tape.hold
        if self._calm and unused > COHORT / self._slots + DIP_HOLDS:
            return "unused" if unused > UNUSED else None
        late = load.wall % period(tape.hold, self._trust)
        if load.wall - late <= self._wall or late > tape.hold + SKEW:
            return None
        busy, since = (
            round(min(self._slots, load.limit - tape.parked, self._used)),
            load.now - late + SKEW,
        )
        self._trial = Experiment(busy, busy, max(1, busy), since, since + DIP_HOLDS * tape.hold)
        part = BELOW / (1 + max(self._excess, self._allowance(self._slots))) if self._trust else 0
        self._lower(load, max(0.5, part), "dipping, to measure unloaded latency")
        return "dip due"

    _used = 1
    _waited_at = -math.inf

    def _steer(self, load: Load, cohort: Cohort) -> None:
        baseline, slots, self._last = self.baseline, self._slots, cohort
        shift = cohort.over(baseline, baseline.softness)
        if shift.most < -FUTILE * baseline.hold:
            self.ladder.rungs, self._trust = [cohort], 0
        hold = max(baseline.hold, self.tape.hold - max(0.0, shift.seconds))
        excess, allowed = shift.seconds / hold, self._allowance(slots)
        self._excess += (excess - self._excess) / 2
        self._calm = self._calm + 1 if excess < 0.4 * allowed else 0
        step = GAIN * math.log((1 + allowed) / (1 + max(excess, -allowed)))
        self._used, self._peak = self._peak or self._used, 0
        if step < 0:
            slots = min(
                slots, max(FLOOR * self._anchor, min(slots, self._used + 1) * math.exp(step))
            )
        elif slots <= IN_USE * self._used + 1:
            slots *= min(1.5, math.exp(step * HASTE ** min(8, max(0, self._calm - 3))))
        self._slots = max(load.min_limit, min(load.max_limit, slots))
        if not 0.8 < slots / self._anchor < 1.4:
            self._trust = 0
        reason = f"latency is {1 + excess:.2f}x normal, aiming at {1 + allowed:.2f}x"
        self._aim(self._slots + self.tape.parked, reason)

    def _dip(self, load: Load) -> str | None:
        tape, trial = self.tape, self._trial
        if load.now < trial.until + SKEW:
            tape.cursor = trial.since = load.now if load.limit > self.target else trial.since
            return None
        if (dip := tape.until(trial.until)) and dip.settled:
            self._learn(dip, trial)
        self._aim(self._slots + tape.parked, "the dip is over")
        if dip and not dip.settled:
            return None
        self._anchor, tape.cursor = self._slots, max(trial.until + SKEW, load.now - tape.hold)
        return "timed"

    def _learn(self, dip: Cohort, trial: Experiment) -> None:
        baseline, disputed, self._disputed = self.baseline, self._disputed, False
        shift, fall = dip.over(baseline), self._last.over(dip, dip.softness)
        if shift.least < DIFF * baseline.hold and shift.most > -DIFF * baseline.hold:
            baseline.add(dip)
            baseline.hold += (dip.hold - baseline.hold) / 3
            self._trust += 1
            return
        self._trust = 0
        if fall.seconds - fall.error > DQ * dip.hold * (trial.above / trial.level - 1):
            self._slots = trial.level
        elif shift.seconds > 0 and fall.seconds < RESP * dip.hold:
            self._slots, self._disputed = max(self._slots, self._anchor), not disputed
        if shift.seconds < 0 or (
            disputed
            and not self._disputed
            and self._slots > trial.level
            and fall.seconds < RESP * dip.hold
        ):
            self.ladder.rungs = [dip]


_STEPS = {
    "warming up": Law._warm_up,
    "open": Law._watch,
    "probing": Law._probe,
    "steady": Law._hold,
    "dipping": Law._dip,
}
