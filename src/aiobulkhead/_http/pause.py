"""Staying away from a host for as long as its Retry-After asks."""

import time

from .._engine.constraint import Constraint, Slots
from .._engine.limiter import Limiter
from .._engine.ticket import Ticket
from .._types import Reason

# After the pause one request goes out, and the number doubles at this interval in seconds.
# Shorter, and a host that is still refusing cannot say so before the crowd arrives.
STEP = 0.2
STEPS = 10  # after which the ramp is past any likely limit


def pause(limiter: Limiter, seconds: float) -> None:
    now = time.monotonic()
    for constraint in limiter.constraints:
        if isinstance(constraint, Pause) and not constraint.expired(now + STEP):
            limiter.update(constraint.extend, now + seconds)
            return
    limiter.add_constraint(Pause(now + seconds))


class Pause(Constraint):
    """No request until a time, and then a ramp."""

    reason = Reason.PAUSED

    def __init__(self, until: float) -> None:
        self._until = until

    def extend(self, until: float) -> None:
        self._until = max(self._until, until)

    def cap(self, now: float) -> int | None:
        if now < self._until:
            return 0
        step = int((now - self._until) / STEP)
        return 1 << step if step < STEPS else None

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        cap = self.cap(now)
        if cap is None or slots.in_flight < cap:
            return 0
        left = self._until - now
        # A millisecond late, since a timer that fires early would find nothing changed.
        return (left if left > 0 else left % STEP) + 0.001

    def least_wait(self, ticket: Ticket, now: float) -> float:
        return max(0, self._until - now)

    def pending(self, now: float) -> bool:
        return not self.expired(now)

    def expired(self, now: float) -> bool:
        return self.cap(now) is None
