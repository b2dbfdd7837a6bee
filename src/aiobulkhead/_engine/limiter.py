"""The life of a call: it is admitted, queued or refused, and its end may move the limit."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf
from threading import RLock
from typing import TypeVarTuple

from .. import _checks
from .._types import BulkheadFull, Outcome, Reason, Stats
from .._window import quantile
from .constraint import Constraint
from .dry_run import DryRun
from .events import Observer
from .governor import Governor, check_bounds
from .permit import ENDED, HANDED, RUNNING, WAITING, Cost, Ticket, Waiter
from .quota import by_unit
from .semaphore import ALARM_SLACK, KIND_FULL, NO_SLOT, Obstacle
from .shedding import EarlyShedder

Args = TypeVarTuple("Args")

TOP_HOLDERS = 5  # kinds, and tenants, that stats() names
MOST_QUOTAS_SHOWN = 100  # that hold calls at once, in stats() and the metrics

_SUCCESS, _IGNORE = Outcome.SUCCESS, Outcome.IGNORE


class Limiter:
    """One bulkhead's decisions. Any thread may call it, and nothing in it blocks.

    A finalizer or a signal handler can call it in the middle of another of its calls, on the same
    thread. The lock is therefore re-entrant, and such a call is put off until the first has ended.
    """

    def __init__(self, name: str, governor: Governor, max_waiting: int, shed_early: bool) -> None:
        self.name, self.clock, self._governor = name, governor.clock, governor
        self._slots, self._running = governor.slots, governor.running
        self._log, self._outbox = governor.log, governor.log.outbox
        self._max_waiting = _checks.whole("max_waiting", max_waiting, minimum=0)
        self._shedder = EarlyShedder() if _checks.flag("shed_early", shed_early) else None
        self._lock, self._busy = RLock(), False
        self._dry_run: DryRun | None = None
        self._excess: set[Ticket] | None = None  # in flight only because it was a dry run
        self._admitted = self._would_reject = 0
        self._quota_holds: dict[str, float] = {}  # by label, until when
        self._observers: tuple[Observer, ...] = ()
        self._on_tick: tuple[Callable[[], object], ...] = ()

    # A call. The two methods that every call passes spell out `_exclusively`, to save its cost.

    def try_acquire(self, ticket: Ticket, now: float) -> bool:
        """Admit the call if it need not wait. Otherwise `enqueue` decides what becomes of it."""
        with self._lock:
            if self._busy:
                return True  # a finalizer's call can neither wait nor be put off: let it past
            self._busy = True
            try:
                if now >= self._governor.due:
                    self._tick(now)
                slots = self._slots
                obstacle = slots.obstacle(ticket, now)
                if self._dry_run is not None:
                    self._admit(ticket, now, self._deserves(ticket, obstacle, self._dry_run, now))
                elif obstacle is None and not slots.queue.size:
                    self._admit(ticket, now, True)
                if admitted := ticket.state == RUNNING:
                    for observer in self._observers:
                        observer.admitted(0.0)
            finally:
                self._busy = False
        if self._outbox:
            self._flush()
        return admitted

    def release(self, ticket: Ticket, now: float) -> None:
        """End a call, as a success unless its ticket says otherwise. Twice is the same as once."""
        with self._lock:
            if self._busy:
                self._outbox.append(partial(self.release, ticket, now))
                return
            if ticket.state != RUNNING:
                return
            self._busy = True
            governor, held = self._governor, now - ticket.began
            if (latency := ticket.latency) is None:
                latency = held
            if (outcome := ticket.outcome) is None:
                outcome = ticket.outcome = _SUCCESS
            try:
                if outcome is not _IGNORE:
                    governor.record(ticket, latency, held, outcome)
                if now >= governor.due:
                    ticket.on_hold = True  # the policy has its sample, and must not count it twice
                    self._tick(now)
                self._free(ticket, now, None if outcome is _IGNORE else held)
                if self._slots.queue.size:
                    self._serve(now)
                for observer in self._observers:
                    observer.ended(outcome, latency)
            finally:
                self._busy = False
        if self._outbox:
            self._flush()

    def enqueue(self, ticket: Ticket, waiter: Waiter, now: float) -> None:
        """Leave the ticket RUNNING, WAITING, or ENDED with its `refusal`."""
        self._exclusively(self._enqueue, ticket, waiter, now)

    def poll(self, ticket: Ticket, now: float, out_of_time: bool) -> None:
        """A waiter has woken. Leave its ticket as `enqueue` does."""
        self._exclusively(self._poll, ticket, now, out_of_time)

    def cancel(self, ticket: Ticket, now: float) -> None:
        """The caller has left before its call began, and pays nothing."""
        self._exclusively(self._cancel, ticket, now)

    def abandon(self, tickets: Iterable[Ticket], now: float) -> None:
        """These calls and waiters will never run again."""
        self._exclusively(self._abandon, tickets, now)

    def refuse(self, reason: Reason, now: float) -> BulkheadFull:
        """Count a refusal that an adapter has decided."""
        self._exclusively(self._count_refusal, reason, now)
        return BulkheadFull(self.name, self.limit, reason)

    def checked_cost(self, cost: Cost) -> Mapping[str, float]:
        amounts = by_unit(cost, self._units())
        for constraint in self._slots.constraints:
            constraint.check(amounts)
        return amounts

    def charge(self, ticket: Ticket, cost: Cost) -> None:
        self.update(self._charge, ticket, by_unit(cost, self._units()))

    def tick(self, now: float) -> float:
        """Consult the policy if that is due. Returns when to tick next: inf once it is idle."""
        if now >= self._governor.due:
            self._exclusively(self._tick_or_rest, now)
        return inf if self.resting else self._governor.due

    # Changes from outside a call.

    def update(self, change: Callable[[*Args], object], *args: *Args) -> None:
        """Make a change under the lock, and then serve whoever can go."""

        def apply() -> None:
            change(*args)
            self._serve(self.clock.monotonic())

        self._exclusively(apply)

    def refresh(self) -> None:
        self.update(lambda: None)

    def add_constraint(self, constraint: Constraint) -> None:
        self.update(self._slots.add, constraint)

    def resize(self, limit: int) -> None:
        self._operate(self._governor.resize, limit)

    def pin(self, limit: int | None) -> None:
        self._operate(self._governor.pin, limit)

    def bound(self, min_limit: int, max_limit: int) -> None:
        check_bounds(min_limit, max_limit)
        self._operate(self._governor.bound, min_limit, max_limit)

    def set_enforce(self, enforce: bool) -> None:
        self._operate(self._set_enforce, enforce)

    def note_demand(self) -> None:
        """A caller has held itself back, which the policy could not otherwise know."""
        self._governor.blocked += 1

    def tick_at_next_call(self) -> None:
        self._governor.due = -inf

    def observe(self, observer: Observer) -> None:
        with self._lock:
            self._observers += (observer,)

    def unobserve(self, observer: Observer) -> None:
        with self._lock:
            self._observers = tuple(other for other in self._observers if other is not observer)

    def on_tick(self, callback: Callable[[], object]) -> None:
        """Call back, outside the lock, after each tick and each change by an operator."""
        with self._lock:
            self._on_tick += (callback,)

    def forked(self) -> None:
        """Start afresh in a child process, where whoever held a slot or the lock is gone."""
        self._lock, self._busy, self._excess = RLock(), False, None
        for ticket in self._running:
            ticket.state = ENDED
        self._running.clear()
        self._outbox.clear()
        self._slots.reset()
        self.tick_at_next_call()

    # Readings, which take no lock.

    @property
    def limit(self) -> int:
        return self._slots.capacity(self.clock.monotonic())

    @property
    def own_limit(self) -> int:
        """The policy's or the pin's, whatever the constraints allow."""
        return self._slots.size

    @property
    def bounds(self) -> tuple[int, int]:
        return self._governor.min_limit, self._governor.max_limit

    @property
    def in_flight(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return self._slots.queue.size

    @property
    def running(self) -> list[Ticket]:
        return list(self._running.copy())

    @property
    def enforce(self) -> bool:
        return self._dry_run is None

    @property
    def pinned(self) -> int | None:
        return self._governor.pinned

    @property
    def state(self) -> str:
        return self._governor.controller.state if self.pinned is None else "pinned"

    @property
    def baseline(self) -> float | None:
        return self._governor.baseline

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        return self._slots.constraints

    @property
    def resting(self) -> bool:
        """Whether it needs no tick until the next call, which will bring one."""
        return self._governor.due == -inf

    def matters(self, now: float) -> bool:
        """Whether a new bulkhead in its place would let calls past that this one would not."""
        in_use = self.in_flight or self.waiting or self.pinned is not None
        return bool(in_use or any(constraint.pending(now) for constraint in self.constraints))

    def held_by_quota(self, now: float) -> dict[str, float]:
        """The quotas that hold calls back, and for how many seconds more."""
        return {label: end - now for label, end in self._quota_holds.copy().items() if end > now}

    def stats(self) -> Stats:
        now, wall = self.clock.monotonic(), self.clock.time()
        slots, window = self._slots, self._governor.window
        latencies, refusals = window.latencies(), self._log.refusals.copy()
        stats = Stats(
            name=self.name,
            limit=self.limit,
            in_flight=self.in_flight,
            waiting=self.waiting,
            samples=len(latencies),
            p50=quantile(latencies, 0.5),
            p95=quantile(latencies, 0.95),
            p99=quantile(latencies, 0.99),
            error_rate=window.error_rate,
            admitted=self._admitted,
            rejected=sum(refusals.values()),
            rejected_by_reason=refusals,
            would_reject=self._would_reject,
            state=self.state,
            oldest_call_age=max(0.0, now - min((call.began for call in self.running), default=now)),
        )
        vars(stats).update(
            baseline=self.baseline,
            kinds=slots.kinds.top(TOP_HOLDERS),
            tenants=slots.tenants.top(TOP_HOLDERS),
            kind_limits=dict(slots.kind_limits),
            held_by_quota={label: wall + left for label, left in self.held_by_quota(now).items()},
        )
        return stats

    # The lock.

    def _exclusively(self, action: Callable[[*Args], object], *args: *Args) -> None:
        with self._lock:
            if self._busy:
                self._outbox.append(partial(self._exclusively, action, *args))
                return
            self._busy = True
            try:
                action(*args)
            finally:
                self._busy = False
        if self._outbox:
            self._flush()

    def _flush(self) -> None:
        while True:
            try:
                action = self._outbox.pop(0)
            except IndexError:
                return
            action()

    def _operate(self, change: Callable[[*Args], object], *args: *Args) -> None:
        self.update(change, *args)
        self._exclusively(self._outbox.extend, self._on_tick)

    # All that follows runs under the lock.

    def _admit(self, ticket: Ticket, now: float, deserved: bool) -> None:
        if deserved:
            self._slots.take(ticket, now)
        elif self._excess is None:
            self._excess = {ticket}
        else:
            self._excess.add(ticket)
        self._running[ticket] = None
        ticket.state, ticket.began = RUNNING, now
        ticket.concurrency = concurrency = len(self._running)
        if concurrency > self._governor.peak:
            self._governor.peak = concurrency
        self._admitted += 1

    def _free(self, ticket: Ticket, now: float, held: float | None) -> None:
        ticket.state = ENDED
        del self._running[ticket]
        if not self._running:
            self._running.clear()  # an empty dict keeps the memory of its busiest moment
        if self._excess and ticket in self._excess:
            self._excess.remove(ticket)
            return
        self._slots.give_back(ticket, now, held)
        if self._dry_run is not None:
            self._dry_run.slot_freed(now)

    def _serve(self, now: float, awake: Ticket | None = None) -> None:
        """Give the free slots to waiters. `awake` is one who needs no waking."""
        slots, queue = self._slots, self._slots.queue
        while queue.size:
            if self._dry_run is not None:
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
            self._admit(ticket, now, True)
            ticket.state = HANDED
            if ticket is not awake and waiter and not waiter.wake():
                self._withdraw(ticket, now)

    def _enqueue(self, ticket: Ticket, waiter: Waiter, now: float) -> None:
        slots = self._slots
        ticket.arrived = now
        if (obstacle := slots.obstacle(ticket, now)) is None or self._dry_run is not None:
            # Only the queue's order can say whether it goes before those who are waiting.
            self._push(ticket, waiter, now)
            if ticket.state == HANDED:
                return self._resume(ticket, now)
            self._withdraw(ticket, now)
            obstacle = slots.stalled_on
        self._note_blocked(ticket, obstacle, now)
        if not ticket.patient and (refusal := self._refusal(ticket, obstacle, now)):
            return self._dismiss(ticket, *refusal, now)
        self._push(ticket, waiter, now)
        if ticket.state == HANDED:
            self._resume(ticket, now)

    def _push(self, ticket: Ticket, waiter: Waiter, now: float) -> None:
        ticket.state, ticket.waiter, ticket.alarm = WAITING, waiter, inf
        self._slots.push(ticket)
        self._serve(now, ticket)

    def _refusal(
        self, ticket: Ticket, obstacle: Obstacle, now: float
    ) -> tuple[Reason, float | None] | None:
        """Why the call is refused rather than queued, and when to try again, if it is."""
        slots, max_wait = self._slots, ticket.max_wait
        if max_wait is not None:
            for constraint in slots.constraints_on(ticket):
                if constraint.least_wait(ticket, now) > max_wait:
                    return constraint.reason, self._retry_after(ticket, now)
            if max_wait == 0:
                return self._explain(ticket, obstacle, Reason.FULL, now)
            if self._shedder and (size := slots.capacity(now)):
                ahead, gap = slots.queue.ahead_of(ticket), slots.mean_hold / size
                if self._shedder.refuses(ticket.priority, ahead, gap, max_wait, now):
                    return Reason.SHED, None
        if slots.queue.size >= self._max_waiting:
            if (displaced := slots.queue.to_displace(ticket)) is None:
                return Reason.QUEUE_FULL, None
            waiter = displaced.waiter
            self._dismiss(displaced, Reason.QUEUE_FULL, None, now)
            if waiter:
                waiter.wake()
        return None

    def _explain(
        self, ticket: Ticket, obstacle: Obstacle, plain: Reason, now: float
    ) -> tuple[Reason, float | None]:
        """The reason to give for an obstacle: `plain` if it is only that the slots are taken."""
        constraint, delay = obstacle
        reason = self._slots.tightest(now)[1] if obstacle is NO_SLOT else constraint.reason
        if reason is Reason.QUOTA:
            return reason, self._retry_after(ticket, now) or (delay if delay < inf else None)
        timed_out = plain is Reason.TIMEOUT and reason is Reason.RESERVED
        return plain if reason is Reason.FULL or timed_out else reason, None

    def _retry_after(self, ticket: Ticket, now: float) -> float:
        waits = [(c, c.least_wait(ticket, now)) for c in self._slots.constraints_on(ticket)]
        longest = max(waits, key=lambda wait: wait[1], default=(NO_SLOT[0], 0.0))
        self._note_quota(longest, now)
        return longest[1]

    def _poll(self, ticket: Ticket, now: float, out_of_time: bool) -> None:
        if ticket.state == WAITING:
            if now >= ticket.alarm - ALARM_SLACK:
                ticket.alarm = inf
            self._serve(now, ticket)
        if ticket.state == HANDED:
            self._resume(ticket, now)
        elif ticket.state == WAITING and out_of_time:
            obstacle = self._slots.obstacle(ticket, now) or self._slots.stalled_on
            self._withdraw(ticket, now)
            self._dismiss(ticket, *self._explain(ticket, obstacle, Reason.TIMEOUT, now), now)
            self._serve(now)

    def _resume(self, ticket: Ticket, now: float) -> None:
        ticket.state, ticket.began = RUNNING, now  # waiting is never latency
        for observer in self._observers:
            observer.admitted(now - ticket.arrived)

    def _dismiss(self, ticket: Ticket, reason: Reason, after: float | None, now: float) -> None:
        self._withdraw(ticket, now)
        ticket.refusal = BulkheadFull(self.name, self._slots.capacity(now), reason, after)
        if reason is not Reason.QUOTA:
            self._slots.note_no_room(ticket, now)
        self._count_refusal(reason, now)

    def _count_refusal(self, reason: Reason, now: float) -> None:
        self._log.refused(reason, self._slots.capacity(now), now, self._governor.advice)
        for observer in self._observers:
            observer.refused(reason, True)

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        """Take out a call that never ran, whether it is queued or has been given a slot."""
        if ticket.state == WAITING:
            self._slots.remove(ticket)
        elif ticket.state in (HANDED, RUNNING):
            self._admitted -= 1
            for constraint in self._slots.constraints_on(ticket):
                constraint.cancelled(ticket, now)
            self._free(ticket, now, None)
        ticket.state, ticket.waiter = ENDED, None

    def _cancel(self, ticket: Ticket, now: float) -> None:
        self._withdraw(ticket, now)
        self._serve(now)

    def _abandon(self, tickets: Iterable[Ticket], now: float) -> None:
        for ticket in tickets:
            if ticket.state == RUNNING:
                self._free(ticket, now, None)
            self._withdraw(ticket, now)
        self._serve(now)

    def _charge(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        previous, ticket.cost = ticket.cost, {**ticket.cost, **amounts}
        if not (self._excess and ticket in self._excess):
            for constraint in self._slots.constraints_on(ticket):
                constraint.charged(ticket, previous, self.clock.monotonic())

    def _deserves(
        self, ticket: Ticket, obstacle: Obstacle | None, dry_run: DryRun, now: float
    ) -> bool:
        """Whether the call would have been admitted. If not, count it."""
        if obstacle is not None:
            self._note_blocked(ticket, obstacle, now)
        if ticket.patient or (reason := dry_run.refusal(ticket, obstacle, now)) is None:
            return True
        self._would_reject += 1
        if reason is not Reason.QUOTA:
            self._slots.note_no_room(ticket, now)
        for observer in self._observers:
            observer.refused(reason, False)
        return False

    def _note_blocked(self, ticket: Ticket, obstacle: Obstacle, now: float) -> None:
        governor = self._governor
        self._slots.note_blocked(ticket, now)
        if obstacle is KIND_FULL:
            governor.blocked_by_kind[ticket.kind] = governor.blocked_by_kind.get(ticket.kind, 0) + 1
        elif obstacle[0].reason is not Reason.QUOTA:  # for which more slots would do nothing
            governor.blocked += 1
        elif self._dry_run is None:
            self._note_quota(obstacle, now)

    def _note_quota(self, obstacle: Obstacle, now: float) -> None:
        constraint, delay = obstacle
        if constraint.reason is Reason.QUOTA and 0 < delay < inf:
            if constraint.label in self._quota_holds or len(self._quota_holds) < MOST_QUOTAS_SHOWN:
                self._quota_holds[constraint.label] = now + delay
            self._log.held_by_quota(constraint.label, delay, now)

    def _set_enforce(self, enforce: bool) -> None:
        if enforce != self.enforce:
            self._governor.overridden = True
            self._dry_run = None if enforce else DryRun(self._slots, self._max_waiting)
            excess, self._excess = self._excess or (), None
            for ticket in excess:
                self._slots.take(ticket, self.clock.monotonic())

    def _tick(self, now: float) -> None:
        slots = self._slots
        self._log.tick(now)
        # Callers whom a quota holds are no demand for slots.
        on_quota = slots.stalled_on[0].reason is Reason.QUOTA
        self._governor.tick(now, 0 if on_quota else slots.queue.size)
        if slots.constraints:
            slots.drop_expired(now)
        if self._quota_holds:
            self._quota_holds = {
                label: end for label, end in self._quota_holds.items() if end > now
            }
        self._serve(now)
        self._outbox += self._on_tick

    def _tick_or_rest(self, now: float) -> None:
        self._tick(now)
        if not (self._running or self._slots.queue.size or self._log.episode):
            self.tick_at_next_call()

    def _units(self) -> set[str]:
        return {unit for constraint in self._slots.constraints for unit in constraint.units}
