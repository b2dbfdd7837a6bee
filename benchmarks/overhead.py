"""What a bulkhead costs, with the default policy, as ratios taken in one run.

Times are process CPU time, with the collector on. The two sides of a ratio take turns, and each
keeps its quickest round, so that a busy machine disturbs neither. Memory is what `tracemalloc`
finds still allocated, over many bulkheads. A used one has met overload and recovery on virtual
time, under a long queue, and has a full history. Growth over ten million calls is the size of all
that the bulkhead refers to, since tracing that many would take minutes.
"""

import asyncio
import gc
import logging
import random
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from aiobulkhead import Bulkhead
from tests.support.memory import bytes_each, fresh, used

from .report import table

Round = Callable[[], Awaitable[float]]


async def uncontended(limiter: Any, calls: int = 2_000) -> float:
    began = time.process_time()
    for _ in range(calls):
        async with limiter:
            pass
    return time.process_time() - began


async def queueing(make: Callable[[], Any]) -> float:
    limiter = make()

    async def call() -> None:
        async with limiter:
            await asyncio.sleep(0)

    began = time.process_time()
    await asyncio.gather(*(call() for _ in range(10_000)))
    return time.process_time() - began


async def cancelling(waiters: int, arrange: Callable[[list[Any]], None]) -> float:
    bulkhead = Bulkhead("closed", max_wait=None)
    bulkhead.pin(0)
    return await cancel_all(partial(uncontended, bulkhead, 1), waiters, arrange)


async def cancelling_bare_tasks(waiters: int, arrange: Callable[[list[Any]], None]) -> float:
    async def wait() -> None:
        await asyncio.get_running_loop().create_future()

    return await cancel_all(wait, waiters, arrange)


async def cancel_all(wait: Any, waiters: int, arrange: Callable[[list[Any]], None]) -> float:
    tasks = [asyncio.create_task(wait()) for _ in range(waiters)]
    await asyncio.sleep(0)
    arrange(tasks)
    gc.collect()
    began = time.process_time()
    for task in tasks:
        task.cancel()
    await asyncio.sleep(0)
    spent = time.process_time() - began
    assert all(task.cancelled() for task in tasks)
    return spent


async def ratio(ours: Round, peer: Round, rounds: int) -> str:
    times = []
    for _ in range(rounds):
        gc.collect()
        times.append((await ours(), await peer()))
    quickest_ours, quickest_peer = map(min, zip(*times, strict=True))
    return f"{quickest_ours / quickest_peer:.2f}x"


def reachable_bytes(root: object) -> int:
    shared = type | ModuleType | FunctionType | asyncio.AbstractEventLoop
    seen, pending = {}, [root]
    while pending:
        if id(item := pending.pop()) not in seen and not isinstance(item, shared):
            seen[id(item)] = item
            pending += gc.get_referents(item)
    return sum(map(sys.getsizeof, seen.values()))


async def growth() -> str:
    bulkhead = Bulkhead("busy")
    await uncontended(bulkhead, 1_000_000)
    before = reachable_bytes(bulkhead)
    await uncontended(bulkhead, 9_000_000)
    return f"{reachable_bytes(bulkhead) - before:+} bytes"


async def speeds() -> list[tuple[str, str, str]]:
    ours, peer = partial(uncontended, Bulkhead("free")), partial(uncontended, asyncio.Semaphore(20))
    rows = [("uncontended, to asyncio.Semaphore", await ratio(ours, peer, 300), "3.5x")]
    for max_wait in (None, 60):
        make = partial(Bulkhead, "queue", min_limit=100, max_limit=100, max_wait=max_wait)
        ours, peer = partial(queueing, make), partial(queueing, lambda: asyncio.Semaphore(100))
        case = f"10,000 tasks for 100 slots, max_wait={max_wait}, to asyncio.Semaphore"
        rows.append((case, await ratio(ours, peer, 10), "1.5x"))
    shuffle = random.Random(0).shuffle
    for case, run, arrange, target in (
        ("waiters, oldest first", cancelling, lambda tasks: None, "12x"),
        ("waiters, newest first", cancelling, list.reverse, "12x"),
        ("waiters, shuffled", cancelling, shuffle, "12x"),
        ("tasks with no bulkhead, shuffled", cancelling_bare_tasks, shuffle, ""),
    ):
        many, few = partial(run, 100_000, arrange), partial(run, 10_000, arrange)
        rows.append((f"cancelling 100,000 {case}, to 10,000", await ratio(many, few, 3), target))
    return rows


def main() -> None:
    logging.disable(logging.WARNING)
    rows = [
        *asyncio.run(speeds()),
        ("memory when idle, fresh", f"{bytes_each(fresh, 1000):,} bytes", "8 KB"),
        ("memory when idle, after use", f"{bytes_each(used, 3):,} bytes", "8 KB"),
        ("growth from call 1 million to call 10 million", asyncio.run(growth()), "flat"),
    ]
    table("overhead", ("case", "measured", "target"), rows)


if __name__ == "__main__":
    main()
