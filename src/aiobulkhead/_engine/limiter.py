"""The engine's front: it joins one bulkhead's governor, slots and admission."""

from collections.abc import Callable, Mapping
from functools import partial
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
from .ticket import ENDED, NEW, RUNNING, Ticket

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

    # A call. The runtime passes these to `lock.run`, as it does those of `admission`.

    def admit_if_free(self, ticket: Ticket, now: float) -> bool:
        """Admit the call if it need not wait. Otherwise `admission.enqueue` must follow."""
        if now >= self.governor.due:
            self._tick(now)
        slots, admission = self.slots, self.admission
        if ticket.state is not NEW:
            return False
        if ticket.lender is not None and admission.loans.open(ticket):
            return admission.lend_if_free(ticket, now)
        if admission.dry_run is not None:
            admission.admit_unenforced(ticket, admission.dry_run, now, RUNNING)
        elif not slots.queue.size and slots.obstacle(ticket, now) is None:
            slots.take(ticket, now, RUNNING)
        else:
            return False
        if admission.observers:
            for observer in admission.observers:
                observer.admitted(0.0)
        return True

    def release(self, ticket: Ticket, now: float) -> None:
        """End a call, as a success unless its ticket says otherwise. Twice is the same as once."""
        if ticket.state is not RUNNING:
            return
        governor, admission = self.governor, self.admission
        if (outcome := ticket.outcome) is None:
            outcome = ticket.outcome = SUCCESS
        if ticket.lender is not None:
            admission.end_loan(ticket, now)
            return
        ticket.state = ENDED
        held, latency = now - ticket.began, ticket.final_latency(now)
        if outcome is not IGNORE:
            governor.record(ticket, latency, held, outcome)
        # Before the slot is passed on, since this call's result may lower the limit.
        if now >= governor.due:
            self._tick(now)
        if ticket.borrower is None:
            admission.free(ticket, now, None if outcome is IGNORE else held)
        if admission.observers:
            for observer in admission.observers:
                observer.ended(outcome, latency)

    def tick_if_due(self, now: float) -> None:
        if now >= self.governor.due:
            self._tick(now)

    # The rest take the lock themselves.

    def abandon(self, is_lost: Callable[[Ticket], bool]) -> None:
        """End the calls, and drop the waiters, that nothing is expected to run again."""
        lock.run(self.admission.abandon, is_lost, self.clock.monotonic())

    def checked_cost(self, cost: Cost) -> Mapping[str, float]:
        amounts = by_unit(cost, self.slots.units)
        for constraint in self.slots.constraints:
            constraint.check(amounts)
        return amounts

    def charge(self, ticket: Ticket, cost: Cost) -> None:
        amounts = by_unit(cost, self.slots.units)
        self.update(self.slots.charge, ticket, amounts, self.clock.monotonic())

    def update(self, change: Callable[[*Args], object], *args: *Args) -> None:
        """Make a change under the lock, and then serve whoever can go."""
        lock.run(self._change, partial(change, *args), self.clock.monotonic())

    def operate(self, change: Callable[[*Args], object], *args: *Args) -> None:
        """The same for an operator's change, of which `on_tick` hears."""
        self.update(change, *args)
        self.update(lock.outbox.extend, self.on_tick)

    def add_constraint(self, constraint: Constraint) -> None:
        self.update(self.slots.add, constraint)

    def note_demand(self) -> None:
        """A caller has held itself back, which the policy could not otherwise know."""
        self.governor.blocked += 1

    def tick(self, now: float) -> None:
        """Consult the policy if that is due, for when no call does."""
        if now >= self.governor.due:
            lock.run(Limiter._tick_or_rest, self, now)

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
        """A caller who waits for any of several bulkheads counts at only one of them."""
        shared = sum(each.shown_at(self.slots) for each in self.admission.shared_queues)
        return self.slots.queue.size + len(self.admission.loans.waiting) + shared

    @property
    def wanted_by(self) -> int:
        """The same, but such a caller counts at each."""
        shared = sum(each.queue.size for each in self.admission.shared_queues)
        return self.slots.queue.size + len(self.admission.loans.waiting) + shared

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

    def _change(self, change: Callable[[], object], now: float) -> None:
        change()
        self.admission.serve(self.clock.monotonic())  # not `now`, which the change may have passed

    def _tick(self, now: float) -> None:
        # `now` was read before the lock was taken, and other threads' calls may have begun since.
        self.governor.tick(self.clock.monotonic(), self.admission.demand(now))
        if self.slots.constraints:
            self.slots.drop(*(c for c in self.slots.constraints if c.expired(now)))
        self.admission.serve(now)
        lock.outbox += self.on_tick

    def _tick_or_rest(self, now: float) -> None:
        self._tick(now)
        if not (self.in_flight or self.wanted_by or self.governor.log.episode):
            self.tick_at_next_call()
