"""Drives limiters by hand, as the runtime would, on a clock that the test moves."""

from math import inf
from types import SimpleNamespace

from aiobulkhead import Bulkhead, Fixed, Priority
from aiobulkhead._bulkhead import runtime_of
from aiobulkhead._engine.lock import lock
from aiobulkhead._engine.ticket import WAITING, Ticket


class Bench:
    def __init__(self):
        self.now = 0.0
        self.limiters = {}  # by ticket
        self.woken = []

    def limiter(self, limit=10, **options):
        bulkhead = Bulkhead("bench", initial_limit=limit, **{"policy": Fixed(), **options})
        limiter = runtime_of(bulkhead).limiter
        limiter.clock = SimpleNamespace(monotonic=lambda: self.now)
        return limiter

    def arrive(
        self,
        limiter,
        max_wait=None,
        priority=Priority.NORMAL,
        constraint=None,
        total=None,
        lender=None,
    ):
        ticket = Ticket(max_wait, priority)
        ticket.needs(constraint, total, lender)
        ticket.loop, self.limiters[ticket] = None, limiter
        if not lock.run(limiter.admit_if_free, ticket, self.now):
            ticket.waits_with(SimpleNamespace(wake=lambda: not self.woken.append(ticket)))
            lock.run(limiter.admission.enqueue, ticket, self.now)
        return ticket

    def end(self, ticket):
        lock.run(self.limiters[ticket].release, ticket, self.now)

    def cancel(self, ticket):
        lock.run(self.limiters[ticket].admission.cancel, ticket, self.now)

    def wake(self):
        """Have each waiter that was woken look at its ticket."""
        while self.woken:
            ticket = self.woken.pop(0)
            lock.run(self.limiters[ticket].admission.poll, ticket, self.now)

    def run(self, until):
        """Move the clock on, waking each waiter at its alarm or the end of its `max_wait`."""
        self.wake()
        while waiting := [ticket for ticket in self.limiters if ticket.state is WAITING]:
            ticket = min(waiting, key=lambda each: min(each.alarm, _deadline(each)))
            if (due := min(ticket.alarm, _deadline(ticket))) > until:
                break
            self.now = max(self.now, due)
            admission = self.limiters[ticket].admission
            step = admission.expire if due == _deadline(ticket) else admission.poll
            lock.run(step, ticket, self.now)
            self.wake()
        self.now = until


def _deadline(ticket):
    return inf if ticket.max_wait is None else ticket.arrived + ticket.max_wait
