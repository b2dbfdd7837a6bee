"""Priorities and `shed_early`, on virtual time.

The bulkhead has a fixed limit of 100, and a call takes 100 ms on average (log-normal, sigma 0.5),
so 1,000 calls a second can be served. Callers arrive at random (Poisson) for 20 s, of which the
first 5 are left out. Goodput is the calls served, as a part of that capacity. A burst is 800 calls
at once, on top of steady traffic at half the capacity.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiobulkhead import Bulkhead, BulkheadFull, Fixed, Priority
from aiobulkhead._window import quantile

from . import virtual_time
from .report import table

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


def main() -> None:
    logging.disable(logging.WARNING)
    rows: list[tuple[str, ...]] = []
    for traffic, mix in (("10% CRITICAL", A_TENTH_CRITICAL), ("10/10/30/50%", ALL_FOUR)):
        for max_wait in (0, 1):
            result = virtual_time.run(offer(bulkhead(max_wait=max_wait), 3, mix))
            served = (f"{result.served(p):.1%}" if p in mix else "" for p in reversed(Priority))
            rows.append((traffic, f"{max_wait} s", *served, f"{result.goodput:.1%}"))
    names = (f"{priority.name} served" for priority in reversed(Priority))
    table("priorities", ("3x overload", "max_wait", *names, "goodput"), rows)

    rows = []
    for traffic, load, burst in (
        ("3x", 3, 0),
        ("1.2x", 1.2, 0),
        ("0.9x", 0.9, 0),
        ("burst", 0.5, 800),
    ):
        for shed_early in (False, True):
            limiter = bulkhead(max_wait=1, shed_early=shed_early)
            result = virtual_time.run(offer(limiter, load, burst=burst))
            waits = result.wait(True, 0.5), result.wait(True, 0.99), result.wait(False, 0.99)
            shares = f"{result.served():.1%}", f"{result.goodput:.1%}"
            rows.append((traffic, str(shed_early), *shares, *(f"{w * 1000:.0f} ms" for w in waits)))
    header = "served", "goodput", "wait, median", "wait, p99", "wait to be refused, p99"
    table("shed_early", ("load, max_wait=1", "shed_early", *header), rows)


if __name__ == "__main__":
    main()
