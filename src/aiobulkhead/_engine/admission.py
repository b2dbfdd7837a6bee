"""What becomes of a call that cannot go at once: it waits, is refused, or passes in a dry run."""

from collections.abc import Iterable
from math import inf

from .. import _checks
from .._types import BulkheadFull, Reason
from .dry_run import DryRun
from .events import Observer
from .governor import Governor
from .semaphore import ALARM_SLACK, KIND_FULL, NO_SLOT, Obstacle
from .shedding import EarlyShedder
from .ticket import ENDED, HANDED, RUNNING, WAITING, Ticket, Waiter

MOST_QUOTAS_SHOWN = 100  # that hold calls at once, in stats() and the metrics

Refusal = tuple[Reason, float | None]  # and the seconds before a retry, if they are known


class Admission:
    """The limiter calls all of this under its lock."""

    __slots__ = (
        *("_governor", "_max_waiting", "_name", "_shedder", "_slots"),
        *("dry_run", "observers", "quota_holds", "would_reject"),
    )

    def __init__(self, name: str, governor: Governor, max_waiting: int, shed_early: bool) -> None:
        self._name, self._governor, self._slots = name, governor, governor.slots
        self._max_waiting = _checks.whole("max_waiting", max_waiting, minimum=0)
        self._shedder = EarlyShedder() if _checks.flag("shed_early", shed_early) else None
        self.dry_run: DryRun | None = None
        self.observers: tuple[Observer, ...] = ()
        self.quota_holds: dict[str, float] = {}  # by label, until when
        self.would_reject = 0

    # Waiting.

    def enqueue(self, ticket: Ticket, waiter: Waiter, now: float) -> None:
        ticket.arrived = now
        if (obstacle := self._slots.obstacle(ticket, now)) is None or self.dry_run is not None:
            # Only the queue's order can say whether it goes before those who are waiting.
            if self._push(ticket, waiter, now):
                return
            self._withdraw(ticket, now)
            obstacle = self._slots.stalled_on
        self._note_blocked(ticket, obstacle, now)
        if not ticket.patient and (refusal := self._refusal(ticket, obstacle, now)):
            self._dismiss(ticket, refusal, now)
        else:
            self._push(ticket, waiter, now)

    def poll(self, ticket: Ticket, now: float, out_of_time: bool) -> None:
        if ticket.state == WAITING:
            if now >= ticket.alarm - ALARM_SLACK:
                ticket.alarm = inf
            self.serve(now, ticket)
        if not self._resume(ticket, now) and ticket.state == WAITING and out_of_time:
            obstacle = self._slots.obstacle(ticket, now) or self._slots.stalled_on
            self._withdraw(ticket, now)
            self._dismiss(ticket, self._explain(ticket, obstacle, now), now)
            self.serve(now)

    def cancel(self, ticket: Ticket, now: float) -> None:
        self._withdraw(ticket, now)
        self.serve(now)

    def abandon(self, tickets: Iterable[Ticket], now: float) -> None:
        for ticket in tickets:
            if ticket.state == RUNNING:  # it did run, so its cost stays spent
                self._slots.give_back(ticket, now, None)
            self._withdraw(ticket, now)
        self.serve(now)

    def serve(self, now: float, awake: Ticket | None = None) -> None:
        """Give the free slots to waiters. `awake` is one who needs no waking."""
        slots, queue = self._slots, self._slots.queue
        while queue.size:
            if self.dry_run is not None:
                ticket, alive = next(queue.heads(slots)), True
            elif slots.in_flight >= slots.size:
                slots.stalled_on = NO_SLOT
                return
            elif turn := slots.next_waiter(now, awake):
                ticket, alive = turn
            else:
                self._note_quota(slots.stalled_on, now)
                return
            slots.remove(ticket, served=True)
            waiter, ticket.waiter = ticket.waiter, None
            if not alive:
                ticket.state = ENDED
                continue
            # Hand the slot over before waking the waiter, or a newcomer could take it first.
            slots.take(ticket, now, HANDED)
            if ticket is not awake and waiter and not waiter.wake():
                self._withdraw(ticket, now)

    def _push(self, ticket: Ticket, waiter: Waiter, now: float) -> bool:
        """Queue the call, and say whether its turn came at once."""
        ticket.state, ticket.waiter, ticket.alarm = WAITING, waiter, inf
        self._slots.push(ticket)
        self.serve(now, ticket)
        return self._resume(ticket, now)

    def _resume(self, ticket: Ticket, now: float) -> bool:
        if ticket.state != HANDED:
            return False
        ticket.state, ticket.began = RUNNING, now  # waiting is never latency
        for observer in self.observers:
            observer.admitted(max(0.0, now - ticket.arrived))
        return True

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        """Take out a call that never ran, whether it is queued or has been given a slot."""
        if ticket.state == WAITING:
            self._slots.remove(ticket)
        elif ticket.state in (HANDED, RUNNING):
            self._slots.undo(ticket, now)
        ticket.state, ticket.waiter = ENDED, None

    # Refusing.

    def count_refusal(self, reason: Reason, now: float) -> None:
        self._governor.log.refused(reason, self._slots.capacity(now), now, self._governor.advice)
        for observer in self.observers:
            observer.refused(reason, True)

    def _refusal(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal | None:
        """Why a newcomer is refused rather than queued, if it is."""
        slots, max_wait = self._slots, ticket.max_wait
        if max_wait is not None:
            constraint, wait = self._longest_wait(ticket, now)
            if wait > max_wait:
                self._note_quota((constraint, wait), now)
                return constraint.reason, wait
            if max_wait == 0:
                return self._explain(ticket, obstacle, now)
            if self._shedder and (size := slots.capacity(now)):
                ahead, gap = slots.queue.ahead_of(ticket), slots.mean_hold / size
                if self._shedder.refuses(ticket.priority, ahead, gap, max_wait, now):
                    return Reason.SHED, None
        if slots.queue.size >= self._max_waiting:
            if (displaced := slots.queue.to_displace(ticket)) is None:
                return Reason.QUEUE_FULL, None
            waiter = displaced.waiter
            self._dismiss(displaced, (Reason.QUEUE_FULL, None), now)
            if waiter:
                waiter.wake()
        return None

    def _explain(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal:
        """What to tell a caller whose `max_wait` is up."""
        constraint, delay = obstacle
        reason = self._slots.tightest(now)[1] if obstacle is NO_SLOT else constraint.reason
        if reason is Reason.QUOTA:
            return reason, self._longest_wait(ticket, now)[1] or (delay if delay < inf else None)
        timed_out = ticket.max_wait and reason in (Reason.FULL, Reason.RESERVED)
        return Reason.TIMEOUT if timed_out else reason, None

    def _longest_wait(self, ticket: Ticket, now: float) -> Obstacle:
        longest = NO_SLOT[0], 0.0
        for constraint in self._slots.constraints_on(ticket):
            if (wait := constraint.least_wait(ticket, now)) > longest[1]:
                longest = constraint, wait
        return longest

    def _dismiss(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        self._withdraw(ticket, now)
        ticket.refusal = BulkheadFull(self._name, self._slots.capacity(now), *refusal)
        if refusal[0] is not Reason.QUOTA:
            self._slots.note_no_room(ticket, now)
        self.count_refusal(refusal[0], now)

    # A dry run.

    def set_enforce(self, enforce: bool, now: float) -> None:
        if enforce == (self.dry_run is None):
            return
        self._governor.overridden = True
        if self.dry_run is None:
            self.dry_run = DryRun(self._slots, self._max_waiting)
            self._slots.add(self.dry_run)
        else:
            self._slots.drop(self.dry_run)
            self._slots.count_everyone(now)
            self.dry_run = None

    def admit_unenforced(self, ticket: Ticket, dry_run: DryRun, now: float) -> None:
        if (obstacle := self._slots.obstacle(ticket, now)) is not None:
            self._note_blocked(ticket, obstacle, now)
        reason = None if ticket.patient else dry_run.refusal(ticket, obstacle, now)
        if reason is not None:
            self.would_reject += 1
            if reason is not Reason.QUOTA:
                self._slots.note_no_room(ticket, now)
            for observer in self.observers:
                observer.refused(reason, False)
        self._slots.take(ticket, now, RUNNING, counts=reason is None)

    # What the policy and the operator hear of it.

    def demand(self, now: float) -> int:
        """The waiters whom more slots would help. Also forgets the holds that have ended."""
        if self.quota_holds:
            self.quota_holds = {label: end for label, end in self.quota_holds.items() if end > now}
        return 0 if self._slots.stalled_on[0].reason is Reason.QUOTA else self._slots.queue.size

    def _note_blocked(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        governor = self._governor
        self._slots.note_blocked(ticket, now)
        if obstacle is KIND_FULL:
            governor.blocked_by_kind[ticket.kind] = governor.blocked_by_kind.get(ticket.kind, 0) + 1
        elif obstacle[0].reason is not Reason.QUOTA:
            governor.blocked += 1
        elif self.dry_run is None:
            self._note_quota(obstacle, now)

    def _note_quota(self, obstacle: Obstacle, now: float) -> None:
        constraint, delay = obstacle
        if constraint.reason is Reason.QUOTA and 0 < delay < inf:
            if constraint.label in self.quota_holds or len(self.quota_holds) < MOST_QUOTAS_SHOWN:
                self.quota_holds[constraint.label] = now + delay
            self._governor.log.held_by_quota(constraint.label, delay, now)
