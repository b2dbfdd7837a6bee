"""One limiter, driven from tasks and threads: this reads the clock, and does the waiting."""

import threading
import time
from collections.abc import Hashable
from math import inf
from typing import NoReturn

from .. import _checks
from .._engine.governor import Governor
from .._engine.limiter import Limiter
from .._engine.lock import lock
from .._engine.ticket import FREE, HANDED, NEW, RUNNING, WAITING, Ticket
from .._journal import Journal
from .._outcomes.classifier import Classifier, Classify, ExceptionTypes
from .._outcomes.defaults import is_unreachable
from .._permit import Cost
from .._policies.protocol import Policy
from .._types import Outcome, Priority
from .._warnings import Warnings
from .blocks import Blocks
from .fork import after_fork
from .loops import PATROL, EventLoop, current_loop, reclaim, require_loop
from .waiters import ThreadWaiter, current_owner

SHORTEST_SLEEP = 1e-6  # seconds; less might not move the clock at all


class Runtime:
    def __init__(
        self, limiter: Limiter, journal: Journal, classifier: Classifier, shed_early: bool
    ) -> None:
        self.limiter, self.journal, self._classifier = limiter, journal, classifier
        self.blocks, self.warnings = Blocks(), Warnings()
        self._must_check_shedding = shed_early
        self._latest_loop: EventLoop | None = None
        after_fork(self)

    def ticket(
        self,
        max_wait: float | None,
        priority: Priority,
        kind: str | None,
        tenant: Hashable,
        cost: Cost | None = None,
    ) -> Ticket:
        """A ticket from a user's arguments, which are checked."""
        if not isinstance(priority, Priority):
            raise TypeError(f"priority must be a Priority, not {priority!r}")
        if kind is not None and not isinstance(kind, str):
            raise TypeError(f"kind must be a str or None, not {kind!r}")
        if tenant is not None:
            _checks.hashable("tenant", tenant)
        ticket = Ticket(max_wait, priority, kind, tenant)
        if cost is not None:
            self.set_cost(ticket, cost)
        return ticket

    def set_cost(self, ticket: Ticket, cost: Cost) -> None:
        """Before the call arrives."""
        ticket.costs(self.limiter.checked_cost(cost))
        self._check_cost_counts()

    def charge(self, ticket: Ticket, cost: Cost) -> None:
        self.limiter.charge(ticket, cost)
        self._check_cost_counts()

    # Tasks.

    def try_acquire(self, ticket: Ticket) -> bool:
        """Admit the call if that takes no `await`. Otherwise `wait` must follow."""
        # Most calls come from the loop that the last one came from, which is quicker to confirm.
        if (loop := self._latest_loop) is not None and (task := loop.current_task()) is not None:
            ticket.loop, ticket.owner = loop, id(task)
        else:
            loop = self._locate(ticket)
        if loop is not None and loop.enters_with_checkpoint:
            return False
        try:
            admitted = lock.run(self.limiter.admit_if_free, ticket, time.monotonic())
        except BaseException:  # from a log filter, say, once the slot is taken
            self.cancel(ticket)
            raise
        if admitted is None:
            ticket.pass_uncounted()
        return admitted is not False

    async def wait(self, ticket: Ticket) -> None:
        """Return once the call is admitted, or raise its refusal."""
        admission, loop = self.limiter.admission, ticket.loop
        if not isinstance(loop, EventLoop):
            loop = require_loop()
        waiter = loop.waiter()
        loop.waiting.add(signal := waiter.signal)
        try:
            if loop.enters_with_checkpoint:
                await loop.checkpoint()
                if lock.run(self.limiter.admit_if_free, ticket, time.monotonic()):
                    return
            loop.patrol()
            if self._must_check_shedding:
                self._check_shedding(ticket)
            ticket.waits_with(waiter)
            lock.run(admission.enqueue, ticket, now := time.monotonic())
            while ticket.state is WAITING or ticket.state is HANDED:
                seconds, is_last = _next_sleep(ticket, now, inf)
                timed_out = await waiter.sleep(seconds)
                if ticket.state is not HANDED:
                    waiter.reset()
                step = admission.expire if timed_out and is_last else admission.poll
                lock.run(step, ticket, now := time.monotonic())
        except BaseException:
            self.cancel(ticket)
            raise
        finally:
            loop.waiting.remove(signal)
            if not loop.waiting:
                loop.waiting.clear()  # an empty set keeps the memory of its busiest moment
        if ticket.state is NEW:  # its loop was given up for dead, and another thread has resumed it
            self._locate(ticket)
            await self.wait(ticket)
        elif ticket.state is not RUNNING:
            await loop.checkpoint()  # or a retry loop would never let the calls in flight end
            _refuse(ticket)

    def _locate(self, ticket: Ticket) -> EventLoop | None:
        ticket.loop = loop = current_loop()
        ticket.owner = current_owner()
        if loop is not None:
            loop.add_user(self)
            if self._latest_loop is not loop:
                self._latest_loop = loop
                self.limiter.tick_at_next_call()  # whatever timer ticked it may be gone
        return loop

    # Threads.

    def acquire_blocking(self, ticket: Ticket, waiter: ThreadWaiter | None = None) -> None:
        """Return once the call is admitted, or raise its refusal."""
        ticket.loop, ticket.owner = None, threading.get_ident()
        try:
            admitted = lock.run(self.limiter.admit_if_free, ticket, time.monotonic())
            if admitted is False:
                self._block(ticket, waiter or ThreadWaiter())
        except BaseException:
            self.cancel(ticket)
            raise
        if admitted is None:
            ticket.pass_uncounted()
        elif ticket.state is not RUNNING:
            _refuse(ticket)

    def _block(self, ticket: Ticket, waiter: ThreadWaiter) -> None:
        admission, loop = self.limiter.admission, current_loop()
        reclaim(loop)
        if self._must_check_shedding:
            self._check_shedding(ticket)
        ticket.waits_with(waiter)
        lock.run(admission.enqueue, ticket, now := time.monotonic())
        if lock.is_delivering():
            # A log handler's call could be waiting for the very call whose log line it handles.
            lock.run(admission.let_past, ticket, now)
        while ticket.state is WAITING or ticket.state is HANDED:
            if loop is not None:
                self.check_can_end(ticket, loop, threading.get_ident())
            seconds, is_last = _next_sleep(ticket, now, PATROL)
            timed_out = waiter.sleep(seconds)
            waiter.reset()
            if timed_out:  # a waiting thread stands in for the timers that a loop would run
                reclaim(loop)
                self.limiter.tick(time.monotonic())
            step = admission.expire if timed_out and is_last else admission.poll
            lock.run(step, ticket, now := time.monotonic())

    def check_can_end(self, ticket: Ticket, loop: EventLoop, thread: int) -> None:
        """Raise if the wait might never end, given that it blocks `thread`, which runs `loop`."""
        limiter = self.limiter
        calls = lock.run(limiter.admission.awaited_calls, ticket, time.monotonic()) or []
        if limiter.governor.pinned == 0:
            cause = "it is pinned at 0"
        elif any(call.loop is loop or (not call.loop and call.owner == thread) for call in calls):
            cause = "a task of that loop holds the slot"
        elif any(constraint.needs_thread(thread) for constraint in limiter.constraints):
            cause = "that loop renews its shared limit"
        else:
            return
        if ticket.state is WAITING:
            raise RuntimeError(
                f"bulkhead {limiter.name!r} would block this thread's event loop, perhaps for"
                f" ever, since {cause}; use `async with`, or make the call in another thread"
            )

    # The end of a call.

    def release(self, ticket: Ticket, exc: BaseException | None = None) -> None:
        """End a call. What it raised gives its outcome, unless it has one already."""
        now = time.monotonic()
        try:
            if exc is not None and ticket.outcome is None and ticket.state is RUNNING:
                self.classify(ticket, exc)
        finally:
            lock.run(self.limiter.release, ticket, now)
        if self.limiter.slots.units and ticket.cost is FREE and ticket.outcome is Outcome.SUCCESS:
            self._warn_of_free_call()

    def classify(self, ticket: Ticket, exc: BaseException) -> None:
        """Give the call the outcome that `exc` stands for."""
        latency = ticket.elapsed(time.monotonic()) if ticket.latency is None else ticket.latency
        ticket.fail(self._classifier.outcome(exc, latency), is_unreachable(exc))

    def cancel(self, ticket: Ticket) -> None:
        """The call was never made, so it pays nothing."""
        lock.run(self.limiter.admission.cancel, ticket, time.monotonic())

    # Settings that would otherwise do nothing, in silence.

    def _check_cost_counts(self) -> None:
        if not self.limiter.slots.units:
            self.warnings.once(
                "no unit",
                "bulkhead %r: a call's cost counts for nothing, since no quota has a unit;"
                ' add one such as quotas=[Quota(200_000, per=60, unit="tokens")]',
                self.limiter.name,
            )

    def _warn_of_free_call(self) -> None:
        self.warnings.once(
            "no cost",
            "bulkhead %r: a call passed its quota of %s for free; pass cost= to acquire() or map()"
            " (0 if it is free), or call permit.charge()",
            *(self.limiter.name, " and ".join(map(repr, self.limiter.slots.units))),
        )

    def _check_shedding(self, first_to_wait: Ticket) -> None:
        self._must_check_shedding = False
        if not first_to_wait.max_wait:
            self.warnings.once(
                "shed_early",
                "bulkhead %r: shed_early does nothing for a call whose max_wait is %s;"
                " give max_wait in seconds",
                *(self.limiter.name, first_to_wait.max_wait),
            )

    # Loops that end, and forks.

    def has_calls_on(self, loop: EventLoop) -> bool:
        return bool(loop.waiting) or any(call.loop is loop for call in self.limiter.running)

    def abandon(self, loop: EventLoop) -> None:
        if self._latest_loop is loop:
            self._latest_loop = None
        if self.has_calls_on(loop):
            self.limiter.abandon(lambda ticket: ticket.loop is loop)
            self.blocks.retire_abandoned()

    def forked(self) -> None:
        self._latest_loop = None
        self.limiter.forked()
        self.blocks.forked()


def new_runtime(
    name: str,
    *,
    policy: Policy,
    initial_limit: int | None,
    min_limit: int,
    max_limit: int,
    max_step: int | None,
    max_waiting: int,
    overload_on: ExceptionTypes,
    classify: Classify | None,
    shed_early: bool,
) -> Runtime:
    """The options are `Bulkhead`'s."""
    journal = Journal(name, lock.outbox)
    governor = Governor(policy, initial_limit, min_limit, max_limit, max_step, journal, time)
    limiter = Limiter(name, governor, max_waiting, shed_early)
    return Runtime(limiter, journal, Classifier(overload_on, classify, governor.window), shed_early)


def _next_sleep(ticket: Ticket, now: float, longest: float) -> tuple[float | None, bool]:
    """How long to sleep, and whether that reaches the end of `max_wait`."""
    left = inf if ticket.max_wait is None else ticket.max_wait - (now - ticket.arrived)
    seconds = min(left, ticket.alarm - now, longest)
    return None if seconds == inf else max(seconds, SHORTEST_SLEEP), seconds == left


def _refuse(ticket: Ticket) -> NoReturn:
    raise ticket.take_refusal() or RuntimeError("the call was ended while it was waiting")
