"""A quota that comes back all at once: GitHub's, Discord's and the IETF drafts'."""

import math

from .budget import REORDERING, Budget
from .headers import Reading
from .request import Request

# Seconds over which processes that share a window spread what is left of it, so that each sees
# what the others take. With more, a job that would fit in a long window is slowed for nothing.
SHARED_SPREAD = 8.0
# A reset is stated in whole seconds. This many of a busy window's last requests are spread over one
# second to show when that figure ticks, which saves most of a second in every window.
TICK_PROBES = 4


class Window(Budget):
    def __init__(self, label: str, first: Reading) -> None:
        super().__init__(label, first)
        self._period = 1.0  # the longest reset seen
        self._ends = -math.inf  # the latest that the anchor's window can end
        self._level, self._next_reset = self._limit, -math.inf
        self._ran_out = False  # the window before this one did
        self._stated_on_arrival = False  # a reset counts from the request, not from the response
        self._doubts_reset = False  # one has passed and brought nothing back, as in a sliding log

    def _ready_at(self, cost: float, now: float) -> float:
        usage, level = self._usage, self._level_at(now)
        if now >= self._next_reset:
            return now
        contested = self._ran_out and usage.is_shared
        if contested:  # the peers will have taken the last few by the time that we arrive
            cost = max(cost, min(usage.drain - usage.price, self._limit / 5))
        if level < min(cost, self._limit) - 1e-6:
            return self._next_reset
        left, calls = self._next_reset - now, level / max(1, usage.drain)
        if contested:
            return self._last_sent + min(0.8 * left, SHARED_SPREAD) / (calls + 1)
        probes = min(TICK_PROBES, self._limit / max(1, cost) // 10)
        if self._ran_out and probes and calls < probes + 1 and left > 2:
            return self._last_sent + 1 / (probes + 1)
        return now

    def _level_at(self, now: float) -> float:
        if now < self._next_reset:
            return self._level
        sends_one_first = self._doubts_reset and self._level < self._usage.price
        return self._usage.price if sends_one_first else self._limit

    def _take(self, amount: float, at: float) -> None:
        self._level = self._level_at(at) - amount
        if at >= self._next_reset:
            self._next_reset = at + self._period

    def _rewind(self) -> None:
        self._level, self._next_reset = self._anchor.remaining, self._ends

    def _reopens(
        self, reading: Reading, request: Request, asked: float | None, now: float
    ) -> float:
        if asked or reading.reset <= 0:  # a reset of 0 with nothing left was rounded down
            self._ends = now + (asked or 1)
        return self._ends

    def _learn(self, reading: Reading, request: Request, expected: float, now: float) -> None:
        old, remaining, reset = self._anchor, reading.remaining, reading.reset
        self._period = max(self._period, reset)
        earliest, ends = request.sent + reset - 1, now + reset
        if not reading.dated and earliest + 1 < self._ends < ends - 1:
            self._stated_on_arrival = True
        if self._stated_on_arrival:
            ends = min(ends, request.sent + REORDERING / 2 + reset)
        elapsed = request.sent - old.sent
        rose = remaining > old.remaining and elapsed > REORDERING
        if rose or max(request.sent, earliest) >= self._ends:  # a new window
            if elapsed < math.inf:
                self._ran_out = old.remaining < max(self._usage.drain, self._limit / 10)
                self._doubts_reset |= remaining < self._usage.price <= expected
            self._move_anchor(remaining, request, REORDERING)
            self._ends = ends
        elif elapsed >= -REORDERING and ends > old.sent:  # the same one
            self._ends = min(self._ends, ends)
            # Of two requests that were sent together, the one that arrived later saw less.
            if remaining <= old.remaining:
                weight = self._move_anchor(remaining, request, REORDERING)
                self._usage.record(old.remaining - remaining, weight, self._limit)
