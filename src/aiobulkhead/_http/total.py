"""The bound on requests in flight over all hosts."""

import math
from collections import OrderedDict

from .._semaphore import Semaphore

# The part of the total that only a host with nothing in flight may take. With less, fewer hung
# hosts use it up; with more, busy hosts leave more of the total unused.
RESERVE = 0.1


class Total:
    """Hosts take turns at the free slots, those with nothing in flight first."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._reserve = min(size - 1, math.ceil(size * RESERVE))
        self._held: dict[str, int] = {}
        # A host's waiters. Its size is the slots handed to those who have yet to wake.
        self._lanes: dict[str, Semaphore] = {}
        # The hosts that have waiters, by whether they hold a slot.
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._busy: OrderedDict[str, None] = OrderedDict()

    def try_acquire(self, host: str) -> bool:
        if self._free <= (self._reserve if host in self._held else 0):
            return False
        self._count(host, 1)
        return True

    async def wait(self, host: str, priority: int, timeout: float | None) -> bool:
        """Queue after `try_acquire` has failed. Returns whether a slot came in time."""
        lane = self._lanes.setdefault(host, Semaphore(0))
        (self._busy if host in self._held else self._idle)[host] = None
        try:
            if await lane.wait(priority, timeout, False) is not None:
                return False
            lane.size -= 1
            lane.in_flight -= 1
            return True
        finally:
            self._settle(host)

    def release(self, host: str) -> None:
        self._count(host, -1)
        if self._lanes:
            self._settle(host)

    def _count(self, host: str, change: int) -> None:
        self._free -= change
        if held := self._held.pop(host, 0) + change:
            self._held[host] = held

    def _settle(self, host: str) -> None:
        self._review(host)
        while self._free and (turns := self._idle or (self._free > self._reserve and self._busy)):
            host = turns.popitem(last=False)[0]
            self._count(host, 1)
            self._lanes[host].resize(self._lanes[host].size + 1)
            self._review(host)

    def _review(self, host: str) -> None:
        """Take back what cancelled waiters left, and queue the host where it now belongs."""
        if (lane := self._lanes.get(host)) is None:
            return
        self._count(host, lane.in_flight - lane.size)
        lane.size = lane.in_flight
        for turns, holds in (self._idle, False), (self._busy, True):
            if lane.waiting and (host in self._held) == holds:
                turns[host] = None
            else:
                turns.pop(host, None)
        if not (lane.size or lane.waiting):
            del self._lanes[host]
