"""A resizable semaphore: highest priority first, then first come, first served."""

import asyncio
from collections import OrderedDict
from enum import IntEnum

from ._errors import Reason


class Priority(IntEnum):
    """Under overload, the lowest is refused first."""

    LOW = 0
    NORMAL = 1
    HIGH = 2
    CRITICAL = 3


# Resolves to None when a slot has been handed over, or to the reason why none will be.
Waiter = asyncio.Future[Reason | None]
NO_RESERVE = (0,) * len(Priority)


class Semaphore:
    """Nobody waits while a slot that they may take is free, so a newcomer cannot overtake."""

    __slots__ = ("_queues", "in_flight", "peak", "reserve", "size", "waiting")

    def __init__(self, size: int) -> None:
        self.size = size
        self.in_flight = self.waiting = 0
        self.peak = 0  # the most in flight since the owner last reset it
        self.reserve: tuple[int, ...] = NO_RESERVE  # slots that each priority must leave free
        # Highest priority first. An OrderedDict drops any waiter in O(1); a deque cannot.
        self._queues: dict[int, OrderedDict[Waiter, bool]] = {}  # waiter -> patient

    def try_acquire(self, priority: int) -> bool:
        taken = self.in_flight + 1
        if taken + self.reserve[priority] > self.size:
            return False
        self.in_flight = taken
        if taken > self.peak:
            self.peak = taken
        return True

    async def wait(
        self,
        priority: int,
        timeout: float | None,
        patient: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Reason | None:
        """Queue after `try_acquire` has failed. Returns None with a slot, or why there is none.

        A `patient` waiter is never displaced. Passing the running `loop` saves a system call.
        """
        loop = loop or asyncio.get_running_loop()
        if priority not in self._queues:
            queues = {**self._queues, priority: OrderedDict()}
            self._queues = {rank: queues[rank] for rank in sorted(queues, reverse=True)}
        waiter: Waiter = loop.create_future()
        self._queues[priority][waiter] = patient
        self.waiting += 1
        timer = None
        if timeout is not None:
            timer = loop.call_later(timeout, self._dismiss, waiter, priority, Reason.TIMEOUT)
        try:
            return await waiter
        except BaseException:
            self._remove(waiter, priority)
            handed_over = waiter.done() and not waiter.cancelled() and waiter.result() is None
            if handed_over and not loop.is_closed():  # else `reset` takes the slot back
                self.release()
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def release(self) -> None:
        self.in_flight -= 1
        if self.waiting:
            self.wake()

    def resize(self, size: int) -> None:
        self.size = size
        self.wake()

    def wake(self) -> None:
        for priority, queue in self._queues.items():
            # Hand the slot over before waking the waiter, or a newcomer could take it first.
            while queue and self.try_acquire(priority):
                waiter = queue.popitem(last=False)[0]
                self.waiting -= 1
                if waiter.done() or waiter.get_loop().is_closed():
                    self.in_flight -= 1
                else:
                    waiter.set_result(None)
            if not queue:
                queue.clear()  # gives back the memory of a long queue

    def ahead_of(self, priority: int) -> int:
        """How many waiters would be served before a newcomer of this priority."""
        return sum(len(queue) for rank, queue in self._queues.items() if rank >= priority)

    def displace(self, priority: int) -> bool:
        """Make room in the queue by dismissing the last waiter of a lower priority, if any."""
        for rank, queue in reversed(self._queues.items()):
            if rank >= priority:
                break
            for waiter, patient in reversed(queue.items()):
                if not patient:
                    self._dismiss(waiter, rank, Reason.QUEUE_FULL)
                    return True
        return False

    def reset(self) -> None:
        """Forget every holder and waiter: their event loop has closed and they will never run."""
        self.in_flight = self.waiting = 0
        for queue in self._queues.values():
            queue.clear()

    def _dismiss(self, waiter: Waiter, priority: int, reason: Reason) -> None:
        self._remove(waiter, priority)
        if not waiter.done():
            waiter.set_result(reason)

    def _remove(self, waiter: Waiter, priority: int) -> None:
        queue = self._queues[priority]
        if waiter in queue:
            del queue[waiter]
            self.waiting -= 1
            if not queue:
                queue.clear()
