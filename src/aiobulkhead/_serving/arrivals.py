"""Bringing the queue for the CPU into view."""

from .._runtime.loops import require_loop

# Connections taken from the accept queue, for each slot, before the admitted requests run.
# Lower lets that queue grow at a smaller overload; higher spends more of a flood on refusing.
MOST_DRAINED = 10


class Arrivals:
    def __init__(self) -> None:
        self.count = 0

    async def let_in(self, limit: int) -> None:
        """Make the requests that wait for the CPU meet the limit, and their wait count as latency.

        A handler that never awaits would otherwise always be the only call in flight.
        """
        checkpoint = require_loop().checkpoint
        await checkpoint()  # lets in all that were read in the same turn of the loop
        # uvloop accepts only one new connection a turn, so go on while they come one at a time.
        for _ in range(MOST_DRAINED * max(1, limit)):
            before = self.count
            await checkpoint()
            if self.count != before + 1:
                return
