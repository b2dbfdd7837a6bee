"""A quota that refills all the time: OpenAI's, Azure's, Groq's, Anthropic's and Shopify's."""

import math

from .budget import REORDERING, Anchor, Budget
from .headers import Reading, Unit
from .request import Request

# The parts of a bucket that are kept spare: at least, if costs are guessed, and at most. Each
# delays a job once, by that part of the period. With less, a wrong guess or a peer is refused.
LEAST_SPARE, MOST_SPARE = 0.025, 0.25
SURPRISES_SPARE = 3  # between those, this many times the worst recent error is kept
USUAL_PERIOD = 60.0  # seconds in which a bucket is presumed to refill
LEAK_PERIOD = 20.0  # the same for Shopify's, which states no reset


class Bucket(Budget):
    def __init__(self, label: str, first: Reading) -> None:
        super().__init__(label, first)
        self._period = LEAK_PERIOD if math.isnan(first.reset) else USUAL_PERIOD
        self._level, self._at = self._limit, -math.inf
        self._refills_from = -math.inf  # the anchor's time, with a margin for its way there
        self._deepest = self._surprise = 0.0
        self._regained = self._elapsed = 0.0
        self._smooth_from: float | None = None

    def smooth(self, now: float) -> None:
        """Send no more bursts: the server enforces the rate over a shorter time than it states."""
        self._smooth_from = now

    def spend(self, request: Request) -> None:
        super().spend(request)
        if self._smooth_from is not None:
            rate = max(self._rate, self._limit / USUAL_PERIOD)  # a full bucket shows no rate
            start = max(self._smooth_from, request.sent - REORDERING)
            self._smooth_from = start + self._drain_of(request) / rate

    @property
    def _rate(self) -> float:
        return self._limit / self._period

    @property
    def _spare(self) -> float:
        if self._usage.is_shared:  # the same for every process, or the most careful would starve
            return MOST_SPARE * self._limit
        least = 0 if self._unit is Unit.REQUESTS else LEAST_SPARE * self._limit
        return min(max(least, SURPRISES_SPARE * self._surprise), MOST_SPARE * self._limit)

    def _ready_at(self, cost: float, now: float) -> float:
        shortfall = min(self._limit, cost + self._spare) - self._level_at(now)
        ready = max(now, self._at) + shortfall / self._rate if shortfall > 1e-6 else now
        return max(ready, self._smooth_from or now)

    def _level_at(self, now: float) -> float:
        return min(self._limit, self._level + max(0, now - self._at) * self._rate)

    def _take(self, amount: float, at: float) -> None:
        self._level, self._at = self._level_at(at) - amount, max(self._at, at)

    def _rewind(self) -> None:
        self._level, self._at = self._anchor.remaining, self._refills_from

    def _reopens(
        self, reading: Reading, request: Request, asked: float | None, now: float
    ) -> float:
        cost = self._price_of(request)
        misjudged = cost / 10 if self._unit is Unit.REQUESTS else cost
        self._surprise = min(self._limit, max(2 * self._surprise, misjudged))
        reopens = now + (asked or max(cost, reading.remaining) / self._rate)
        # It may be overdrawn, as refusals count too: by then it has room for one request, no more.
        filling = max(0, cost - self._anchor.remaining) / self._rate
        self._refills_from = max(self._refills_from, reopens - filling)
        return reopens

    def _learn(self, reading: Reading, request: Request, expected: float, now: float) -> float:
        self._regained += not request.refused
        old, remaining = self._anchor, self._learn_rate(reading, now - request.sent)
        self._reordering = margin = min(REORDERING, self._period / 20)
        elapsed = request.sent - old.sent
        refilled = old.remaining + elapsed * self._rate
        # Of two requests that were sent together, the one that arrived later saw less.
        if elapsed < -margin or (elapsed <= margin and remaining > refilled):
            return 0
        self._anchor = Anchor(remaining, request.sent)
        self._refills_from = max(self._refills_from, min(now, request.sent + margin))
        if elapsed == math.inf:
            return self._spent_of_full(remaining)
        self._surprise *= math.exp(-max(0, elapsed) / self._period)
        self._surprise = max(self._surprise, expected - remaining - 1)  # 1 is lost to rounding
        if math.isnan(reading.reset):
            self._learn_leak(remaining - old.remaining, elapsed)
        return refilled - self._overflow(old, request) - remaining

    def _overflow(self, old: Anchor, reader: Request) -> float:
        """The refill between two readings that found the bucket full, by our own reckoning."""
        spent = most = 0.0
        for request in (*self._unseen, reader):
            if old.sent < request.sent <= reader.sent:
                level = old.remaining + (request.sent - old.sent) * self._rate - spent
                most = max(most, level - self._limit)
                spent += self._drain_of(request)
        return most

    def _learn_rate(self, reading: Reading, latency: float) -> float:
        """Returns what remains, which for an overdrawn bucket is less than the 0 that it states."""
        depth, reset = self._limit - reading.remaining, reading.reset + latency * reading.dated
        if self._unit is Unit.OUTPUT_TOKENS and not reading.remaining and reset > self._period:
            return self._limit - reset * self._rate
        if depth > self._deepest / 2:  # a shallower reading is mostly rounding
            self._deepest = max(self._deepest, depth)
            if reset > 0:
                self._period = max(1e-3, reset * self._limit / depth)
            elif reset <= 0:  # under a second, and not NaN
                self._period = min(self._period, self._limit / depth)
        return reading.remaining

    def _learn_leak(self, rise: float, elapsed: float) -> None:
        """Only a faster leak than the usual. A slower one looks like a peer, and is met as one."""
        fading = math.exp(-max(0, elapsed) / LEAK_PERIOD)
        self._regained = self._regained * fading + rise
        self._elapsed = self._elapsed * fading + elapsed
        if self._regained > self._limit / 4 and self._elapsed > 0:
            self._period = min(LEAK_PERIOD, self._elapsed * self._limit / self._regained)
