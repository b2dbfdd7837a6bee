"""The bound on requests in flight over all hosts."""

import math
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from .._engine.constraint import Constraint, Slots
from .._engine.limiter import Limiter
from .._engine.ticket import Ticket
from .._policies.fixed import Fixed
from .._runtime.fork import after_fork
from .._runtime.runtime import new_runtime
from .._types import Outcome, Reason

# The part of the total that only a host with nothing in flight may take. With less, fewer hung
# hosts use it up; with more, busy hosts leave more of the total unused.
RESERVE = 0.1

# By a host's limiter, its requests that wait for a total, each with that total's limiter.
_waiting: weakref.WeakKeyDictionary[Limiter, dict[Ticket, Limiter]] = weakref.WeakKeyDictionary()


class Total(Constraint):
    """A limiter whose tenants are the hosts, so that whichever holds the fewest goes first."""

    reason = Reason.MAX_TOTAL

    def __init__(self, size: int) -> None:
        self._size, self._reserve = size, min(size - 1, math.ceil(size * RESERVE))
        self._held: dict[Hashable, int] = {}
        # The limiter's own limit is out of reach, or it would keep reserves of its own.
        roomy = 4 * size + 8
        self.runtime = new_runtime(
            "max_total", policy=Fixed(), initial_limit=roomy, max_limit=roomy, quiet=True
        )
        after_fork(self)

    def ticket(self, host: str, priority: int, max_wait: float | None) -> Ticket:
        ticket = Ticket(self.runtime.limiter, max_wait, priority, None, host)
        ticket.constraint, ticket.outcome = self, Outcome.IGNORE
        return ticket

    @contextmanager
    def while_enforced(self, host: Limiter, ticket: Ticket) -> Iterator[None]:
        """Have the ticket refused if the host's enforcement is switched off while it waits."""
        if (waiting := _waiting.get(host)) is None:
            waiting, alive = _waiting.setdefault(host, {}), weakref.ref(host)
            host.on_tick(lambda: _dismiss_unless_enforced(alive(), waiting))
        waiting[ticket] = self.runtime.limiter
        try:
            if not host.enforce:  # since the caller looked
                ticket.max_wait = 0
            yield
        finally:
            del waiting[ticket]

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        kept = self._reserve if ticket.tenant in self._held else 0
        return 0.0 if self._size - slots.in_flight > kept else math.inf

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._held[ticket.tenant] = self._held.get(ticket.tenant, 0) + 1

    def released(self, ticket: Ticket, now: float) -> None:
        if held := self._held.pop(ticket.tenant) - 1:
            self._held[ticket.tenant] = held

    def forked(self) -> None:
        self._held = {}


def _dismiss_unless_enforced(host: Limiter | None, waiting: dict[Ticket, Limiter]) -> None:
    if host is None or host.enforce:
        return
    for ticket, total in waiting.copy().items():
        total.update(_run_out_of_time, ticket)


def _run_out_of_time(ticket: Ticket) -> None:
    ticket.max_wait = 0
    if ticket.waiter is not None:
        ticket.waiter.wake()
