"""Two ways to tell, without refusing a call, that other processes have filled the dependency.

A process that joins a busy dependency takes the others' queue for normal, and would crowd them out.
Its clues are that its own first calls lengthen the queue, and that the others dip on schedule.
"""

from __future__ import annotations

import math

from ..protocol import Load
from . import schedule
from .gauges import Gauges, Round
from .tally import Tally

# Rounds for which a process is new. More mistakes a wandering latency for its own doing.
YOUTH = 25
# The change in latency, beyond this many standard errors, that a new process takes notice of.
# Less holds back a healthy start; more lets it crowd the others out.
RISE, RISE_ERRORS = 0.1, 2.5
# The most that one dip counts for, and what each one costs, in standard errors. With more, or a
# lower cost, one lucky moment convinces.
STRONGEST, SCEPTICISM = 5.0, 1.0
# Evidence needed at first, and more for each e-fold of dips seen, since each gives coincidence
# another chance. Less has a healthy process join a fleet that is not there.
CONVINCING, HARDENING = 1.2, 1.5
# Latency differs by about this much from one moment to the next, however many calls are timed.
DRIFT = 0.02
# Rounds in which latency must come back after a dip, and by what part of its fall. More rounds
# take a wandering latency for a dip; fewer miss a fleet that went on to probe.
REBOUND_ROUNDS, REBOUND = 8, 0.6
# The fewest calls that say anything of a dip, and the dips over which chance is measured.
FEWEST_CALLS, NOISE_MEMORY = 4, 8


class Newcomer:
    __slots__ = ("_rounds", "lowest")

    def __init__(self, first: Tally) -> None:
        self.lowest, self._rounds = first, 0

    def sees_rise(self, gauges: Gauges, last: Round, growing: bool) -> bool:
        self._rounds += 1
        if self._rounds > YOUTH:
            return False
        if not growing and _is_slower(gauges, self.lowest, last.tally):
            self.lowest = gauges.recent = last.tally
        return _is_slower(gauges, gauges.recent, self.lowest)


def _is_slower(gauges: Gauges, one: Tally, other: Tally) -> bool:
    baseline = gauges.baseline
    return baseline.queueing(one.over(other) - RISE_ERRORS * baseline.error(one, other)) > RISE


class Lookout:
    __slots__ = ("_after", "_before", "_dips", "_during", "_evidence", "_noise", "_rounds")

    def __init__(self) -> None:
        self._before = self._after = Tally()
        self._during: Tally | None = None
        self._dips = self._rounds = 0
        self._evidence = self._noise = 0.0

    def watch(self, gauges: Gauges, load: Load) -> None:
        """Time the calls made while a fleet would be dipping."""
        if not gauges.cohorts:
            if cohort := gauges.dip_due(load, schedule.USUAL):
                gauges.cohorts, self._before, self._during = (cohort,), gauges.recent, None
        elif (during := gauges.cohorts[0].result(load)) is not None:
            gauges.cohorts, self._after, self._rounds = (), Tally(), 0
            self._during = during if during.calls >= FEWEST_CALLS else None

    def sees_fleet(self, gauges: Gauges, last: Round) -> Tally | None:
        """The calls made during the last dip, once it is sure that others are dipping."""
        if (during := self._during) is None:
            return None
        self._after, self._rounds = self._after.merged(last.tally, during.calls), self._rounds + 1
        fall, rise = self._before.over(during), self._after.over(during)
        rebounded = rise > REBOUND * fall or self._rounds > REBOUND_ROUNDS
        if self._after.calls <= during.calls or not rebounded:
            return None
        self._during, error = None, gauges.baseline.error(during, self._after)
        return during if self.convinced_by(fall, rise, error) else None

    def convinced_by(self, fall: float, rise: float, error: float) -> bool:
        self._dips += 1
        if (mean := (fall + rise) / 2) < 0:  # no dip does that, so it shows what chance can do
            self._noise += (mean**2 - self._noise) / min(self._dips, NOISE_MEMORY)
        strength = min(fall, rise) / math.sqrt(max(error**2 + DRIFT**2, self._noise))
        self._evidence = max(0.0, self._evidence + min(strength, STRONGEST) - SCEPTICISM)
        if self._evidence <= CONVINCING + HARDENING * math.log(self._dips):
            return False
        self._evidence = 0.0
        return True
