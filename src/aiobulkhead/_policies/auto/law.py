"""The limit that latency allows, for a whole bulkhead or for one kind of call."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

from ..protocol import Load
from .peers import PROBE_HOLDS, SKEW, PeerDetector, period
from .steps import StepDetector
from .timing import COHORT, RESOLUTION, Cohort, Timed, Timeline

# "probing" searches for the knee. "dipping" is a baseline probe, like BBR's ProbeRTT.
TRANSITIONS = {
    ("warming up", "timed"): "open",
    ("open", "queue"): "probing",
    ("open", "peers seen"): "steady",
    ("probing", "knee"): "steady",
    ("probing", "no queue"): "open",
    ("probing", "overridden"): "steady",
    ("steady", "probe due"): "dipping",
    ("steady", "unused"): "open",
    ("dipping", "timed"): "steady",
    ("dipping", "no queue"): "open",
    ("dipping", "overridden"): "steady",
}

# Times are in holds: the mean time for which a call holds its slot.
HEADROOM, SPARE = 2.5, 4  # an open limit is HEADROOM x the peak + SPARE; less refuses bursts
GROWTH = 1.5  # slots that each call with no wait adds; more overshoots a job's knee
# Holds for which one steep rise is enough, since the first calls may have queued too. Fewer takes
# that queue for normal; more searches a healthy dependency.
YOUTH = 20
# So is one beyond both of these at any age. More lets calls pile up at a low rate, where two steps
# take long; less searches after larger requests, or a pause of the process.
STALL_HOLDS, STALL_SECONDS = 20, 0.5
DEEPEST = 0.3  # the least part of the calls in flight that a search begins with; less idles
BELOW = 0.8  # the part of the knee that an experiment aims for; more still queues, less idles
# Calls queued if halving the limit took this many holds off their latency. Less goes needlessly
# deep; more stops above the knee.
QUEUED = 0.45
FUTILE = 0.08  # a smaller change, in holds, is none; less takes noise for a queue
# The wait aimed at, in tolerances, is FLAT + STEEP / (limit + SPARE). A small limit needs more to
# keep the dependency busy, and that also evens out a fleet.
FLAT, STEEP = 0.2, 7.5
GAIN = 0.4  # the part of the error that one cohort corrects; less is slow to even out a fleet
DRIFT = 0.7  # how far the limit may fall between probes; further, and a stale baseline starves it
CALM = 0.4  # a wait under this part of the one aimed at is none; more hastens into a queue
HASTE = 1.6  # each calm cohort in a row, after three, multiplies the next step up by this
DOUBT = 0.3  # a baseline that rises by more holds needs a second probe: others may not have probed
PROBE_CALLS = 5  # a probe lasts for at least so many; fewer leaves a small limit with no baseline
UNUSED = 100  # holds for which a limit is not reached before it opens; fewer opens between bursts


class Law:
    """Each state has a method, which returns an event of `TRANSITIONS` or None."""

    __slots__ = (
        *("_anchor", "_blocked_at", "_calm", "_doubted", "_good", "_last", "_limits", "_peak"),
        *("_peers", "_proven", "_restore", "_since", "_slots", "_times", "_tolerance", "_trust"),
        *("_until", "_wall", "_young_at", "detects_peers", "reason", "rise", "routine", "state"),
        *("steps", "target", "timeline"),
    )

    steps: StepDetector  # from the end of warming up
    _last: Cohort  # the latest cohort

    def __init__(self, tolerance: float) -> None:
        self.state, self.timeline, self._tolerance = "warming up", Timeline(), tolerance
        self.target, self.reason, self.routine = 0.0, "", True
        self.rise: Cohort | None = None  # set while it would like to search for the knee
        self.detects_peers = True
        self._peers: PeerDetector | None = None
        # The target less parked calls: now, after the last probe, and when a probe last agreed.
        self._slots = self._anchor = self._good = 0.0
        self._wall, self._blocked_at, self._peak = math.inf, -math.inf, 0.0
        self._calm = self._trust = 0  # cohorts in a row with no wait, and probes that agreed
        self._proven = self._doubted = False  # latency has followed the limit; see DOUBT
        # An experiment: the calls in flight before and at each level, and how long those took.
        self._limits: tuple[int, ...] = ()
        self._times: tuple[Cohort, ...] = ()
        self._young_at = self._since = self._until = self._restore = 0.0

    @property
    def limiting(self) -> bool:
        return self.state not in ("warming up", "open")

    @property
    def baseline(self) -> Cohort:
        return self.steps.levels[0]

    def look(self, load: Load, ended: list[Timed], running: list[Timed]) -> None:
        self.timeline.read(ended, running)
        self.rise, self._peak = None, max(0.9 * self._peak, load.peak - self.timeline.parked, 1)
        if load.blocked or load.waiting:
            self._blocked_at = load.now
        if event := self._HANDLERS[self.state](self, load):
            self.state = TRANSITIONS[self.state, event]
        self._wall = load.wall
        self.timeline.rest()

    def override(self, load: Load) -> None:
        """Take the limit as given, and drop whatever experiment it has spoilt."""
        self.state = TRANSITIONS.get((self.state, "overridden"), self.state)
        if self.limiting:
            self._settle(load, load.limit - self.timeline.parked, "")
        self._aim(load.limit, "going on from the limit that was set")

    def make_room(self, peak: int, most: float) -> None:
        if (room := min(most, HEADROOM * peak + SPARE)) > self.target:
            self._aim(room, "no queue shows: making room for more calls")

    def search(self, load: Load) -> None:
        self.state = TRANSITIONS[self.state, "queue"]
        self._limits, self._times = (max(1, load.in_flight - self.timeline.parked),), ()
        self._until, self._restore = load.now, self.target
        ratio = 1 + max(0.0, self._last.over(self.baseline).seconds) / self.baseline.hold
        part = max(DEEPEST, min(0.5, BELOW / ratio))
        self._lower(load, part, f"latency is {ratio:.2f}x normal: trying a lower limit")

    def _warm_up(self, load: Load) -> str | None:
        if not ((cohort := self.timeline.next(COHORT)) and cohort.settled):
            return None
        self.timeline.take(cohort)
        cohort.hold = max(cohort.hold, self.timeline.hold)
        self.steps = StepDetector(cohort, self._tolerance)
        self._last, self._young_at = cohort, cohort.first
        return "timed"

    def _watch(self, load: Load) -> str | None:
        timeline, steps = self.timeline, self.steps
        peers = self._peers = self._peers or PeerDetector()
        while (cohort := timeline.next(COHORT)) and cohort.settled:
            timeline.take(cohort)
            steps.note(cohort, timeline.hold)
            self._last = cohort
            if len(steps.levels) == 1:
                self.make_room(load.peak, self.target + GROWTH * len(cohort.latencies))
            if self.detects_peers and (probe := peers.sees_probe(cohort, load, timeline.hold)):
                steps.levels, self._restore, self._proven = [probe], self.target, False
                self._settle(load, self._peak, "other processes are dipping: joining them")
                return "peers seen"
        hold = self.baseline.hold
        if load.waiting:  # so that a rise is still suspect once the limit has let them all in
            self._young_at = load.now
        young = load.now < self._young_at + YOUTH * hold
        bar = hold / 2 if young else max(STALL_HOLDS * hold, STALL_SECONDS)
        latest = cohort or self._last
        steep = latest.hold > bar and latest.over(self.baseline).least > bar
        # An experiment costs little if callers wait.
        climb = steps.climb(cohort, eager=load.waiting > 0 or steep)
        if climb and load.in_flight - timeline.parked > load.min_limit:
            self.rise, self._last = climb
        return None

    def _search(self, load: Load) -> str | None:
        timeline, times, (above, level) = self.timeline, self._times, self._limits[-2:]
        if load.limit > self.target:  # max_step has yet to let it down
            self._since = load.now
        if not times:
            if (top := timeline.until(self._until, COHORT)) and not top.settled:
                return None
            times = self._times = (top or self._last,)
        timeline.cursor = self._since
        if not ((low := timeline.next(max(COHORT, level / 2))) and low.settled):
            return None
        timeline.take(low)
        fall, total = (each.over(low, low.softness) for each in (times[-1], times[0]))
        if fall.seconds - fall.error > QUEUED * low.hold and level > load.min_limit:
            self._times += (low,)
            self._lower(load, 0.5, "calls still queue: trying a lower limit")
            return None
        self._proven = total.seconds - total.error > FUTILE * low.hold
        # Latency that rose all the same is other processes' doing, and they will search too.
        if not (self._proven or total.most < 0 or load.waiting):
            return self._open(low)
        start, knee, baseline = self._limits[0], float(level), self.baseline
        # If latency is still high and never fell by much, the rest may be other processes' queue.
        if times[1:] or low.over(baseline).least <= 0:
            knee, baseline = start / _ratio(total.seconds, low), low
            if self._blocked_at > low.first:
                knee = max(level, min(knee, 2 * above), above / _ratio(fall.seconds, low))
        self.steps, self._last = StepDetector(baseline, self._tolerance), low
        timeline.hold, timeline.count = low.hold, len(low.latencies)
        took = (low.hold - RESOLUTION) * 1000
        reason = f"calls take {took:,.4g} ms unloaded, and queue beyond about {knee:.0f}"
        self._settle(load, min(start, knee * (1 + self._allowance(knee))), reason)
        return "knee"

    def _hold(self, load: Load) -> str | None:
        timeline, softness = self.timeline, self.baseline.softness
        while (cohort := timeline.next(max(COHORT, self._slots), softness)) and cohort.settled:
            timeline.take(cohort)
            self._steer(load, cohort)
        unused = (load.now - self._blocked_at) / timeline.hold
        if unused > COHORT / self._slots + PROBE_HOLDS:
            return "unused" if unused > UNUSED else None
        late = load.wall % period(timeline.hold, self._trust)
        if load.wall - late <= self._wall or late > timeline.hold + SKEW:
            return None
        self._limits = (round(max(1, min(self._slots, self._peak))),)
        part = BELOW / (1 + self._allowance(self._slots)) if self._trust else BELOW / 2
        self._lower(load, part, "dipping, to measure unloaded latency")
        began = load.now - late + SKEW
        lasts = max(PROBE_HOLDS * timeline.hold, PROBE_CALLS * self._last.hold / self._limits[-1])
        self._since, self._until = max(began, load.now), began + lasts
        return "probe due"

    def _probe(self, load: Load) -> str | None:
        timeline = self.timeline
        if load.now < self._until + SKEW:
            timeline.cursor = self._since = load.now if load.limit > self.target else self._since
            return None
        if (probe := timeline.until(self._until)) and probe.settled:
            self._learn(probe)
            if not (self._proven or load.waiting):
                return self._open(probe)
        self._aim(self._slots + timeline.parked, "the dip is over")
        if probe and not probe.settled:
            return None
        timeline.cursor = max(self._until + SKEW, load.now - timeline.hold)
        self._anchor, self._peak = self._slots, self._limits[0]
        return "timed"

    def _steer(self, load: Load, cohort: Cohort) -> None:
        baseline, slots, self._last = self.baseline, self._slots, cohort
        shift = cohort.over(baseline, baseline.softness)
        hold = max(baseline.hold, self.timeline.hold - max(0.0, shift.seconds))
        excess, allowed = shift.seconds / hold, self._allowance(slots) + shift.error / hold
        self._calm = self._calm + 1 if excess < CALM * allowed else 0
        step = GAIN * math.log((1 + allowed) / (1 + max(excess, -allowed)))
        if step < 0:
            slots = max(DRIFT * self._anchor, min(slots, self._peak + 1) * math.exp(step))
        elif slots <= GROWTH * self._peak + 1:  # only a limit that is in use
            slots *= min(GROWTH, math.exp(step * HASTE ** min(8, max(0, self._calm - 3))))
        self._slots = max(load.min_limit, min(load.max_limit, slots))
        if not BELOW < slots / self._anchor < 1 / DRIFT:
            self._trust = 0
        reason = f"latency is {1 + excess:.2f}x normal, aiming at {1 + allowed:.2f}x"
        self._aim(self._slots + self.timeline.parked, reason)

    def _learn(self, probe: Cohort) -> None:
        """Renew the baseline from a probe, unless the probe's calls still queued."""
        baseline, (above, level) = self.baseline, self._limits
        shift, fall = probe.over(baseline), self._last.over(probe, probe.softness)
        doubted, self._doubted = self._doubted, False
        self._proven |= fall.seconds - fall.error > FUTILE * probe.hold
        if max(shift.least, -shift.most) < FUTILE / 2 * baseline.hold:
            baseline.add(probe)
            baseline.hold += GAIN * (probe.hold - baseline.hold)
            self._trust, self._good = self._trust + 1, self._slots
            return
        self._trust = 0
        if fall.seconds - fall.error > QUEUED * probe.hold * (above / level - 1):
            self._slots = level
        elif shift.seconds > 0 and fall.seconds < QUEUED / 2 * probe.hold:
            self._doubted = not doubted and shift.seconds > DOUBT * baseline.hold
            if not self._doubted:
                self.steps.levels, self._slots = [probe], max(self._slots, self._good)
        if shift.seconds < 0:
            self.steps.levels = [probe]

    def _allowance(self, slots: float) -> float:
        return self._tolerance * (FLAT + STEEP / (slots + SPARE))

    def _aim(self, target: float, reason: str, routine: bool = True) -> None:
        self.target, self.reason, self.routine = target, reason, routine

    def _lower(self, load: Load, part: float, reason: str) -> None:
        self._limits += (max(load.min_limit, round(self._limits[-1] * part)),)
        self._since = load.now
        self._aim(self._limits[-1] + self.timeline.parked, reason, routine=self.state != "probing")

    def _settle(self, load: Load, slots: float, reason: str) -> None:
        self._anchor = self._good = self._slots = self._peak = max(1.0, slots)
        self._trust, self._calm, self._times, self._peers = 0, 0, (), None
        self.timeline.cursor = self._blocked_at = load.now
        self._aim(self._slots + self.timeline.parked, reason, routine=False)

    def _open(self, baseline: Cohort) -> str:
        self.steps.levels, self._peers = [baseline], None
        self._aim(self._restore, "latency did not fall, so load is not its cause", routine=False)
        return "no queue"

    _HANDLERS: ClassVar[dict[str, Callable[[Law, Load], str | None]]] = {
        "warming up": _warm_up,
        "open": _watch,
        "probing": _search,
        "steady": _hold,
        "dipping": _probe,
    }


def _ratio(wait: float, unloaded: Cohort) -> float:
    return 1 + max(0.0, wait) / unloaded.hold
