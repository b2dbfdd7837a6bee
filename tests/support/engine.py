"""Drives limiters by hand, as the runtime would, on a clock that the test moves."""

from math import inf
from types import SimpleNamespace

from aiobulkhead import Bulkhead, Fixed, Priority
from aiobulkhead._bulkhead import runtime_of
from aiobulkhead._engine.ticket import WAITING, Ticket


class Bench:
    def __init__(self):
        self.now = 0.0
        self.limiters = {}  # by ticket
        self.woken = []

    def limiter(self, limit=10, **options):
        bulkhead = Bulkhead("bench", initial_limit=limit, policy=Fixed(), **options)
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
        self.limiters[ticket] = limiter
        if not limiter.try_acquire(ticket, self.now):
            waiter = SimpleNamespace(wake=lambda: not self.woken.append(ticket))
            limiter.enqueue(ticket, waiter, self.now)
        return ticket

    def end(self, ticket):
        self.limiters[ticket].release(ticket, self.now)

    def wake(self):
        """Have each waiter that was woken look at its ticket."""
        while self.woken:
            ticket = self.woken.pop(0)
            self.limiters[ticket].poll(ticket, self.now, False)

    def run(self, until):
        """Move the clock on, waking each waiter at its alarm or the end of its `max_wait`."""
        self.wake()
        while waiting := [ticket for ticket in self.limiters if ticket.state is WAITING]:
            ticket = min(waiting, key=lambda each: min(each.alarm, _deadline(each)))
            if (due := min(ticket.alarm, _deadline(ticket))) > until:
                break
            self.now = max(self.now, due)
            self.limiters[ticket].poll(ticket, self.now, due == _deadline(ticket))
            self.wake()
        self.now = until


def _deadline(ticket):
    return inf if ticket.max_wait is None else ticket.arrived + ticket.max_wait
