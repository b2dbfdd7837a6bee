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
    """A call is one number, negative if it failed, so a reader never sees half of one."""

    __slots__ = ("_calls", "_recorded", "_size")

    def __init__(self, size: int, compact: bool = False) -> None:
        """A `compact` one takes half the memory, and keeps seven digits."""
        self._size = size
        self._calls = array("f" if compact else "d", [0.0]) * size
        self._recorded = 0

    def __len__(self) -> int:
        return min(self._recorded, self._size)

    def record(self, latency: float, failed: bool) -> None:
        self._calls[self._recorded % self._size] = -float(latency) if failed else latency
        self._recorded += 1

    def clear(self) -> None:
        self._recorded = 0

    def latencies(self) -> list[float]:
        """Quickest first."""
        return sorted(map(abs, self._calls[: len(self)]))

    def figures(self, *qs: float) -> list[float]:
        """Quantiles to show to people, without the digits that a compact window makes up."""
        latencies = self.latencies()
        return [float(f"{quantile(latencies, q):.7g}") for q in qs]

    def successes(self) -> list[float]:
        """The latencies of the calls that did not fail, quickest first."""
        # By sign, since a call can fail in no time and -0.0 is not below 0.
        return sorted([call for call in self._calls[: len(self)] if math.copysign(1, call) > 0])

    @property
    def error_rate(self) -> float:
        count = len(self)
        return (count - len(self.successes())) / count if count else 0.0
