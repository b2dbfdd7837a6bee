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
    __slots__ = ("_failed", "_latencies", "_recorded", "_size")

    def __init__(self, size: int) -> None:
        self._size = size
        self._latencies = array("d", bytes(8 * size))
        self._failed = bytearray(size)
        self._recorded = 0

    def __len__(self) -> int:
        return min(self._recorded, self._size)

    def record(self, latency: float, failed: bool) -> None:
        index = self._recorded % self._size
        self._latencies[index] = latency
        self._failed[index] = failed
        self._recorded += 1

    def clear(self) -> None:
        self._recorded = 0

    def latencies(self) -> list[float]:
        """Quickest first."""
        return sorted(self._latencies[: len(self)])

    def successes(self) -> list[float]:
        """The latencies of the calls that did not fail, quickest first."""
        calls = zip(self._latencies[: len(self)], self._failed, strict=False)
        return sorted(latency for latency, failed in calls if not failed)

    @property
    def error_rate(self) -> float:
        count = len(self)
        return sum(self._failed[:count]) / count if count else 0.0
