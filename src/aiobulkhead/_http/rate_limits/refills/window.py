"""Quotas whose reset is the end of a window: a fixed one, or one that slides."""

import math
from dataclasses import dataclass, replace

from ...._engine.token_bucket import TokenBucket
from ...._outcomes.quota_headers import Reading
from ..reckoning import REORDERING, Anchor, Reckoning
from ..request import Request
from ..sighting import ResetRule, Sighting
from ..usage import SHARED
from .base import Refill
from .sliding_log import RollingLog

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
# A window that opens already spent may be a sliding one. At these parts of it, one request looks
# whether room has appeared. The later ones find a window that refusals have overdrawn.
SLIDING_PROBES = (1 / 8, 3 / 8, 6 / 8)
# The part of a sliding window that is kept spare, as its rate and its edges are known only roughly.
# Unlike a bucket's, it is lost in every period.
SLIDING_SPARE = 0.025


@dataclass(slots=True)
class WindowTally:
    """How one window went."""

    ours: float = 0  # the weight of our accepted requests
    ran_out: bool = False
    shared: bool = False  # we spent only a part of what is gone
    surprised: bool = False  # one that should have fitted was refused, since it began to run out
    may_slide: bool = False  # it opened with no more room than the last one's count would leave

    @property
    def contested(self) -> bool:
        """By a peer, or in a sliding log by our own earlier requests."""
        return self.ran_out and (self.shared or self.surprised)


class FixedWindow(Refill):
    """It comes back all at once: GitHub's, Discord's, X's and most that use the IETF's headers."""

    rule = ResetRule.COUNTDOWN

    def __init__(self, reckoning: Reckoning, first: Reading) -> None:
        super().__init__(reckoning, first)
        self.period = first.period if first.period > 0 else 1.0  # or the longest reset seen
        self._ends = -math.inf  # the latest that the anchor's window can end
        self._retry_at = math.inf  # a Retry-After that comes before that
        # A later window, which we have begun to spend, though no reply has shown it yet.
        self._next_began = self._next_ends = -math.inf
        self._next_weight = 0.0
        self._next_trusted = False
        self._this, self._last = WindowTally(), WindowTally()
        self._seen_whole = False  # a window has opened with more room than a sliding one could have
        self._stated_on_arrival = False  # a reset counts from the request, not from the response
        self._latency = 0.0
        self._expected = -math.inf  # the level that the request last answered was expected to leave

    def level_at(self, now: float) -> float:
        reckoning = self._reckoning
        if now < self._ends:
            return reckoning.level
        return reckoning.limit - self._next_weight * reckoning.usage.drain * (now < self._next_ends)

    def ready_at(self, cost: float, now: float) -> float:
        ends = self._ends if now < self._ends else self._next_ends
        if now >= min(ends, self._retry_at):
            return now
        reckoning, level, contested = self._reckoning, self.level_at(now), self._last.contested
        usage, limit = reckoning.usage, reckoning.limit
        drain = max(1, usage.drain)
        if contested and limit < SMALL_SHARE * drain:
            cost = max(cost, min(drain - usage.price, limit / 5))
        if level < min(cost, limit) - 1e-6:
            return min(ends, self._retry_at)
        left, calls = ends - now, level / drain
        if contested:
            spread = PEER_SPREAD * self._latency if usage.is_shared else CONTESTED_SPREAD
            return reckoning.last_sent + min(0.8 * left, CONTESTED_SPREAD, spread) / (calls + 1)
        probes = min(TICK_PROBES, limit / max(1, cost) // 10)
        if self._last.ran_out and probes and calls < probes + 1 and left > 2:
            return reckoning.last_sent + 1 / (probes + 1)
        return now

    def needs_scout(self, now: float) -> bool:
        if now < self._ends:
            return now >= self._retry_at
        unsure = self._this.contested or (self._this.ran_out and not self._seen_whole)
        return unsure and not self._next_trusted

    def next_experiment(self) -> float:
        if not self._this.may_slide:
            return math.inf
        times = (self._ends - (1 - part) * self.period for part in SLIDING_PROBES)
        return next((time for time in times if time > self._reckoning.last_sent), math.inf)

    def most_refill(self, earlier: Sighting, later: Sighting) -> float:
        if later.answered >= earlier.earliest_reset:
            return self._reckoning.limit
        return 0 if self._seen_whole else super().most_refill(earlier, later)

    def take(self, request: Request) -> None:
        if request.sent < self._ends:
            return
        if request.sent >= self._next_ends:
            self._begin_next(request.sent)
        self._next_weight += request.weight(self._reckoning.unit)

    def give_back(self, request: Request) -> None:
        if request.sent >= max(self._ends, self._next_began):
            self._next_weight = max(0, self._next_weight - request.weight(self._reckoning.unit))

    def forget_peers(self) -> None:
        super().forget_peers()
        reckoning = self._reckoning
        used = (reckoning.limit - reckoning.anchor.remaining) / max(1e-9, reckoning.usage.price)
        self._this, self._last = WindowTally(used, self._this.ran_out), WindowTally()

    def presume_whole(self, since: float) -> None:
        if since < self._ends:
            self._ends = since
            self._begin_next(since)
        self._next_trusted, self._retry_at = True, math.inf

    def refused(self, sighting: Sighting, asked: float | None) -> float:
        self._this.surprised |= self._expected >= 0
        self._seen_whole &= not self._this.surprised or self._reckoning.usage.is_shared
        if asked and asked < sighting.reading.reset - 1:
            self._retry_at = sighting.answered + asked
        elif asked or sighting.reading.reset <= 0:  # a reset of 0 was rounded down
            self._ends = sighting.answered + (asked or 1)
        return -math.inf

    def successor(self, sighting: Sighting) -> Refill:
        reckoning, reading = self._reckoning, sighting.reading
        # One fixed window cannot end less than a period after another.
        ends_soon = (
            self._ends < sighting.request.sent + reading.reset < self._ends + self.period / 2 - 2
        )
        used = reckoning.limit - reading.remaining
        crowded = used > SHARED * reckoning.unseen_weight * reckoning.usage.price + 1
        if ends_soon and crowded and sighting.request.sent >= self._ends - 1:
            return RollingLog(reckoning, replace(reading, reset=self.period))
        elapsed = sighting.request.sent - reckoning.anchor.sent
        rise = reading.remaining - reckoning.anchor.remaining
        same_window = sighting.answered < sighting.earliest_reset < self._ends
        same_window &= self._ends < sighting.latest_reset + 1
        if self._seen_whole or not same_window or elapsed <= REORDERING:
            return self
        if not 0 < rise <= 2 * elapsed * reckoning.limit / self.period + 1:
            return self
        # Room appears evenly within the window. What we did not use of it is the last one's count.
        faded = reckoning.limit - reading.remaining - self._this.ours * reckoning.usage.price
        previous = min(reckoning.limit, max(0, faded) * self.period / reading.reset)
        return SlidingWindow(reckoning, reading, self.period, self._ends, previous)

    def learn(self, sighting: Sighting, expected: float) -> float:
        reckoning, request, now = self._reckoning, sighting.request, sighting.answered
        old, remaining = reckoning.anchor, sighting.reading.remaining
        self._expected = expected
        self._latency += (now - request.sent - self._latency) / 8
        if request.sent >= self._retry_at:
            self._retry_at = math.inf
        ends, elapsed, spent = self._end_of(sighting), request.sent - old.sent, 0.0
        # More room is news if it is surely newer, or if it is in a window that ends much sooner.
        contradicts = elapsed > REORDERING or now < sighting.latest_reset < self._ends - 2
        rose = remaining > old.remaining and contradicts
        if rose or max(request.sent, request.sent + sighting.reading.reset - 1) >= self._ends:
            self._open(sighting, ends)
            spent = reckoning.spent_of_full(remaining)
        elif ends <= old.sent:  # it is from an earlier window
            return 0
        elif elapsed >= -REORDERING:
            self._ends = min(self._ends, ends)
            if remaining <= old.remaining:  # of two sent together, the later to arrive saw less
                reckoning.anchor, spent = Anchor(remaining, request.sent), old.remaining - remaining
        this, left, usage = self._this, reckoning.anchor.remaining, reckoning.usage
        this.ours += 0 if request.refused else request.weight(reckoning.unit)
        this.ran_out = left < max(usage.drain, reckoning.limit / 10)
        this.shared = this.ours * usage.price * SHARED < reckoning.limit - left
        return spent

    def _end_of(self, sighting: Sighting) -> float:
        """The latest that the reading's window can end."""
        reading, sent = sighting.reading, sighting.request.sent
        ends = sighting.answered + reading.reset
        if not reading.dated and sent + reading.reset < self._ends < ends - 1:
            self._stated_on_arrival = True
        return min(ends, sent + REORDERING / 2 + reading.reset) if self._stated_on_arrival else ends

    def _open(self, sighting: Sighting, ends: float) -> None:
        """The reading is of a new window."""
        reckoning, reading, last = self._reckoning, sighting.reading, self._this
        overruled = ends < self._ends - 2  # then the old reset was no period either
        self.period = max(1 if overruled else self.period, reading.reset)
        self._this, self._last = WindowTally(surprised=last.surprised and last.ran_out), last
        if last.ours and not overruled:
            # In a sliding window, this much of our last count would still be in the way.
            lingering = last.ours * reckoning.usage.price * (reading.reset - 1) / self.period
            used = reckoning.limit - reading.remaining
            self._seen_whole |= used < lingering - 1
            young = reading.reset > 0.75 * self.period
            self._this.may_slide = young and not self._seen_whole and lingering > 2
        self._ends, self._retry_at = ends, math.inf
        self._next_began = self._next_ends = -math.inf
        self._next_trusted = False
        reckoning.anchor = Anchor(reading.remaining, sighting.request.sent)

    def _begin_next(self, at: float) -> None:
        # The server's window opens when a request arrives, which is a little later.
        self._next_began, self._next_weight = at, 0.0
        self._next_ends = at + self.period + min(REORDERING, self.period / 20)


class SlidingWindow(Refill):
    """The last window's count still counts, and fades evenly during this one: Kong's, for one."""

    rule = ResetRule.COUNTDOWN

    def __init__(
        self, reckoning: Reckoning, first: Reading, period: float, ends: float, previous: float
    ) -> None:
        super().__init__(reckoning, first)
        self.period, self._ends = period, ends  # of the anchor's window
        self._previous = previous  # the count of the window before it
        self._refusals = 0  # in a row

    def level_at(self, now: float) -> float:
        bucket = self._this_window() if now < self._ends else self._next_window()
        return bucket.available(now) - self._unseen

    def ready_at(self, cost: float, now: float) -> float:
        reckoning = self._reckoning
        spare = max(self._least_spare, math.floor(SLIDING_SPARE * reckoning.limit))
        needed = min(reckoning.limit, cost + spare) + self._unseen
        ready = now + self._this_window().time_to(needed, now)
        if ready >= self._ends:
            start = max(now, self._ends)
            ready = start + self._next_window().time_to(needed, start)
        # Requests that got no reply stay unseen, but two windows later nothing counts.
        return min(ready, reckoning.last_sent + 2 * self.period)

    def refused(self, sighting: Sighting, asked: float | None) -> float:
        # It may be overdrawn, as refusals can count too, and then it states 0 for longer.
        reckoning, self._refusals = self._reckoning, self._refusals + 1
        debt = min(reckoning.limit / 4, reckoning.price_of(sighting.request) * self._refusals**2)
        reckoning.anchor = Anchor(-debt, reckoning.anchor.sent)
        return -math.inf

    def presume_whole(self, since: float) -> None:
        self._reckoning.anchor = Anchor(self._reckoning.limit, since)

    def successor(self, sighting: Sighting) -> Refill:
        reckoning, sent = self._reckoning, sighting.request.sent
        bucket = self._this_window() if sent < self._ends else self._next_window()
        jumped = sighting.reading.remaining > bucket.available(sent) + reckoning.limit / 2
        if jumped and sighting.earliest_reset >= self._ends:  # it came back all at once after all
            return FixedWindow(reckoning, sighting.reading)
        return self

    def most_refill(self, earlier: Sighting, later: Sighting) -> float:
        return 2 * super().most_refill(earlier, later) + 1  # an overdrawn count fades faster

    def learn(self, sighting: Sighting, expected: float) -> float:
        reading, sent = sighting.reading, sighting.request.sent
        this, following = self._this_window(), self._next_window()
        refilled = (this if sent < self._ends else following).available(sent)
        if not self._anchor_at(sighting, refilled):
            return 0
        self._refusals *= sighting.request.refused
        self.period = max(self.period, reading.reset if sighting.counted else 0)
        ends = sighting.answered + reading.reset
        if sighting.earliest_reset >= self._ends:
            adjacent = sighting.earliest_reset < self._ends + self.period
            self._previous, self._ends = following.rate * self.period * adjacent, ends
        self._ends = min(self._ends, ends)
        return refilled - reading.remaining

    @property
    def _unseen(self) -> float:
        return self._reckoning.unseen_weight * self._reckoning.usage.drain

    def _this_window(self) -> TokenBucket:
        """The level from the anchor to the end of its window, if nothing more were sent."""
        bucket = TokenBucket(self._reckoning.limit, self._previous / self.period)
        bucket.level, bucket.level_at = self._reckoning.anchor
        return bucket

    def _next_window(self) -> TokenBucket:
        limit, level = self._reckoning.limit, self._this_window().available(self._ends)
        # The stated level is rounded down, so the count may be one less than it seems.
        bucket = TokenBucket(limit, max(1, limit - level - 1) / self.period)
        bucket.level, bucket.level_at = level, self._ends
        return bucket
