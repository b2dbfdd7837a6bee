import asyncio
import itertools
import time

import httpx
import pytest

from .core_helpers import assert_whole

EITHER_ORDER = pytest.mark.parametrize("ordered", [True, False])


async def nap(seconds):
    await asyncio.sleep(seconds)
    return seconds


async def collect(bulkhead, fn, items, **options):
    async with bulkhead.map(fn, items, **options) as results:
        return [result async for result in results]


async def slowly(items):
    for item in items:
        await asyncio.sleep(0.001)
        yield item


class Endless:
    """Items without end, which counts how many were pulled."""

    def __init__(self, *first):
        self.pulled, self.first = 0, first

    def __iter__(self):
        for item in itertools.chain(self.first, itertools.repeat(1)):
            self.pulled += 1
            yield item


async def assert_nothing_left(bulkhead):
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await assert_whole(bulkhead)


class Flaky:
    """Raises these errors in turn, and then succeeds."""

    def __init__(self, *errors):
        self.errors, self.times = list(errors), []

    async def __call__(self, item):
        self.times.append(time.monotonic())
        if self.errors:
            raise self.errors.pop(0)
        return item

    @property
    def pauses(self):
        return [after - before for before, after in itertools.pairwise(self.times)]


def throttled(headers):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(429, headers=headers))
