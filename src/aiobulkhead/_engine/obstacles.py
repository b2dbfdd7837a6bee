"""What can stand between a call and its slot."""

from math import inf
from typing import NamedTuple

from .._types import Reason
from .constraint import Constraint


class Obstacle(NamedTuple):
    reason: Reason
    delay: float = inf  # seconds until it is worth asking again
    constraint: Constraint | None = None
    is_own: bool = False  # the constraint is on this call alone

    @property
    def wants_slots(self) -> bool:
        """Whether a higher limit might help, as it cannot with a quota or the total."""
        return not self.is_own and self.reason not in (Reason.QUOTA, Reason.MAX_TOTAL)


# The first two are equal as tuples, so tell them apart with `is`.
NO_SLOT = Obstacle(Reason.FULL)
KIND_FULL = Obstacle(Reason.FULL)
TOTAL_FULL = Obstacle(Reason.MAX_TOTAL)
CLOSED = Obstacle(Reason.CLOSED)
