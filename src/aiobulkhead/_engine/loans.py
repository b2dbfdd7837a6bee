"""Calls that run on the slot of another, whose caller would otherwise wait for itself.

An HTTP auth flow makes its request while a response is still open. Such a borrower passes the limit
and the queue, and is not measured. It still pays its quotas, and obeys whatever would stop it at an
idle bulkhead. The lender's slot stays taken until both calls have ended.
"""

from .._types import Reason
from .constraint import Constraint
from .obstacles import CLOSED, Obstacle
from .semaphore import Semaphore
from .ticket import ENDED, State, Ticket


class _IdleSlots:
    """What the constraints are shown in place of the semaphore."""

    in_flight, mean_hold = 0, 0.0

    def __init__(self, slots: Semaphore) -> None:
        self._slots = slots

    def capacity(self, now: float) -> int:
        return self._slots.capacity(now)


class Loans:
    """Stands in for the semaphore, for a ticket that has a lender."""

    __slots__ = ("_slots", "waiting")

    def __init__(self, slots: Semaphore) -> None:
        self._slots = slots
        self.waiting: dict[Ticket, None] = {}

    def open(self, ticket: Ticket) -> bool:
        """Reserve the lender's slot. If that is not to be had, the call becomes an ordinary one."""
        if (lender := ticket.lender) is not None and lender.can_lend:
            lender.borrower, ticket.total = ticket, None
            return True
        ticket.lender = None
        return False

    def close(self, ticket: Ticket) -> Ticket | None:
        """Returns the lender, if it has ended and its slot is now free."""
        lender, ticket.lender = ticket.lender, None
        assert lender is not None
        lender.borrower = None
        return lender if lender.state is ENDED and lender in self._slots.running else None

    def obstacle(self, ticket: Ticket, now: float) -> Obstacle | None:
        if not self._slots.size:
            return CLOSED
        idle = _IdleSlots(self._slots)
        for constraint in self._slots.constraints_on(ticket):
            if delay := constraint.delay(ticket, idle, now):
                return Obstacle(
                    constraint.reason, delay, constraint, constraint is ticket.constraint
                )
        return None

    def take(self, ticket: Ticket, now: float, state: State) -> None:
        ticket.state, ticket.began = state, now
        for quota in self._quotas(ticket):
            quota.admitted(ticket, now)

    def give_back(self, ticket: Ticket, now: float) -> None:
        for quota in self._quotas(ticket):
            quota.released(ticket, now)

    def undo(self, ticket: Ticket, now: float) -> None:
        for quota in self._quotas(ticket):
            quota.cancelled(ticket, now)
        self.give_back(ticket, now)

    def push(self, ticket: Ticket) -> None:
        self.waiting[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        del self.waiting[ticket]

    def _quotas(self, ticket: Ticket) -> list[Constraint]:
        """Its own constraint counts, whatever reason that gives at the moment."""
        constraints = self._slots.constraints_on(ticket)
        return [c for c in constraints if c is ticket.constraint or c.reason is Reason.QUOTA]
