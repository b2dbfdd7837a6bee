"""Several bulkheads behind one queue, driven from tasks and threads."""

import time
from collections.abc import Sequence

from .._engine.balancing.balancer import Balancer
from .._engine.balancing.choice import dice
from .._engine.balancing.health import TrackRecord
from .._engine.balancing.options import BalancedTicket, Option
from .._engine.limiter import Limiter
from .._engine.lock import lock
from .._engine.ticket import WAITING, Ticket
from .._journal.outages import OutageJournal
from .admitter import Admitter
from .fork import on_fork
from .loops import EventLoop
from .runtime import Runtime

on_fork(dice.seed)  # or the children would all make the same choices


class BalancedRuntime(Admitter):
    """It only admits a call. The chosen bulkhead's own runtime does the rest."""

    def __init__(self, runtimes: Sequence[Runtime]) -> None:
        limiters = [runtime.limiter for runtime in runtimes]
        self._runtimes = {runtime.limiter.slots: runtime for runtime in runtimes}
        self._records = {limiter: _track_record(limiter) for limiter in limiters}
        self._balancer = Balancer(limiters)
        super().__init__(self._balancer.admit_if_free, self._balancer, shed_early=True)

    def add_option(self, ticket: BalancedTicket, runtime: Runtime) -> Option:
        option = Option(runtime.limiter, self._records[runtime.limiter], ticket)
        ticket.options.append(option)
        return option

    def check_can_end(self, ticket: Ticket, loop: EventLoop, thread: int) -> None:
        awaited = lock.run(self._balancer.awaited_calls, ticket, time.monotonic()) or []
        errors = [self._runtimes[at.slots].deadlock(calls, loop, thread) for at, calls in awaited]
        if errors and all(errors) and errors[0] and ticket.state is WAITING:
            raise errors[0]

    def check_shedding(self, first_to_wait: Ticket) -> None:
        for runtime in self._runtimes.values():
            if runtime.limiter.admission.refusals.shedder is not None:
                runtime.check_shedding(first_to_wait)

    def has_calls_on(self, loop: EventLoop) -> bool:
        return any(runtime.has_calls_on(loop) for runtime in self._runtimes.values())

    def abandon(self, loop: EventLoop) -> None:
        if self._latest_loop is loop:
            self._latest_loop = None
        if self.has_calls_on(loop):
            lock.run(self._balancer.abandon, lambda ticket: ticket.loop is loop, time.monotonic())

    def forked(self) -> None:
        self._latest_loop = None
        self._balancer.forked()

    def _tick(self, now: float) -> None:
        for limiter in self._records:
            limiter.tick(now)

    def _moved_to(self, loop: EventLoop) -> None:
        for runtime in self._runtimes.values():
            loop.add_user(runtime)  # its calls may outlive this object
            runtime.limiter.tick_at_next_call()


def _track_record(limiter: Limiter) -> TrackRecord:
    """A bulkhead keeps its record, so all the transports on one group know what is down."""
    for constraint in limiter.constraints:
        if isinstance(constraint, TrackRecord):
            return constraint
    record = TrackRecord(limiter.governor, OutageJournal(limiter.name, lock.outbox))
    limiter.add_constraint(record)
    return record
