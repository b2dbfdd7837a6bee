"""Quotas to which each request's cost returns one period after it was spent."""

import math
from dataclasses import replace

from ...._outcomes.quota_headers import Reading
from ..reckoning import MOST_UNSEEN, REORDERING, Anchor, Reckoning, RequestSet
from ..request import Request
from ..sighting import ResetRule, Sighting
from .base import Refill
from .bucket import USUAL_PERIOD, SteadyRefill

# The periods that providers use, in seconds. One that no header states is sought among them.
ROUND_PERIODS = (1.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0, 86400.0)
EXPERIMENTS = (5.0, 10.0, 30.0)  # seconds into its first hold at which an unstated refill is tried
REFILLS_TO_TRUST = 2  # times that a guessed period must prove right before no scout goes first
MOST_MISPRICED = 3  # times its estimated cost that a request waits for


class SlidingLog(Refill):
    rule: ResetRule | None = ResetRule.CONSTANT

    def __init__(self, reckoning: Reckoning, first: Reading) -> None:
        super().__init__(reckoning, first)
        self.period = next(p for p in (first.reset, first.period, USUAL_PERIOD) if p > 0)
        self._out = RequestSet()  # our requests of the last period
        self._returned = RequestSet()  # those that have come back, surely after the anchor
        self._borderline = RequestSet()  # those that came back at about the anchor's time
        self._last_return = -math.inf
        self._last_accepted = reckoning.anchor.sent
        for request in sorted(reckoning.seen, key=lambda request: request.sent):
            if self._due(request) > reckoning.anchor.sent and not request.refused:
                self.take(request)

    def level_at(self, now: float) -> float:
        self._collect(now)
        return self._level(0, 0, whole=now >= self._whole_at)

    def ready_at(self, cost: float, now: float) -> float:
        reckoning, usage = self._reckoning, self._reckoning.usage
        # Its readings do not show one request's price, so a higher drain may be that, not a peer.
        cost *= min(MOST_MISPRICED, usage.drain / usage.price) if usage.price else 1
        needed = min(reckoning.limit, cost) - 1e-6
        if self.level_at(now) >= needed:
            return now
        returned = borderline = 0.0
        whole_at = self._whole_at
        for request, weight in self._out.weights.items():
            due = self._due(request)
            if now < whole_at < due and self._level(returned, borderline, whole=True) >= needed:
                return whole_at
            if self._is_borderline(request):
                borderline += weight
            else:
                returned += weight
            if self._level(returned, borderline, whole=due >= whole_at) >= needed:
                return due
        return whole_at

    def take(self, request: Request) -> None:
        self._out.add(request, request.weight(self._reckoning.unit))
        if len(self._out.weights) > MOST_UNSEEN:
            self._out.remove(self._out.oldest() or request)

    def give_back(self, request: Request) -> None:
        self._out.remove(request)

    def refused(self, sighting: Sighting, asked: float | None) -> float:
        self._borderline = RequestSet()  # so the anchor does include them
        return -math.inf

    def presume_whole(self, since: float) -> None:
        self._reckoning.anchor = Anchor(self._reckoning.limit, since)
        self._forget_before(since)

    def most_refill(self, earlier: Sighting, later: Sighting) -> float:
        # Whatever was spent in one burst comes back in one.
        oldest = self._out.oldest()
        returning = oldest is None or oldest.sent + self.period <= later.answered
        if returning or self._last_return >= earlier.request.sent - REORDERING:
            return self._reckoning.limit
        return super().most_refill(earlier, later)

    def learn(self, sighting: Sighting, expected: float) -> float | None:
        reckoning, sent = self._reckoning, sighting.request.sent
        if sighting.counted:
            self._last_accepted = max(self._last_accepted, sent)
            self._learn_period(sighting)
        reckoning.reordering = margin = min(REORDERING, self.period / 20)
        self._collect(sighting.answered)
        if self._anchor_at(sighting, reckoning.anchor.remaining):
            while (oldest := self._returned.oldest()) and self._is_borderline(oldest):
                self._borderline.add(oldest, self._returned.remove(oldest))
            while (oldest := self._borderline.oldest()) and self._due(oldest) < sent - margin:
                self._borderline.remove(oldest)
        return None

    def settled(self, now: float) -> None:
        """What the anchor shows as used is what our requests of the period before it cost."""
        reckoning = self._reckoning
        most = self._out.total + self._returned.total - reckoning.later_weight
        oldest = self._out.oldest()
        returning = oldest is not None and self._is_borderline(oldest)
        least = 0 if returning else most - reckoning.doubtful_weight
        most += self._borderline.total
        used = reckoning.limit - reckoning.anchor.remaining
        if most > 0 and used > 0:
            self._measure_drain(used / most, used / least if least > 0 else math.inf)

    def _learn_period(self, sighting: Sighting) -> None:
        reading, latency = sighting.reading, sighting.answered - sighting.request.sent
        period = reading.reset + latency * reading.dated
        # A little less than before is the rounding of the reset and of the date.
        if period > 0 and not 0 < self.period - period <= 2:
            self.period = period

    def _measure_drain(self, lowest: float, highest: float) -> None:
        self._reckoning.usage.confine(lowest, highest)

    @property
    def _whole_at(self) -> float:
        """By then, all that the anchor shows as used is back, whoever spent it."""
        return self._reckoning.anchor.sent + self.period + self._reckoning.reordering

    def _due(self, request: Request) -> float:
        return request.sent + self.period + self._reckoning.reordering

    def _is_borderline(self, request: Request) -> bool:
        """Whether the anchor may already include its return."""
        reckoning = self._reckoning
        return request.sent + self.period <= reckoning.anchor.sent + reckoning.reordering

    def _level(self, returned: float, borderline: float, whole: bool) -> float:
        """The level once that much more of our weight has come back."""
        reckoning, drain = self._reckoning, self._reckoning.usage.drain
        own_only = reckoning.limit - (self._out.total - returned - borderline) * drain
        if whole:
            return own_only
        least = reckoning.level + (self._returned.total + returned) * drain
        most = least + (self._borderline.total + borderline) * drain
        return min(reckoning.limit - reckoning.later_weight * drain, most, max(least, own_only))

    def _collect(self, now: float) -> None:
        """Move on the requests whose cost has come back."""
        while (oldest := self._out.oldest()) and self._due(oldest) <= now:
            self._last_return = oldest.sent + self.period
            back = self._borderline if self._is_borderline(oldest) else self._returned
            back.add(oldest, self._out.remove(oldest))
            if len(back.weights) > MOST_UNSEEN:
                back.remove(back.oldest() or oldest)

    def _forget_before(self, time: float) -> None:
        self._returned, self._borderline, self._last_return = RequestSet(), RequestSet(), time
        while (oldest := self._out.oldest()) and oldest.sent < time:
            self._out.remove(oldest)


class RollingLog(SlidingLog):
    """A sliding log whose reset is when its oldest request comes back, not its newest."""

    rule = None

    def __init__(self, reckoning: Reckoning, first: Reading) -> None:
        super().__init__(reckoning, first)
        self._next_return = math.inf

    def learn(self, sighting: Sighting, expected: float) -> float | None:
        if sighting.request.sent >= self._reckoning.anchor.sent:
            self._next_return = sighting.latest_reset + REORDERING
        return super().learn(sighting, expected)

    def next_experiment(self) -> float:
        # What comes back then may be a request that we know nothing of.
        spent = self._reckoning.anchor.remaining < self._reckoning.usage.price
        untried = self._next_return > self._reckoning.last_sent
        return self._next_return if spent and untried else math.inf

    def _learn_period(self, sighting: Sighting) -> None:
        self.period = max(self.period, sighting.reading.reset)


class UnstatedRefill(SlidingLog):
    """A quota with no reset: Mistral's, Docker Hub's and older Azure's.

    Requests that keep to a sliding log also keep to a window or a bucket of the same size, so that
    is the first guess. A reading that shows more room than a log would have corrects it.
    """

    rule = None

    def __init__(self, reckoning: Reckoning, first: Reading) -> None:
        super().__init__(reckoning, first)
        self._period_is_stated = first.period > 0
        self._too_soon = 0.0  # seconds of waiting that have proved not to be enough
        self._first_price = 1.0  # measured before anything could have come back
        self._refills_seen = 0  # after a whole period, since one last failed to come

    def needs_scout(self, now: float) -> bool:
        reckoning = self._reckoning
        unsure = not self._period_is_stated and self._refills_seen < REFILLS_TO_TRUST
        return unsure and reckoning.level < reckoning.usage.price

    def next_experiment(self) -> float:
        ages = (age for age in EXPERIMENTS if self._too_soon < age < self.period)
        times = (self._last_accepted + age + REORDERING for age in ages)
        return next((time for time in times if time > self._reckoning.last_sent), math.inf)

    def most_refill(self, earlier: Sighting, later: Sighting) -> float:
        elapsed = later.seconds_since(earlier)
        if elapsed >= 1:  # a window may have ended
            return self._reckoning.limit
        return elapsed * self._reckoning.limit / min(self.period, EXPERIMENTS[1])

    def refused(self, sighting: Sighting, asked: float | None) -> float:
        if (age := sighting.request.sent - self._last_accepted) < math.inf:
            self._too_soon = max(self._too_soon, age)
            counted_on_returns = (
                age >= self.period or self._returned.total or self._borderline.total
            )
            if self._refills_seen >= REFILLS_TO_TRUST:
                self._refills_seen = 0  # one miss does not overturn the period
            elif counted_on_returns and not self._period_is_stated:
                self.period = next((p for p in ROUND_PERIODS if p > self.period), self.period)
                self._refills_seen, self._returned = 0, RequestSet()
        return super().refused(sighting, asked)

    def successor(self, sighting: Sighting) -> Refill:
        reckoning, reading, sent = self._reckoning, sighting.reading, sighting.request.sent
        anchor, limit = reckoning.anchor, reckoning.limit
        age = sent - self._last_accepted
        if sent - anchor.sent <= REORDERING or anchor.sent == -math.inf or not sighting.counted:
            return self
        self._collect(sighting.answered)
        back = (self._returned.total + self._borderline.total) * reckoning.usage.drain
        if back or age >= self.period:
            self._refills_seen += anchor.remaining < reading.remaining
            self._too_soon = max(self._too_soon, min(age, self.period))
        rise = reading.remaining - anchor.remaining - back
        if age >= self.period or rise < 0 or (not rise and anchor.remaining):
            return self
        used = limit - reading.remaining
        if used <= max(sighting.rounding, 2 * reckoning.unseen_weight * reckoning.usage.drain):
            self._forget_before(sent - REORDERING)  # it is whole again
            if self._period_is_stated:
                self._too_soon = self.period  # we have found where its windows begin
            elif rise > limit / 2:
                self.period = min(self.period, *(p for p in ROUND_PERIODS if p >= 0.9 * age))
            return self
        regained = rise + reckoning.price_of(sighting.request)
        measured = limit * age / max(1, regained)
        nearest = min(ROUND_PERIODS, key=lambda period: abs(math.log(period / measured)))
        period = self.period if self._period_is_stated else nearest
        if back or regained < sighting.rounding or not period / 1.5 < measured < 2 * period:
            return self  # someone else's requests have come back
        return SteadyRefill(reckoning, replace(reading, period=period))

    @property
    def _whole_at(self) -> float:
        anchored, margin = self._reckoning.anchor.sent, self._reckoning.reordering
        # A refusal adds nothing to what is used, so it does not start the period again.
        whole_at = self._last_accepted + self.period + margin
        return whole_at if whole_at > anchored + margin else anchored + self.period / 4

    def _measure_drain(self, lowest: float, highest: float) -> None:
        # Once requests come back, less may be used than we count because it is no log.
        first_period = self._last_return == -math.inf
        super()._measure_drain(lowest, highest if first_period else max(highest, self._first_price))
        if first_period:
            self._first_price = self._reckoning.usage.price
