"""How much of a late refund a token bucket may still take back.

A refund should leave the bucket as it would have been had the call paid less at the start. That
bucket would have overflowed sooner. So a refund is limited to the least room that the real bucket
has had since the call paid: once it has been full, the refill has replaced everything.
"""

from bisect import bisect_right
from dataclasses import dataclass

# Moments that are remembered. Beyond it neighbours are merged, which can only shrink a refund.
MOST_MOMENTS = 128


@dataclass(slots=True)
class _Moment:
    time: float
    room: float  # the tokens that the bucket was short of full


class RefundLimit:
    """Keeps each moment at which the bucket was fuller than it has been since, oldest first."""

    __slots__ = ("_fullest",)

    def __init__(self) -> None:
        self._fullest: list[_Moment] = []

    def note(self, room: float, now: float) -> None:
        """Call this just before tokens are taken, which is when the bucket is at a peak."""
        fullest = self._fullest
        now = max(now, fullest[-1].time) if fullest else now
        while fullest and fullest[-1].room >= room:
            fullest.pop()
        if len(fullest) == MOST_MOMENTS:
            pairs = zip(fullest[::2], fullest[1::2], strict=True)
            fullest[:] = [_Moment(later.time, earlier.room) for earlier, later in pairs]
        fullest.append(_Moment(now, room))

    def grant(self, amount: float, spent_at: float, room: float) -> float:
        """The part of `amount` to give back, when the bucket has that much `room`."""
        fullest = self._fullest
        first = bisect_right(fullest, spent_at, key=lambda moment: moment.time)
        since = fullest[first:]
        granted = max(0.0, min(amount, room, since[0].room if since else room))
        for moment in since:
            moment.room -= granted
        if since:
            fullest[:first] = [moment for moment in fullest[:first] if moment.room < since[0].room]
        return granted
