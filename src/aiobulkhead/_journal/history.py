"""The latest changes of a bulkhead's limit."""

from struct import Struct

from .._types import Adjustment

HISTORY = 50  # adjustments kept

# All of an adjustment but its reason. Kept as objects, these would be half of an idle bulkhead.
_FIGURES = Struct("=2dIH3d")  # limits are floats here, since pin() takes any size


class History:
    __slots__ = ("_kept",)

    def __init__(self) -> None:
        # One value, replaced whole, since it is read without a lock.
        self._kept: tuple[tuple[str, ...], bytes] = (), b""

    def add(self, change: Adjustment) -> None:
        reasons, figures = self._kept
        counts = change.old, change.new, change.in_flight, change.samples
        figures += _FIGURES.pack(*counts, change.time, change.p95, change.error_rate)
        self._kept = (*reasons, change.reason)[-HISTORY:], figures[-HISTORY * _FIGURES.size :]

    def adjustments(self) -> tuple[Adjustment, ...]:
        """Oldest first."""
        reasons, figures = self._kept
        rows = zip(reasons, _FIGURES.iter_unpack(figures), strict=True)
        return tuple(
            Adjustment(int(old), int(new), reason, time, in_flight, samples, p95, errors)
            for reason, (old, new, in_flight, samples, time, p95, errors) in rows
        )
