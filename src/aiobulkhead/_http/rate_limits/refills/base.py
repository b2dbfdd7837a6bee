"""What every model of a refill can say."""

import math
from abc import ABC, abstractmethod

from ...._outcomes.quota_headers import Reading, Unit
from ..reckoning import Anchor, Reckoning
from ..request import Request
from ..sighting import ResetRule, Sighting

# The part of a quota that is kept spare if costs are guessed. With less, a wrong guess is refused.
LEAST_SPARE = 0.025


class Refill(ABC):
    """Adds what has come back to a `Reckoning`, whose anchor it moves."""

    rule: ResetRule | None = None  # that the stated resets should follow

    def __init__(self, reckoning: Reckoning, first: Reading) -> None:
        self._reckoning = reckoning
        self.period = 1.0  # seconds in which the whole quota comes back

    @abstractmethod
    def level_at(self, now: float) -> float: ...

    @abstractmethod
    def ready_at(self, cost: float, now: float) -> float:
        """When there should be room for `cost`."""

    @abstractmethod
    def learn(self, sighting: Sighting, expected: float) -> float | None:
        """Move the anchor if this reading is newer. Returns what was spent since the last one.

        `expected` is the level that the request was expected to leave. A model that cannot tell
        what was spent returns None, and measures the usage itself.
        """

    def settled(self, now: float) -> None:  # noqa: B027
        """The reckoning has taken in a reading."""

    def take(self, request: Request) -> None:  # noqa: B027
        """`request` has joined the unseen ones."""

    def give_back(self, request: Request) -> None:  # noqa: B027
        """`request` was refused or never sent."""

    def refused(self, sighting: Sighting, asked: float | None) -> float:
        """This quota explains a refusal. Returns a time before which nothing should go."""
        return -math.inf

    @abstractmethod
    def presume_whole(self, since: float) -> None:
        """A request that went out to look was accepted, and its reply gave no figure."""

    def forget_peers(self) -> None:
        """What seemed to be spent by others was spent by scopes of our own."""
        self._reckoning.usage.forget_peers()

    def successor(self, sighting: Sighting) -> "Refill":
        """The model that this reading shows to be right; usually this one."""
        return self

    def needs_scout(self, now: float) -> bool:
        """Whether the level rests on a refill that may not have happened."""
        return False

    def next_experiment(self) -> float:
        """When a request should go out during a hold, to see whether another model is right."""
        return math.inf

    def most_refill(self, earlier: Sighting, later: Sighting) -> float:
        """The most that can have come back between two readings."""
        return later.seconds_since(earlier) * self._reckoning.limit / self.period

    @property
    def _least_spare(self) -> float:
        reckoning = self._reckoning
        return 0 if reckoning.unit is Unit.REQUESTS else LEAST_SPARE * reckoning.limit

    def _anchor_at(self, sighting: Sighting, refilled: float) -> bool:
        """Make the reading the anchor unless it is older. `refilled` is the old one's level now."""
        reckoning, remaining = self._reckoning, sighting.reading.remaining
        elapsed, margin = sighting.request.sent - reckoning.anchor.sent, reckoning.reordering
        # Of two requests that were sent together, the one that arrived later saw less.
        if elapsed < -margin or (elapsed <= margin and remaining > refilled):
            return False
        reckoning.anchor = Anchor(remaining, sighting.request.sent)
        return True
