"""One quota that a server states: when it has room, and when to doubt that it has none."""

import math
from collections import deque

from ..._outcomes.quota_headers import Unit
from ..._policies.pacing import Backoff
from .hold import SCOUT_WAIT, Hold
from .reckoning import Anchor, Reckoning
from .refills import BY_RESET_RULE, FixedWindow, Refill, SteadyRefill, first_guess
from .request import Request
from .sighting import Sighting, rules_that_fit

# Seconds. No longer wait is obeyed or told to a caller. It outlasts an hourly window.
LONGEST_WAIT = 3660.0
# A hold of more seconds than this is tested. It outlasts a minute, the usual period.
LONG_HOLD = 65.0
# Seconds between the single requests that test it: at first, and at most. Shorter, and more of the
# caller's requests are refused for nothing; longer, and a false hold costs more.
FIRST_PROBE, LONGEST_PROBE = 30.0, 900.0
SIGHTINGS = 4  # that are kept, to compare with other scopes'


class Budget(Hold):
    def __init__(self, label: str, first: Sighting) -> None:
        super().__init__(label)
        self.reckoning = Reckoning(first.reading)
        self.refill = first_guess(self.reckoning, first.reading)
        self.sightings: deque[Sighting] = deque(maxlen=SIGHTINGS)  # the latest of each scope
        self.scopes = 1  # that have shown it
        self._reference = first  # with which later resets are compared
        self._unanswered = 0
        self._asked_until = -math.inf  # by a Retry-After, so it is never tested
        self._closed_at = self._closed_until = -math.inf  # by any refusal
        self._scout: Request | None = None
        self._probes = Backoff(FIRST_PROBE, LONGEST_PROBE)
        self._probe: Request | None = None
        self._probe_at_once = False
        self._unforeseen = False  # the level fell far below our reckoning
        self._doubt_afresh(first.request.sent)

    # Waiting.

    def wait(self, request: Request, now: float, patient: bool) -> float:
        if self._never_fits(request):
            return 0  # the server will say so at once, and nobody need wait behind it
        ready = self._ready_at(request, now)
        if ready > now:
            return max(0, min(ready, self._probe_at(ready, now)) - now)
        if patient and self._scout is not None and self.refill.needs_scout(now):
            return max(0, self._scout.sent + SCOUT_WAIT - now)
        return 0

    def least_wait(self, request: Request, now: float, max_wait: float) -> float:
        if not (wait := self.wait(request, now, patient=False)):
            return 0
        reckoning = self.reckoning
        spent = reckoning.anchor.remaining < reckoning.usage.price or now < self._closed_until
        if self._unanswered and not spent:
            return 0  # an answer that is on its way could shorten the wait by much
        ready, longest = self._ready_at(request, now), reckoning.last_sent + LONGEST_WAIT
        suspect = self._unforeseen or ready > longest
        if suspect and self._probes.gap == FIRST_PROBE and wait <= max_wait < math.inf:
            return wait  # the first probe may well end the hold
        return min(ready, longest) - now

    def _ready_at(self, request: Request, now: float) -> float:
        return max(self.refill.ready_at(self.reckoning.price_of(request), now), self._closed_until)

    def _probe_at(self, ready: float, now: float) -> float:
        """When one request goes out, though there should be no room until `ready`."""
        probe_at = self.refill.next_experiment()
        if ready - self.reckoning.last_sent > LONG_HOLD:
            due = now if self._probe_at_once else now + self._probes.wait(now)
            if ready - due > self._probes.gap:  # or else there is little to gain
                probe_at = min(probe_at, due)
        return max(probe_at, self._asked_until)

    def _never_fits(self, request: Request) -> bool:
        reckoning = self.reckoning
        cost = min(request.weight(reckoning.unit), reckoning.price_of(request))
        return cost > reckoning.limit and reckoning.unit is not Unit.OUTPUT_TOKENS

    # A request's life.

    def spend(self, request: Request, now: float) -> None:
        self._unanswered += 1
        if self._never_fits(request):
            return
        if (ready := self._ready_at(request, now)) > now:
            self._probe, self._probe_at_once = request, False
            if ready - self.reckoning.last_sent > LONG_HOLD:
                self._probes.failed(now, now)  # the next one waits longer, unless this succeeds
        elif self.refill.needs_scout(now):
            self._scout = request
        self._probes.sent(now)
        self.reckoning.last_sent = now
        self._count(request, self.refill.level_at(now) - self.reckoning.price_of(request))

    def adopt(self, request: Request, now: float) -> None:
        self._unanswered += not request.answered
        if not self._never_fits(request):
            self.reckoning.last_sent = max(self.reckoning.last_sent, request.sent)
            self.reckoning.explain(request)
            self._count(request, -math.inf)

    def refund(self, request: Request) -> None:
        self.reckoning.remove(request)
        self.refill.give_back(request)

    def answered(self, request: Request) -> None:
        """`request` has been answered, or has ended with no answer."""
        self._unanswered -= 1
        if request is self._scout:
            self._scout = None

    def ended(self, request: Request) -> None:
        self.reckoning.ended(request)

    def _count(self, request: Request, expected: float) -> None:
        self.reckoning.add(request, expected)
        self.refill.take(request)

    # Learning.

    def read(self, sighting: Sighting) -> None:
        """Take in what a response states."""
        reckoning, reading, request = self.reckoning, sighting.reading, sighting.request
        if math.isnan(reading.limit):
            reckoning.limit = max(reckoning.limit, reading.remaining + 1)
        if sighting.counted and request not in reckoning.unseen and self._never_fits(request):
            self._count(request, -math.inf)  # it did fit, so it costs less than we thought
        expected = reckoning.unseen.get(request, -math.inf)
        self._weigh_surprise(sighting, expected)
        if request.refused:
            self.refund(request)
        self._choose_refill(sighting)
        reckoning.settle(self.refill.learn(sighting, expected), request)
        self.refill.settled(sighting.answered)
        if sighting.counted and request.sent > self._closed_at:  # a newer reply overrides
            self._closed_until = self._asked_until = -math.inf
        if self.sightings and self.sightings[-1].scope == sighting.scope:
            self.sightings.pop()
        self.sightings.append(sighting)

    def passed(self, request: Request, now: float) -> None:
        """`request` was accepted, and its response does not state this quota."""
        if request is self._probe or request is self._scout:
            self.refill.presume_whole(request.sent)
            self._closed_until = -math.inf
            self._doubt_afresh(now)

    def explains(self, sighting: Sighting) -> bool:
        """Whether so little was left that this is why the request was refused."""
        reckoning, limit = self.reckoning, self.reckoning.limit
        cost = reckoning.drain_of(sighting.request)
        if reckoning.unit is not Unit.REQUESTS:  # the weight is a guess, and the level is rounded
            cost = max(cost, min(2 * cost, limit / 2), sighting.rounding)
        return sighting.reading.remaining < min(cost, limit)

    def close(self, sighting: Sighting, asked: float | None) -> None:
        """It explains a refusal, which came with a Retry-After of `asked`."""
        reading, now = sighting.reading, sighting.answered
        # A bucket would have room for a small request long before it is full.
        small = sighting.request.weight(reading.unit) < reading.limit / 4
        if isinstance(self.refill, SteadyRefill) and small and asked and 1 < reading.reset <= asked:
            self._replace_refill(FixedWindow(self.reckoning, reading))
            self.refill.learn(sighting, -math.inf)
        self._asked_until = max(self._asked_until, now + asked if asked else -math.inf)
        reopens = self.refill.refused(sighting, asked)
        self._closed_at, self._closed_until = (
            now,
            max(self._closed_until, self._asked_until, reopens),
        )

    def refused_with_room(self, sighting: Sighting, asked: float | None) -> None:
        """No stated quota explains a refusal."""
        if asked and sighting.reading.no_bursts and isinstance(self.refill, SteadyRefill):
            self.refill.forbid_bursts(sighting.answered + asked)

    def doubt(self) -> None:
        """A scope that was held by this has shown room, so test the hold again at once."""
        self._probe_at_once = True

    def shows_others(self, sighting: Sighting) -> bool:
        """Whether less is left than the requests that we counted here can explain."""
        reckoning, sent = self.reckoning, sighting.request.sent
        if reckoning.usage.is_shared and len(reckoning.unseen) > 1:
            return True  # with several in flight, only the trend shows it
        ours = reckoning.unseen_weight * reckoning.usage.price
        if sighting.request.refused and reckoning.unit is Unit.REQUESTS:
            ours -= reckoning.usage.price
        least = reckoning.anchor.remaining - ours
        if sent > reckoning.anchor.sent + reckoning.reordering > -math.inf:
            least = max(least, self.refill.level_at(sent))
        if reckoning.unit is Unit.REQUESTS:
            return sighting.reading.remaining < math.floor(least)
        return sighting.reading.remaining < least - ours - sighting.rounding

    def is_stale(self, now: float) -> bool:
        return bool(self.sightings) and now - self.sightings[-1].answered > LONGEST_WAIT

    def _weigh_surprise(self, sighting: Sighting, expected: float) -> None:
        """After a reading that is far from our reckoning, any hold deserves an early test."""
        reckoning, remaining = self.reckoning, sighting.reading.remaining
        if expected == -math.inf:  # it was adopted
            return
        much = max(reckoning.limit / 4, reckoning.price_of(sighting.request))
        lowest = min(expected, self.refill.level_at(sighting.request.sent))
        fell = lowest - remaining > much and not reckoning.usage.is_shared
        rose = sighting.request is self._probe and remaining - max(-1, expected) >= much
        if fell or (rose and sighting.counted):
            self._unforeseen = fell
            self._doubt_afresh(sighting.answered)

    def _doubt_afresh(self, now: float) -> None:
        self._probes.reset()
        self._probes.failed(now, now)

    def _choose_refill(self, sighting: Sighting) -> None:
        reference, reading = self._reference, sighting.reading
        if reading.unit is Unit.OUTPUT_TOKENS and reading.steady:
            return  # it is overdrawn as a rule, so its resets show nothing
        fits = rules_that_fit(reference, sighting)
        if math.isnan(reading.reset) != math.isnan(reference.reading.reset):
            self._start_again(sighting)
        elif not fits:
            roomier = reading.remaining > reference.reading.remaining
            if roomier and reference.reading.reset > LONG_HOLD and sighting.counted:
                self._start_again(sighting)  # the older reading was false, or is no longer true
        elif self.refill.rule not in (*fits, None) and sighting.counted and reference.counted:
            self._replace_refill(BY_RESET_RULE[fits[0]](self.reckoning, reading))
        elif (successor := self.refill.successor(sighting)) is not self.refill:
            self._replace_refill(successor)
        # An older reference shows more, so it is kept while it is true and its reset is to come.
        current = reference.earliest_reset > sighting.answered and self.refill.rule in fits
        if not current or (sighting.counted and not reference.counted):
            self._reference = sighting

    def _start_again(self, sighting: Sighting) -> None:
        self.reckoning.anchor = Anchor(self.reckoning.limit, -math.inf)
        self._replace_refill(first_guess(self.reckoning, sighting.reading))
        self._closed_until = self._asked_until = -math.inf
        self._reference = sighting
        self.sightings.clear()

    def _replace_refill(self, refill: Refill) -> None:
        self.refill = refill
        for request in self.reckoning.unseen:
            refill.take(request)
