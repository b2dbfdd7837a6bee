"""Which callers are refused instead of queued, and what they are told."""

from math import inf
from typing import NamedTuple

from .. import _checks
from .._types import BulkheadFull, Reason
from .obstacles import NO_SLOT, Obstacle
from .semaphore import Semaphore
from .shedding import EarlyShedder
from .ticket import Ticket


class Refusal(NamedTuple):
    reason: Reason
    retry_after: float | None = None
    quota: Obstacle | None = None  # for stats() and the log to name


class Refusals:
    __slots__ = ("_name", "_slots", "max_waiting", "shedder")

    def __init__(self, name: str, slots: Semaphore, max_waiting: int, shed_early: bool) -> None:
        self._name, self._slots = name, slots
        self.max_waiting = _checks.whole("max_waiting", max_waiting, minimum=0)
        self.shedder = EarlyShedder() if _checks.flag("shed_early", shed_early) else None

    def at_arrival(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal | None:
        """Why a newcomer's `max_wait` will not do, if that is plain already."""
        slots, max_wait = self._slots, ticket.max_wait
        if max_wait is None:
            return None
        if (longest := self.longest_wait(ticket, now)) is not None and longest.delay > max_wait:
            return Refusal(longest.reason, longest.delay, longest)
        if max_wait == 0:
            return self.explain(ticket, obstacle, now)
        if self.shedder and ticket.lender is None and (size := slots.capacity(now)):
            ahead, gap = slots.queue.ahead_of(ticket), slots.mean_hold / size
            if self.shedder.refuses(ticket.priority, ahead, gap, max_wait, now):
                return Refusal(Reason.SHED)
        return None

    def explain(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal:
        """What to tell a caller whose `max_wait` is up."""
        reason = self._slots.tightest(now)[1] if obstacle is NO_SLOT else obstacle.reason
        if reason in (Reason.QUOTA, Reason.PAUSED):
            if (longest := self.longest_wait(ticket, now)) is not None:
                return Refusal(reason, longest.delay)
            if reason is Reason.QUOTA and obstacle.delay < inf:
                return Refusal(reason, obstacle.delay)
        timed_out = ticket.max_wait and reason in (Reason.FULL, Reason.RESERVED)
        return Refusal(Reason.TIMEOUT if timed_out else reason)

    def error(self, refusal: Refusal, now: float) -> BulkheadFull:
        limit = self._slots.capacity(now)
        return BulkheadFull(self._name, limit, refusal.reason, refusal.retry_after)

    def longest_wait(self, ticket: Ticket, now: float) -> Obstacle | None:
        """The constraint that is sure to hold the call longest, if any is sure to hold it."""
        longest = None
        for constraint in self._slots.constraints_on(ticket):
            if (wait := constraint.least_wait(ticket, now)) > (longest.delay if longest else 0):
                longest = Obstacle(constraint.reason, wait, constraint)
        return longest
