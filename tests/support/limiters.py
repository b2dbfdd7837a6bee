"""The limiters under comparison, behind one interface."""

from collections.abc import Callable
from contextlib import asynccontextmanager

import gentlify

from aiobulkhead import AIMD, PID, Bulkhead, BulkheadFull, Fixed, Reason

UNLIMITED = 1_000_000


class Gentlify:
    """At most 200 at once and no dispatch interval. It cannot fail fast, so that is added here."""

    def __init__(self, max_wait: float | None) -> None:
        self._throttle = gentlify.Throttle(max_concurrency=200, min_dispatch_interval=0)
        self._max_wait, self._in_flight = max_wait, 0

    @property
    def limit(self) -> int:
        return self._throttle.snapshot().concurrency

    @asynccontextmanager
    async def acquire(self):
        if self._max_wait == 0 and self._in_flight >= self.limit:
            raise BulkheadFull("gentlify", self.limit, Reason.FULL)
        async with self._throttle.acquire():
            self._in_flight += 1
            try:
                yield None
            finally:
                self._in_flight -= 1


Limiter = Bulkhead | Gentlify
# Given the callers' max_wait, the dependency's healthy latency, and the limit to start from.
Factory = Callable[[float | None, float, int], Limiter]


def fixed(limit: int) -> Factory:
    return lambda max_wait, latency, initial: Bulkhead(
        "fixed", policy=Fixed(), initial_limit=limit, max_limit=UNLIMITED, max_wait=max_wait
    )


def adaptive(policy: Callable[[float], object]) -> Factory:
    return lambda max_wait, latency, initial: Bulkhead(
        "adaptive", policy=policy(latency), initial_limit=initial, max_wait=max_wait
    )


LIMITERS: dict[str, Factory] = {
    "no limit": fixed(UNLIMITED),
    "fixed at 20": fixed(20),
    "fixed at 100": fixed(100),
    "AIMD": adaptive(lambda latency: AIMD()),
    # PID has no default, so it alone is told the answer: a quarter above the healthy latency.
    "PID": adaptive(lambda latency: PID(target_latency=1.25 * latency)),
    "gentlify": lambda max_wait, latency, initial: Gentlify(max_wait),
    "Auto": adaptive(lambda latency: None),
}
