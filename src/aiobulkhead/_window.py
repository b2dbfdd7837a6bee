"""The last few calls, in a preallocated ring, and their statistics."""

import math
from array import array
from collections.abc import Sequence


def quantile(ordered: Sequence[float], q: float) -> float:
    """The nearest-rank quantile of sorted values, or 0 if there are none."""
    if not ordered:
        return 0.0
    # Rounded first: 100 * 0.07 is a hair over 7 in floating point.
    return ordered[max(0, math.ceil(round(len(ordered) * q, 9)) - 1)]


class Window:
    """The latency of each of the latest `size` calls, and whether it failed."""

    __slots__ = ("_failed", "_latencies", "_size", "recorded")

    def __init__(self, size: int) -> None:
        self._size = size
        self._latencies = array("d", [0.0]) * size
        self._failed = bytearray(size)
        self.recorded = 0  # calls since it was made or cleared

    def __len__(self) -> int:
        return min(self.recorded, self._size)

    def record(self, latency: float, failed: bool) -> None:
        place = self.recorded % self._size
        self._latencies[place] = latency
        self._failed[place] = failed
        self.recorded += 1

    def clear(self) -> None:
        self.recorded = 0

    def latencies(self) -> list[float]:
        """Quickest first."""
        return sorted(self._latencies[: len(self)])

    def figures(self, *qs: float) -> list[float]:
        """Several quantiles of the latency."""
        latencies = self.latencies()
        return [quantile(latencies, q) for q in qs]

    def successes(self) -> list[float]:
        """The latencies of the calls that did not fail, quickest first."""
        return sorted(self._latencies[n] for n in range(len(self)) if not self._failed[n])

    @property
    def error_rate(self) -> float:
        count = len(self)
        return self._failed.count(True, 0, count) / count if count else 0.0
