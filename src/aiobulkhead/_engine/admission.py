"""Who is admitted and when: at once, after a wait, on a borrowed slot, or in a dry run."""

from collections.abc import Callable
from math import inf

from .._types import Reason
from .dry_run import DryRun
from .events import Observer
from .governor import Governor
from .loans import Loans
from .obstacles import KIND_FULL, NO_SLOT, TOTAL_FULL, Obstacle
from .queue import Line
from .refusals import Refusal, Refusals
from .semaphore import Semaphore
from .ticket import ENDED, HANDED, NEW, RUNNING, WAITING, Ticket
from .total import Total

ALARM_SLACK = 1e-4  # seconds by which an alarm must move up to be worth a wake-up
MOST_QUOTAS_SHOWN = 100  # that hold calls at once, in stats() and the metrics

_NOT_FOR_LACK_OF_ROOM = Reason.QUOTA, Reason.PAUSED, Reason.MAX_TOTAL


class Admission:
    """All of this runs under the lock."""

    def __init__(self, governor: Governor, refusals: Refusals) -> None:
        self._governor, self._slots, self._refusals = governor, governor.slots, refusals
        self.loans = Loans(governor.slots)
        self.dry_run: DryRun | None = None
        self.observers: list[Observer] = []
        self.quota_holds: dict[str, float] = {}  # by label, until when
        self.would_reject = 0
        self._stalled_on = NO_SLOT  # what stopped the last waiter who was offered a slot
        self._awaited_total: Total | None = None

    # Arriving and leaving.

    def lend_if_free(self, ticket: Ticket, now: float) -> bool:
        if is_free := self._obstacle(ticket, now) is None:
            self.loans.take(ticket, now, RUNNING)
        return is_free

    def enqueue(self, ticket: Ticket, now: float) -> None:
        """Leave the ticket RUNNING, WAITING, or ENDED with its `refusal`."""
        ticket.arrived = now
        if (obstacle := self._obstacle(ticket, now)) is None:
            # Only the queue's order can say whether it goes before those who are waiting.
            self._join_queue(ticket)
            self.poll(ticket, now)
            if ticket.state is not WAITING:
                return
            self._leave_queue(ticket)
            obstacle = self._stalled_on
        self._note_blocked(ticket, obstacle, now)
        if (refusal := self._refusal(ticket, obstacle, now)) is not None:
            self._refuse(ticket, refusal, now)
            self.serve(now)
            return
        self._join_queue(ticket)
        if obstacle is NO_SLOT and ticket.lender is None:
            self._stalled_on = NO_SLOT  # nobody can go until a slot is freed
        else:
            self.poll(ticket, now)

    def poll(self, ticket: Ticket, now: float) -> None:
        """The waiter is awake. Start its call if its turn has come."""
        if ticket.state is WAITING:
            if now >= ticket.alarm - ALARM_SLACK:
                ticket.alarm = inf
            if ticket.lane is not None:
                ticket.lane.line.wake()
            self.serve(now, ticket)
        if ticket.state is HANDED:
            ticket.state, ticket.waiter, ticket.began = RUNNING, None, now  # waiting is not latency
            if self.observers and ticket.lender is None:
                for observer in self.observers:
                    observer.admitted(max(0.0, now - ticket.arrived))

    def expire(self, ticket: Ticket, now: float) -> None:
        """Its `max_wait` is up. Refuse it, unless its turn has just come."""
        self.poll(ticket, now)
        if ticket.state is WAITING:
            obstacle = self._obstacle(ticket, now) or self._stalled_on
            self._leave_queue(ticket)
            self._refuse(ticket, self._refusals.explain(ticket, obstacle, now), now)
            self.serve(now)

    def let_past(self, ticket: Ticket, now: float) -> None:
        """Admit a waiter whatever stands in its way. It counts, and pays its quotas."""
        if ticket.state is WAITING:
            self._leave_queue(ticket)
            self._source(ticket).take(ticket, now, HANDED)
            self.serve(now)
        self.poll(ticket, now)

    def cancel(self, ticket: Ticket, now: float) -> None:
        """The caller has left before its call began, and pays nothing."""
        self._withdraw(ticket, now)
        self.serve(now)

    def abandon(self, is_lost: Callable[[Ticket], bool], now: float) -> None:
        """Nothing is expected to run these again. If a waiter does run, it finds its ticket NEW."""
        everyone = *self._slots.queue, *self.loans.waiting, *self._slots.running
        tickets = list(filter(is_lost, everyone))
        for ticket in tickets:  # the waiters first, or they would be handed the others' slots
            if ticket.state in (WAITING, HANDED) and (waiter := ticket.waiter) is not None:
                self._withdraw(ticket, now)
                ticket.state = NEW
                waiter.wake()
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
        if self._slots.queue.size or self.loans.waiting:
            self.serve(now)

    def end_loan(self, ticket: Ticket, now: float) -> None:
        """A borrower has run."""
        if ticket.state is RUNNING:
            self.loans.give_back(ticket, now)
            ticket.state = ENDED
        self._withdraw(ticket, now)
        self.serve(now)

    # Serving the waiters.

    def serve(self, now: float, awake: Ticket | None = None) -> None:
        """Admit every waiter who can go. `awake` is one who needs no waking."""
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

    def _serve_borrowers(self, now: float, awake: Ticket | None) -> None:
        for ticket in list(self.loans.waiting):
            if ticket.state is not WAITING:
                continue
            if (obstacle := self._obstacle(ticket, now)) is None:
                self.loans.remove(ticket)
                self._hand_over(ticket, now, awake)
            else:
                self._set_alarm(ticket, obstacle, now, awake)

    def _hand_over(self, ticket: Ticket, now: float, awake: Ticket | None) -> None:
        if self.dry_run is not None:
            ticket.total = None
        # Hand the slot over before waking the waiter, or a newcomer could take it first.
        self._source(ticket).take(ticket, now, HANDED)
        if ticket is not awake and ticket.waiter is not None and not ticket.waiter.wake():
            self._withdraw(ticket, now)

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
        self._note_quota(obstacle, now)
        if not self._set_alarm(ticket, obstacle, now, awake):
            return True
        if obstacle is KIND_FULL:
            passed_over.append(line := slots.queue.separate_kind(ticket))
        elif own is None:
            return False
        elif not own.watch(line.wake):
            passed_over.append(line)
        line.park()
        return True

    def _set_alarm(
        self, ticket: Ticket, obstacle: Obstacle, now: float, awake: Ticket | None
    ) -> bool:
        """Have the waiter wake when the obstacle should be gone. False if it can never run.

        So the first in a line keeps the time for those behind it, and the engine needs no timer.
        """
        if now + obstacle.delay < ticket.alarm - ALARM_SLACK:
            ticket.alarm = now + obstacle.delay
            if ticket is not awake and ticket.waiter is not None and not ticket.waiter.wake():
                self._withdraw(ticket, now)
                return False
        return True

    def _wait_for_total(self, ticket: Ticket | None) -> None:
        """Wait for a share on behalf of this waiter, or of none."""
        total = None if ticket is None else ticket.total
        if self._awaited_total is not None and self._awaited_total is not total:
            self._awaited_total.stop_waiting(self._slots)
        self._awaited_total = total
        if ticket is not None and total is not None:
            total.wait(self._slots, ticket.priority, self.serve)

    def _join_queue(self, ticket: Ticket) -> None:
        ticket.state, ticket.alarm = WAITING, inf
        self._source(ticket).push(ticket)

    def _leave_queue(self, ticket: Ticket) -> None:
        self._source(ticket).remove(ticket)
        ticket.state = NEW

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        """End a call that never ran, whether it is queued or has been given a slot."""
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

    def _obstacle(self, ticket: Ticket, now: float) -> Obstacle | None:
        return self._source(ticket).obstacle(ticket, now) if self.dry_run is None else None

    # Refusing.

    def _refusal(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal | None:
        """Why a newcomer is refused, if it is. It may take the place of a waiter instead."""
        if ticket.patient:
            return None
        if (refusal := self._refusals.at_arrival(ticket, obstacle, now)) is not None:
            return refusal
        queue = self._slots.queue
        if queue.size >= self._refusals.max_waiting and ticket.lender is None:
            if (displaced := queue.to_displace(ticket)) is None:
                return Refusal(Reason.QUEUE_FULL)
            waiter = displaced.waiter
            self._refuse(displaced, Refusal(Reason.QUEUE_FULL), now)
            if waiter is not None:
                waiter.wake()
        return None

    def _refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        slots, governor, reason = self._slots, self._governor, refusal.reason
        if refusal.quota is not None:
            self._note_quota(refusal.quota, now)
        if ticket.lender is None and reason not in _NOT_FOR_LACK_OF_ROOM:
            slots.note_no_room(ticket, now)
        self._withdraw(ticket, now)
        ticket.refusal = self._refusals.error(refusal, now)
        governor.log.refused(reason, slots.capacity(now), now, governor.advice)
        for observer in self.observers:
            observer.refused(reason, True)

    # A dry run.

    def set_enforce(self, enforce: bool, now: float) -> None:
        if enforce == (self.dry_run is None):
            return
        self._governor.overridden = True
        if self.dry_run is None:
            self.dry_run = DryRun(self._slots, self._refusals.max_waiting)
            self._slots.add(self.dry_run)
            self._slots.queue.wake_all()
        else:
            self._slots.drop(self.dry_run)
            self._slots.count_everyone(now)
            self.dry_run = None

    def admit_unenforced(self, ticket: Ticket, dry_run: DryRun, now: float) -> None:
        ticket.total = None  # which a dry run neither counts against nor models
        if (obstacle := self._slots.obstacle(ticket, now)) is not None:
            self._note_blocked(ticket, obstacle, now)
        reason = None if ticket.patient else dry_run.refusal(ticket, obstacle, now)
        if reason is not None:
            self.would_reject += 1
            if reason not in _NOT_FOR_LACK_OF_ROOM:
                self._slots.note_no_room(ticket, now)
            for observer in self.observers:
                observer.refused(reason, False)
        self._slots.take(ticket, now, RUNNING, counts=reason is None)

    # What the policy, the operator and the runtime hear of it.

    def demand(self, now: float) -> int:
        """The waiters whom more slots would help. Also forgets the holds that have ended."""
        if self.quota_holds:
            self.quota_holds = {label: end for label, end in self.quota_holds.items() if end > now}
        queue = self._slots.queue
        return queue.size - queue.parked if queue.size and self._stalled_on.wants_slots else 0

    def awaited_calls(self, ticket: Ticket, now: float) -> list[Ticket]:
        """The calls in flight that a waiter depends on: none, if time alone will let it go."""
        obstacle = self._obstacle(ticket, now) or self._stalled_on
        if ticket.state is not WAITING or obstacle.delay < inf:
            return []
        if obstacle is TOTAL_FULL and ticket.total is not None:
            return list(ticket.total.running)
        return list(self._slots.running)

    def forked(self) -> None:
        self.loans, self._awaited_total = Loans(self._slots), None

    def _note_blocked(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        governor = self._governor
        self._slots.note_blocked(ticket, now)
        if obstacle is KIND_FULL:
            governor.blocked_by_kind[ticket.kind] = governor.blocked_by_kind.get(ticket.kind, 0) + 1
        elif obstacle.wants_slots:
            governor.blocked += 1
        elif self.dry_run is None:
            self._note_quota(obstacle, now)

    def _note_quota(self, obstacle: Obstacle, now: float) -> None:
        reason, delay, quota, _ = obstacle
        if quota is not None and reason is Reason.QUOTA and 0 < delay < inf:
            if quota.label in self.quota_holds or len(self.quota_holds) < MOST_QUOTAS_SHOWN:
                self.quota_holds[quota.label] = now + delay
            self._governor.log.held_by_quota(quota.label, delay, now)
