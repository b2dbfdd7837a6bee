"""Dead reckoning of one quota's level.

A response states what was left when its request arrived, which may be long ago. So the level now
is the newest such figure (the *anchor*), plus the refill, less the *unseen* requests: those that
the anchor may not include. Their weight is a running sum, so nothing here grows with the load.
"""

import math
from collections import OrderedDict, deque
from typing import NamedTuple

from ..._outcomes.quota_headers import Reading, Unit
from .request import Request
from .usage import Usage

# Seconds within which requests may arrive in another order than they were sent. With less, a new
# connection's handshake hides a request; with more, more are counted twice until they are answered.
REORDERING = 0.5
MOST_UNSEEN = 4096  # requests since the anchor that are remembered
MOST_SEEN = 1024  # earlier ones, with which another model of the refill can take over


class Anchor(NamedTuple):
    remaining: float
    sent: float  # when the request that read it was sent


class RequestSet:
    """Requests in the order in which they were added, and their total weight."""

    def __init__(self) -> None:
        self.weights: OrderedDict[Request, float] = OrderedDict()
        self.total = 0.0

    def oldest(self) -> Request | None:
        return next(iter(self.weights), None)

    def add(self, request: Request, weight: float) -> None:
        self.total += weight - self.weights.get(request, 0)
        self.weights[request] = weight

    def remove(self, request: Request) -> float:
        """Returns its weight, or 0 if it is not here."""
        weight = self.weights.pop(request, 0)
        self.total = self.total - weight if self.weights else 0.0
        return weight


class Reckoning:
    def __init__(self, first: Reading) -> None:
        self.unit = first.unit
        self.limit = first.remaining + 1 if math.isnan(first.limit) else first.limit
        counts_requests = first.unit is Unit.REQUESTS
        rounding = self.limit / 20 if first.unit is Unit.OUTPUT_TOKENS else 0
        self.usage = Usage(least_price=1 if counts_requests else 0, rounding=rounding)
        self.anchor = Anchor(self.limit, -math.inf)
        self.reordering = REORDERING  # less for a quota with a short period
        self.last_sent = -math.inf
        # Each unseen request, with the level that it was expected to leave.
        self.unseen: dict[Request, float] = {}
        self.seen: deque[Request] = deque(maxlen=MOST_SEEN)  # the latest that the anchor includes
        self._later = RequestSet()  # surely not in the anchor
        self._doubtful = RequestSet()  # perhaps in it
        self._unexplained = self._explained_late = 0.0  # parts of what the first figure lacked

    @property
    def unseen_weight(self) -> float:
        return self._later.total + self._doubtful.total

    @property
    def later_weight(self) -> float:
        return self._later.total

    @property
    def doubtful_weight(self) -> float:
        return self._doubtful.total

    @property
    def level(self) -> float:
        """What would be left now if nothing had come back since the anchor."""
        return self.anchor.remaining - self.unseen_weight * self.usage.drain

    def price_of(self, request: Request) -> float:
        return request.weight(self.unit) * self.usage.price

    def drain_of(self, request: Request) -> float:
        return request.weight(self.unit) * self.usage.drain

    def spent_of_full(self, remaining: float) -> float:
        """With no earlier figure: as much of what is gone as our own requests can account for."""
        spent = min(self.limit - remaining, self.unseen_weight * self.usage.drain)
        self._unexplained, self._explained_late = self.limit - remaining - spent, 0
        return spent

    def explain(self, request: Request) -> None:
        """It turns out to spend this quota, so it accounts for more of what was gone at first."""
        part = min(self._unexplained, self.drain_of(request))
        self._unexplained -= part
        self._explained_late += part

    def add(self, request: Request, expected: float) -> None:
        self.unseen[request] = expected
        self._later.add(request, request.weight(self.unit))
        if len(self.unseen) > MOST_UNSEEN:
            self.remove(self._doubtful.oldest() or self._later.oldest() or request)

    def remove(self, request: Request) -> float:
        """Returns its weight, or 0 if it is not unseen."""
        self.unseen.pop(request, None)
        return self._later.remove(request) + self._doubtful.remove(request)

    def ended(self, request: Request) -> None:
        # Output is charged when the reply ends, so no figure can include it before then.
        if self.unit is Unit.OUTPUT_TOKENS and (weight := self._later.remove(request)):
            self._doubtful.add(request, weight)

    def settle(self, spent: float | None, reader: Request) -> None:
        """Set the requests that the anchor now includes against what was `spent`, if known."""
        anchored, others = self.anchor.sent, 0.0
        late, self._explained_late = self._explained_late, 0
        if self.unit is Unit.OUTPUT_TOKENS:
            while (oldest := self._doubtful.oldest()) and oldest.ended <= anchored:
                others += self._see(oldest)
            if spent is not None:
                self.usage.record(spent + late, others, 0, self.limit, alone=False)
            return
        own = self._see(reader)
        while (oldest := self._later.oldest()) and oldest.sent <= anchored + self.reordering:
            self._doubtful.add(oldest, self._later.remove(oldest))
        while (oldest := self._doubtful.oldest()) and oldest.sent < anchored - self.reordering:
            others += self._see(oldest)
        if spent is not None:
            alone = own > 0 and not others
            self.usage.record(spent + late, own + others, self._doubtful.total, self.limit, alone)

    def _see(self, request: Request) -> float:
        if weight := self.remove(request):
            self.seen.append(request)
        return weight
