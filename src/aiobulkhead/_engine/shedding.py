"""`shed_early`: refusing at once a caller who would only join a standing queue."""

import math

from .._types import Priority

# The part of max_wait allowed under lasting overload. Lower risks an idle slot.
SHORT_WAIT = 0.1
# A queue whose wait falls by this many seconds a second is draining. Higher sheds the traffic
# that follows a burst; lower lets a queue stand.
SLOWEST_DRAIN = 0.1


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
