"""A quota that comes back all at once: GitHub's, Discord's and the IETF drafts'."""

import math
from dataclasses import dataclass

from .budget import REORDERING, Anchor, Budget
from .headers import Reading
from .request import Request
from .usage import SHARED

# Seconds over which what is left of a contested window is spread, so that each process sees what
# the others take. With more, a job that would fit in a long window is slowed for nothing.
CONTESTED_SPREAD = 8.0
# Peers show in the next response, so among them this many round trips are enough, if that is less.
PEER_SPREAD = 10
# With fewer requests than this in a contested window, a process leaves the last few to its peers,
# who will have taken them by the time that it arrives. With more, one refusal a window is cheaper.
SMALL_SHARE = 20
# A reset is stated in whole seconds. This many of a busy window's last requests are spread over one
# second to show when that figure ticks, which saves most of a second in every window.
TICK_PROBES = 4


@dataclass(slots=True)
class _Tally:
    """How one window went."""

    ours: float = 0  # the weight of our accepted requests
    ran_out: bool = False
    shared: bool = False  # we spent only a part of what is gone
    surprised: bool = False  # one that should have fitted was refused, since it began to run out

    @property
    def contested(self) -> bool:
        """By a peer, or in a sliding log by our own earlier requests."""
        return self.ran_out and (self.shared or self.surprised)


class Window(Budget):
    def __init__(self, label: str, first: Reading) -> None:
        super().__init__(label, first)
        self._period = 1.0  # the longest reset seen
        self._ends = -math.inf  # the latest that the anchor's window can end
        self._level, self._next_reset = self._limit, -math.inf
        self._stated_on_arrival = False  # a reset counts from the request, not from the response
        self._this, self._last = _Tally(), _Tally()
        self._latency = 0.0

    def passed(self, request: Request) -> None:
        # It went first to see what has come back. With no figure, presume that all of it has.
        if request.sent >= self._ends and self._this.contested:
            self._this = _Tally()
            self._replay()

    def _ready_at(self, cost: float, now: float) -> float:
        if now >= self._next_reset:
            return now
        drain, contested = max(1, self._usage.drain), self._last.contested
        if contested and self._limit < SMALL_SHARE * drain:
            cost = max(cost, min(drain - self._usage.price, self._limit / 5))
        if self._level < min(cost, self._limit) - 1e-6:
            return self._next_reset
        left, calls = self._next_reset - now, self._level / drain
        if contested:
            spread = PEER_SPREAD * self._latency if self._usage.is_shared else CONTESTED_SPREAD
            return self._last_sent + min(0.8 * left, CONTESTED_SPREAD, spread) / (calls + 1)
        probes = min(TICK_PROBES, self._limit / max(1, cost) // 10)
        if self._last.ran_out and probes and calls < probes + 1 and left > 2:
            return self._last_sent + 1 / (probes + 1)
        return now

    def _level_at(self, now: float) -> float:
        if now < self._next_reset:
            return self._level
        # After a contest one request goes first, to see what has come back.
        return self._usage.price if self._this.contested else self._limit

    def _take(self, amount: float, at: float) -> None:
        self._level = self._level_at(at) - amount
        if at >= self._next_reset:
            # The server's window opens when this request arrives, which is a little later.
            self._next_reset = at + self._period + min(REORDERING, self._period / 20)

    def _rewind(self) -> None:
        self._level, self._next_reset = self._anchor.remaining, self._ends

    def _reopens(
        self, reading: Reading, request: Request, asked: float | None, now: float
    ) -> float:
        if asked or reading.reset <= 0:  # a reset of 0 with nothing left was rounded down
            self._ends = now + (asked or 1)
        return self._ends

    def _learn(self, reading: Reading, request: Request, expected: float, now: float) -> float:
        old, remaining, reset = self._anchor, reading.remaining, reading.reset
        self._period = max(self._period, reset)
        self._latency += (now - request.sent - self._latency) / 8
        earliest, ends = request.sent + reset - 1, now + reset
        if not reading.dated and earliest + 1 < self._ends < ends - 1:
            self._stated_on_arrival = True
        if self._stated_on_arrival:
            ends = min(ends, request.sent + REORDERING / 2 + reset)
        elapsed, spent = request.sent - old.sent, 0.0
        rose = remaining > old.remaining and elapsed > REORDERING
        if rose or max(request.sent, earliest) >= self._ends:
            last = self._last = self._this
            self._this, self._ends = _Tally(surprised=last.surprised and last.ran_out), ends
            self._anchor, spent = Anchor(remaining, request.sent), self._spent_of_full(remaining)
        elif ends <= old.sent:  # it is from an earlier window
            return 0
        elif elapsed >= -REORDERING:
            self._ends = min(self._ends, ends)
            if remaining <= old.remaining:  # of two sent together, the later to arrive saw less
                self._anchor, spent = Anchor(remaining, request.sent), old.remaining - remaining
        this, left = self._this, self._anchor.remaining
        this.ours += 0 if request.refused else request.weight(self._unit)
        this.surprised |= request.refused and expected >= 0
        this.ran_out = left < max(self._usage.drain, self._limit / 10)
        this.shared = this.ours * self._usage.price * SHARED < self._limit - left
        return spent
