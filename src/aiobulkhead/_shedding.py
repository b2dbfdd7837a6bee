"""Who is refused under overload: headroom for higher priorities, and no standing queue."""

import math

from ._semaphore import Priority

# The chance that a higher priority finds its headroom used up. Lower leaves more slots idle.
MISS_RATE = 0.001
# The most of a small limit that one priority keeps free. Higher lets it idle the dependency.
MOST_RESERVED = 0.2
# Admissions over which each priority's share is averaged. Fewer makes the headroom jitter.
SHARE_MEMORY = 200
# A priority is in use for this many seconds, or this many hold times, after its last call.
IN_USE_SECONDS, IN_USE_HOLDS = 5.0, 4
# The part of max_wait allowed under lasting overload. Lower risks an idle slot.
SHORT_WAIT = 0.1
# A queue whose wait falls by this many seconds a second is draining. Higher sheds the traffic
# that follows a burst; lower lets a queue stand.
SLOWEST_DRAIN = 0.1


class Headroom:
    """Slots kept free for callers of a higher priority who cannot wait for one."""

    __slots__ = ("_admitted", "_in_use_until", "_shares")

    def __init__(self) -> None:
        self._shares = [0.0] * len(Priority)
        self._in_use_until = [-math.inf] * len(Priority)
        self._admitted = 0

    def wanted(self, priority: int, now: float, hold: float) -> None:
        self._in_use_until[priority] = now + max(IN_USE_SECONDS, IN_USE_HOLDS * hold)

    def admitted(self, priority: int) -> None:
        self._admitted += 1
        weight = 1 / min(self._admitted, SHARE_MEMORY)
        self._shares = [share * (1 - weight) for share in self._shares]
        self._shares[priority] += weight

    def reserve(self, size: int, now: float) -> tuple[int, ...]:
        """For each priority, how many slots it must leave free."""
        reserve, kept, above = [0] * len(Priority), 0, 0.0
        # Chance swings in demand go as the square root of the size, so a large limit needs less.
        most = min(size * MOST_RESERVED, math.sqrt(size))
        for priority in range(len(Priority) - 1, 0, -1):
            if now < self._in_use_until[priority]:
                above = min(0.99, above + max(self._shares[priority], MISS_RATE))
                # Callers who take a share s of the freed slots use up r spare ones with chance s^r.
                needed = math.ceil(math.log(MISS_RATE, above))
                # The highest in use gets the most: every step adds to the slots that stand idle.
                kept += max(0, min(needed, math.ceil(most / 2 if kept else most), size - kept - 1))
            reserve[priority - 1] = kept
        return tuple(reserve)


class EarlyShedder:
    """Lets a burst queue for all of max_wait, but keeps a queue that never drains short."""

    __slots__ = ("_drained_by", "_overloaded_until", "_queued_since")

    def __init__(self) -> None:
        self._queued_since = [0.0] * len(Priority)
        self._drained_by = [0.0] * len(Priority)
        self._overloaded_until = [-math.inf] * len(Priority)

    def refuses(self, priority: int, ahead: int, gap: float, max_wait: float, now: float) -> bool:
        """`ahead` callers wait in front of this one, and a slot frees every `gap` seconds."""
        if not ahead:
            self._queued_since[priority] = self._drained_by[priority] = now
        expected_wait = (ahead + 1) * gap
        # A burst that was let in is served within max_wait, and the queue behind it shrinks.
        drained_by = now + expected_wait / SLOWEST_DRAIN
        draining = drained_by <= self._drained_by[priority]
        if not draining:
            self._drained_by[priority] = drained_by
        standing = not draining and now - self._queued_since[priority] > max_wait
        if not (standing or now < self._overloaded_until[priority]):
            return expected_wait > max_wait
        if expected_wait <= (max_wait * SHORT_WAIT if ahead else max_wait):
            return False
        self._overloaded_until[priority] = now + max_wait
        return True
