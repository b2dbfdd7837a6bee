"""Getting a call admitted, from a task or a thread: this reads the clock, and does the waiting."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from typing import NoReturn

from .._engine.lock import lock
from .._engine.queueing import Queueing
from .._engine.ticket import HANDED, NEW, RUNNING, WAITING, Ticket, Waiter
from .fork import after_fork
from .loops import PATROL, EventLoop, current_loop, reclaim, require_loop
from .waiters import ThreadWaiter, current_owner

SHORTEST_SLEEP = 1e-6  # seconds; less might not move the clock at all


class Admitter(ABC):
    """The same for one bulkhead as for a choice of several."""

    def __init__(
        self, admit_if_free: Callable[[Ticket, float], bool], queueing: Queueing, shed_early: bool
    ) -> None:
        self._admit_if_free, self._queueing = admit_if_free, queueing
        self._must_check_shedding = shed_early
        self._latest_loop: EventLoop | None = None
        after_fork(self)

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
            admitted = lock.run(self._admit_if_free, ticket, time.monotonic())
        except BaseException:  # from a log filter, say, once the slot is taken
            self.cancel(ticket)
            raise
        if admitted is None:
            ticket.pass_uncounted()
        return admitted is not False

    async def wait(self, ticket: Ticket) -> None:
        """Return once the call is admitted, or raise its refusal."""
        queueing, loop = self._queueing, ticket.loop
        if not isinstance(loop, EventLoop):
            loop = require_loop()
        waiter = loop.waiter()
        loop.waiting.add(signal := waiter.signal)
        try:
            if loop.enters_with_checkpoint:
                await loop.checkpoint()
                if lock.run(self._admit_if_free, ticket, time.monotonic()):
                    return
            loop.patrol()
            now = self._enqueue(ticket, waiter)
            while ticket.state is WAITING or ticket.state is HANDED:
                seconds, is_last = _next_sleep(ticket, now, inf)
                timed_out = await waiter.sleep(seconds)
                if ticket.state is not HANDED:
                    waiter.reset()
                step = queueing.expire if timed_out and is_last else queueing.poll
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
                self._moved_to(loop)
        return loop

    # Threads.

    def acquire_blocking(self, ticket: Ticket, waiter: ThreadWaiter | None = None) -> None:
        """Return once the call is admitted, or raise its refusal."""
        ticket.loop, ticket.owner = None, threading.get_ident()
        try:
            admitted = lock.run(self._admit_if_free, ticket, time.monotonic())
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
        queueing, loop = self._queueing, current_loop()
        reclaim(loop)
        now = self._enqueue(ticket, waiter)
        if lock.is_delivering():
            # A log handler's call could be waiting for the very call whose log line it handles.
            lock.run(queueing.let_past, ticket, now)
        while ticket.state is WAITING or ticket.state is HANDED:
            if loop is not None:
                self.check_can_end(ticket, loop, threading.get_ident())
            seconds, is_last = _next_sleep(ticket, now, PATROL)
            timed_out = waiter.sleep(seconds)
            waiter.reset()
            if timed_out:  # a waiting thread stands in for the timers that a loop would run
                reclaim(loop)
                self._tick(time.monotonic())
            step = queueing.expire if timed_out and is_last else queueing.poll
            lock.run(step, ticket, now := time.monotonic())

    # Both.

    def _enqueue(self, ticket: Ticket, waiter: Waiter) -> float:
        """Returns the time of its arrival."""
        if self._must_check_shedding:
            self._must_check_shedding = False
            self.check_shedding(ticket)
        ticket.waits_with(waiter)
        lock.run(self._queueing.enqueue, ticket, now := time.monotonic())
        return now

    def cancel(self, ticket: Ticket) -> None:
        """The call was never made, so it pays nothing."""
        lock.run(self._queueing.cancel, ticket, time.monotonic())

    # What a subclass adds.

    @abstractmethod
    def check_can_end(self, ticket: Ticket, loop: EventLoop, thread: int) -> None:
        """Raise if the wait might never end, given that it blocks `thread`, which runs `loop`."""

    @abstractmethod
    def check_shedding(self, first_to_wait: Ticket) -> None:
        """Warn if `shed_early` can do nothing for such a call."""

    @abstractmethod
    def has_calls_on(self, loop: EventLoop) -> bool: ...

    @abstractmethod
    def abandon(self, loop: EventLoop) -> None:
        """The loop has ended."""

    @abstractmethod
    def forked(self) -> None: ...

    @abstractmethod
    def _tick(self, now: float) -> None: ...

    @abstractmethod
    def _moved_to(self, loop: EventLoop) -> None:
        """A call has come from another loop than the last one did."""


def _next_sleep(ticket: Ticket, now: float, longest: float) -> tuple[float | None, bool]:
    """How long to sleep, and whether that reaches the end of `max_wait`."""
    left = inf if ticket.max_wait is None else ticket.max_wait - (now - ticket.arrived)
    seconds = min(left, ticket.alarm - now, longest)
    return None if seconds == inf else max(seconds, SHORTEST_SLEEP), seconds == left


def _refuse(ticket: Ticket) -> NoReturn:
    raise ticket.take_refusal() or RuntimeError("the call was ended while it was waiting")
