"""A quota that refills all the time: OpenAI's, Azure's, Groq's, Anthropic's and Shopify's."""

import math
from collections import deque

from ...._engine.token_bucket import TokenBucket
from ...._outcomes.quota_headers import Reading, Unit
from ..reckoning import MOST_UNSEEN, REORDERING, Anchor, Reckoning
from ..request import Request
from ..sighting import ResetRule, Sighting
from .base import Refill

# The most of a bucket that is kept spare. It delays a job once, by that part of the period. With
# less, a process that shares the key with others is refused more often.
MOST_SPARE = 0.25
ERRORS_SPARE = 3  # short of that, this many times the worst recent error of the level is kept
USUAL_PERIOD = 60.0  # seconds in which a bucket is presumed to refill


class SteadyRefill(Refill):
    rule = ResetRule.PROPORTIONAL

    def __init__(self, reckoning: Reckoning, first: Reading) -> None:
        super().__init__(reckoning, first)
        self.period = self._presumed_period = first.period if first.period > 0 else USUAL_PERIOD
        # The level is the lower of two. One starts from the anchor. The other knows only our own
        # requests, and so remembers the refill that was lost while the bucket was full.
        self._from_anchor = TokenBucket(reckoning.limit, self._rate)
        self._own_only = TokenBucket(reckoning.limit, self._rate)
        self._refills_from = -math.inf  # the anchor's time, with a margin for its way there
        self._since_anchor: deque[Request] = deque(maxlen=MOST_UNSEEN)
        self._most_used = 0.0  # of the readings from which the rate was taken
        self._worst_error = 0.0  # by which the level was lower than expected; it fades
        self._regained = self._regained_in = 0.0  # a fading sum, and its seconds
        self._next_even_turn: float | None = None  # once bursts are forbidden

    def forbid_bursts(self, start: float) -> None:
        """The server enforces the rate over a shorter time than it states."""
        self._next_even_turn = start

    def level_at(self, now: float) -> float:
        return min(self._from_anchor.available(now), self._own_only.available(now))

    def ready_at(self, cost: float, now: float) -> float:
        needed, ready = min(self._reckoning.limit, cost + self._spare), now
        for bucket in self._from_anchor, self._own_only:
            if wait := bucket.time_to(needed, now):
                ready = max(ready, max(now, bucket.level_at) + wait)
        return max(ready, self._next_even_turn or now)

    def take(self, request: Request) -> None:
        amount = self._reckoning.drain_of(request)
        self._from_anchor.take(amount, request.sent)
        self._own_only.take(amount, request.sent)
        self._since_anchor.append(request)
        if self._next_even_turn is not None:
            # The readings of a full bucket show no rate.
            rate = max(self._rate, self._reckoning.limit / USUAL_PERIOD)
            start = max(self._next_even_turn, request.sent - REORDERING)
            self._next_even_turn = start + amount / rate

    def give_back(self, request: Request) -> None:
        amount = self._reckoning.drain_of(request)
        self._from_anchor.take(-amount, request.sent)
        self._own_only.take(-amount, request.sent)

    def settled(self, now: float) -> None:
        reckoning, own = self._reckoning, self._own_only
        for bucket in self._from_anchor, own:
            bucket.size, bucket.rate = reckoning.limit, self._rate
        self._from_anchor.level, self._from_anchor.level_at = reckoning.level, self._refills_from
        # Requests that the anchor includes may have been charged at a price since corrected.
        floor = reckoning.limit - reckoning.unseen_weight * reckoning.usage.drain
        own.take(min(0, own.available(now) - floor), now)

    def refused(self, sighting: Sighting, asked: float | None) -> float:
        reckoning, now = self._reckoning, sighting.answered
        cost = reckoning.price_of(sighting.request)
        error = cost / 10 if reckoning.unit is Unit.REQUESTS else cost
        self._worst_error = min(reckoning.limit, max(2 * self._worst_error, error))
        reopens = now + (asked or max(cost, sighting.reading.remaining) / self._rate)
        # It may be overdrawn, as refusals count too: by then it has room for one request, no more.
        filling = max(0, cost - reckoning.anchor.remaining) / self._rate
        self._refills_from = max(self._refills_from, reopens - filling)
        self.settled(now)
        return reopens

    def presume_whole(self, since: float) -> None:
        self._reckoning.anchor = Anchor(self._reckoning.limit, since)
        self._refills_from = since
        self.settled(since)

    def learn(self, sighting: Sighting, expected: float) -> float:
        reckoning, request, now = self._reckoning, sighting.request, sighting.answered
        old, elapsed = reckoning.anchor, request.sent - reckoning.anchor.sent
        self._regained += reckoning.price_of(request) * (not request.refused)
        if sighting.reading.remaining > old.remaining + elapsed * self._rate + reckoning.limit / 4:
            self._most_used = 0  # it has refilled far faster than we thought
        remaining = self._learn_rate(sighting.reading, now - request.sent)
        reckoning.reordering = min(REORDERING, self.period / 20)
        refilled = old.remaining + elapsed * self._rate
        if not self._anchor_at(sighting, refilled):
            return 0
        reckoning.anchor = Anchor(remaining, request.sent)
        arrived_by = min(now, request.sent + reckoning.reordering)
        self._refills_from = max(min(self._refills_from, now), arrived_by)
        if elapsed == math.inf:
            return reckoning.spent_of_full(remaining)
        self._worst_error *= math.exp(-max(0, elapsed) / self.period)
        self._worst_error = max(self._worst_error, expected - remaining - 1)  # 1 is rounding
        if math.isnan(sighting.reading.reset):
            self._learn_leak(remaining - old.remaining, elapsed)
        return refilled - self._overflow(old, request) - remaining

    @property
    def _rate(self) -> float:
        return self._reckoning.limit / self.period

    @property
    def _spare(self) -> float:
        most = MOST_SPARE * self._reckoning.limit
        if self._reckoning.usage.is_shared:
            return most  # the same for every process, or the most careful would starve
        return min(max(self._least_spare, ERRORS_SPARE * self._worst_error), most)

    def _overflow(self, old: Anchor, reader: Request) -> float:
        """The refill between two readings that found the bucket full, by our own reckoning."""
        reckoning, spent = self._reckoning, 0.0
        most = 0.0
        while self._since_anchor and self._since_anchor[0].sent <= reader.sent:
            request = self._since_anchor.popleft()
            if request.sent > old.sent and (request in reckoning.unseen or request is reader):
                level = old.remaining + (request.sent - old.sent) * self._rate - spent
                most = max(most, level - reckoning.limit)
                spent += reckoning.drain_of(request)
        return most

    def _learn_rate(self, reading: Reading, latency: float) -> float:
        """Returns what remains, which for an overdrawn bucket is less than the 0 that it states."""
        limit = self._reckoning.limit
        used, reset = limit - reading.remaining, reading.reset + latency * reading.dated
        if reading.unit is Unit.OUTPUT_TOKENS and not reading.remaining and reset > self.period:
            return limit - reset * self._rate
        if reading.dated and reading.unit is not Unit.REQUESTS and used < limit / 20:
            return reading.remaining  # both figures are rounded by more than has been used
        if used > self._most_used / 2:  # the reading of a fuller bucket is mostly rounding
            self._most_used = max(self._most_used, used)
            if reset > 0:
                self.period = max(1e-3, reset * limit / used)
            elif reset <= 0:  # under a second, and not NaN
                self.period = max(1e-3, min(self.period, limit / used))
        return reading.remaining

    def _learn_leak(self, rise: float, elapsed: float) -> None:
        """With no reset, learn only a faster rate. A slower one is taken for a peer."""
        limit, fading = self._reckoning.limit, math.exp(-max(0, elapsed) / self._presumed_period)
        self._regained = self._regained * fading + rise
        self._regained_in = self._regained_in * fading + elapsed
        if self._regained > limit / 4 and self._regained_in > 0:
            measured = self._regained_in * limit / self._regained
            self.period = max(1e-3, min(self._presumed_period, measured))
