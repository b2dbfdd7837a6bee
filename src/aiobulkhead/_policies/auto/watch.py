"""The open state: keep the limit out of the way, learn what is usual, and watch for a queue."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from .alarm import pile_up
from .demand import Demand
from .estimates import Cohort, Estimate, Usual
from .knowledge import SAME, Knowledge
from .peers import PeerDetector
from .timing import COHORT

HEADROOM, SPARE = 2.5, 4  # an open limit is HEADROOM x the peak + SPARE; less refuses bursts
BLIND = 128  # slots that are added while no call succeeds; fewer refuse bursts, more let calls hang
GROWTH = 1.25  # slots that each call with no wait adds for a backlog; more overshoots its knee
# Calls that began within this part of a call time are one wave, and show the latency at its size.
# More grows the limit on the word of calls that ran almost alone.
WAVE = 0.2
# Call times for which there is no usual traffic to compare with. Fewer take an overload at the
# start for normal; more search a healthy dependency whose latency doubles early on.
YOUTH = 50
# While callers wait, a search refuses nobody, so this delay is enough for one. Less searches after
# larger requests; more lets a job run far above the knee.
RISE = 0.3
# Call times for which that holds after the wait; fewer miss a queue that took them all.
BACKLOG = 20
# Growth by this factor with no change in latency proves that a first wave did not queue. Less takes
# a fleet's queue for the baseline; more searches a healthy dependency.
PROOF = 2.4
FALL = 0.25  # a fall by this part shows that it did; less searches after a slow first handshake

ROSE = "latency rose while callers waited"


@dataclass(slots=True)
class Headroom:
    """The limit while nothing is wrong."""

    slots: float
    most: float = 0.0
    backlog_at: float = -math.inf  # when callers last waited

    def note_success(self, demand: Demand) -> None:
        self.most = HEADROOM * demand.peak + SPARE + BLIND

    def keep_clear(self, demand: Demand, call_time: float) -> None:
        """Stay well above the calls in flight, unless a backlog would take any room at once."""
        if demand.waiting:
            self.backlog_at = demand.now
        elif demand.now > self.backlog_at + call_time:
            self.grow(self.most - self.slots, demand)

    def grow(self, slots: float, demand: Demand) -> None:
        most = min(HEADROOM * demand.peak + SPARE, demand.max_limit)
        self.slots = max(self.slots, min(self.slots + slots, most))


@dataclass(slots=True)
class FirstWave:
    """A backlog filled the first limit, so the calls that gave the baseline may have queued."""

    size: int
    doubled_at: float = math.inf

    def queued(self, delay: Estimate, demand: Demand) -> bool:
        """Whether it may have. A pool of callers too small to double it leaves that unproven."""
        too_few = not demand.waiting and demand.in_flight >= self.size
        # Latency falls when other processes, which started at the same time, have cut their limits.
        return delay.high < -FALL or (too_few and self.doubled_at == math.inf)

    def is_cleared(self, cohort: Cohort, delay: Estimate, demand: Demand) -> bool:
        drained = not demand.waiting and demand.in_flight < self.size / PROOF
        return drained or (cohort.first_began > self.doubled_at and abs(delay.value) < RISE)


@dataclass(slots=True)
class Open:
    headroom: Headroom
    young_until: float = -math.inf
    first_wave: FirstWave | None = None
    suspicion: str | None = None  # why it would search for the knee, as of the last step
    latest: Cohort | None = None
    peers: PeerDetector = field(default_factory=PeerDetector)

    @staticmethod
    def after_warm_up(headroom: Headroom, first: Cohort, demand: Demand) -> Open:
        young_until = first.last_began + YOUTH * first.call_time
        return Open(headroom, young_until, FirstWave(demand.limit) if demand.waiting else None)

    def step(self, known: Knowledge, demand: Demand) -> Cohort | None:
        """Sets `suspicion`. If other processes are dipping, returns the calls of their last dip."""
        self.suspicion = None
        if (wave := self.first_wave) and demand.in_flight >= PROOF * wave.size:
            wave.doubled_at = min(wave.doubled_at, demand.now)
        while cohort := known.next_cohort(COHORT):
            self.suspicion = self._judge(cohort, known, demand)
            if demand.kinds_limited:
                continue
            if dip := self.peers.sees_dip(cohort, demand, known.call_time):
                return dip
        self.suspicion = self.suspicion or self._judge_unsettled(known, demand)
        return None

    def trusts_baseline(self, demand: Demand) -> bool:
        return self.first_wave is None and (demand.waiting or demand.now > self.young_until)

    def rule_out_queue(self, known: Knowledge) -> None:
        """Calls now take as long as the latest did."""
        if self.latest:
            known.baseline, self.first_wave = self.latest, None

    def _judge(self, cohort: Cohort, known: Knowledge, demand: Demand) -> str | None:
        self.latest = cohort
        if cohort.first_began <= known.baseline.first_began:
            self._settle_baseline(cohort, known, demand)
            return None
        delay = cohort.delay_over(known.baseline)
        _learn(cohort, delay, known)
        if delay.low > RISE and self._had_backlog(known, demand):
            return ROSE
        if self.first_wave:
            if self.first_wave.queued(delay, demand):
                return "the first calls may have queued"
            if demand.now > self.young_until or self.first_wave.is_cleared(cohort, delay, demand):
                self.first_wave = None
        if demand.waiting and delay.value < RISE:  # a rise that is not yet sure stops the growth
            self.headroom.grow(GROWTH * len(cohort.latencies), demand)
        return None

    def _settle_baseline(self, first: Cohort, known: Knowledge, demand: Demand) -> None:
        """Warming up ended when half of these calls had been answered. Now the rest are known."""
        first.call_time = max(first.call_time, known.timeline.call_time)
        known.baseline, known.usual = first, Usual(first)
        if demand.waiting and first.last_began - first.first_began < WAVE * first.call_time:
            self.headroom.grow(GROWTH * len(first.latencies), demand)

    def _judge_unsettled(self, known: Knowledge, demand: Demand) -> str | None:
        """A queue shows in the ages of calls long before they end."""
        timeline, baseline = known.timeline, known.baseline
        if self.first_wave and timeline.timed_out_at > -math.inf:
            return "the first calls are timing out"
        if baseline.settled and self._had_backlog(known, demand):
            pending = timeline.next(COHORT, baseline.call_time)
            if pending and pending.delay_over(baseline).low > RISE:
                return ROSE
        young = demand.now < self.young_until
        return pile_up(known, demand.now, demand.in_flight - timeline.parked, young)

    def _had_backlog(self, known: Knowledge, demand: Demand) -> bool:
        return demand.now < self.headroom.backlog_at + BACKLOG * known.baseline.call_time


def _learn(cohort: Cohort, delay: Estimate, known: Knowledge) -> None:
    # The cohort's streams and slow calls may not have ended, but earlier ones have.
    unloaded = known.timeline.call_time / (1 + max(0.0, delay.value))
    cohort.call_time = max(cohort.call_time, unloaded)
    known.usual.add(cohort)
    if delay.high < -SAME:
        known.baseline = cohort
    elif delay.low <= 0 and delay.value < SAME:
        known.baseline = known.baseline.pooled_with(cohort)
