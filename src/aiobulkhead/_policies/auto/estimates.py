"""What calls say about latency and throughput, and how sure that is. Nothing here sets a limit."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

SURE = 2.0  # standard errors beyond which a difference is real; fewer acts on chance, more is late
RESOLUTION = 2e-4  # seconds added to each call time; less takes the runtime's jitter for a queue
# A call that takes this many times as long as most is a straggler, which says nothing of a queue.
# Less overlooks a server that slows every call down; more takes one slow replica for a queue.
STRAGGLER = 4
# Quick calls are padded to this part of a call time before latencies are compared as ratios. Less
# takes a cache hit's short wait for a long queue; more overlooks a server that slows every call.
PADDING = 0.5
POOLED_CALLS = 96  # that a pooled cohort remembers; fewer are noisy, more are slow to change
THROUGHPUT_CALLS = 128  # over which throughput is taken; fewer are noisy, more lag behind a surge
# Call times over which the usual latency is taken. Fewer get used to a queue as it builds; more
# take a drift in the size of requests for one.
USUAL_LATENCY_SPAN = 50
# Likewise for the usual rate of calls: fewer get used to a surge; more take a tide for one.
USUAL_RATE_SPAN = 200
# Traffic has surged at SURGE times the usual rate, plus SURGE_SURE standard deviations. Less takes
# a tide for a surge; more is late, above all in a fleet.
SURGE, SURGE_SURE = 1.4, 4
SURGE_SPAN = 100  # call times after which it is no news; fewer miss a mild one in a fleet
ALIKE = 0.02  # spreads that differ by less are the same; less misjudges calls that hardly vary


class Estimate(NamedTuple):
    """A measured value and its standard error."""

    value: float
    error: float

    @property
    def low(self) -> float:
        return self.value - SURE * self.error

    @property
    def high(self) -> float:
        return self.value + SURE * self.error

    def as_log_ratio(self) -> Estimate:
        """A delay as the logarithm of a ratio, in which rises and falls add up."""
        return Estimate(math.log1p(self.value), self.error / (1 + self.value))


@dataclass(slots=True)
class Cohort:
    """Calls that began at about the same time, and so met the same queue."""

    latencies: Sequence[float]  # an unanswered call counts with its age
    call_time: float  # mean seconds for which they held a slot
    first_began: float = 0.0
    last_began: float = 0.0
    answered: float = 1.0  # the share that have been
    settled: bool = True  # if not, unanswered calls may yet make it look slower
    timed_out: bool = False  # most of them did

    @property
    def latency(self) -> float:
        return sum(self.latencies) / len(self.latencies)

    @property
    def spread(self) -> float:
        """The standard deviation of the latencies' logarithms."""
        return math.sqrt(_log_moments(self.latencies, self.call_time, RESOLUTION)[1])

    def is_shifted_from(self, earlier: Cohort) -> bool:
        """Whether all calls are slower by about the same time, as in a queue or on a longer route.

        That narrows their spread. Larger requests, or a slower server, leave it as it was.
        """
        ratio = 1 + self.delay_over(earlier).value
        return self.spread <= earlier.spread / math.sqrt(ratio) + ALIKE

    def delay_over(self, other: Cohort) -> Estimate:
        """How much longer these calls took than `other`: 0.25 is a quarter longer.

        It compares geometric means, which a few large requests hardly move.
        """
        theirs = sorted(other.latencies)
        padding = max(0.0, PADDING * other.call_time - theirs[len(theirs) // 4])
        our_mean, our_variance = _log_moments(self.latencies, other.call_time, padding)
        their_mean, their_variance = _log_moments(theirs, other.call_time, padding)
        ratio = math.exp(our_mean - their_mean)
        # A handful of calls can look alike by chance, so assume the spread that `other` would have
        # behind the same wait.
        our_variance = max(our_variance, their_variance / max(1, ratio) ** 2)
        error = math.sqrt(our_variance / len(self.latencies) + their_variance / len(theirs))
        return Estimate(ratio - 1, ratio * error)

    def pooled_with(self, newer: Cohort, most: int = POOLED_CALLS) -> Cohort:
        """The latest calls of the two."""
        latencies = array("f", [*self.latencies, *newer.latencies][-most:])
        weight = min(1.0, len(newer.latencies) / len(latencies))
        call_time = self.call_time + weight * (newer.call_time - self.call_time)
        return Cohort(latencies, call_time, self.first_began, newer.last_began)


class Level(NamedTuple):
    """Calls that were timed with so many in flight."""

    slots: float
    calls: Cohort


class Effect(NamedTuple):
    """What the slots between two levels did. Each figure is the logarithm of high over low."""

    slots: float
    latency: Estimate

    @staticmethod
    def between(high: Level, low: Level) -> Effect:
        rise = high.calls.delay_over(low.calls)
        return Effect(math.log(high.slots / low.slots), rise.as_log_ratio())

    @property
    def throughput(self) -> float:
        """By Little's law: 0 if those slots only queued, and equal to `slots` if none did."""
        return self.slots - self.latency.value


def typical(latencies: Sequence[float], call_time: float) -> float:
    """The latency against which stragglers are judged."""
    return max(call_time, sorted(latencies)[(len(latencies) - 1) // 2])


def _log_moments(
    latencies: Sequence[float], call_time: float, padding: float
) -> tuple[float, float]:
    """The mean and the variance of the logarithms, with stragglers left out."""
    most = STRAGGLER * typical(latencies, call_time)
    logs = [math.log(latency + padding or call_time) for latency in latencies if latency < most]
    mean = sum(logs) / len(logs)
    return mean, sum([(each - mean) ** 2 for each in logs]) / max(1, len(logs) - 1)


class Throughput:
    """Successes a second, of late."""

    __slots__ = ("_calls", "_seconds", "_until")

    def __init__(self) -> None:
        self._calls = self._seconds = 0.0
        self._until: float | None = None

    @property
    def estimate(self) -> Estimate:
        rate = self._calls / (self._seconds or math.inf)
        return Estimate(rate, rate / math.sqrt(1 + self._calls))

    def add(self, calls: int, first_began: float, last_ended: float) -> None:
        kept = math.exp(-calls / THROUGHPUT_CALLS)
        since = first_began if self._until is None else self._until
        self._calls = kept * self._calls + calls
        self._seconds = kept * self._seconds + last_ended - since
        self._until = last_ended


@dataclass(slots=True)
class Spell:
    """The calls since some time, beside the rate that was usual until then."""

    began: float
    usual_rate: float
    calls: int = 0

    def expected(self, now: float) -> float:
        return self.usual_rate * (now - self.began)

    def is_surge(self, now: float) -> bool:
        expected = self.expected(now)
        return self.calls > SURGE * expected + SURGE_SURE * math.sqrt(expected)


class Usual:
    """The traffic of late, which an incident is compared with."""

    __slots__ = ("_calls", "_seconds", "_until", "_weight", "busy_spell", "call_time", "latency")

    def __init__(self, first: Cohort) -> None:
        self.latency, self.call_time = first.latency, first.call_time  # means, in seconds
        self._weight = 1.0  # the call times that those means stand for
        self._calls = float(len(first.latencies))
        self._seconds = max(first.call_time, first.last_began - first.first_began)
        self._until = first.last_began
        self.busy_spell: Spell | None = None  # while traffic has been high, surely or not

    @property
    def rate(self) -> float:
        """Calls a second."""
        return self._calls / self._seconds

    def add(self, cohort: Cohort) -> None:
        """A cohort counts for the time that it spans, so that a surge does not count for more."""
        spell, now = self.busy_spell or Spell(self._until, self.rate), cohort.last_began
        spell.calls += len(cohort.latencies)
        is_news = now - spell.began <= SURGE_SPAN * self.call_time
        self.busy_spell = spell if is_news and spell.calls >= SURGE * spell.expected(now) else None
        seconds, self._until = max(0.0, cohort.last_began - self._until), cohort.last_began
        span = seconds / self.call_time
        weight = min(span, USUAL_LATENCY_SPAN)
        self._weight = self._weight * math.exp(-span / USUAL_LATENCY_SPAN) + weight
        self.latency += (cohort.latency - self.latency) * weight / self._weight
        self.call_time += (cohort.call_time - self.call_time) * weight / self._weight
        kept = math.exp(-span / USUAL_RATE_SPAN)
        self._calls = kept * self._calls + len(cohort.latencies)
        self._seconds = kept * self._seconds + seconds

    def resume(self, now: float) -> None:
        """Leave out the time since the last cohort, which was spent in an incident."""
        self._until, self.busy_spell = now, None
