"""Rests between the calls of a busy client, while a server that refuses nothing is queueing them.

A client that makes one call at a time has no limit to lower. It can still wait outside the server
for the time that its calls would have waited inside. That is also the experiment that tells a queue
from a server that has just become slower: the other clients rest too, and latency falls.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import geometric_mean

from .pacing import LONGEST_PAUSE, LONGEST_PAUSE_IN_CALLS

AIM = 1.5  # times the baseline, beyond which a call is slow; less idles the server, more crowds it
# Latency has stepped up when RUN calls in a row are slow, and average STEP times the baseline. Less
# of either takes noise for a step. More is later, and misses a short queue.
RUN, STEP = 10, 2.0
SURE = 3.5  # standard errors that a step must also exceed, for calls whose length varies widely
FIRST_CALLS = 100  # that make up the first baseline; one run alone can be far too low by chance
NOISE_MEMORY = 200  # calls over which that error is estimated
# Calls from a step to the first rest, in which the other clients see the step too. If they rested
# at once, the last to notice would find latency falling, and ride on the others' rests.
LEAD = 4
BUSY = 0.25  # only a client that is idle for less than this part of its calls' time rests
# The longest rest, in times for which calls queued without one. Less leaves the server crowded
# while some clients have yet to rest; more costs more after a false alarm.
DEPTH = 2
# A slow call lengthens the rest by GROWTH, and the nth quick one in a row shortens it by n times
# SHRINK. More SHRINK crowds the server; less rests for longer after the queue has gone.
GROWTH, SHRINK = 0.04, 0.01
UNCHANGED = 0.65  # a call that takes this part of the latency before the rests has not gained
# Load is not the cause once unchanged calls, less half of the others, come to the first number
# (a CUSUM), or slow calls outnumber the others by the second. More costs a healthy server more.
# Fewer gives up before the other clients have begun to rest.
UNCHANGED_CALLS, SLOW_CALLS = 12, 60
FALSE_ALARM = 80  # rests that end within this many calls were a false alarm
# Calls without rests after a false alarm: the first, what each further one multiplies them by, and
# the bound. Fewer slows work whose own length comes in waves; more misses the next real queue.
FIRST_QUIET, QUIET_GROWTH, LONGEST_QUIET = 200, 4, 12_800
SHORTEST = 1e-6  # seconds, since a coarse clock can time a call at 0


@dataclass(slots=True)
class Episode:
    """From a step up in latency until the rests end."""

    baseline: float
    before: float  # the latency before the rests
    longest: float
    rest: float
    lead: int  # calls left before the first rest
    calls: int = 0
    quick_calls: int = 0  # in a row
    unchanged_calls: float = 0.0
    slow_calls: int = 0

    def note(self, latency: float) -> None:
        self.calls += 1
        slow, unchanged = latency > AIM * self.baseline, latency > UNCHANGED * self.before
        self.slow_calls = max(0, self.slow_calls + (1 if slow else -1))
        self.unchanged_calls = max(0, self.unchanged_calls + (1 if unchanged else -0.5))
        self.quick_calls = 0 if slow else self.quick_calls + 1
        factor = 1 + GROWTH if slow else 1 - SHRINK * self.quick_calls
        self.rest = min(self.longest, self.rest * factor)

    @property
    def futile(self) -> bool:
        return self.unchanged_calls >= UNCHANGED_CALLS or self.slow_calls >= SLOW_CALLS

    @property
    def needless(self) -> bool:
        return self.rest < self.baseline / 4


class Rests:
    """After the first calls the baseline moves only in steps, or it would follow a queue up."""

    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=RUN)
        self._idle_times: deque[float] = deque(maxlen=RUN - 1)  # between those calls
        self._baseline: float | None = None
        self._calls = 0
        self._variance = 0.0  # of the change in log latency from one call to the next
        self._episode: Episode | None = None
        self._quiet = self._quiet_left = 0  # in calls

    @property
    def resting(self) -> bool:
        return self._episode is not None

    def after(self, latency: float, idle: float) -> float:
        """Seconds to rest after a success, before which the client had no work for `idle`."""
        latencies = self._latencies
        latency = max(latency, SHORTEST)
        self._calls += 1
        if latencies:
            change = math.log(latency / latencies[-1])
            self._variance += (change**2 - self._variance) / min(self._calls, NOISE_MEMORY)
        latencies.append(latency)
        self._idle_times.append(idle)
        self._quiet_left -= 1
        if len(latencies) < RUN:
            return 0.0
        if self._baseline is None or self._step() * max(latencies) < self._baseline:
            self._baseline = geometric_mean(latencies)
        elif self._calls % RUN == 0 and self._calls <= FIRST_CALLS and self._episode is None:
            self._baseline = self._refined(self._baseline)
        if self._episode is not None and self._episode.lead:
            self._episode.lead -= 1
            if latency < AIM * self._baseline:
                self._episode = None
        elif self._episode is not None:
            self._follow(self._episode, latency)
        elif min(latencies) > AIM * self._baseline and self._quiet_left <= 0:
            self._episode = self._begin(self._baseline)
        return self._episode.rest if self._episode and not self._episode.lead else 0.0

    def stop(self) -> None:
        self._episode = None
        self._latencies.clear()

    def _step(self) -> float:
        """The least factor between two runs' latencies that is not noise."""
        return max(STEP, math.exp(SURE * math.sqrt(self._variance / RUN)))

    def _refined(self, baseline: float) -> float:
        """The baseline with the latest run averaged in, unless that run ends in a step."""
        if min(self._latencies[-1], self._latencies[-2]) > self._step() * baseline:
            return baseline
        return geometric_mean([*self._latencies, *[baseline] * (self._calls - RUN)])

    def _begin(self, baseline: float) -> Episode | None:
        latency = geometric_mean(self._latencies)
        if latency < self._step() * baseline or sum(self._idle_times) > BUSY * sum(self._latencies):
            return None
        bound = max(LONGEST_PAUSE, LONGEST_PAUSE_IN_CALLS * baseline)
        rest = min(bound, DEPTH * (latency - baseline))
        return Episode(baseline, before=latency, longest=rest, rest=rest, lead=LEAD)

    def _follow(self, episode: Episode, latency: float) -> None:
        episode.note(latency)
        if not (episode.futile or episode.needless):
            return
        self._episode = None
        if episode.calls >= FALSE_ALARM:  # if the queue comes back, a new trial will show it
            self._quiet = 0
            return
        if episode.futile:
            self._baseline = geometric_mean(self._latencies)
        self._quiet = min(LONGEST_QUIET, max(FIRST_QUIET, QUIET_GROWTH * self._quiet))
        self._quiet_left = self._quiet
