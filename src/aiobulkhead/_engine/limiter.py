"""The engine's front: every change to a bulkhead passes through here, and takes the lock."""

from collections.abc import Callable, Mapping
from math import inf
from typing import TypeVarTuple

from .._permit import Cost
from .._types import Outcome
from .admission import Admission
from .constraint import Constraint
from .governor import Governor
from .lock import lock
from .quota import by_unit
from .refusals import Refusals
from .ticket import ENDED, NEW, RUNNING, Ticket, Waiter

Args = TypeVarTuple("Args")

SUCCESS, IGNORE = Outcome.SUCCESS, Outcome.IGNORE


class Limiter:
    """One bulkhead's decisions. Any thread may call it, and nothing in it blocks.

    Its parts may be read at any time. To change one, pass the method to `update` or `operate`.
    """

    def __init__(self, name: str, governor: Governor, max_waiting: int, shed_early: bool) -> None:
        self.name, self.clock = name, governor.clock
        self.governor, self.slots = governor, governor.slots
        self.admission = Admission(governor, Refusals(name, self.slots, max_waiting, shed_early))
        # Called back, outside the lock, after each tick and each change by an operator.
        self.on_tick: list[Callable[[], object]] = []

    # A call.

    def try_acquire(self, ticket: Ticket, now: float) -> bool:
        """Admit the call if it need not wait. Otherwise `enqueue` decides what becomes of it."""
        if (admitted := lock.run(self._admit_if_free, ticket, now)) is None:
            # A finalizer has interrupted the engine. Its call can neither wait nor be put off.
            ticket.state = ENDED
            return True
        return admitted

    def enqueue(self, ticket: Ticket, waiter: Waiter, now: float) -> None:
        """Leave the ticket RUNNING, WAITING, or ENDED with its `refusal`."""
        lock.run(self.admission.enqueue, ticket, waiter, now)

    def poll(self, ticket: Ticket, now: float, out_of_time: bool) -> None:
        """A waiter has woken. Leave its ticket as `enqueue` does."""
        lock.run(self.admission.poll, ticket, now, out_of_time)

    def cancel(self, ticket: Ticket, now: float) -> None:
        """The caller has left before its call began, and pays nothing."""
        lock.run(self.admission.cancel, ticket, now)

    def release(self, ticket: Ticket, now: float) -> None:
        """End a call, as a success unless its ticket says otherwise. Twice is the same as once."""
        lock.run(self._release, ticket, now)

    def abandon(self, is_lost: Callable[[Ticket], bool]) -> None:
        """End the calls, and drop the waiters, that nothing is expected to run again."""

        def abandon() -> None:
            everyone = [*self.slots.queue, *self.admission.loans.waiting, *self.slots.running]
            self.admission.abandon(filter(is_lost, everyone), self.clock.monotonic())

        lock.run(abandon)

    def checked_cost(self, cost: Cost) -> Mapping[str, float]:
        amounts = by_unit(cost, self.slots.units)
        for constraint in self.slots.constraints:
            constraint.check(amounts)
        return amounts

    def charge(self, ticket: Ticket, cost: Cost) -> None:
        amounts = by_unit(cost, self.slots.units)
        self.update(self.slots.charge, ticket, amounts, self.clock.monotonic())

    # Changes from outside a call.

    def update(self, change: Callable[[*Args], object], *args: *Args) -> None:
        """Make a change under the lock, and then serve whoever can go."""

        def apply() -> None:
            change(*args)
            self.admission.serve(self.clock.monotonic())

        lock.run(apply)

    def operate(self, change: Callable[[*Args], object], *args: *Args) -> None:
        """The same for an operator's change, of which `on_tick` hears."""
        self.update(change, *args)
        lock.run(lock.outbox.extend, self.on_tick)

    def add_constraint(self, constraint: Constraint) -> None:
        self.update(self.slots.add, constraint)

    def note_demand(self) -> None:
        """A caller has held itself back, which the policy could not otherwise know."""
        self.governor.blocked += 1

    def tick(self, now: float) -> None:
        """Consult the policy if that is due, for when no call does."""
        if now >= self.governor.due:
            lock.run(self._tick_or_rest, now)

    def tick_at_next_call(self) -> None:
        self.governor.due = -inf

    def forked(self) -> None:
        """Start afresh in a child process, where whoever held a slot is gone."""
        self.slots.reset()
        self.admission.forked()
        self.tick_at_next_call()

    # Readings, which take no lock.

    @property
    def limit(self) -> int:
        return self.slots.capacity(self.clock.monotonic())

    @property
    def in_flight(self) -> int:
        return len(self.slots.running)

    @property
    def waiting(self) -> int:
        return self.slots.queue.size + len(self.admission.loans.waiting)

    @property
    def running(self) -> list[Ticket]:
        return list(self.slots.running.copy())

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        return self.slots.constraints

    @property
    def enforce(self) -> bool:
        return self.admission.dry_run is None

    @property
    def state(self) -> str:
        return self.governor.state

    @property
    def resting(self) -> bool:
        """Whether it needs no tick until the next call, which will bring one."""
        return self.governor.due == -inf

    # Under the lock.

    def _admit_if_free(self, ticket: Ticket, now: float) -> bool:
        if now >= self.governor.due:
            self._tick(now)
        return ticket.state is NEW and self.admission.admit_if_free(ticket, now)

    def _release(self, ticket: Ticket, now: float) -> None:
        if ticket.state is not RUNNING:
            return
        if (outcome := ticket.outcome) is None:
            outcome = ticket.outcome = SUCCESS
        if ticket.lender is not None:
            self.admission.end_loan(ticket, now)
            return
        ticket.state = ENDED
        held, latency = now - ticket.began, ticket.final_latency(now)
        if outcome is not IGNORE:
            self.governor.record(ticket, latency, held, outcome)
        # Before the slot is passed on, since this call's result may lower the limit.
        if now >= self.governor.due:
            self._tick(now)
        if ticket.borrower is None:
            self.admission.free(ticket, now, None if outcome is IGNORE else held)
        for observer in self.admission.observers:
            observer.ended(outcome, latency)

    def _tick(self, now: float) -> None:
        self.governor.tick(now, self.admission.demand(now))
        if self.slots.constraints:
            self.slots.drop(*(c for c in self.slots.constraints if c.expired(now)))
        self.admission.serve(now)
        lock.outbox += self.on_tick

    def _tick_or_rest(self, now: float) -> None:
        self._tick(now)
        if not (self.in_flight or self.waiting or self.governor.log.episode):
            self.tick_at_next_call()
