"""Staying away from a host for as long as its Retry-After asks."""

import asyncio
import time

from .._bulkhead import Bulkhead
from .._types import Reason

# After the pause one request goes out, and the number doubles at this interval in seconds.
# Shorter, and a host that is still refusing cannot say so before the crowd arrives.
STEP = 0.2
STEPS = 10  # after which the ramp is past any likely limit


def pause(bulkhead: Bulkhead, seconds: float) -> None:
    until = time.monotonic() + seconds
    for ceiling in bulkhead._ceilings:
        if isinstance(ceiling, _Pause):
            ceiling.until = max(ceiling.until, until)
            bulkhead._refresh()
            return
    bulkhead._add_ceiling(_Pause(bulkhead, until))


class _Pause:
    reason = Reason.PAUSED

    def __init__(self, bulkhead: Bulkhead, until: float) -> None:
        self._bulkhead, self.until = bulkhead, until
        self._schedule()

    def slots(self, now: float) -> int | None:
        if now < self.until:
            return 0
        step = int((now - self.until) / STEP)
        return 1 << step if step < STEPS else None

    def notice(self, found_slot: bool) -> None:
        if self._loop is not asyncio.get_running_loop():  # the timer ended with the last loop
            self._schedule()

    def _schedule(self) -> None:
        left = self.until - time.monotonic()
        self._loop = asyncio.get_running_loop()
        # A millisecond late, since a timer that fires early would find nothing changed.
        self._loop.call_later((left if left > 0 else left % STEP) + 0.001, self._step)

    def _step(self) -> None:
        self._bulkhead._refresh()
        if self in self._bulkhead._ceilings:
            self._schedule()
