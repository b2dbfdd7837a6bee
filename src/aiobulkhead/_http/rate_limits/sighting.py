"""A reading with its circumstances, and what two of them show of how a quota refills."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from ..._outcomes.quota_headers import Reading, Unit
from .reckoning import REORDERING
from .request import Request


class ResetRule(Enum):
    """How the stated reset behaves, which differs for each way of refilling."""

    PROPORTIONAL = auto()  # to what has been used: a token bucket
    CONSTANT = auto()  # a period after the latest request: a sliding log
    COUNTDOWN = auto()  # to one point in time: a window


@dataclass(slots=True)
class Sighting:
    reading: Reading
    request: Request
    scope: tuple[str, ...]
    answered: float
    counted: bool  # whether the request itself was taken from the quota

    @property
    def earliest_reset(self) -> float:
        """A reset is rounded to a second, and so is the date against which a time is read."""
        return self.request.sent + self.reading.reset - 1 - self.reading.dated

    @property
    def latest_reset(self) -> float:
        return self.answered + self.reading.reset + 1

    @property
    def rounding(self) -> float:
        """How far the stated level may be from the true one."""
        reading = self.reading
        if reading.unit is Unit.REQUESTS:
            return 1
        return (reading.remaining if math.isnan(reading.limit) else reading.limit) / 20

    def surely_follows(self, other: "Sighting") -> bool:
        sent = self.request.sent
        return sent >= other.answered or sent > other.request.sent + REORDERING

    def seconds_since(self, earlier: "Sighting") -> float:
        """The most time that can have passed on the server between the two."""
        return min(self.answered, self.request.sent + REORDERING) - earlier.request.sent


def rules_that_fit(a: Sighting, b: Sighting) -> list[ResetRule]:
    """All of them, unless both state a reset and neither reset has passed."""
    if not min(a.earliest_reset, b.earliest_reset) > max(a.answered, b.answered):
        return list(ResetRule)
    ranges = {
        ResetRule.PROPORTIONAL: (_bucket_period(a), _bucket_period(b)),
        ResetRule.CONSTANT: (_time_to_reset(a), _time_to_reset(b)),
        ResetRule.COUNTDOWN: (
            (a.earliest_reset, a.latest_reset),
            (b.earliest_reset, b.latest_reset),
        ),
    }
    return [rule for rule, (x, y) in ranges.items() if not (x[1] < y[0] or y[1] < x[0])]


def _time_to_reset(sighting: Sighting) -> tuple[float, float]:
    """The least and the most, counted from when the server took the reading."""
    reading, latency = sighting.reading, sighting.answered - sighting.request.sent
    return reading.reset - 1 - reading.dated, reading.reset + 1 + latency * reading.dated


def _bucket_period(sighting: Sighting) -> tuple[float, float]:
    """The least and the most time in which a token bucket that says this fills from empty."""
    reading, (least, most) = sighting.reading, _time_to_reset(sighting)
    used = reading.limit - reading.remaining
    if math.isnan(used):
        return 0, math.inf
    least_used = used - sighting.rounding
    # An overdrawn bucket states 0, and takes longer than its period to fill.
    overdrawn = math.inf if reading.unit is Unit.OUTPUT_TOKENS else 2 * used
    most_used = used + sighting.rounding if reading.remaining else overdrawn
    longest = most * reading.limit / least_used if least_used > 0 else math.inf
    return least * reading.limit / most_used, longest
