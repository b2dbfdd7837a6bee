"""The one queue of the calls that wait for whichever of several bulkheads can take them first."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf

from ..._types import Reason
from ..events import Observer
from ..holders import Holders
from ..limiter import Limiter
from ..obstacles import KIND_FULL, NO_SLOT, TOTAL_FULL, Obstacle
from ..queue import Line, WaitQueue
from ..queueing import Queueing
from ..refusals import Refusal
from ..semaphore import Semaphore
from ..ticket import ENDED, NEW, WAITING, Ticket
from .choice import Prospect, choose, choose_regardless, is_better, survey
from .options import BalancedTicket, Option

ALL_BUSY = Obstacle(Reason.FULL)  # stands for the several obstacles of a call's several options


class Balancer(Queueing):
    """A call pays nothing until one bulkhead admits it, and is then that bulkhead's own.

    While anyone waits here, each bulkhead calls `serve` whenever it has served its own queue.
    """

    def __init__(self, limiters: Sequence[Limiter]) -> None:
        self._limiters = limiters
        self.forked()

    def forked(self) -> None:
        self.queue = WaitQueue()
        self._borrowers: dict[BalancedTicket, None] = {}  # the waiters that have a lender
        self._shown_at: dict[Ticket, Semaphore] = {}
        self._shown: Counter[Semaphore] = Counter()
        self._short_of_slots: set[Semaphore] = set()  # as the last round of serving found

    # Arriving and leaving.

    def admit_if_free(self, ticket: Ticket, now: float) -> bool:
        """Admit the call if it need not wait. Otherwise `enqueue` must follow."""
        for limiter in self._limiters:
            limiter.tick_if_due(now)
        if ticket.state is not NEW:
            return False
        call = _balanced(ticket)
        if call.exempt:
            self._take(call, now)
        elif not (self._go_if_free(call, now) or self._borrow(call, now) == 0):
            return False
        ticket.arrived = now
        self.poll(ticket, now)
        return True

    def enqueue(self, ticket: Ticket, now: float) -> None:
        _balanced(ticket).prepare_to_wait()
        super().enqueue(ticket, now)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        if ticket.state is WAITING:
            self._leave_queue(ticket)
        if (chosen := _balanced(ticket).chosen) is not None:
            chosen.admission.withdraw(ticket, now)
        ticket.state, ticket.waiter = ENDED, None

    def cancel(self, ticket: Ticket, now: float) -> None:
        super().cancel(ticket, now)
        if (chosen := _balanced(ticket).chosen) is not None:
            chosen.admission.serve(now)

    def abandon(self, is_lost: Callable[[Ticket], bool], now: float) -> None:
        self._drop_waiters(list(filter(is_lost, self.queue)), now)
        for limiter in self._limiters:
            limiter.admission.abandon(is_lost, now)

    def _go_if_free(self, call: BalancedTicket, now: float) -> bool:
        if self.queue.size:
            return False
        prospects = survey(call.options, now)
        if (best := choose(prospects, now)) is not None:
            self._send(call, best, prospects, now)
        return best is not None

    def _borrow(self, call: BalancedTicket, now: float) -> float:
        """Run it on the slot of its caller's open call. Returns 0, or the seconds until it may."""
        soonest = inf
        if any(option.lender for option in call.options):
            for option, _, is_avoided in survey(call.options, now):
                if option.lender is None or not option.lender.can_lend or is_avoided:
                    continue
                if (obstacle := option.admission.loans.obstacle(option.trial, now)) is None:
                    if call.state is WAITING:
                        self._leave_queue(call)
                    call.send_to(option, borrows=True)
                    option.admission.accept(call, now)
                    return 0
                soonest = min(soonest, obstacle.delay)
        return soonest

    def _take(self, ticket: Ticket, now: float) -> None:
        prospects = survey((call := _balanced(ticket)).options, now)
        self._send(call, choose_regardless(prospects, now), prospects, now)

    def _send(
        self, call: BalancedTicket, best: Prospect, prospects: list[Prospect], now: float
    ) -> None:
        chosen = best.option
        for each in prospects:
            if each.is_avoided:
                each.option.record.passed_over()
            # Only its limit kept this call from it, which its policy must hear, or it never grows.
            if each.wants_slots and is_better(each.option.record, chosen.record):
                _note_blocked(each, now)
        call.send_to(chosen, borrows=False)
        chosen.record.sent(now, is_probe=best.is_avoided and chosen.record.is_down)
        chosen.admission.accept(call, now)

    # Serving the waiters.

    def serve(self, now: float, awake: Ticket | None = None) -> None:
        for call in list(self._borrowers):
            if call.state is WAITING:
                if delay := self._borrow(call, now):
                    self._set_alarm(call, delay, now, awake)
                else:
                    self._wake(call, now, awake)
        # A bulkhead that stops one waiter stops those behind, unless the cause is the waiter's.
        kept: dict[Semaphore, Obstacle] = {}
        passed_over: list[Line] = []  # parked for this round only
        self._short_of_slots = set()
        while self.queue.size and len(kept) < len(self._limiters):
            if (ticket := self.queue.first(_Holdings(self._limiters))) is None:
                break
            prospects = survey((call := _balanced(ticket)).options, now, kept)
            if (best := choose(prospects, now)) is not None:
                self._remove(call, served=True)
                self._send(call, best, prospects, now)
                self._wake(call, now, awake)
            elif not self._narrow(call, prospects):
                delay = min(each.obstacle.delay for each in prospects if each.obstacle)
                if self._set_alarm(call, delay, now, awake):
                    self._step_aside(call, prospects, now, kept, passed_over)
        for line in passed_over:
            line.wake()

    def _narrow(self, call: BalancedTicket, prospects: list[Prospect]) -> bool:
        """Move it to another line, if what holds it may not hold the rest of this one."""
        for option, obstacle, _ in prospects:
            own = obstacle.constraint if obstacle and obstacle.is_own else None
            if own is not None and (narrower := own.narrower()) is not None:
                self.queue.remove(call)
                option.trial.constraint = narrower
                call.prepare_to_wait()
                self.queue.push(call)
                return True
        return False

    def _step_aside(
        self,
        call: BalancedTicket,
        prospects: list[Prospect],
        now: float,
        kept: dict[Semaphore, Obstacle],
        passed_over: list[Line],
    ) -> None:
        """No option can take the next waiter, so park its line."""
        line, is_watched = self.queue.line_of(call), True
        for each in prospects:
            option, obstacle = each.option, each.obstacle
            assert obstacle is not None
            option.admission.note_quota(call, obstacle, now)
            if obstacle.is_own or obstacle.reason is Reason.QUOTA:
                line.front = call
            if obstacle.is_own and obstacle.constraint is not None:
                # Any line's, since a constraint keeps one callback, and may hold several lines.
                is_watched &= obstacle.constraint.watch(self.queue.wake_all)
                continue
            is_watched = False
            # One that is down may still take a waiter who has no other option.
            is_down = each.is_unwell and option.record.is_down
            if not (obstacle is KIND_FULL or is_down or option.slots in kept):
                kept[option.slots] = obstacle
                self._wait_at(each, call.priority)
        if any(each.obstacle is KIND_FULL for each in prospects):
            line = self.queue.separate_kind(call)
        if not is_watched:
            passed_over.append(line)
        line.park()

    def _wait_at(self, prospect: Prospect, priority: int) -> None:
        option = prospect.option
        if prospect.wants_slots:
            self._short_of_slots.add(option.slots)
        if prospect.obstacle is TOTAL_FULL and option.trial.total is not None:
            option.trial.total.wait(option.slots, priority, option.admission.serve)

    def _obstacle(self, ticket: Ticket, now: float) -> Obstacle | None:
        prospects = survey(_balanced(ticket).options, now)
        return ALL_BUSY if choose(prospects, now) is None else None

    def _push(self, ticket: Ticket) -> None:
        call = _balanced(ticket)
        if not self.queue.size:
            for limiter in self._limiters:
                limiter.admission.shared_queues += (self,)
        self.queue.push(call)
        if any(option.lender for option in call.options):
            self._borrowers[call] = None
        likely = [option for option in call.options if option.is_up] or call.options
        slots = min((option.slots for option in likely), key=self._shown.__getitem__)
        self._shown_at[call] = slots
        self._shown[slots] += 1

    def _remove(self, ticket: Ticket, served: bool = False) -> None:
        self.queue.remove(ticket, served)
        self._borrowers.pop(_balanced(ticket), None)
        self._shown[self._shown_at.pop(ticket)] -= 1
        if not self.queue.size:
            self._shown_at.clear()  # an empty dict keeps the memory of its busiest moment
            for admission in (limiter.admission for limiter in self._limiters):
                admission.shared_queues = tuple(q for q in admission.shared_queues if q is not self)

    # Refusing. A refusal is made, and counted, by the option that would have taken the call first.

    def _refusal(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal | None:
        call, max_wait = _balanced(ticket), ticket.max_wait
        if max_wait is not None:
            _, sure_wait = _soonest(survey(call.options, now), now)
            if max_wait == 0 or (sure_wait is not None and sure_wait.delay > max_wait):
                return self._explain(call, obstacle, now)
            if self._sheds(call, max_wait, now):
                return Refusal(Reason.SHED)
        max_waiting = max(option.admission.refusals.max_waiting for option in call.options)
        return self._make_room(self.queue, max_waiting, call, now)

    def _sheds(self, call: BalancedTicket, max_wait: float, now: float) -> bool:
        shedders = (option.admission.refusals.shedder for option in call.options)
        if (shedder := next(filter(None, shedders), None)) is None:
            return False
        working = [each.option.slots for each in survey(call.options, now) if not each.is_avoided]
        rate = sum(slots.capacity(now) / slots.mean_hold for slots in working if slots.mean_hold)
        ahead = self.queue.ahead_of(call)
        return rate > 0 and shedder.refuses(call.priority, ahead, 1 / rate, max_wait, now)

    def _explain(self, ticket: Ticket, obstacle: Obstacle, now: float) -> Refusal:
        prospects = survey(_balanced(ticket).options, now)
        (option, its_obstacle, _), sure_wait = _soonest(prospects, now)
        if sure_wait is not None:
            refusal = Refusal(sure_wait.reason, sure_wait.delay, sure_wait)
        else:
            refusal = option.admission.refusals.explain(option.trial, its_obstacle or NO_SLOT, now)
        if refusal.retry_after is None:
            return refusal
        # One that is down may be back sooner.
        probes = [each.option.record.probe_gap for each in prospects if each.option.record.is_down]
        return refusal._replace(retry_after=min([refusal.retry_after, *probes]))

    def refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        if ticket.state is WAITING:
            self._leave_queue(ticket)
        prospects = survey(_balanced(ticket).options, now)
        soonest, _ = _soonest(prospects, now)
        for each in prospects:
            if each.wants_slots and each is not soonest:
                each.option.slots.note_no_room(ticket, now)
        soonest.option.admission.refuse(ticket, refusal, now)

    # What the bulkheads and the runtime hear of it.

    def note_blocked(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        for each in survey(_balanced(ticket).options, now):
            _note_blocked(each, now)

    def demand_at(self, slots: Semaphore) -> int:
        return self.queue.size - self.queue.parked if slots in self._short_of_slots else 0

    def shown_at(self, slots: Semaphore) -> int:
        return self._shown[slots]

    def awaited_calls(self, ticket: Ticket, now: float) -> list[tuple[Option, list[Ticket]]]:
        """For each option, the calls in flight that the waiter depends on there."""
        awaited = []
        for option, obstacle, _ in survey(_balanced(ticket).options, now):
            if obstacle is None or option.record.is_warming_up:  # which also takes calls to pass
                obstacle = NO_SLOT
            awaited.append((option, option.admission.calls_behind(obstacle, option.trial)))
        return awaited

    def _observers_of(self, ticket: Ticket) -> Iterable[Observer]:
        chosen = _balanced(ticket).chosen
        return chosen.admission.observers if chosen and ticket.lender is None else ()


class _Holdings:
    """Who holds the slots of all the bulkheads together, for the queue's order."""

    def __init__(self, limiters: Sequence[Limiter]) -> None:
        self._all = [limiter.slots for limiter in limiters]

    @property
    def in_flight(self) -> int:
        return sum(slots.in_flight for slots in self._all)

    @property
    def kinds(self) -> "_Sum":
        return _Sum([(slots.kinds, slots.in_flight) for slots in self._all])

    @property
    def tenants(self) -> "_Sum":
        return _Sum([(slots.tenants, slots.in_flight) for slots in self._all])


class _Sum:
    def __init__(self, parts: list[tuple[Holders, int]]) -> None:
        self._parts = parts

    def held(self, holder: Hashable, in_flight: int) -> int:
        return sum(holders.held(holder, part) for holders, part in self._parts)


def _balanced(ticket: Ticket) -> BalancedTicket:
    assert isinstance(ticket, BalancedTicket)
    return ticket


def _note_blocked(prospect: Prospect, now: float) -> None:
    if (obstacle := prospect.obstacle) is not None and not prospect.is_unwell:
        prospect.option.admission.note_blocked(prospect.option.trial, obstacle, now)


def _soonest(prospects: list[Prospect], now: float) -> tuple[Prospect, Obstacle | None]:
    """The option that is sure to hold the call for the least time, and what is sure to hold it."""
    # Of those that are merely full, the largest should be the first to have a slot.
    largest_first = sorted(prospects, key=lambda each: -each.option.slots.size)
    waits = [
        (each, each.option.admission.refusals.longest_wait(each.option.trial, now))
        for each in largest_first
        if not each.is_avoided
    ]
    return min(waits, key=lambda pair: pair[1].delay if pair[1] else 0)
