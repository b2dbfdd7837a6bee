"""A flood beside quiet callers, at a fixed limit of 40."""

import asyncio
import random
import time
from collections import Counter

import pytest

from aiobulkhead import BulkheadFull
from tests.support.core_helpers import fixed
from tests.support.virtual_time import on_virtual_time

LIMIT, HOLD, SECONDS = 40, 1.0, 60


async def offer(loads, label, max_wait, alike=False):
    """Each holder asks for its load times the capacity. The calls served, and the slots held."""
    bulkhead, rng = fixed(LIMIT, max_wait=max_wait), random.Random(0)
    asked, served, held, end = Counter(), Counter(), Counter(), time.monotonic() + SECONDS

    async def call(name):
        asked[name] += 1
        try:
            async with bulkhead.acquire(**{label: name}):
                seconds = HOLD if alike else rng.expovariate(1 / HOLD)
                served[name] += 1
                held[name] += max(0, min(seconds, end - time.monotonic())) / SECONDS
                await asyncio.sleep(seconds)
        except BulkheadFull:
            pass

    async with asyncio.TaskGroup() as tasks:
        while time.monotonic() < end:
            await asyncio.sleep(rng.expovariate(sum(loads.values()) * LIMIT / HOLD))
            tasks.create_task(call(*rng.choices(list(loads), list(loads.values()))))
    return asked, served, held


@pytest.mark.parametrize(
    ("quiet", "label", "max_wait"),
    [(10, "tenant", 0), (1, "tenant", 0), (10, "tenant", 0.01), (10, "tenant", 2), (3, "kind", 0)],
)
@on_virtual_time
async def test_quiet_ones_are_served_beside_a_flood_and_the_slots_stay_busy(quiet, label, max_wait):
    loads = {f"quiet {number}": 0.2 / quiet for number in range(quiet)}
    asked, served, held = await offer({"flood": 5, **loads}, label, max_wait)
    assert sum(served[name] for name in loads) >= 0.98 * sum(asked[name] for name in loads)
    assert held.total() >= 0.88 * LIMIT


@on_virtual_time
async def test_quiet_ones_are_served_though_calls_of_one_length_end_in_waves():
    loads = {f"quiet {number}": 0.05 for number in range(4)}
    asked, served, held = await offer({"flood": 5, **loads}, "tenant", 0, alike=True)
    # The flood's first wave takes every slot before any is kept, which costs 1.5% of this run.
    assert sum(served[name] for name in loads) >= 0.97 * sum(asked[name] for name in loads)
    assert held.total() >= 0.88 * LIMIT


@pytest.mark.parametrize("max_wait", [0, 2])
@on_virtual_time
async def test_two_floods_of_different_sizes_get_about_half_each(max_wait):
    *_, held = await offer({"large": 5, "small": 1}, "tenant", max_wait)
    assert held["small"] >= 0.4 * held.total()
    assert held.total() >= 0.88 * LIMIT
