"""What a bulkhead with the default policy costs, in CPU time and in memory.

Times are process CPU time, with the collector on. Memory is what `tracemalloc` finds still
allocated, over many bulkheads. Growth is the size of all that the bulkhead refers to, since tracing
millions of calls would take minutes.
"""

import asyncio
import gc
import itertools
import logging
import random
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from prometheus_client import CollectorRegistry

from aiobulkhead import Bulkhead, Priority
from aiobulkhead.prometheus import instrument
from tests.support.memory import bytes_each, fresh, used

from .report import table
from .timing import CALLS, compare, empty_blocks

Rows = AsyncIterator[tuple[str, ...]]
TASKS = 10_000


async def with_max_wait(bulkhead: Bulkhead) -> float:
    began = time.process_time()
    for _ in range(CALLS):
        async with bulkhead.acquire(max_wait=1):
            pass
    return (time.process_time() - began) / CALLS


async def with_priorities(bulkhead: Bulkhead) -> float:
    priorities = list(itertools.islice(itertools.cycle(Priority), CALLS))
    began = time.process_time()
    for priority in priorities:
        async with bulkhead.acquire(max_wait=1, priority=priority):
            pass
    return (time.process_time() - began) / CALLS


async def with_tenants(bulkhead: Bulkhead, tenants: Iterator[int], calls: int = CALLS) -> float:
    began = time.process_time()
    for tenant in itertools.islice(tenants, calls):
        async with bulkhead.acquire(kind="search", tenant=tenant):
            pass
    return (time.process_time() - began) / calls


async def blocking(limiter: Any) -> float:
    def run() -> float:
        began = time.thread_time()
        for _ in range(CALLS):
            with limiter:
                pass
        return (time.thread_time() - began) / CALLS

    return await asyncio.to_thread(run)


def instrumented() -> Bulkhead:
    bulkhead = Bulkhead("instrumented")
    instrument(bulkhead, registry=CollectorRegistry())
    return bulkhead


async def uncontended() -> Rows:
    semaphore = partial(empty_blocks, asyncio.Semaphore(20))
    ten, endless = itertools.cycle(range(10)), itertools.count()
    for case, ours in {
        "`async with bulkhead`": partial(empty_blocks, Bulkhead("free")),
        "the same, with Prometheus": partial(empty_blocks, instrumented()),
        "`acquire(max_wait=1)`": partial(with_max_wait, Bulkhead("free")),
        "the same, with four priorities and Prometheus": partial(with_priorities, instrumented()),
        "`acquire(kind=, tenant=)`, ten tenants": partial(with_tenants, Bulkhead("free"), ten),
        "the same, a new tenant each call": partial(with_tenants, Bulkhead("free"), endless),
    }.items():
        yield case, *await compare(ours, semaphore, 400)
    ours, peer = partial(blocking, Bulkhead("free")), partial(blocking, threading.Semaphore(20))
    yield "`with bulkhead`, beside `threading.Semaphore`", *await compare(ours, peer, 400)


async def queueing(make: Callable[[], Any]) -> float:
    limiter = make()

    async def call() -> None:
        async with limiter:
            await asyncio.sleep(0)

    began = time.process_time()
    await asyncio.gather(*(call() for _ in range(TASKS)))
    return (time.process_time() - began) / TASKS


async def contended() -> Rows:
    peer = partial(queueing, lambda: asyncio.Semaphore(100))
    for max_wait in (None, 60):
        make = partial(Bulkhead, "queue", min_limit=100, max_limit=100, max_wait=max_wait)
        case = f"{TASKS:,} tasks for 100 slots, `max_wait={max_wait}`"
        yield case, *await compare(partial(queueing, make), peer, 10)


async def through_exit_stacks(in_flight: int) -> float:
    bulkhead = Bulkhead("wide", min_limit=in_flight + 1, max_limit=in_flight + 1)
    done = asyncio.Event()

    async def hold() -> None:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(bulkhead)
            await done.wait()

    holders = asyncio.gather(*(hold() for _ in range(in_flight)))
    await asyncio.sleep(0)
    assert bulkhead.in_flight == in_flight
    began = time.process_time()
    for _ in range(CALLS):
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(bulkhead)
    spent = time.process_time() - began
    done.set()
    await holders
    return spent / CALLS


async def cancelling(wait: Callable[[], Any], waiters: int) -> float:
    tasks = [asyncio.create_task(wait()) for _ in range(waiters)]
    await asyncio.sleep(0)
    random.Random(0).shuffle(tasks)
    gc.collect()
    began = time.process_time()
    for task in tasks:
        task.cancel()
    await asyncio.sleep(0)
    spent = time.process_time() - began
    assert all(task.cancelled() for task in tasks)
    return spent / waiters


async def at_scale() -> Rows:
    many, few = partial(through_exit_stacks, 10_000), partial(through_exit_stacks, 10)
    yield "a call through an `AsyncExitStack`", "10,000 and 10", *await compare(many, few, 15)

    closed = Bulkhead("closed", max_wait=None)
    closed.pin(0)
    for case, wait in {
        "cancelling a waiter, in random order": partial(empty_blocks, closed, 1),
        "cancelling a task with no bulkhead": lambda: asyncio.Event().wait(),
    }.items():
        many, few = partial(cancelling, wait, 100_000), partial(cancelling, wait, 10_000)
        yield case, "100,000 and 10,000", *await compare(many, few, 3)


def reachable_bytes(root: object) -> int:
    shared = type | ModuleType | FunctionType | asyncio.AbstractEventLoop
    seen, pending = {}, [root]
    while pending:
        if id(item := pending.pop()) not in seen and not isinstance(item, shared):
            seen[id(item)] = item
            pending += gc.get_referents(item)
    return sum(map(sys.getsizeof, seen.values()))


async def growth(load: Callable[..., Any], first: int, last: int) -> str:
    bulkhead = Bulkhead("busy")
    await load(bulkhead, calls=first)
    before = reachable_bytes(bulkhead)
    await load(bulkhead, calls=last - first)
    return f"{reachable_bytes(bulkhead) - before:+,}"


def memory() -> Iterator[tuple[str, str]]:
    yield "an idle bulkhead, new", f"{bytes_each(fresh, 1000):,}"
    yield "an idle bulkhead, after overload and with a full history", f"{bytes_each(used, 3):,}"
    yield "from call 1 million to call 10 million", asyncio.run(growth(empty_blocks, 10**6, 10**7))
    new_tenants = partial(with_tenants, tenants=itertools.count())
    yield "from tenant 10,000 to tenant 1 million", asyncio.run(growth(new_tenants, 10**4, 10**6))


async def collect(*sources: Rows) -> list[tuple[str, ...]]:
    return [row for source in sources async for row in source]


def main() -> None:
    logging.disable(logging.WARNING)
    header = "a call", "µs", "semaphore, µs", "ratio"
    table("overhead", header, asyncio.run(collect(uncontended(), contended())))
    header = "one operation", "among so many", "µs, many", "µs, few", "ratio"
    table("scale", header, asyncio.run(collect(at_scale())))
    table("memory", ("memory", "bytes"), memory())


if __name__ == "__main__":
    main()
