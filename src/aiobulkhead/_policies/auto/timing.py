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
from operator import itemgetter
from typing import NamedTuple

# The calls in a cohort. Fewer are noisier; more are late to show a queue.
COHORT = 16
# A call counts for 1/e of one that is quicker by this part of the mean hold time. Less overlooks a
# dependency that shares its time among calls; more takes larger requests for a queue.
SOFTNESS = 0.3
# A cohort is settled once unanswered calls weigh less than this. More makes slow cohorts look quick.
UNANSWERED = 0.1
ALIKE = 0.1
KEEP = 256
SURE = 2.5  # standard errors beyond which a difference is no accident
RESOLUTION = 2e-4  # seconds added to each hold time, so that the runtime's jitter is no queue
MEMORY = 128  # calls that a mean or a baseline remembers
# A call is parked, like a watch or a long poll, once calls that began this many hold times after
# it have been answered. Fewer takes a heavy tail for parked calls.
PARKED = 20

Timed = tuple[float, float, float, bool, str | None]  # began, latency, held, answered, kind
_BEGAN = itemgetter(0)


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
        mean = sum(self.latencies) / len(self.latencies)
        spread = (
            math.dist(self.latencies, [mean] * len(self.latencies)) / len(self.latencies) ** 0.5
        )
        return SOFTNESS / max(ALIKE, min(1.0, spread / self.hold))

    def over(self, other: Cohort, softness: float = 0) -> Shift:
        scale = (softness or SOFTNESS) * max(other.hold, min(self.latencies))
        mine, spread = _soft_minimum(self.latencies, scale)
        theirs, usual = _soft_minimum(other.latencies, scale)
        variance = max(spread, usual) / len(self.latencies) + usual / len(other.latencies)
        return Shift(mine - theirs, math.sqrt(variance))

    def add(self, newer: Cohort) -> None:
        self.latencies = array("f", [*self.latencies, *newer.latencies][-KEEP:])


def _soft_minimum(latencies: Sequence[float], scale: float) -> tuple[float, float]:
    """The soft minimum, and the variance that one call gives it."""
    least = min(latencies)
    weights = [math.exp((least - latency) / scale) for latency in latencies]
    mean = sum(weights) / len(weights)
    spread = max(0.0, math.hypot(*weights) ** 2 / len(weights) / mean**2 - 1)
    return least - scale * math.log(mean), spread * scale**2


class Tape:
    """The calls that began after `cursor`, in that order."""

    __slots__ = ("_calls", "_ended", "_reached", "count", "cursor", "hold", "parked")

    def __init__(self) -> None:
        self.cursor = self._reached = -math.inf
        self.hold, self.count = RESOLUTION, 0  # the mean hold time of late, and of how many calls
        self.parked = 0
        self._ended: list[Timed] = []
        self._calls: list[Timed] = []

    def read(self, ended: list[Timed], running: list[Timed]) -> None:
        if ended:
            self.count = min(self.count, MEMORY + 2 * len(running)) + len(ended)
            held = sum(call[2] for call in ended)
            self.hold += (held + len(ended) * (RESOLUTION - self.hold)) / self.count
        cursor, long_ago = self.cursor, self._reached - PARKED * self.hold
        self.parked = sum(call[0] < long_ago for call in running)
        self._ended = [call for call in self._ended + ended if call[0] > cursor]
        self._calls = self._ended + [call for call in running if call[0] > cursor and call[2]]
        self._calls.sort(key=_BEGAN)

    def next(self, size: float = 0, softness: float = 0) -> Cohort | None:
        """The next cohort, if enough calls have begun. Calls that began at once stay together."""
        start = self._after(self.cursor)
        end = start + max(COHORT, int(size), len(self._ended) // COHORT)
        if end > len(self._calls):
            return None
        return self._cohort(start, self._after(self._calls[end - 1][0]), softness)

    def until(self, time: float, most: int = MEMORY) -> Cohort | None:
        """The last calls that began by `time`, if there are enough to have a spread."""
        end = self._after(time)
        start = max(self._after(self.cursor), end - most)
        return self._cohort(start, end) if end - start > 2 else None

    def take(self, cohort: Cohort) -> None:
        self.cursor = self._reached = cohort.last

    def rest(self) -> None:
        """Let go of what the next `read` has no use for."""
        self._ended, self._calls = [call for call in self._ended if call[0] > self.cursor], []

    def _after(self, time: float) -> int:
        return bisect_right(self._calls, time, key=_BEGAN)

    def _cohort(self, start: int, end: int, softness: float = 0) -> Cohort:
        began, latencies, held, answered, _ = zip(*self._calls[start:end], strict=True)
        settled = (
            all(answered)
            or len(self._ended) > MEMORY + 2 * len(began)
            and OVERTAKE
            and sum(call[3] for call in self._calls[end:]) > MEMORY
        )
        if not settled:
            least = min(latencies)
            scale = (softness or SOFTNESS) * max(self.hold, least)
            weights = [math.exp((least - latency) / scale) for latency in latencies]
            known = sum(weight for weight, done in zip(weights, answered, strict=True) if done)
            settled = known > (1 - UNANSWERED) * sum(weights)
        hold = RESOLUTION + sum(held) / len(held)
        return Cohort(array("f", latencies), hold, began[0], began[-1], settled)


OVERTAKE = True
