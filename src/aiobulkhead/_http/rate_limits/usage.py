"""What a quota's falling level shows: what a request costs, and who else is spending."""

import math
from collections import deque

# A process presumes no more peers than this. With more, a burst from a light user beside a heavy
# one is held back for nothing; with fewer, a large fleet overshoots.
MOST_PEERS = 32
# Steps of the level among which the cheapest is sought. Fewer seldom hold one that is ours alone.
PRICE_STEPS = 64
# A drain this many times the price shows a peer. Nearer to 1, a poor estimate looks like one.
SHARED = 1.25


class Usage:
    """Both figures are in the quota's units, for each unit of a request's estimated weight."""

    def __init__(self, least_price: float, rounding: float) -> None:
        """`rounding` is how much can be spent without showing in the stated level."""
        self.price = 1.0  # what our own request costs
        self.drain = 1.0  # the same, with what others spend meanwhile: the price over our share
        self._least_price, self._rounding = least_price, rounding
        self._spent = self._weight = self._doubtful = 0.0
        self._steps: deque[float] = deque(maxlen=PRICE_STEPS)

    @property
    def is_shared(self) -> bool:
        return self.drain > SHARED * self.price

    def record(
        self, spent: float, weight: float, doubtful: float, memory: float, alone: bool
    ) -> None:
        """`spent` left the quota while we sent `weight`, and perhaps some of `doubtful`.

        Spending `memory` fades what is known. `alone` means that the weight is one request's.
        """
        fading = math.exp(-max(spent, weight * self.price) / memory)
        # What doubtful requests spent must not fade before their weight is in, or they look cheap.
        early = min(max(0, self._spent - self._weight * self.drain), self._doubtful * self.drain)
        self._spent = (self._spent - early) * fading + early + spent
        self._weight, self._doubtful = self._weight * fading + weight, doubtful
        if alone and not doubtful and spent > 0:
            self._steps.append(spent / weight)
        if self._weight:
            most_spent = max(self._spent, self._rounding)
            self.confine(self._spent / (self._weight + doubtful), most_spent / self._weight)

    def confine(self, lowest: float, highest: float) -> None:
        """The drain is between these. It moves only as far as that forces it."""
        drain = max(self._least_price, min(max(self.drain, lowest), highest))
        self.price = min(drain, max(1.0, min(self._steps, default=1.0)))
        self.drain = min(drain, self.price * MOST_PEERS)

    def forget_peers(self) -> None:
        self.drain, self._spent = self.price, self.price * (self._weight + self._doubtful)
