"""The bound on requests in flight over all hosts."""

import math
from collections import OrderedDict

from .._semaphore import Semaphore

# The part of the total that only a host with nothing in flight may take. With less, fewer hung
# hosts use it up; with more, busy hosts leave more of the total unused.
RESERVE = 0.1


class Total:
    """Hosts take turns at the free slots, those with nothing in flight first.

    Each host has a lane: a semaphore whose size is the number of slots that it has been given.
    """

    def __init__(self, size: int) -> None:
        self._free = size
        self._reserve = min(size - 1, math.ceil(size * RESERVE))
        self._lanes: dict[str, Semaphore] = {}
        # The hosts that have requests waiting, by whether they have any in flight.
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._busy: OrderedDict[str, None] = OrderedDict()

    def try_acquire(self, host: str, priority: int) -> bool:
        lane = self._lanes.get(host)
        if self._free <= (self._reserve if lane and lane.size else 0):
            return False
        lane = lane or self._lanes.setdefault(host, Semaphore(0))
        self._free -= 1
        lane.size += 1
        return lane.try_acquire(priority)

    async def wait(self, host: str, priority: int, timeout: float | None) -> bool:
        """Queue after `try_acquire` has failed. Returns whether a slot came in time."""
        lane = self._lanes.setdefault(host, Semaphore(0))
        (self._busy if lane.size else self._idle)[host] = None
        try:
            return await lane.wait(priority, timeout, False) is None
        finally:
            self._settle(host)

    def release(self, host: str) -> None:
        self._lanes[host].in_flight -= 1
        self._settle(host)

    def _settle(self, host: str) -> None:
        self._review(host)
        while self._free and (turns := self._idle or (self._free > self._reserve and self._busy)):
            host = turns.popitem(last=False)[0]
            self._free -= 1
            self._lanes[host].resize(self._lanes[host].size + 1)
            self._review(host)

    def _review(self, host: str) -> None:
        """Take back what the host is not using, and put it in the queue where it now belongs."""
        if (lane := self._lanes.get(host)) is None:
            return
        self._free += lane.size - lane.in_flight
        lane.size = lane.in_flight
        for turns, belongs in (self._idle, not lane.size), (self._busy, lane.size):
            if lane.waiting and belongs:
                turns[host] = None
            else:
                turns.pop(host, None)
        if not (lane.size or lane.waiting):
            del self._lanes[host]
