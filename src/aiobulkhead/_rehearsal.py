"""`enforce=False`: who would have been refused, had the earlier such calls been."""

import math

from ._permit import Permit


class Rehearsal:
    """Exact for callers who fail fast. For those who would wait, it models the queue."""

    __slots__ = ("_done_at", "_moved_at", "refused")

    def __init__(self) -> None:
        self.refused: set[Permit] = set()  # in flight, though they would not have been
        self._done_at = -math.inf  # when the limit would have worked off every call let in so far
        self._moved_at = -math.inf  # when a slot was last seen free

    def admits(
        self,
        permit: Permit,
        excess: int,
        limit: int,
        hold: float,
        max_wait: float | None,
        max_waiting: int,
    ) -> bool:
        """`excess` is how far this call takes those in flight over the limit."""
        now = permit._began
        if excess <= 0 or self._moved_at == -math.inf:
            self._moved_at = now
        if max_wait == 0 or max_waiting == 0:
            admitted = excess <= 0
        elif limit == 0:
            admitted = max_wait is None and excess <= max_waiting
        else:
            # The calls that would queue are running, so those in flight understate the backlog.
            backlog = self._done_at - now - hold
            queue = max(excess, backlog * limit / hold if hold else 0)
            # And while calls hang, their mean hold time understates the wait.
            wait = max(backlog, now - self._moved_at)
            admitted = queue <= max_waiting and (max_wait is None or wait < max_wait)
        if not admitted:
            self.refused.add(permit)
        elif limit:
            self._done_at = max(self._done_at, now) + hold / limit
        return admitted

    def ended(self, permit: Permit, now: float) -> None:
        if permit in self.refused:
            self.refused.remove(permit)
        else:
            self._moved_at = now
