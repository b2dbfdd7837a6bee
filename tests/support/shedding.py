"""Random arrivals of mixed priorities at a bulkhead with a fixed limit."""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiobulkhead import Bulkhead, BulkheadFull, Fixed, Priority
from aiobulkhead._window import quantile

SLOTS, HOLD, SIGMA = 100, 0.1, 0.5
CAPACITY = SLOTS / HOLD
A_TENTH_CRITICAL = {Priority.CRITICAL: 0.1, Priority.NORMAL: 0.9}
ALL_FOUR = {Priority.CRITICAL: 0.1, Priority.HIGH: 0.1, Priority.NORMAL: 0.3, Priority.LOW: 0.5}


@dataclass
class Result:
    calls: list[tuple[Priority, bool, float]]  # whether it was served, and how long it waited
    goodput: float = 0

    def served(self, priority: Priority | None = None) -> float:
        served = [ok for rank, ok, _ in self.calls if priority in (None, rank)]
        return sum(served) / len(served)

    def wait(self, served: bool, q: float) -> float:
        return quantile(sorted(wait for _, ok, wait in self.calls if ok == served), q)


async def offer(
    bulkhead: Bulkhead,
    load: float,
    mix: Mapping[Priority, float] | None = None,
    burst: int = 0,
    warm_up: float = 5,
    seconds: float = 15,
) -> Result:
    """Offer `load` times the capacity. The burst comes as the warm-up ends."""
    rng, result, start = random.Random(0), Result([]), time.monotonic() + warm_up
    mix = mix or {Priority.NORMAL: 1}

    async def call() -> None:
        arrived, (priority,) = time.monotonic(), rng.choices(list(mix), list(mix.values()))
        try:
            async with bulkhead.acquire(priority=priority):
                fate = priority, True, time.monotonic() - arrived
                result.goodput += (start <= time.monotonic() < start + seconds) / seconds / CAPACITY
                await asyncio.sleep(rng.lognormvariate(math.log(HOLD) - SIGMA**2 / 2, SIGMA))
        except BulkheadFull:
            fate = priority, False, time.monotonic() - arrived
        if arrived >= start:
            result.calls.append(fate)

    async with asyncio.TaskGroup() as tasks:
        while time.monotonic() < start + seconds:
            await asyncio.sleep(rng.expovariate(load * CAPACITY))
            tasks.create_task(call())
            while burst and time.monotonic() >= start:
                tasks.create_task(call())
                burst -= 1
    return result


def bulkhead(**options: Any) -> Bulkhead:
    return Bulkhead("dependency", initial_limit=SLOTS, policy=Fixed(), **options)
