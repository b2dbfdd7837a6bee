import asyncio
import time
from contextlib import suppress

from aiobulkhead import Bulkhead, BulkheadFull, Fixed, Outcome


def fixed(limit, name="dep", **options):
    return Bulkhead(name, initial_limit=limit, policy=Fixed(), **options)


class Spy:
    """A policy that keeps what it is told, and decides whatever `decide` returns."""

    state = "spying"

    def __init__(self, decide=lambda load: None, interval=0.1):
        self.decide, self.interval = decide, interval
        self.samples, self.loads = [], []

    def start(self):
        return self

    def record(self, began, latency, held, outcome):
        self.samples.append((round(latency, 6), round(held, 6), outcome))

    def tick(self, load):
        self.loads.append(load)
        return self.decide(load)

    @property
    def outcomes(self):
        return [outcome for *_, outcome in self.samples]


async def settle():
    """Let every task that can run do so, without moving the clock."""
    for _ in range(10):
        await asyncio.sleep(0)


async def call(entry, seconds=0.0, outcome=Outcome.SUCCESS):
    async with entry as permit:
        await asyncio.sleep(seconds)
        permit.report(outcome)


async def attempt(entry, seconds=0.0):
    """The reason for the call's refusal, or None if it was served."""
    try:
        await call(entry, seconds)
    except BulkheadFull as refusal:
        return refusal.reason


async def hold(entry):
    """A task that holds a slot, or waits for one, until it is cancelled."""

    async def stay():
        async with entry:
            await asyncio.Event().wait()

    task = asyncio.create_task(stay())
    await settle()
    return task


async def end(*tasks):
    for task in tasks:
        task.cancel()
    for task in tasks:
        with suppress(asyncio.CancelledError):
            await task


async def assert_whole(bulkhead):
    """Exactly `limit` slots can be had: none was lost, and none freed twice."""
    assert (bulkhead.in_flight, bulkhead.waiting, bulkhead.stats().oldest_call_age) == (0, 0, 0)
    calls = [attempt(bulkhead.acquire(max_wait=0)) for _ in range(bulkhead.limit + 1)]
    assert await asyncio.gather(*calls) == [None] * bulkhead.limit + ["full"]


def wait_until(condition):
    """Block until another thread has made it true."""
    deadline = time.perf_counter() + 30
    while not condition():
        assert time.perf_counter() < deadline, "it never came true"
        time.sleep(0.0005)
