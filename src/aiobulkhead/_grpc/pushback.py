"""Staying away from a server for as long as its pushback trailer asks."""

import time

from .._engine.constraint import Constraint, Slots
from .._engine.limiter import Limiter
from .._engine.ticket import Ticket
from .._types import Reason


def push_back(limiter: Limiter, seconds: float) -> None:
    pushback = next((c for c in limiter.constraints if isinstance(c, Pushback)), None)
    if pushback is None:
        limiter.add_constraint(pushback := Pushback())
    limiter.update(pushback.extend, time.monotonic() + seconds)


class Pushback(Constraint):
    """It has no ramp, unlike HTTP's pause: that would outlast a pushback of milliseconds by far."""

    reason = Reason.PAUSED
    _until = 0.0

    def extend(self, until: float) -> None:
        self._until = max(self._until, until)

    def cap(self, now: float) -> int | None:
        return 0 if self.pending(now) else None

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        return self.least_wait(ticket, now)

    def least_wait(self, ticket: Ticket, now: float) -> float:
        return max(0.0, self._until - now)

    def pending(self, now: float) -> bool:
        return now < self._until
