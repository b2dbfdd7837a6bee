"""Who is admitted and when: at once, after a wait, on a borrowed slot, or in a dry run."""

from collections.abc import Callable, Collection, Iterable
from math import inf
from typing import Protocol

from .._types import Reason
from .dry_run import DryRun
from .events import Observer
from .governor import Governor
from .loans import Loans
from .obstacles import KIND_FULL, NO_SLOT, TOTAL_FULL, Obstacle
from .queue import Line, WaitQueue
from .queueing import Queueing
from .quota import Quota
from .quota_constraint import local_quotas, set_quotas
from .refusals import Refusal, Refusals
from .semaphore import Semaphore
from .ticket import ENDED, HANDED, RUNNING, WAITING, State, Ticket
from .total import Total

MOST_QUOTAS_SHOWN = 100  # that hold calls at once, in stats() and the metrics

_NOT_FOR_LACK_OF_ROOM = Reason.QUOTA, Reason.PAUSED, Reason.MAX_TOTAL


class SharedQueue(Protocol):
    """Callers who wait for any one of several bulkheads."""

    queue: WaitQueue

    def serve(self, now: float) -> None: ...

    def demand_at(self, slots: Semaphore) -> int:
        """The waiters whom more of those slots would help."""

    def shown_at(self, slots: Semaphore) -> int:
        """The waiters that this bulkhead shows as its own, so that each is counted once."""


class Admission(Queueing):
    """One bulkhead's. All of this runs under the lock."""

    def __init__(self, governor: Governor, refusals: Refusals) -> None:
        self._governor, self._slots, self.refusals = governor, governor.slots, refusals
        self.loans = Loans(governor.slots)
        self.dry_run: DryRun | None = None
        self.observers: list[Observer] = []
        self.quota_holds: dict[str, float] = {}  # by label, until when
        self.would_reject = 0
        self.shared_queues: tuple[SharedQueue, ...] = ()  # those that have waiters
        self._stalled_on = NO_SLOT
        self._awaited_total: Total | None = None

    # Arriving and leaving.

    def lend_if_free(self, ticket: Ticket, now: float) -> bool:
        if is_free := self._obstacle(ticket, now) is None:
            self.loans.take(ticket, now, RUNNING)
        return is_free

    def accept(self, ticket: Ticket, now: float) -> None:
        """Hand a slot, or its lender's, to a call that a shared queue has chosen to send here."""
        if ticket.lender is not None and self.loans.open(ticket):
            self.loans.take(ticket, now, HANDED)
        elif self.dry_run is not None:
            self.admit_unenforced(ticket, self.dry_run, now, HANDED)
        else:
            self._slots.take(ticket, now, HANDED)

    def abandon(self, is_lost: Callable[[Ticket], bool], now: float) -> None:
        everyone = *self._slots.queue, *self.loans.waiting, *self._slots.running
        tickets = list(filter(is_lost, everyone))
        self._drop_waiters(tickets, now)  # first, or they would be handed the others' slots
        for ticket in tickets:
            if (borrower := ticket.borrower) is not None:
                self.end_loan(borrower, now)
            if ticket in self._slots.running:
                self.free(ticket, now, None)  # it did run, so its cost stays spent
        self.serve(now)

    def free(self, ticket: Ticket, now: float, held: float | None) -> None:
        """Pass on the slot of a call that has run. `held` is as for `Semaphore.give_back`."""
        self._slots.give_back(ticket, now, held)
        if ticket.total is not None:
            ticket.total.offer(now)
        if self._slots.queue.size or self.loans.waiting or self.shared_queues:
            self.serve(now)

    def end_loan(self, ticket: Ticket, now: float) -> None:
        """A borrower has run."""
        if ticket.state is RUNNING:
            self.loans.give_back(ticket, now)
            ticket.state = ENDED
        self.withdraw(ticket, now)
        self.serve(now)

    # Serving the waiters.

    def serve(self, now: float, awake: Ticket | None = None) -> None:
        if self.loans.waiting:
            self._serve_borrowers(now, awake)
        slots, queue = self._slots, self._slots.queue
        passed_over: list[Line] = []  # parked for this round only
        short_of_total = None
        while queue.size:
            if slots.in_flight >= slots.size and self.dry_run is None:
                self._stalled_on = NO_SLOT
                break
            if (ticket := queue.first(slots)) is None:
                break
            if (obstacle := self._obstacle(ticket, now)) is None:
                slots.remove(ticket, served=True)
                self._hand_over(ticket, now, awake)
            elif not self._step_aside(ticket, obstacle, now, awake, passed_over):
                short_of_total = ticket if obstacle is TOTAL_FULL else None
                break
        for line in passed_over:
            line.wake()
        if short_of_total is not None or self._awaited_total is not None:
            self._wait_for_total(short_of_total)
        for shared in self.shared_queues:
            shared.serve(now)

    def _serve_borrowers(self, now: float, awake: Ticket | None) -> None:
        for ticket in list(self.loans.waiting):
            if ticket.state is not WAITING:
                continue
            if (obstacle := self._obstacle(ticket, now)) is None:
                self.loans.remove(ticket)
                self._hand_over(ticket, now, awake)
            else:
                self._set_alarm(ticket, obstacle.delay, now, awake)

    def _hand_over(self, ticket: Ticket, now: float, awake: Ticket | None) -> None:
        if self.dry_run is not None:
            ticket.total = None
        # Hand the slot over before waking the waiter, or a newcomer could take it first.
        self._source(ticket).take(ticket, now, HANDED)
        self._wake(ticket, now, awake)

    def _step_aside(
        self,
        ticket: Ticket,
        obstacle: Obstacle,
        now: float,
        awake: Ticket | None,
        passed_over: list[Line],
    ) -> bool:
        """The next waiter cannot go. Returns False if those behind it cannot either."""
        slots, own = self._slots, ticket.constraint if obstacle.is_own else None
        if own is not None and (narrower := own.narrower()) is not None:
            slots.remove(ticket)
            ticket.constraint = narrower
            slots.push(ticket)
            return True
        self._stalled_on, line = obstacle, slots.queue.line_of(ticket)
        line.front = ticket if own is not None or obstacle.reason is Reason.QUOTA else None
        self.note_quota(ticket, obstacle, now)
        if not self._set_alarm(ticket, obstacle.delay, now, awake):
            return True
        if obstacle is KIND_FULL:
            passed_over.append(line := slots.queue.separate_kind(ticket))
        elif own is None:
            return False
        elif not own.watch(line.wake):
            passed_over.append(line)
        line.park()
        return True

    def _wait_for_total(self, ticket: Ticket | None) -> None:
        """Wait for a share on behalf of this waiter, or of none."""
        total = None if ticket is None else ticket.total
        if self._awaited_total is not None and self._awaited_total is not total:
            self._awaited_total.stop_waiting(self._slots)
        self._awaited_total = total
        if ticket is not None and total is not None:
            total.wait(self._slots, ticket.priority, self.serve)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        had_slot = ticket.state in (HANDED, RUNNING)
        if ticket.state is WAITING:
            self._leave_queue(ticket)
        elif had_slot:
            self._source(ticket).undo(ticket, now)
        ticket.state, ticket.waiter = ENDED, None
        if ticket.lender is not None and ticket.lender.borrower is ticket:
            if (lender := self.loans.close(ticket)) is not None:
                self.free(lender, now, None)
        elif had_slot and ticket.total is not None:
            ticket.total.offer(now)

    def _source(self, ticket: Ticket) -> Loans | Semaphore:
        return self._slots if ticket.lender is None else self.loans

    def _take(self, ticket: Ticket, now: float) -> None:
        self._source(ticket).take(ticket, now, HANDED)

    def _push(self, ticket: Ticket) -> None:
        self._source(ticket).push(ticket)

    def _remove(self, ticket: Ticket) -> None:
        self._source(ticket).remove(ticket)

    def _observers_of(self, ticket: Ticket) -> Iterable[Observer]:
        return self.observers if ticket.lender is None else ()

    def _obstacle(self, ticket: Ticket, now: float) -> Obstacle | None:
        return self._source(ticket).obstacle(ticket, now) if self.dry_run is None else None

    # Refusing.

    def _refusal(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal | None:
        if ticket.patient:
            return None
        refusal = self.refusals.at_arrival(ticket, obstacle, now)
        if refusal is not None or ticket.lender is not None:
            return refusal
        return self._make_room(self._slots.queue, self.refusals.max_waiting, ticket, now)

    def _explain(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal:
        return self.refusals.explain(ticket, obstacle, now)

    def refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        slots, governor, reason = self._slots, self._governor, refusal.reason
        if refusal.quota is not None:
            self.note_quota(ticket, refusal.quota, now)
        if ticket.lender is None and reason not in _NOT_FOR_LACK_OF_ROOM:
            slots.note_no_room(ticket, now)
        self.withdraw(ticket, now)
        ticket.refusal = self.refusals.error(refusal, now)
        governor.log.refused(reason, slots.capacity(now), now, governor.advice)
        for observer in self.observers:
            observer.refused(reason, True)

    # A dry run.

    def set_enforce(self, enforce: bool, now: float) -> None:
        if enforce == (self.dry_run is None):
            return
        self._governor.overridden = True
        if self.dry_run is None:
            self.dry_run = DryRun(self._slots, self.refusals.max_waiting)
            self._slots.add(self.dry_run)
            self._slots.queue.wake_all()
            for shared in self.shared_queues:
                shared.queue.wake_all()
        else:
            self._slots.drop(self.dry_run)
            self._slots.count_everyone(now)
            self.dry_run = None

    def admit_unenforced(self, ticket: Ticket, dry_run: DryRun, now: float, state: State) -> None:
        ticket.total = None  # which a dry run neither counts against nor models
        if (obstacle := self._slots.obstacle(ticket, now)) is not None:
            self.note_blocked(ticket, obstacle, now)
        reason = None if ticket.patient else dry_run.refusal(ticket, obstacle, now)
        if reason is not None:
            self.would_reject += 1
            if reason not in _NOT_FOR_LACK_OF_ROOM:
                self._slots.note_no_room(ticket, now)
            for observer in self.observers:
                observer.refused(reason, False)
        self._slots.take(ticket, now, state, counts=reason is None)

    # What the policy, the operator and the runtime hear of it.

    def demand(self, now: float) -> int:
        """The waiters whom more slots would help. Also forgets the holds that have ended."""
        if self.quota_holds:
            self.quota_holds = {label: end for label, end in self.quota_holds.items() if end > now}
        queue = self._slots.queue
        own = queue.size - queue.parked if queue.size and self._stalled_on.wants_slots else 0
        return own + sum(shared.demand_at(self._slots) for shared in self.shared_queues)

    def awaited_calls(self, ticket: Ticket, now: float) -> list[Ticket]:
        """The calls in flight that a waiter depends on: none, if time alone will let it go."""
        if ticket.state is not WAITING:
            return []
        return self.calls_behind(self._obstacle(ticket, now) or self._stalled_on, ticket)

    def calls_behind(self, obstacle: Obstacle, ticket: Ticket) -> list[Ticket]:
        """The calls in flight of which one must end for the obstacle to go."""
        if obstacle.delay < inf:
            return []
        if obstacle is TOTAL_FULL and ticket.total is not None:
            return list(ticket.total.running)
        return list(self._slots.running)

    def replace_quotas(self, quotas: Collection[Quota], now: float) -> None:
        for old in local_quotas(self._slots):
            if old.quota not in quotas:
                self.quota_holds.pop(old.label, None)
        set_quotas(self._slots, quotas, now)

    def forked(self) -> None:
        self.loans, self._awaited_total, self.shared_queues = Loans(self._slots), None, ()

    def note_blocked(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        governor = self._governor
        self._slots.note_blocked(ticket, now)
        if obstacle is KIND_FULL:
            governor.blocked_by_kind[ticket.kind] = governor.blocked_by_kind.get(ticket.kind, 0) + 1
        elif obstacle.wants_slots:
            governor.blocked += 1
        elif self.dry_run is None:
            self.note_quota(ticket, obstacle, now)

    def note_quota(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        reason, delay, quota, _ = obstacle
        if quota is not None and reason is Reason.QUOTA and 0 < delay < inf:
            if obstacle.is_own:  # its delay may run only to the next probe of a long hold
                delay = max(delay, quota.least_wait(ticket, now))
            if quota.label in self.quota_holds or len(self.quota_holds) < MOST_QUOTAS_SHOWN:
                self.quota_holds[quota.label] = now + delay
            self._governor.log.held_by_quota(quota.label, delay, now)
