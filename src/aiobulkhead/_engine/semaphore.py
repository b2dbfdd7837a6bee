"""A resizable semaphore: who holds its slots, who waits, and what stands in a call's way."""

from collections.abc import Callable, Hashable, Mapping
from weakref import proxy

from .._types import Reason
from .constraint import Constraint
from .holders import Holders
from .obstacles import KIND_FULL, NO_SLOT, TOTAL_FULL, Obstacle
from .queue import WaitQueue
from .reserves import FairShare, PriorityHeadroom, cannot_wait
from .ticket import ENDED, FREE, NORMAL, State, Ticket

HOLD_MEMORY = 50  # calls over which the mean hold time is taken


class Semaphore:
    """Slots, the constraints on them, and the queue for them. To resize it, assign `size`."""

    def __init__(self) -> None:
        self.size = self.admitted = self._holds = 0
        # Each call, and whether it counts: one that a dry run would have refused does not.
        self.running: dict[Ticket, bool] = {}
        self.in_flight = 0  # those that count
        self.peak = 0  # the most running since the governor last reset it
        self._has_grown = False  # whether `running` may have held several calls since it was empty
        self.mean_hold = 0.0
        self.kinds, self.tenants = Holders(), Holders()
        self.kind_limits: Mapping[str | None, int] = {}
        self.queue = WaitQueue()
        self.constraints: tuple[Constraint, ...] = ()
        self.units: Mapping[str, float] = FREE  # as for a constraint
        self._caps: tuple[Constraint, ...] = ()
        self._headroom: PriorityHeadroom | None = None
        self._fair_share: FairShare | None = None

    def obstacle(self, ticket: Ticket, now: float, past_limit: bool = False) -> Obstacle | None:
        """What stops the call, other waiters aside. What stops it alone is looked at first."""
        if self.kind_limits and self.kind_is_full(ticket.kind):
            return KIND_FULL
        if (own := ticket.constraint) is not None and (delay := own.delay(ticket, self, now)):
            return Obstacle(own.reason, delay, own, is_own=True)
        if self.in_flight >= self.size and not past_limit:
            return NO_SLOT
        if self.constraints:  # quicker than an empty loop
            for constraint in self.constraints:
                if delay := constraint.delay(ticket, self, now):
                    return Obstacle(constraint.reason, delay, constraint)
        if ticket.total is not None and not ticket.total.has_room(self):
            return TOTAL_FULL
        return None

    def take(self, ticket: Ticket, now: float, state: State, counts: bool = True) -> None:
        self.running[ticket] = counts
        self.admitted += 1
        ticket.state, ticket.began = state, now
        ticket.concurrency = concurrency = len(self.running)
        if concurrency > self.peak:
            self.peak = concurrency
            self._has_grown |= concurrency > 1
        if not counts:
            return
        self.in_flight += 1
        if ticket.priority is not NORMAL and self._headroom is None:
            self._keep_headroom(ticket)
        if ticket.kind is not None:
            self.kinds.add(ticket.kind)
        if ticket.tenant is not None:
            self.tenants.add(ticket.tenant)
        if ticket.total is not None:
            ticket.total.take(ticket, self)
        if ticket.constraint is not None:
            ticket.constraint.admitted(ticket, now)
        if self.constraints:
            for constraint in self.constraints:
                constraint.admitted(ticket, now)

    def give_back(self, ticket: Ticket, now: float, held: float | None) -> None:
        """`held` is None for a call that says nothing of how long calls take."""
        ticket.state = ENDED
        if held is not None:
            if self._holds < HOLD_MEMORY:
                self._holds += 1
            self.mean_hold += (held - self.mean_hold) / self._holds
        counted = self.running.pop(ticket)
        if self._has_grown and not self.running:
            self._has_grown = self.peak > 1
            self.running.clear()  # an empty dict keeps the memory of its busiest moment
        if not counted:
            return
        self.in_flight -= 1
        if ticket.kind is not None:
            self.kinds.remove(ticket.kind)
        if ticket.tenant is not None:
            self.tenants.remove(ticket.tenant)
        if ticket.total is not None:
            ticket.total.give_back(ticket)
        if ticket.constraint is not None:
            ticket.constraint.released(ticket, now)
        if self.constraints:
            for constraint in self.constraints:
                constraint.released(ticket, now)

    def undo(self, ticket: Ticket, now: float) -> None:
        """Take back the admission of a call that never ran."""
        self.admitted -= 1
        if self.running[ticket]:
            for constraint in self.constraints_on(ticket):
                constraint.cancelled(ticket, now)
        self.give_back(ticket, now, None)

    def charge(self, ticket: Ticket, amounts: Mapping[str, float], now: float) -> None:
        previous, ticket.cost = ticket.cost, {**ticket.cost, **amounts}
        if self.running.get(ticket, True):
            for constraint in self.constraints_on(ticket):
                constraint.charged(ticket, previous, now)

    def count_everyone(self, now: float) -> None:
        """A dry run is over, and the calls that it let past now hold slots."""
        for ticket in [ticket for ticket, counts in self.running.items() if not counts]:
            began, concurrency = ticket.began, ticket.concurrency
            self.admitted -= 1
            self.take(ticket, now, ticket.state)
            ticket.began, ticket.concurrency = began, concurrency
        for constraint in self.constraints:
            constraint.enforced(now)

    # The queue.

    def push(self, ticket: Ticket) -> None:
        self.queue.push(ticket)
        for constraint in self.constraints_on(ticket):
            constraint.queued(ticket, +1)

    def remove(self, ticket: Ticket, served: bool = False) -> None:
        self.queue.remove(ticket, served)
        for constraint in self.constraints_on(ticket):
            constraint.queued(ticket, -1)

    # Constraints.

    def constraints_on(self, ticket: Ticket) -> tuple[Constraint, ...]:
        own = ticket.constraint
        return self.constraints if own is None else (own, *self.constraints)

    def add(self, constraint: Constraint) -> None:
        self._set_constraints((*self.constraints, constraint))

    def drop(self, *lifted: Constraint | None) -> None:
        if lifted:
            self._set_constraints(tuple(c for c in self.constraints if c not in lifted))

    def kind_is_full(self, kind: str | None) -> bool:
        limit = self.kind_limits.get(kind)
        return limit is not None and self.kinds.held(kind, self.in_flight) >= limit

    def capacity(self, now: float) -> int:
        return self.tightest(now)[0] if self._caps else self.size

    def tightest(self, now: float) -> tuple[int, Reason]:
        """The limit in force, and what to tell a caller whom it stops. Needs no lock."""
        limit = self.size
        reason = Reason.FULL if limit else Reason.CLOSED
        for constraint in self._caps:
            if (cap := constraint.cap(now)) is not None and cap < limit:
                limit, reason = cap, constraint.reason
        return limit, reason

    def note_blocked(self, ticket: Ticket, now: float) -> None:
        if self._headroom is None:
            self._keep_headroom(ticket)
        for constraint in self.constraints_on(ticket):
            constraint.blocked(ticket, now)

    def note_no_room(self, ticket: Ticket, now: float) -> None:
        """A call was refused. If others hold far more than it does, keep room for its like."""
        if not cannot_wait(ticket, self):
            return
        groupings: list[tuple[Holders, Callable[[Ticket], Hashable]]] = [
            (self.tenants, lambda ticket: ticket.tenant),
            (self.kinds, lambda ticket: ticket.kind),
        ]
        for holders, holder_of in groupings:
            current = self._fair_share
            if current is not None and current.holders is holders:
                return
            # Tenants come before kinds, or a tenant could gain by sending many kinds.
            reserve = FairShare(proxy(self), holders, holder_of)
            if reserve.serves(ticket, now):
                self.drop(current)
                self.add(reserve)
                self._fair_share = reserve
                return

    def reset(self) -> None:
        """Forget every holder and waiter, without reading what may be half changed."""
        self.in_flight, self.kinds, self.tenants, self.queue = 0, Holders(), Holders(), WaitQueue()
        for ticket in self.running:
            ticket.state = ENDED
        self.running.clear()
        self.drop(self._fair_share)
        for constraint in self.constraints:
            constraint.forked()

    def _keep_headroom(self, ticket: Ticket) -> None:
        if ticket.priority < NORMAL or (ticket.priority > NORMAL and cannot_wait(ticket, self)):
            self._headroom = PriorityHeadroom(proxy(self))
            self.add(self._headroom)

    def _set_constraints(self, constraints: tuple[Constraint, ...]) -> None:
        self.constraints = constraints
        units: dict[str, float] = {}
        for constraint in constraints:
            for unit, most in constraint.units.items():
                units[unit] = min(most, units.get(unit, most))
        self.units = units
        self._caps = tuple(c for c in constraints if type(c).cap is not Constraint.cap)
        if self._headroom not in constraints:
            self._headroom = None
        if self._fair_share not in constraints:
            self._fair_share = None
