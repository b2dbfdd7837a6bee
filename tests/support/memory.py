"""What an idle bulkhead keeps allocated."""

import asyncio
import gc
import time
import tracemalloc
from collections.abc import Awaitable, Callable

from aiobulkhead import Bulkhead, Outcome
from aiobulkhead._journal import HISTORY

from . import virtual_time


async def fresh() -> Bulkhead:
    return Bulkhead("idle")


async def used() -> Bulkhead:
    bulkhead = Bulkhead("idle", initial_limit=4, max_limit=16, max_wait=None)

    async def call(_: int) -> None:
        async with bulkhead as permit:
            workers = 4 if time.monotonic() % 60 < 30 else 12
            if bulkhead.in_flight > 2 * workers:
                permit.report(Outcome.OVERLOAD)
            await asyncio.sleep(0.5 * max(1, bulkhead.in_flight / workers))

    await asyncio.gather(*map(call, range(4000)))
    for limit in range(HISTORY - len(bulkhead.adjustments)):
        bulkhead.resize(1 + limit % 16)
    return bulkhead


def bytes_each(make: Callable[[], Awaitable[Bulkhead]], count: int) -> int:
    async def measure() -> int:
        tracemalloc.start()
        bulkheads = [await make() for _ in range(count)]
        await asyncio.sleep(0)
        gc.collect()
        with_them = tracemalloc.get_traced_memory()[0]
        bulkheads.clear()
        gc.collect()
        without = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return (with_them - without) // count

    return virtual_time.run(measure())
