"""AIMD, PID and Fixed, through a real bulkhead on virtual time."""

import asyncio
import dataclasses
import itertools
import math
import random
import statistics
import time

import pytest

from aiobulkhead import AIMD, PID, Bulkhead, BulkheadGroup, Fixed, Outcome
from tests.support.core_helpers import call, end, hold
from tests.support.virtual_time import on_virtual_time


async def wave(bulkhead, calls, seconds, failures=0):
    """That many calls at once, and then a tick."""
    outcomes = [Outcome.FAILURE] * failures + [Outcome.SUCCESS] * (calls - failures)
    await asyncio.gather(*(call(bulkhead, seconds, outcome) for outcome in outcomes[::-1]))
    await asyncio.sleep(0.11)
    await call(bulkhead, 0, Outcome.IGNORE)


async def drive(bulkhead, callers, seconds, latency, outcome=lambda: Outcome.SUCCESS):
    """Callers who call again at once. Returns each call's latency."""
    until, latencies = time.monotonic() + seconds, []

    async def caller():
        while time.monotonic() < until:
            async with bulkhead.acquire(max_wait=None) as permit:
                if time.monotonic() < until:
                    latencies.append(latency())
                    result = outcome()
                    await asyncio.sleep(latencies[-1])
                    permit.report(result)
                else:
                    permit.report(Outcome.IGNORE)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return latencies


def test_aimd_defaults():
    assert dataclasses.astuple(AIMD()) == (100, 10, 5, 0.5, 0.2, 0.05, 0.01, 0.8, 1)


def test_database_preset_is_more_cautious_and_cache_preset_quicker():
    database, usual, cache = AIMD.database(), AIMD(), AIMD.cache()
    assert database.cooldown > usual.cooldown > cache.cooldown
    assert database.backoff < usual.backoff
    assert cache.increase > usual.increase


@pytest.mark.parametrize(
    ("seconds", "failures", "limit"),
    [
        (0.1, 0, 104),
        (0.1, 1, 103),
        (0.1, 5, 103),
        (0.1, 6, 82),
        (0.21, 0, 103),
        (0.49, 0, 103),
        (0.51, 0, 82),
    ],
)
@on_virtual_time
async def test_aimd_cuts_holds_or_grows_by_its_thresholds(seconds, failures, limit):
    bulkhead = Bulkhead("dep", initial_limit=103, policy=AIMD())
    await wave(bulkhead, 100, seconds, failures)
    assert bulkhead.limit == limit


@on_virtual_time
async def test_aimd_needs_ten_samples():
    bulkhead = Bulkhead("dep", policy=AIMD())
    await wave(bulkhead, 9, 0.1, failures=9)
    assert bulkhead.limit == 20
    await wave(bulkhead, 1, 0.1)
    assert bulkhead.limit == 16


@on_virtual_time
async def test_aimd_leaves_five_seconds_between_changes():
    bulkhead = Bulkhead("dep", policy=AIMD())
    await drive(bulkhead, 30, 60, lambda: 0.6)
    changes = bulkhead.adjustments
    assert [change.new for change in changes] == [16, 12, 9, 7, 5, 4, 3, 2, 1]
    assert all(b.time - a.time >= 5 for a, b in itertools.pairwise(changes))


@on_virtual_time
async def test_aimd_never_judges_the_same_samples_twice():
    bulkhead = Bulkhead("dep", policy=AIMD())
    await wave(bulkhead, 20, 0.1, failures=20)
    for _ in range(9):
        await asyncio.sleep(10)
        await wave(bulkhead, 1, 0.1)
    assert [change.new for change in bulkhead.adjustments] == [16]


@on_virtual_time
async def test_aimd_does_not_grow_a_limit_that_is_not_used():
    bulkhead = Bulkhead("dep", policy=AIMD())
    await drive(bulkhead, 3, 60, lambda: 0.1)
    assert bulkhead.limit == 20


@on_virtual_time
async def test_aimd_at_its_maximum_cuts_without_delay():
    bulkhead = Bulkhead("dep", max_limit=20, policy=AIMD())
    await wave(bulkhead, 20, 0.1)
    await wave(bulkhead, 20, 0.1, failures=20)
    assert bulkhead.limit == 16


@on_virtual_time
async def test_aimd_counts_a_call_that_hangs_as_slow_and_only_once():
    async with BulkheadGroup(policy=AIMD()) as group:
        bulkhead = group.bulkhead("dep")
        calls = asyncio.gather(*(call(bulkhead, 60) for _ in range(20)))
        await asyncio.sleep(1)
        assert bulkhead.limit == 16
        await calls
        await asyncio.sleep(60)
        assert bulkhead.limit == 16


@on_virtual_time
async def test_aimd_does_not_count_a_long_stream_as_slow():
    async def stream():
        async with bulkhead as permit:
            permit.report(Outcome.SUCCESS)
            await asyncio.sleep(60)

    async with BulkheadGroup(policy=AIMD()) as group:
        bulkhead = group.bulkhead("dep")
        await asyncio.gather(*(stream() for _ in range(20)))
    assert bulkhead.limit >= 20


@on_virtual_time
async def test_policy_is_immutable_and_each_bulkhead_has_its_own_state():
    policy = AIMD()
    sick, well = Bulkhead("sick", policy=policy), Bulkhead("well", policy=policy)
    await asyncio.gather(wave(sick, 20, 0.1, failures=20), wave(well, 20, 0.1))
    assert (sick.limit, well.limit) == (16, 21)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.backoff = 0.5


@pytest.mark.parametrize(
    ("policy", "name", "value"),
    [
        *(
            (AIMD, field.name, v)
            for field in dataclasses.fields(AIMD)
            for v in (-1, math.nan, True)
        ),
        *((PID, field.name, v) for field in dataclasses.fields(PID) for v in (-1, math.nan, True)),
        (AIMD, "backoff", 1),
        (AIMD, "min_samples", 101),
        (AIMD, "fast_latency", 0.6),
        (AIMD, "high_error_rate", 5),
        (PID, "target_latency", 0),
    ],
)
def test_bad_policy_setting_is_refused_by_name(policy, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        policy(**{**({"target_latency": 1} if policy is PID else {}), name: value})


def queueing(bulkhead, workers, service):
    noise = random.Random(0)
    return lambda: service * max(1, bulkhead.in_flight / workers) * noise.uniform(0.7, 1.3)


@pytest.mark.parametrize(("initial_limit", "service"), [(2, 0.01), (150, 0.01), (20, 5)])
@on_virtual_time
async def test_pid_settles_smoothly_on_its_target(initial_limit, service):
    bulkhead = Bulkhead("dep", initial_limit=initial_limit, policy=PID(target_latency=2 * service))
    latency = queueing(bulkhead, 20, service)
    await drive(bulkhead, 160, 200 * service, latency)
    limits = []
    latencies = await drive(
        bulkhead, 160, 100 * service, lambda: limits.append(bulkhead.limit) or latency()
    )
    assert statistics.mean(latencies) == pytest.approx(2 * service, rel=0.05)
    assert 34 <= min(limits) <= max(limits) <= 46


@pytest.mark.parametrize("stuck_latency", [0.02, 2], ids=["at the maximum", "at the minimum"])
@on_virtual_time
async def test_pid_does_not_wind_up_while_it_is_held_at_a_bound(stuck_latency):
    bulkhead = Bulkhead("dep", min_limit=4, max_limit=30, policy=PID(target_latency=0.2))
    await drive(bulkhead, 40, 300 * stuck_latency, lambda: stuck_latency)
    assert bulkhead.limit in (4, 30)
    await drive(bulkhead, 40, 8, queueing(bulkhead, 5, 0.1))
    assert 8 <= bulkhead.limit <= 12


@on_virtual_time
async def test_pid_does_not_grow_a_limit_that_is_not_used():
    bulkhead = Bulkhead("dep", policy=PID(target_latency=1))
    await drive(bulkhead, 3, 60, lambda: 0.1)
    assert bulkhead.limit == 20


@on_virtual_time
async def test_pid_backs_off_from_quick_overloads():
    bulkhead = Bulkhead("dep", policy=PID(target_latency=1))
    await drive(bulkhead, 30, 30, lambda: 0.1, lambda: Outcome.OVERLOAD)
    assert bulkhead.limit == 1


@on_virtual_time
async def test_pid_backs_off_while_every_call_hangs():
    async with BulkheadGroup(policy=PID(target_latency=0.1)) as group:
        bulkhead = group.bulkhead("dep")
        tasks = [await hold(bulkhead) for _ in range(20)]
        await asyncio.sleep(5)
        assert bulkhead.limit < 20
        await end(*tasks)


@on_virtual_time
async def test_fixed_never_moves():
    bulkhead = Bulkhead("dep", policy=Fixed())
    await drive(bulkhead, 30, 60, lambda: 2, lambda: Outcome.OVERLOAD)
    assert (bulkhead.limit, bulkhead.adjustments) == (20, ())


def test_window_too_large_to_allocate_is_a_value_error():
    with pytest.raises(ValueError, match="window must be at most"):
        AIMD(window=10**10)
