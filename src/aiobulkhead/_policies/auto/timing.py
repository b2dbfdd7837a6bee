"""Times calls in cohorts: those that began together, whether or not they have ended.

A queue adds the same wait to every call, so the quickest calls show it best, and slow calls say
little of it. Cohorts are therefore compared by a soft minimum of their latencies.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import itemgetter
from typing import NamedTuple

COHORT = 16  # calls; fewer are noisier, and more are late to show a queue
MEMORY = 128  # calls that a mean or a baseline remembers
# A call counts for 1/e of one that is quicker by this part of the mean hold time. Less overlooks a
# dependency that shares its time among calls; more takes larger requests for a queue.
SOFTNESS = 0.3
UNANSWERED = 0.1  # the most that such calls weigh in a settled cohort; more makes it look quick
SURE = 2.5  # standard errors beyond which a difference is no accident
RESOLUTION = 2e-4  # seconds added to each hold time, so that the runtime's jitter is no queue
# A call is parked, like a watch or a long poll, once calls that began this many hold times after
# it have been answered. Fewer takes a heavy tail for parked calls.
PARKED = 20

Timed = tuple[float, float, float, bool, str | None]  # began, latency, held, answered, kind
_BEGAN, _ANSWERED = itemgetter(0), itemgetter(3)


class Shift(NamedTuple):
    """How much longer the quick calls of one cohort took than those of another."""

    seconds: float
    error: float

    @property
    def least(self) -> float:
        return self.seconds - SURE * self.error

    @property
    def most(self) -> float:
        return self.seconds + SURE * self.error


@dataclass(slots=True)
class Cohort:
    latencies: Sequence[float]  # an unanswered call counts with its age
    hold: float  # mean seconds for which a call held its slot
    first: float = 0.0  # when its first and last calls began
    last: float = 0.0
    settled: bool = True  # if not, it can still turn out slower

    @property
    def softness(self) -> float:
        """Calls that are alike can do with more, which also counts a wait that some are spared."""
        count = len(self.latencies)
        spread = math.dist(self.latencies, [sum(self.latencies) / count] * count) / count**0.5
        return SOFTNESS / max(0.1, min(1.0, spread / self.hold))

    def over(self, other: Cohort, softness: float = 0) -> Shift:
        scale = (softness or SOFTNESS) * max(other.hold, min(self.latencies))
        mine, spread = _soft_minimum(self.latencies, scale)
        theirs, usual = _soft_minimum(other.latencies, scale)
        variance = max(spread, usual) / len(self.latencies) + usual / len(other.latencies)
        return Shift(mine - theirs, math.sqrt(variance))

    def add(self, newer: Cohort) -> None:
        self.latencies = array("f", [*self.latencies, *newer.latencies][-MEMORY:])


def _weights(latencies: Sequence[float], scale: float) -> list[float]:
    least = min(latencies)
    return [math.exp((least - latency) / scale) for latency in latencies]


def _soft_minimum(latencies: Sequence[float], scale: float) -> tuple[float, float]:
    """The soft minimum, and the variance that one call gives it."""
    weights = _weights(latencies, scale)
    mean = sum(weights) / len(weights)
    spread = max(0.0, math.hypot(*weights) ** 2 / len(weights) / mean**2 - 1)
    return min(latencies) - scale * math.log(mean), spread * scale**2


class Timeline:
    """The calls that began after `cursor`, in that order."""

    __slots__ = ("_calls", "_done", "_ended", "_reached", "count", "cursor", "hold", "parked")

    def __init__(self) -> None:
        self.cursor = self._reached = -math.inf
        self.hold, self.count = RESOLUTION, 0  # the mean hold time of late, and of how many calls
        self.parked = 0
        self._ended = array("d")  # three numbers a call: as tuples they would take six times more
        self._done: Sequence[Timed] = ()
        self._calls: Sequence[Timed] = ()

    def read(self, ended: list[Timed], running: list[Timed]) -> None:
        if ended:
            self.count = min(self.count, MEMORY + 2 * len(running)) + len(ended)
            held = sum([call[2] for call in ended])
            self.hold += (held + len(ended) * (RESOLUTION - self.hold)) / self.count
        cursor, long_ago = self.cursor, self._reached - PARKED * self.hold
        self.parked = len([call for call in running if call[0] < long_ago])
        numbers = iter(self._ended)
        kept = zip(numbers, numbers, numbers, repeat(True), repeat(None))
        self._done = [*kept, *(call for call in ended if call[0] > cursor)]
        begun = [call for call in running if call[0] > cursor and call[2]]
        self._calls = sorted(self._done + begun, key=_BEGAN)

    def next(self, size: float = 0, softness: float = 0) -> Cohort | None:
        """The next cohort, if enough calls have begun. Calls that began at once stay together."""
        start = self._after(self.cursor)
        end = start + max(int(size), len(self._done) // COHORT)
        if end > len(self._calls):
            return None
        return self._cohort(start, self._after(self._calls[end - 1][0]), softness)

    def until(self, time: float, most: int = 0) -> Cohort | None:
        """The last calls that began by `time`, if there are enough to have a spread."""
        end = self._after(time)
        start = max(self._after(self.cursor), end - (most or MEMORY))
        return self._cohort(start, end) if end - start > 2 else None

    def take(self, cohort: Cohort) -> None:
        self.cursor = self._reached = cohort.last

    def rest(self) -> None:
        """Let go of what the next `read` has no use for."""
        kept = [number for call in self._done if call[0] > self.cursor for number in call[:3]]
        self._ended, self._done, self._calls = array("d", kept), (), ()

    def _after(self, time: float) -> int:
        return bisect_right(self._calls, time, key=_BEGAN)

    def _cohort(self, start: int, end: int, softness: float = 0) -> Cohort:
        began, latencies, held, answered, _ = zip(*self._calls[start:end], strict=True)
        # Nobody waits for calls that very many later ones have overtaken.
        settled = all(answered) or sum(map(_ANSWERED, self._calls[end:])) > MEMORY + len(began)
        if not settled and any(answered):
            weights = _weights(latencies, (softness or SOFTNESS) * max(self.hold, min(latencies)))
            settled = sum(compress(weights, answered)) > (1 - UNANSWERED) * sum(weights)
        hold = RESOLUTION + sum(held) / len(held)
        return Cohort(array("f", latencies), hold, began[0], began[-1], settled)
