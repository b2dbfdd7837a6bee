"""A waiter's life, from its arrival to its admission or refusal, whatever it waits for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from math import inf

from .._types import Reason
from .events import Observer
from .obstacles import NO_SLOT, Obstacle
from .queue import WaitQueue
from .refusals import Refusal
from .ticket import HANDED, NEW, RUNNING, WAITING, Ticket

ALARM_SLACK = 1e-4  # seconds by which an alarm must move up to be worth a wake-up


class Queueing(ABC):
    """A subclass says where the slots come from: one bulkhead, or whichever of several has one.

    All of this runs under the lock.
    """

    _stalled_on = NO_SLOT  # what stopped the last waiter who was offered a slot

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
        self.note_blocked(ticket, obstacle, now)
        if (refusal := self._refusal(ticket, obstacle, now)) is not None:
            self.refuse(ticket, refusal, now)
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
            for observer in self._observers_of(ticket):
                observer.admitted(max(0.0, now - ticket.arrived))

    def expire(self, ticket: Ticket, now: float) -> None:
        """Its `max_wait` is up. Refuse it, unless its turn has just come."""
        self.poll(ticket, now)
        if ticket.state is WAITING:
            obstacle = self._obstacle(ticket, now) or self._stalled_on
            self._leave_queue(ticket)
            self.refuse(ticket, self._explain(ticket, obstacle, now), now)
            self.serve(now)

    def let_past(self, ticket: Ticket, now: float) -> None:
        """Admit a waiter whatever stands in its way. It counts, and pays its quotas."""
        if ticket.state is WAITING:
            self._leave_queue(ticket)
            self._take(ticket, now)
            self.serve(now)
        self.poll(ticket, now)

    def cancel(self, ticket: Ticket, now: float) -> None:
        """The caller has left before its call began, and pays nothing."""
        self.withdraw(ticket, now)
        self.serve(now)

    def _drop_waiters(self, tickets: Iterable[Ticket], now: float) -> None:
        """Nothing is expected to run these again. One that does run finds its ticket NEW."""
        for ticket in tickets:
            if ticket.state in (WAITING, HANDED) and (waiter := ticket.waiter) is not None:
                self.withdraw(ticket, now)
                ticket.state = NEW
                waiter.wake()

    def _wake(self, ticket: Ticket, now: float, awake: Ticket | None) -> bool:
        """Have the waiter look at its ticket. If it can never run, end its call instead."""
        if ticket is awake or ticket.waiter is None or ticket.waiter.wake():
            return True
        self.withdraw(ticket, now)
        return False

    def _set_alarm(self, ticket: Ticket, delay: float, now: float, awake: Ticket | None) -> bool:
        """Have the waiter wake when its obstacle should be gone. False if it can never run.

        So the first in a line keeps the time for those behind it, and the engine needs no timer.
        """
        if now + delay >= ticket.alarm - ALARM_SLACK:
            return True
        ticket.alarm = now + delay
        return self._wake(ticket, now, awake)

    def _join_queue(self, ticket: Ticket) -> None:
        ticket.state, ticket.alarm = WAITING, inf
        self._push(ticket)

    def _leave_queue(self, ticket: Ticket) -> None:
        self._remove(ticket)
        ticket.state = NEW

    def _make_room(
        self, queue: WaitQueue, max_waiting: int, ticket: Ticket, now: float
    ) -> Refusal | None:
        """In a full queue a newcomer takes the place of a waiter, or else is refused."""
        if queue.size >= max_waiting:
            if (displaced := queue.to_displace(ticket)) is None:
                return Refusal(Reason.QUEUE_FULL)
            waiter = displaced.waiter
            self.refuse(displaced, Refusal(Reason.QUEUE_FULL), now)
            if waiter is not None:
                waiter.wake()
        return None

    @abstractmethod
    def serve(self, now: float, awake: Ticket | None = None) -> None:
        """Admit every waiter who can go. `awake` is one who needs no waking."""

    @abstractmethod
    def abandon(self, is_lost: Callable[[Ticket], bool], now: float) -> None:
        """End the calls, and drop the waiters, that nothing is expected to run again."""

    @abstractmethod
    def withdraw(self, ticket: Ticket, now: float) -> None:
        """End a call that never ran, whether it is queued or has been given a slot."""

    @abstractmethod
    def refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        """End it with that refusal, and count it."""

    @abstractmethod
    def note_blocked(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        """Tell the policy and the constraints of a call that could not go at once."""

    @abstractmethod
    def _obstacle(self, ticket: Ticket, now: float) -> Obstacle | None:
        """What stops the call, other waiters aside."""

    @abstractmethod
    def _take(self, ticket: Ticket, now: float) -> None:
        """Hand it a slot, free or not."""

    @abstractmethod
    def _push(self, ticket: Ticket) -> None: ...

    @abstractmethod
    def _remove(self, ticket: Ticket) -> None: ...

    @abstractmethod
    def _refusal(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal | None:
        """Why a newcomer is refused, if it is."""

    @abstractmethod
    def _explain(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal:
        """What to tell a caller whose `max_wait` is up."""

    @abstractmethod
    def _observers_of(self, ticket: Ticket) -> Iterable[Observer]:
        """Who hears that the call has begun."""
