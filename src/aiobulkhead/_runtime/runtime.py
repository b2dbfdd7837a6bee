"""One limiter, driven from tasks and threads: this reads the clock, and does the waiting."""

import asyncio
import time
from collections.abc import Collection, Hashable
from math import inf
from threading import get_ident
from typing import Any, NoReturn

from .._engine.governor import Governor
from .._engine.limiter import Limiter
from .._engine.quota import Bucket, Quota, checked_quotas
from .._engine.ticket import HANDED, RUNNING, WAITING, Ticket
from .._journal import Journal
from .._outcomes.classifier import Classifier, Classify, ExceptionTypes
from .._outcomes.defaults import is_unreachable
from .._permit import Cost
from .._policies.protocol import Policy
from .._types import Outcome, Priority
from .blocks import Blocks
from .fork import after_fork
from .waiters import (
    AsyncioWaiter,
    ThreadWaiter,
    current_owner,
    current_task,
    running_loop,
    task_waiter,
    trio_task,
)

# Seconds between a waiting thread's ticks, which stand in for the adjuster's, and before a waiting
# task first checks that the other loops which hold slots are still open.
PATROL = 0.25
SHORTEST_SLEEP = 1e-6  # seconds; less might not move the clock at all

Loop = asyncio.AbstractEventLoop


class Runtime:
    __slots__ = ("__weakref__", "_classifier", "_latest", "_loops", "blocks", "journal", "limiter")

    def __init__(self, limiter: Limiter, journal: Journal, classifier: Classifier) -> None:
        self.limiter, self.journal, self._classifier = limiter, journal, classifier
        self.blocks = Blocks()
        limiter.shrink_when_idle(self.blocks.recent)
        # The asyncio loops in use, with their waiters, since one can close with tasks unfinished.
        self._loops: dict[Loop, dict[object, Ticket]] = {}
        self._latest: tuple[int, Loop | None] = 0, None  # a thread, and the loop last seen in it
        after_fork(self)

    def ticket(
        self,
        max_wait: float | None,
        priority: Priority,
        kind: str | None,
        tenant: Hashable,
        cost: Cost | None,
    ) -> Ticket:
        """A ticket from a user's arguments, which are checked."""
        if not isinstance(priority, Priority):
            raise TypeError(f"priority must be a Priority, not {priority!r}")
        if kind is not None and not isinstance(kind, str):
            raise TypeError(f"kind must be a str or None, not {kind!r}")
        if tenant is not None and type(tenant) is not str:
            _check_tenant(tenant)
        ticket = Ticket(self.limiter, max_wait, priority, kind, tenant)
        if cost is not None:
            ticket.cost = self.limiter.checked_cost(cost)
        return ticket

    async def acquire(self, ticket: Ticket) -> None:
        if not self.try_acquire(ticket):
            await self.wait(ticket)

    def try_acquire(self, ticket: Ticket) -> bool:
        """For a task. If it fails, `wait`."""
        thread, loop = self._latest
        # A task of that loop in this thread shows that it is running. Asking costs a system call.
        if thread == get_ident() and (task := current_task(loop)) is not None:
            ticket.loop, ticket.owner = loop, id(task)
        else:
            ticket.loop, ticket.owner = self._adopt_loop(), current_owner()
        try:
            return self.limiter.try_acquire(ticket, time.monotonic())
        except BaseException:  # from a log filter, say, once the slot is taken
            self.limiter.cancel(ticket, time.monotonic())
            raise

    async def wait(self, ticket: Ticket) -> None:
        limiter, waiters = self.limiter, self._loops.get(ticket.loop, {})
        waiter = task_waiter() if ticket.loop is None else AsyncioWaiter(ticket.loop)
        key = waiter.future if isinstance(waiter, AsyncioWaiter) else None
        patrol = PATROL if len(self._loops) > (ticket.loop is not None) else inf
        try:
            if patrol < inf:
                self.reclaim()
            limiter.enqueue(ticket, waiter, now := time.monotonic())
            waiters[key] = ticket
            while ticket.state in (WAITING, HANDED):
                seconds, is_last = _next_sleep(ticket, now, patrol)
                timed_out = await waiter.sleep(seconds)
                if patrol < inf:
                    self.reclaim()
                    patrol *= 2  # so that a long queue costs little
                if ticket.state == WAITING:
                    waiter.reset()
                limiter.poll(ticket, now := time.monotonic(), timed_out and is_last)
        except BaseException:
            limiter.cancel(ticket, time.monotonic())
            raise
        finally:
            waiters.pop(key, None)
            if not waiters:
                waiters.clear()  # an empty dict keeps the memory of its busiest moment
        if ticket.state != RUNNING:
            await waiter.checkpoint()  # or a retry loop would never let the calls in flight end
            _refuse(ticket)

    def acquire_blocking(self, ticket: Ticket, waiter: ThreadWaiter | None = None) -> None:
        limiter, ticket.loop, ticket.owner = self.limiter, None, get_ident()
        try:
            if limiter.try_acquire(ticket, time.monotonic()):
                return
            self.reclaim()
            limiter.enqueue(ticket, waiter := waiter or ThreadWaiter(), now := time.monotonic())
            if ticket.state in (WAITING, HANDED):
                self.check_may_block()
            while ticket.state in (WAITING, HANDED):
                seconds, is_last = _next_sleep(ticket, now, PATROL)
                timed_out = waiter.sleep(seconds)
                waiter.reset()
                if timed_out:
                    self.reclaim()
                    limiter.tick(time.monotonic())
                limiter.poll(ticket, now := time.monotonic(), timed_out and is_last)
        except BaseException:
            limiter.cancel(ticket, time.monotonic())
            raise
        if ticket.state != RUNNING:
            _refuse(ticket)

    def check_may_block(self) -> None:
        if running_loop() or trio_task():
            raise RuntimeError(
                f"bulkhead {self.limiter.name!r} would block this thread's event loop while it"
                " waits; use `async with`, or make the call in another thread"
            )

    def release(self, ticket: Ticket, exc: BaseException | None = None) -> None:
        now = time.monotonic()
        try:
            if exc is not None and ticket.outcome is None and ticket.state == RUNNING:
                latency = now - ticket.began if ticket.latency is None else ticket.latency
                ticket.outcome = self.classify(exc, latency)
                ticket.unreachable = is_unreachable(exc)
        finally:
            self.limiter.release(ticket, now)

    def classify(self, exc: BaseException, latency: float) -> Outcome:
        return self._classifier.outcome(exc, latency)

    def reclaim(self) -> None:
        """Take back the slots and the places in the queue of loops that have closed."""
        stopped = [loop for loop in self._loops.copy() if not loop.is_running()]
        if not stopped:
            return
        running = self.limiter.running
        closed = {loop: self._loops.pop(loop, {}) for loop in stopped if loop.is_closed()}
        lost = [ticket for waiters in closed.values() for ticket in waiters.values()]
        if lost := lost + [ticket for ticket in running if ticket.loop in closed]:
            self.limiter.abandon(lost, time.monotonic())
            self.blocks.retire_abandoned()
        # Let go of a loop that nobody closed, so that the collector can.
        for loop in set(stopped) - {ticket.loop for ticket in running} - {self._latest[1]}:
            if not self._loops.get(loop, True):
                self._loops.pop(loop, None)

    def forked(self) -> None:
        self._loops, self._latest = {}, (0, None)
        self.limiter.forked()
        self.blocks.forked()

    def _adopt_loop(self) -> Loop | None:
        if (loop := running_loop()) is None or trio_task() is not None:
            return None
        self._latest = get_ident(), loop
        if loop not in self._loops:
            self._loops[loop] = {}
            self.reclaim()
            self.limiter.tick_at_next_call()
        return loop


def new_runtime(
    name: str,
    *,
    policy: Policy,
    initial_limit: int | None = None,
    min_limit: int = 1,
    max_limit: int = 1000,
    max_step: int | None = None,
    max_waiting: int = 1_000_000,
    overload_on: ExceptionTypes = (),
    classify: Classify | None = None,
    shed_early: bool = False,
    quotas: Collection[Quota] = (),
    quiet: bool = False,
) -> Runtime:
    """The options are `Bulkhead`'s. A `quiet` one writes no log."""
    journal = Journal(name, quiet)
    governor = Governor(policy, initial_limit, min_limit, max_limit, max_step, journal, time)
    limiter = Limiter(name, governor, max_waiting, shed_early)
    for quota in checked_quotas(quotas):
        limiter.add_constraint(Bucket(quota))
    return Runtime(limiter, journal, Classifier(overload_on, classify, governor.window))


def _check_tenant(tenant: Any) -> None:
    try:
        hash(tenant)
    except TypeError:
        raise TypeError(f"tenant must be hashable, not a {type(tenant).__name__}") from None


def _next_sleep(ticket: Ticket, now: float, longest: float) -> tuple[float | None, bool]:
    """How long to sleep, and whether that reaches the end of `max_wait`."""
    left = inf if ticket.max_wait is None else ticket.max_wait - (now - ticket.arrived)
    seconds = min(left, ticket.alarm - now, longest)
    return None if seconds == inf else max(seconds, SHORTEST_SLEEP), seconds == left


def _refuse(ticket: Ticket) -> NoReturn:
    # Taken off the ticket, or its traceback would keep the caller's frames alive in a cycle.
    try:
        raise ticket.refusal or RuntimeError("the event loop closed while this call was waiting")
    finally:
        ticket.refusal = None
