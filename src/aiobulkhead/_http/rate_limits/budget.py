"""One quota of the server's, followed by dead reckoning.

A response states what was left when its request arrived, which may be long ago. So the level now
is the newest such figure (the anchor), plus the refill, less what has been spent since.
"""

import math
from dataclasses import dataclass

from .headers import Reading, Unit
from .request import Request
from .usage import Usage

# Seconds. One request goes out after this long, whatever was stated. It outlasts an hourly window.
LONGEST_WAIT = 3660.0
# Seconds within which requests may arrive in another order than they were sent. With less, a new
# connection's handshake hides a request; with more, more are counted twice until they are answered.
REORDERING = 0.5
# A bucket keeps this many times its worst recent surprise spare, and at most this part of itself.
# Processes that share a key all reach that part, so that none of them waits longer than the others.
SURPRISES_SPARE, MOST_SPARE = 3, 0.25
# Seconds in which Shopify's bucket drains, at the slowest, and in which the others refill.
LEAK_PERIOD, USUAL_PERIOD = 20, 60
MOST_UNSEEN = 4096  # requests since the anchor that are remembered


@dataclass(slots=True)
class _Anchor:
    remaining: float
    sent: float  # when the request that read it was sent
    at: float  # from when a bucket's refill is counted
    ends: float  # the latest that a window can end


class Budget:
    def __init__(self, label: str, first: Reading) -> None:
        self.label, self._unit, self._steady = label, first.unit, first.steady
        self._limit = first.remaining + 1 if math.isnan(first.limit) else first.limit
        self._period: float = (
            LEAK_PERIOD if math.isnan(first.reset) else USUAL_PERIOD * first.steady
        )
        self._deepest = self._surprise = 0.0
        self._regained = self._elapsed = 0.0
        self._usage = Usage(least_price=1 if first.unit is Unit.REQUESTS else 0.01)
        self._anchor: _Anchor | None = None
        # Requests that the anchor may not include, with the level that each was expected to leave.
        self._unseen: dict[Request, float] = {}
        self._counted: set[Request] = set()
        self._level = 0.0
        self._at = self._next_reset = self._closed_until = self._last_sent = -math.inf
        self._ran_out = self._on_arrival = self._doubts_reset = False

    def wait(self, request: Request, now: float) -> float:
        """Seconds until there should be room for `request`."""
        weight = request.weight(self._unit)
        if self._never_fits(weight):
            return 0  # the server will say so at once, and nobody need wait behind it
        level, next_reset = self._project(now)
        need = min(self._limit, weight * self._usage.price + self._spare())
        if level < need - 1e-6:
            ready = now + (need - level) / self._rate if self._steady else next_reset
        else:
            ready = self._last_sent + self._spacing(level, next_reset - now)
        ready = min(max(ready, self._closed_until), self._last_sent + LONGEST_WAIT)
        return max(0, ready - now)

    def is_certain(self, now: float) -> bool:
        """Whether no answer that is on its way could shorten a wait by much."""
        assert self._anchor is not None
        spent = self._anchor.remaining < self._usage.price or now < self._closed_until
        return spent or all(request.ended <= now for request in self._unseen)

    def spend(self, request: Request) -> None:
        self._last_sent = request.sent
        weight = request.weight(self._unit)
        if not self._never_fits(weight):
            self._unseen[request] = self._project(request.sent)[0] - weight * self._usage.price
            self._take(weight, request.sent)
        if len(self._unseen) > MOST_UNSEEN:
            self._forget(next(iter(self._unseen)))

    def adopt(self, request: Request) -> None:
        """It was sent before its route was known to spend this quota."""
        if not self._never_fits(request.weight(self._unit)):
            self._unseen[request] = -math.inf

    def refund(self, request: Request) -> None:
        if request in self._unseen:
            self._forget(request)
            self._replay()

    def read(self, reading: Reading, request: Request, refused: bool, now: float) -> None:
        """Take in what the response to `request` states."""
        if math.isnan(reading.limit):
            self._limit = max(self._limit, reading.remaining + 1)
        self._last_sent = max(self._last_sent, request.sent)
        expected = self._unseen.get(request, -math.inf)
        if refused:
            self._doubts_reset |= self._anchor is not None and request.sent >= self._anchor.ends
            self._forget(request)
        remaining = self._learn_refill(reading, now - request.sent)
        at = min(now, request.sent + self._reordering)
        if (
            self._anchor
            and request.sent + reading.reset < self._anchor.ends < now + reading.reset - 1
            and not reading.dated
        ):
            self._on_arrival = True
        stated_at = min(now, request.sent + REORDERING / 2) if self._on_arrival else now
        fresh = _Anchor(remaining, request.sent, at, stated_at + reading.reset)
        if self._is_newer(fresh, reading.reset):
            self._move_anchor(fresh, reading.reset, request)
            # The 1 is for a level that is stated as a whole number.
            self._surprise = max(self._surprise, expected - remaining - 1)
        self._replay()

    def explains(self, reading: Reading, request: Request) -> bool:
        """Whether so little was left that this is why `request` was refused."""
        cost = request.weight(self._unit) * self._usage.drain
        if self._unit is not Unit.REQUESTS:  # the weight is a guess, and the level may be rounded
            cost = min(max(2 * cost, self._limit / 20), max(cost, self._limit / 2))
        return reading.remaining < min(cost, self._limit)

    def refused(self, reading: Reading, request: Request, asked: float | None, now: float) -> None:
        """It explains a refusal, which came with a Retry-After of `asked`."""
        assert self._anchor is not None
        cost = request.weight(self._unit) * self._usage.price
        if asked and 1 < reading.reset <= asked and cost < self._limit / 4:
            self._steady = False  # nothing comes back before the reset, so it is a window
        if self._steady:
            wait = asked or max(cost, reading.remaining) / self._rate
        else:
            wait = asked or max(1.0 if reading.reset <= 0 else 0, self._anchor.ends - now)
            self._anchor.ends = now + wait
        self._closed_until = max(self._closed_until, now + wait)
        self._surprise = max(self._surprise, cost)
        self._replay()

    @property
    def _rate(self) -> float:
        return self._limit / self._period

    @property
    def _reordering(self) -> float:
        return min(REORDERING, self._period / 20) if self._steady else REORDERING

    def _never_fits(self, weight: float) -> bool:
        return (
            self._unit is not Unit.OUTPUT_TOKENS
            and weight * min(1, self._usage.price) > self._limit
        )

    def _spare(self) -> float:
        """A window keeps nothing spare, since what is left at its end is lost."""
        if not self._steady:
            return 0
        least = 0 if self._unit is Unit.REQUESTS else self._limit / 40
        wanted = math.inf if self._usage.is_shared else max(least, SURPRISES_SPARE * self._surprise)
        return min(wanted, MOST_SPARE * self._limit)

    def _spacing(self, level: float, left: float) -> float:
        """A reset is stated in whole seconds. Spreading a busy window's last few requests over one
        second shows when that figure ticks, which saves most of a second in every window."""
        if not self._ran_out or level >= self._limit:
            return 0
        calls = level / self._usage.drain
        if self._usage.is_shared:
            return 0.8 * min(left, 10) / (calls + 1)
        few = min(4, self._limit / self._usage.price // 10)
        return 1 / (few + 1) if calls < few + 1 and left > 2 else 0

    def _project(self, now: float) -> tuple[float, float]:
        """The level at `now`, and when a window next refills."""
        if self._steady:
            return min(self._limit, self._level + max(0, now - self._at) * self._rate), now
        if now < self._next_reset:
            return self._level, self._next_reset
        probe = self._doubts_reset and self._level < self._usage.price
        return self._usage.price if probe else self._limit, now + max(1, self._period)

    def _take(self, weight: float, at: float) -> None:
        level, self._next_reset = self._project(at)
        self._level, self._at = level - weight * self._usage.drain, max(self._at, at)

    def _replay(self) -> None:
        anchor = self._anchor
        assert anchor is not None
        self._level, self._at, self._next_reset = anchor.remaining, anchor.at, anchor.ends
        for request in self._unseen:
            if not (request.answered and request in self._counted):
                self._take(request.weight(self._unit), request.sent)

    def _forget(self, request: Request) -> None:
        self._unseen.pop(request, None)
        self._counted.discard(request)

    def _learn_refill(self, reading: Reading, latency: float) -> float:
        """Returns what remains, which for an overdrawn bucket is less than the 0 that it states."""
        if not self._steady:
            self._period = max(self._period, reading.reset)
            return reading.remaining
        depth, reset = self._limit - reading.remaining, reading.reset + latency * reading.dated
        overdrawn = self._unit is Unit.OUTPUT_TOKENS and not reading.remaining
        if overdrawn and reset > self._period:
            return self._limit - reset * self._rate
        if reset > 0 and depth > self._deepest / 2:  # a shallow reading is mostly rounding
            self._deepest = max(self._deepest, depth)
            self._period = reset * self._limit / depth
        return reading.remaining

    def _is_newer(self, fresh: _Anchor, reset: float) -> bool:
        anchor = self._anchor
        if anchor is None or self._opens_window(fresh, reset):
            return True
        if abs(fresh.sent - anchor.sent) > self._reordering:
            return fresh.sent > anchor.sent
        if self._steady:  # of two sent together, the one that arrived later saw less
            return fresh.remaining <= anchor.remaining + (fresh.sent - anchor.sent) * self._rate
        if fresh.ends <= anchor.sent:  # it is from the window before
            return False
        anchor.ends = min(anchor.ends, fresh.ends)
        return fresh.remaining <= anchor.remaining

    def _opens_window(self, fresh: _Anchor, reset: float) -> bool:
        anchor = self._anchor
        if self._steady or anchor is None:
            return False
        rose = fresh.remaining > anchor.remaining and fresh.sent > anchor.sent + REORDERING
        return rose or max(fresh.sent, fresh.sent + reset - 1) >= anchor.ends

    def _move_anchor(self, fresh: _Anchor, reset: float, reader: Request) -> None:
        old, weight = self._anchor, self._count_up_to(reader)
        if old is not None:
            opens = self._opens_window(fresh, reset)
            if self._steady:
                elapsed = fresh.sent - old.sent
                before = min(self._limit, old.remaining + elapsed * self._rate)
                if math.isnan(reset):
                    self._learn_leak(fresh.remaining - old.remaining + weight, elapsed)
            elif opens:
                before, self._ran_out = (
                    self._limit,
                    old.remaining < max(self._usage.drain, self._limit / 10),
                )
            else:
                before, fresh.ends = old.remaining, min(old.ends, fresh.ends)
            if not opens:
                self._usage.record(before - fresh.remaining, weight, self._limit)
            self._surprise *= math.exp(-weight * self._usage.drain / self._limit)
        self._anchor = fresh

    def _count_up_to(self, reader: Request) -> float:
        """The weight of our requests that `reader`'s figure is the first to include."""
        weight, late, before = 0.0, self._unit is Unit.OUTPUT_TOKENS, True
        for request in list(self._unseen):
            charged = request.ended if late else request.sent
            if request not in self._counted and (
                charged < reader.sent or (charged == reader.sent and before)
            ):
                weight += request.weight(self._unit)
                self._counted.add(request)
            before &= request is not reader
            if request in self._counted and (late or charged < reader.sent - self._reordering):
                self._forget(request)
        return weight

    def _learn_leak(self, regained: float, elapsed: float) -> None:
        fading = math.exp(-max(0, elapsed) / LEAK_PERIOD)
        self._regained = self._regained * fading + regained
        self._elapsed = self._elapsed * fading + elapsed
        if self._regained > self._limit / 4 and self._elapsed > 0:
            self._period = min(LEAK_PERIOD, self._elapsed * self._limit / self._regained)
