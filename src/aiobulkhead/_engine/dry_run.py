"""`enforce=False`: who would have been refused, had the earlier such calls been."""

import math
from weakref import proxy

from .._types import Reason
from .constraint import Constraint
from .obstacles import NO_SLOT, Obstacle
from .semaphore import Semaphore
from .ticket import Ticket


class DryRun(Constraint):
    """Exact for callers who fail fast. For those who would wait, it models the queue."""

    def __init__(self, slots: Semaphore, max_waiting: int) -> None:
        self._slots: Semaphore = proxy(slots)  # which holds this as a constraint
        self._max_waiting = max_waiting
        self._done_at = -math.inf  # when the limit would have worked off every call let in so far
        self._moved_at = -math.inf  # when a slot was last seen free

    def refusal(self, ticket: Ticket, obstacle: Obstacle | None, now: float) -> Reason | None:
        """Why the call would have been refused, if it would."""
        slots, max_wait = self._slots, ticket.max_wait
        limit, reason = slots.tightest(now)
        if obstacle is not None and not obstacle.wants_slots:
            # Those who would be waiting have been charged, so the delay is the whole wait.
            if max_wait is not None and obstacle.delay > max_wait:
                return obstacle.reason
            obstacle = None
        excess = max(1, slots.in_flight + 1 - limit) if obstacle else 0
        if self._admits(excess, limit, max_wait, now):
            if limit:
                self._done_at = max(self._done_at, now) + slots.mean_hold / limit
            return None
        if max_wait is None:
            return Reason.QUEUE_FULL
        if obstacle is not None and obstacle is not NO_SLOT:
            reason = obstacle.reason
        return Reason.TIMEOUT if max_wait and reason in (Reason.FULL, Reason.RESERVED) else reason

    def released(self, ticket: Ticket, now: float) -> None:
        self._moved_at = now

    def _admits(self, excess: int, limit: int, max_wait: float | None, now: float) -> bool:
        """`excess` is how far the call takes those in flight over the limit."""
        hold, max_waiting = self._slots.mean_hold, self._max_waiting
        if not excess or self._moved_at == -math.inf:
            self._moved_at = now
        if max_wait == 0 or max_waiting == 0:
            return not excess
        if limit == 0:
            return max_wait is None and excess <= max_waiting
        # The calls that would queue are running, so those in flight understate the backlog.
        backlog = self._done_at - now - hold
        queue = max(excess, backlog * limit / hold if hold else 0)
        # And while calls hang, their mean hold time understates the wait.
        wait = max(backlog, now - self._moved_at)
        return queue <= max_waiting and (max_wait is None or wait < max_wait)
