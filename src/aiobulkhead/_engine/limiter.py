"""The engine's front: a call begins and ends here, under the one lock."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf
from threading import RLock
from typing import Any, TypeVarTuple

from .._permit import Cost
from .._types import BulkheadFull, Outcome, Reason, Stats
from .admission import Admission
from .constraint import Constraint
from .events import Observer
from .governor import Governor, check_bounds
from .quota import by_unit
from .ticket import RUNNING, Ticket, Waiter

Args = TypeVarTuple("Args")

TOP_HOLDERS = 5  # kinds, and tenants, that stats() names

_SUCCESS, _IGNORE = Outcome.SUCCESS, Outcome.IGNORE


class Limiter:
    """One bulkhead's decisions. Any thread may call it, and nothing in it blocks.

    A finalizer or a signal handler can call it in the middle of another of its calls, on the same
    thread. The lock is therefore re-entrant, and such a call is put off until the first has ended.
    """

    __slots__ = (
        *("_admission", "_busy", "_governor", "_lock", "_on_tick", "_outbox", "_slots"),
        *("clock", "name", "__weakref__"),
    )

    def __init__(self, name: str, governor: Governor, max_waiting: int, shed_early: bool) -> None:
        self.name, self.clock = name, governor.clock
        self._governor, self._slots, self._outbox = governor, governor.slots, governor.log.outbox
        self._admission = Admission(name, governor, max_waiting, shed_early)
        self._lock, self._busy = RLock(), False
        self._on_tick: tuple[Callable[[], object], ...] = ()

    # A call. The two methods that every call passes spell out `_exclusively`, and take the lock
    # without `with`, which would double its cost. Ctrl-C still cannot leave it held.

    def try_acquire(self, ticket: Ticket, now: float) -> bool:
        """Admit the call if it need not wait. Otherwise `enqueue` decides what becomes of it."""
        slots = self._slots
        admission = self._admission
        try:
            self._lock.acquire()
            if self._busy:
                return True  # a finalizer's call can neither wait nor be put off: let it past
            try:
                self._busy = True
                if now >= self._governor.due:
                    self._tick(now)
                if admission.dry_run is not None:
                    admission.admit_unenforced(ticket, admission.dry_run, now)
                elif slots.obstacle(ticket, now) is None and not slots.queue.size:
                    slots.take(ticket, now, RUNNING)
                else:
                    return False
                if admission.observers:
                    for observer in admission.observers:
                        observer.admitted(0.0)
            finally:
                self._busy = False
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # Ctrl-C came while it waited for the lock
                pass
        if self._outbox:
            self._flush()
        return True

    def release(self, ticket: Ticket, now: float) -> None:
        """End a call, as a success unless its ticket says otherwise. Twice is the same as once."""
        slots = self._slots
        held = now - ticket.began
        latency = held if ticket.latency is None else ticket.latency
        try:
            self._lock.acquire()
            if self._busy:
                self._outbox.append(partial(self.release, ticket, now))
                return
            if ticket.state != RUNNING:
                return
            try:
                self._busy = True
                if (outcome := ticket.outcome) is None:
                    outcome = ticket.outcome = _SUCCESS
                if outcome is not _IGNORE:
                    self._governor.record(ticket, latency, held, outcome)
                if now >= self._governor.due:
                    ticket.on_hold = True  # the policy has its sample, and must not count it twice
                    self._tick(now)
                slots.give_back(ticket, now, None if outcome is _IGNORE else held)
                if slots.queue.size:
                    self._admission.serve(now)
                if self._admission.observers:
                    for observer in self._admission.observers:
                        observer.ended(outcome, latency)
            finally:
                self._busy = False
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass
        if self._outbox:
            self._flush()

    def enqueue(self, ticket: Ticket, waiter: Waiter, now: float) -> None:
        """Leave the ticket RUNNING, WAITING, or ENDED with its `refusal`."""
        self._exclusively(self._admission.enqueue, ticket, waiter, now)

    def poll(self, ticket: Ticket, now: float, out_of_time: bool) -> None:
        """A waiter has woken. Leave its ticket as `enqueue` does."""
        self._exclusively(self._admission.poll, ticket, now, out_of_time)

    def cancel(self, ticket: Ticket, now: float) -> None:
        """The caller has left before its call began, and pays nothing."""
        self._exclusively(self._admission.cancel, ticket, now)

    def abandon(self, tickets: Iterable[Ticket], now: float) -> None:
        """These calls and waiters will never run again."""
        self._exclusively(self._admission.abandon, tickets, now)

    def refuse(self, reason: Reason, now: float) -> BulkheadFull:
        """Count a refusal that an adapter has decided."""
        self._exclusively(self._admission.count_refusal, reason, now)
        return BulkheadFull(self.name, self.limit, reason)

    def checked_cost(self, cost: Cost) -> Mapping[str, float]:
        amounts = by_unit(cost, self._slots.units)
        for constraint in self._slots.constraints:
            constraint.check(amounts)
        return amounts

    def charge(self, ticket: Ticket, cost: Cost) -> None:
        amounts = by_unit(cost, self._slots.units)
        self.update(self._slots.charge, ticket, amounts, self.clock.monotonic())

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
            self._admission.serve(self.clock.monotonic())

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
        self._operate(self._admission.set_enforce, enforce, self.clock.monotonic())

    def note_demand(self) -> None:
        """A caller has held itself back, which the policy could not otherwise know."""
        self._governor.blocked += 1

    def shrink_when_idle(self, calls: dict[Any, Ticket]) -> None:
        """`calls` must gain an entry only while that entry's call is running."""
        self._slots.companion = calls

    def tick_at_next_call(self) -> None:
        self._governor.due = -inf

    def observe(self, observer: Observer) -> None:
        with self._lock:
            self._admission.observers += (observer,)

    def unobserve(self, observer: Observer) -> None:
        with self._lock:
            others = (other for other in self._admission.observers if other is not observer)
            self._admission.observers = tuple(others)

    def on_tick(self, callback: Callable[[], object]) -> None:
        """Call back, outside the lock, after each tick and each change by an operator."""
        with self._lock:
            self._on_tick += (callback,)

    def forked(self) -> None:
        """Start afresh in a child process, where whoever held a slot or the lock is gone."""
        self._lock, self._busy = RLock(), False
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
        return len(self._slots.running)

    @property
    def waiting(self) -> int:
        return self._slots.queue.size

    @property
    def running(self) -> list[Ticket]:
        return list(self._slots.running.copy())

    @property
    def enforce(self) -> bool:
        return self._admission.dry_run is None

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
        holds = self._admission.quota_holds.copy()
        return {label: end - now for label, end in holds.items() if end > now}

    def stats(self) -> Stats:
        now, wall = self.clock.monotonic(), self.clock.time()
        slots, window = self._slots, self._governor.window
        refusals = self._governor.log.refusals.copy()
        p50, p95, p99 = window.figures(0.5, 0.95, 0.99)
        stats = Stats(
            name=self.name,
            limit=self.limit,
            in_flight=self.in_flight,
            waiting=self.waiting,
            samples=len(window),
            p50=p50,
            p95=p95,
            p99=p99,
            error_rate=window.error_rate,
            admitted=slots.admitted,
            rejected=sum(refusals.values()),
            rejected_by_reason=refusals,
            would_reject=self._admission.would_reject,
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

    def _tick(self, now: float) -> None:
        self._governor.tick(now, self._admission.demand(now))
        if self._slots.constraints:
            self._slots.drop(*(c for c in self._slots.constraints if c.expired(now)))
        self._admission.serve(now)
        self._outbox += self._on_tick

    def _tick_or_rest(self, now: float) -> None:
        self._tick(now)
        if not (self.in_flight or self.waiting or self._governor.log.episode):
            self.tick_at_next_call()
