"""A long batch through `Bulkhead.map`, against a dependency that answers 429 beyond its limit."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from aiobulkhead import Bulkhead, Fixed, Quota

CALLS, SECONDS, RETRIES = 50_000, 10, 10


class TooManyRequests(Exception):
    status = 429

    def __init__(self, retry_after: int | None = None) -> None:
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}


class Dependency:
    """Serves `concurrency` calls at once, and `quota` in each minute of the clock."""

    def __init__(self, concurrency: float = math.inf, quota: float = math.inf, hint: bool = False):
        self.concurrency, self.quota, self.hint = concurrency, quota, hint
        self.rate = min(concurrency / SECONDS, quota / 60)
        self.requests = self.refused = self.in_flight = self.used = 0
        self.minute, self.rng = -1.0, random.Random(0)

    async def call(self, item: int) -> int:
        self.requests += 1
        minute, second = divmod(time.monotonic(), 60)
        if minute != self.minute:
            self.minute, self.used = minute, 0
        if self.in_flight >= self.concurrency or self.used >= self.quota:
            self.refused += 1
            await asyncio.sleep(0.05)
            raise TooManyRequests(math.ceil(60 - second) if self.hint else None)
        self.in_flight += 1
        self.used += 1
        await asyncio.sleep(SECONDS * self.rng.uniform(0.5, 1.5))
        self.in_flight -= 1
        return item


DEPENDENCIES: dict[str, Callable[[], Dependency]] = {
    "200 at once": partial(Dependency, concurrency=200),
    "600 a minute, with Retry-After": partial(Dependency, quota=600, hint=True),
    "600 a minute, without": partial(Dependency, quota=600),
}


@dataclass
class Result:
    lost: int
    refused: float  # of the requests sent
    slowdown: float  # the time taken, to the ideal


async def run_batch(
    dependency: Dependency, ordered: bool = True, quotas: Sequence[Quota] = ()
) -> Result:
    random.seed(0)  # the jitter of retries
    began, done = time.monotonic(), set()
    async with Bulkhead("batch", quotas=quotas).map(
        dependency.call, range(CALLS), ordered=ordered, retries=RETRIES, return_exceptions=True
    ) as results:
        async for result in results:
            if not isinstance(result, Exception):
                done.add(result)
    slowdown = (time.monotonic() - began) * dependency.rate / CALLS
    return Result(CALLS - len(done), dependency.refused / dependency.requests, slowdown)


async def slowdown_by_one_pause(limit: int, seconds: float, pause: int) -> float:
    """The worst case in order: the first item is told to wait as long as the whole job takes."""
    refusals = [TooManyRequests(pause)]

    async def call(item: int) -> None:
        if refusals:
            raise refusals.pop()
        await asyncio.sleep(seconds)

    bulkhead, began = Bulkhead("batch", policy=Fixed(), initial_limit=limit), time.monotonic()
    async with bulkhead.map(call, range(round(pause * limit / seconds)), retries=1) as results:
        async for _ in results:
            pass
    return (time.monotonic() - began) / pause
