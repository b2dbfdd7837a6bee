"""One quota of the server's, followed by dead reckoning.

A response states what was left when its request arrived, which may be long ago. So the level now
is the newest such figure (the anchor), plus the refill, less what has been spent since.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from .headers import Reading, Unit
from .request import Request
from .usage import Usage

# Seconds after which one request goes out, whatever was stated. It outlasts an hourly window.
LONGEST_WAIT = 3660.0
# Seconds within which requests may arrive in another order than they were sent. With less, a new
# connection's handshake hides a request; with more, more are counted twice until they are answered.
REORDERING = 0.5
MOST_UNSEEN = 4096  # requests since the anchor that are remembered


class Anchor(NamedTuple):
    remaining: float
    sent: float  # when the request that read it was sent


class Budget(ABC):
    """The ledger. A subclass says how the quota refills."""

    def __init__(self, label: str, first: Reading) -> None:
        self.label, self._unit = label, first.unit
        self._limit = first.remaining + 1 if math.isnan(first.limit) else first.limit
        self._usage = Usage(least_price=1 if first.unit is Unit.REQUESTS else 0)
        self._anchor = Anchor(self._limit, -math.inf)
        # Requests that the anchor may not include, with the level that each was expected to leave.
        self._unseen: dict[Request, float] = {}
        self._reordering = REORDERING
        self._last_sent = self._last_read = self._closed_until = -math.inf

    def wait(self, request: Request, now: float) -> float:
        """Seconds until there should be room for `request`."""
        if self._never_fits(request):
            return 0  # the server will say so at once, and nobody need wait behind it
        ready = max(self._ready_at(self._price_of(request), now), self._closed_until)
        return max(0, min(ready, self._last_sent + LONGEST_WAIT) - now)

    def is_certain(self, now: float) -> bool:
        """Whether no answer that is on its way could shorten a wait by much."""
        spent = self._anchor.remaining < self._usage.price or now < self._closed_until
        return spent or all(request.answered for request in self._unseen)

    def is_stale(self, now: float) -> bool:
        return now - self._last_read > LONGEST_WAIT

    def spend(self, request: Request) -> None:
        self._last_sent = request.sent
        if not self._never_fits(request):
            self._unseen[request] = self._level_at(request.sent) - self._price_of(request)
            self._take(self._drain_of(request), request.sent)
        if len(self._unseen) > MOST_UNSEEN:
            del self._unseen[next(iter(self._unseen))]

    def adopt(self, request: Request) -> None:
        """It was sent before its route was known to spend this quota."""
        if not self._never_fits(request):
            self._unseen[request] = -math.inf

    def refund(self, request: Request) -> None:
        if request in self._unseen:
            del self._unseen[request]
            self._replay()

    def read(self, reading: Reading, request: Request, now: float) -> None:
        """Take in what the response to `request` states."""
        if math.isnan(reading.limit):
            self._limit = max(self._limit, reading.remaining + 1)
        self._last_sent, self._last_read = max(self._last_sent, request.sent), now
        expected = self._unseen.get(request, -math.inf)
        if request.refused:
            self._unseen.pop(request, None)
        self._settle(self._learn(reading, request, expected, now), request)
        self._replay()

    def passed(self, request: Request) -> None:  # noqa: B027
        """`request` was accepted, and its response does not state this quota."""

    def explains(self, reading: Reading, request: Request) -> bool:
        """Whether so little was left that this is why `request` was refused."""
        cost = self._drain_of(request)
        if self._unit is not Unit.REQUESTS:  # the weight is a guess, and the level may be rounded
            cost = max(cost, min(2 * cost, self._limit / 2), self._limit / 20)
        if not self._usage.is_known:
            cost = max(cost, self._limit / 10)
        return reading.remaining < min(cost, self._limit)

    def close(self, reading: Reading, request: Request, asked: float | None, now: float) -> None:
        """It explains a refusal, which came with a Retry-After of `asked`."""
        self._closed_until = max(self._closed_until, self._reopens(reading, request, asked, now))
        self._replay()

    @abstractmethod
    def _ready_at(self, cost: float, now: float) -> float: ...

    @abstractmethod
    def _level_at(self, now: float) -> float: ...

    @abstractmethod
    def _take(self, amount: float, at: float) -> None: ...

    @abstractmethod
    def _rewind(self) -> None:
        """Set the level to the anchor's."""

    @abstractmethod
    def _learn(self, reading: Reading, request: Request, expected: float, now: float) -> float:
        """Learn the refill. If this reading is newer, move the anchor and return what was spent."""

    @abstractmethod
    def _reopens(
        self, reading: Reading, request: Request, asked: float | None, now: float
    ) -> float: ...

    def _price_of(self, request: Request) -> float:
        return request.weight(self._unit) * self._usage.price

    def _drain_of(self, request: Request) -> float:
        return request.weight(self._unit) * self._usage.drain

    def _never_fits(self, request: Request) -> bool:
        cost = min(request.weight(self._unit), self._price_of(request))
        return cost > self._limit and self._unit is not Unit.OUTPUT_TOKENS

    def _spent_of_full(self, remaining: float) -> float:
        """With no earlier figure: as much of what is gone as our own requests can account for."""
        return min(self._limit - remaining, sum(map(self._drain_of, self._unseen)))

    def _settle(self, spent: float, reader: Request) -> None:
        """Set the requests that the anchor now includes against what was `spent`."""
        if self._unit is Unit.OUTPUT_TOKENS:
            included = [each for each in self._unseen if each.ended <= self._anchor.sent]
            doubtful = []
        else:
            before, after = (self._anchor.sent + way * self._reordering for way in (-1, 1))
            included = [each for each in self._unseen if each.sent < before or each is reader]
            doubtful = [e for e in self._unseen if before <= e.sent <= after and e is not reader]
        for request in included:
            del self._unseen[request]
        weight, more = (sum(e.weight(self._unit) for e in some) for some in (included, doubtful))
        self._usage.record(spent, weight, more, self._limit, alone=included == [reader])

    def _replay(self) -> None:
        self._rewind()
        for request in self._unseen:
            self._take(self._drain_of(request), request.sent)
