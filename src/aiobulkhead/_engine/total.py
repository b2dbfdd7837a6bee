"""A bound on the calls in flight over many bulkheads, such as a client's over all its hosts."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable

from .._types import Priority
from .ticket import Ticket

# The part of the total that only a host with nothing in flight may take. With less, fewer hung
# hosts use it up; with more, busy hosts leave more of the total unused.
RESERVE = 0.1

Serve = Callable[[float], None]  # admits those of a host's waiters who can go at that time


class Total:
    """A call takes its share as it is admitted, and until then waits in its own host's queue.

    A host whose next waiter lacks only a share waits here. A freed share goes to the highest
    priority, and then to the host that holds the fewest.
    """

    def __init__(self, size: int) -> None:
        self._size, self._reserve = size, min(size - 1, math.ceil(size * RESERVE))
        self.forked()

    def forked(self) -> None:
        self.running: dict[Ticket, Hashable] = {}  # each call that holds a share, and its host
        self._held: dict[Hashable, int] = {}
        self._waiting: list[OrderedDict[Hashable, Serve]] = [OrderedDict() for _ in Priority]
        self._priority_of: dict[Hashable, int] = {}  # of each host that waits
        self._is_offering = False

    def has_room(self, host: Hashable) -> bool:
        return self._size - len(self.running) > (self._reserve if host in self._held else 0)

    def take(self, ticket: Ticket, host: Hashable) -> None:
        self.running[ticket] = host
        self._held[host] = self._held.get(host, 0) + 1

    def give_back(self, ticket: Ticket) -> None:
        """`offer` must follow before anyone else is admitted."""
        host = self.running.pop(ticket)
        if held := self._held.pop(host) - 1:
            self._held[host] = held

    def wait(self, host: Hashable, priority: int, serve: Serve) -> None:
        """A host that is waiting already, at that priority, keeps its place."""
        if self._priority_of.get(host) != priority:
            self.stop_waiting(host)
            self._priority_of[host] = priority
            self._waiting[priority][host] = serve

    def stop_waiting(self, host: Hashable) -> None:
        if (priority := self._priority_of.pop(host, None)) is not None:
            del self._waiting[priority][host]

    def offer(self, now: float) -> None:
        """Hand the free shares to the hosts that wait."""
        if self._is_offering or not self._priority_of:
            return
        self._is_offering = True  # a host may give a share straight back, if its waiter is gone
        try:
            while (host := self._next_host()) is not None:
                serve = self._waiting[self._priority_of[host]][host]
                self.stop_waiting(host)
                serve(now)
        finally:
            self._is_offering = False

    def _next_host(self) -> Hashable:
        for hosts in reversed(self._waiting):
            if hosts and self.has_room(host := self._holding_fewest(hosts)):
                return host
        return None

    def _holding_fewest(self, hosts: OrderedDict[Hashable, Serve]) -> Hashable:
        """Of any number of hosts, this looks at one more than those that hold a share."""
        idle = next((host for host in hosts if host not in self._held), None)
        return min(hosts, key=self._held.__getitem__) if idle is None else idle
