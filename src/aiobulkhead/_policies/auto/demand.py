"""What a lane is told about the calls that it limits: a whole bulkhead's, or one kind's."""

from dataclasses import dataclass


@dataclass(slots=True)
class Demand:
    now: float
    wall: float
    limit: int  # the one in force
    min_limit: int
    max_limit: int
    in_flight: int
    peak: int  # the most in flight since the lane was last told
    blocked: bool  # since then, a caller has found no free slot
    waiting: bool  # callers are waiting for one of this lane's slots
    # Kinds among these calls have limits of their own, whose dips look like other processes'.
    kinds_limited: bool = False
    capped: bool = False  # errors hold the limit below what latency allows

    @property
    def unmet(self) -> bool:
        """Whether more slots would be used."""
        return self.blocked or self.waiting

    def bounded(self, slots: float) -> float:
        return max(self.min_limit, min(self.max_limit, slots))
