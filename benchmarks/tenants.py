"""Quiet tenants beside one that floods, on virtual time.

The dependency has 40 workers, and a call takes 100 ms on average (log-normal, sigma 0.5). Ten quiet
tenants together ask for a fifth of that capacity, and one asks for five times all of it. Callers
arrive at random (Poisson) for 40 s, of which the first 10 are left out.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from aiobulkhead import Bulkhead, BulkheadFull, Fixed
from aiobulkhead._window import quantile
from tests.support import virtual_time

from .report import table

WORKERS, HOLD, SIGMA = 40, 0.1, 0.5
WARM_UP, SECONDS = 10, 30
# What each tenant asks for, as a share of the capacity.
FLOOD = {"flood": 5.0}
QUIET = {f"quiet {number}": 0.02 for number in range(10)}


@dataclass
class Result:
    quiet_calls: int = 0
    quiet_waits: list[float] = field(default_factory=list)  # of those that were served
    busy: float = 0  # worker-seconds

    def cells(self) -> tuple[str, ...]:
        busy = f"{self.busy / WORKERS / SECONDS:.1%}"
        if not self.quiet_calls:
            return "", "", busy
        served = len(self.quiet_waits) / self.quiet_calls
        return f"{served:.1%}", f"{quantile(sorted(self.quiet_waits), 0.99) * 1000:.0f} ms", busy


async def offer(bulkhead: Bulkhead, loads: Mapping[str, float], named: bool) -> Result:
    rng, result, start = random.Random(0), Result(), time.monotonic() + WARM_UP
    workers, end = asyncio.Semaphore(WORKERS), start + SECONDS

    async def work() -> None:
        async with workers:
            began = time.monotonic()
            await asyncio.sleep(rng.lognormvariate(math.log(HOLD) - SIGMA**2 / 2, SIGMA))
            result.busy += max(0, min(time.monotonic(), end) - max(began, start))

    async def call(tenant: str) -> None:
        arrived = time.monotonic()
        counted = tenant in QUIET and arrived >= start
        result.quiet_calls += counted
        try:
            async with bulkhead.acquire(tenant=tenant if named else None):
                if counted:
                    result.quiet_waits.append(time.monotonic() - arrived)
                await work()
        except BulkheadFull:
            pass

    async def arrivals(tenant: str, load: float) -> None:
        while time.monotonic() < end:
            await asyncio.sleep(rng.expovariate(load * WORKERS / HOLD))
            tasks.create_task(call(tenant))

    async with asyncio.TaskGroup() as tasks:
        for tenant, load in loads.items():
            tasks.create_task(arrivals(tenant, load))
    return result


def main() -> None:
    logging.disable(logging.WARNING)
    fixed, rows = {"policy": Fixed(), "initial_limit": WORKERS}, []
    for case, options, loads, named in (
        ("fixed at 40, without `tenant=`", fixed, FLOOD | QUIET, False),
        ("fixed at 40", fixed, FLOOD | QUIET, True),
        ("`Auto`", {}, FLOOD | QUIET, True),
        ("fixed at 40, the flood alone", fixed, FLOOD, True),
    ):
        for max_wait in (0, 1):
            bulkhead = Bulkhead("service", max_wait=max_wait, **options)
            result = virtual_time.run(offer(bulkhead, loads, named))
            rows.append((case, f"{max_wait} s", *result.cells()))
    header = "limit", "max_wait", "quiet calls served", "their wait, p99", "workers busy"
    table("tenants", header, rows)


if __name__ == "__main__":
    main()
