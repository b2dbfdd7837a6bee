"""Priorities, shed_early and enforce=False."""

import asyncio
import time

import pytest

from aiobulkhead import Bulkhead, Decision, Priority, Reason
from aiobulkhead._bulkhead import runtime_of
from tests.support import shedding
from tests.support.core_helpers import Spy, assert_whole, attempt, call, end, fixed, hold
from tests.support.virtual_time import on_virtual_time

LOW, NORMAL, HIGH, CRITICAL = Priority


async def offer(bulkhead, load, *args, **kwargs):
    return await shedding.offer(bulkhead, load, *args, **{"warm_up": 1.5, "seconds": 2, **kwargs})


async def fill(bulkhead, priority, calls=30):
    """How many of these calls, made at once, are served."""
    attempts = (attempt(bulkhead.acquire(priority=priority), 0.01) for _ in range(calls))
    return (await asyncio.gather(*attempts)).count(None)


@on_virtual_time
async def test_waiters_are_served_by_priority_and_then_in_order():
    bulkhead, served = fixed(1, max_wait=None), []

    async def wait(number, priority):
        async with bulkhead.acquire(priority=priority):
            served.append(number)
            await asyncio.sleep(1)

    await asyncio.gather(*map(wait, range(8), [LOW, LOW, NORMAL, CRITICAL, HIGH] * 2))
    assert served == [0, 3, 4, 2, 7, 1, 5, 6]


@on_virtual_time
async def test_full_queue_drops_its_newest_lowest_waiter_for_a_higher_one():
    bulkhead = fixed(1, max_wait=None, max_waiting=2)
    calls = (attempt(bulkhead.acquire(priority=p), 1) for p in (LOW, LOW, LOW, HIGH, LOW))
    assert await asyncio.gather(*calls) == [None, None, "queue_full", None, "queue_full"]
    await assert_whole(bulkhead)


@on_virtual_time
async def test_headroom_is_kept_only_while_a_higher_priority_is_in_use():
    bulkhead = fixed(10)
    assert await fill(bulkhead, LOW) == 10
    await call(bulkhead.acquire(priority=CRITICAL))
    assert await asyncio.gather(fill(bulkhead, LOW), fill(bulkhead, CRITICAL)) == [8, 2]
    assert bulkhead.stats().rejected_by_reason[Reason.RESERVED] == 22
    await asyncio.sleep(6)
    assert await fill(bulkhead, LOW) == 10


@on_virtual_time
async def test_one_call_at_a_high_priority_leaves_later_calls_nothing_to_check():
    limiter = runtime_of(bulkhead := fixed(10)).limiter
    await call(bulkhead.acquire(priority=HIGH))
    assert limiter.constraints
    for _ in range(7):
        await call(bulkhead, 1)
    assert not limiter.constraints


@on_virtual_time
async def test_plain_calls_are_normal_and_so_get_headroom_over_low_ones():
    bulkhead = fixed(10)
    await fill(bulkhead, LOW)
    await call(bulkhead)
    assert await asyncio.gather(fill(bulkhead, LOW), fill(bulkhead, NORMAL)) == [8, 2]


@on_virtual_time
async def test_each_priority_has_headroom_over_the_next_even_when_the_top_one_is_busy():
    bulkhead = fixed(20)
    for priority in Priority:
        await fill(bulkhead, priority)
    served = await asyncio.gather(*(fill(bulkhead, priority) for priority in Priority))
    assert sum(served) == 20
    assert all(served)


@on_virtual_time
async def test_headroom_never_takes_the_only_slot():
    bulkhead = fixed(1)
    assert [await fill(bulkhead, priority) for priority in reversed(Priority)] == [1] * 4


@on_virtual_time
async def test_callers_who_can_wait_need_no_headroom():
    bulkhead = fixed(10)
    await call(bulkhead.acquire(priority=CRITICAL, max_wait=5), 0.01)
    assert await fill(bulkhead, LOW) == 10


@pytest.mark.parametrize("options", [{}, {"max_wait": 0.5}, {"max_wait": 0.5, "shed_early": True}])
@on_virtual_time
async def test_critical_calls_succeed_at_three_times_overload_and_goodput_stays_high(options):
    result = await offer(shedding.bulkhead(**options), 3, shedding.A_TENTH_CRITICAL)
    assert result.served(CRITICAL) >= 0.99
    assert result.goodput > 0.9


@pytest.mark.parametrize("max_wait", [0, 0.5])
@on_virtual_time
async def test_lowest_priority_is_shed_first(max_wait):
    result = await offer(shedding.bulkhead(max_wait=max_wait), 3, shedding.ALL_FOUR)
    low, normal, high, critical = map(result.served, Priority)
    assert low < 0.05 < 0.25 < normal < 0.9 < high <= critical
    assert result.goodput > 0.85


@pytest.mark.parametrize("load", [1.5, 3])
@on_virtual_time
async def test_shed_early_refuses_at_once_and_keeps_the_wait_short_under_lasting_overload(load):
    plain = await offer(shedding.bulkhead(max_wait=0.5), load)
    shed = await offer(bulkhead := shedding.bulkhead(max_wait=0.5, shed_early=True), load)
    assert plain.wait(True, 0.5) > 0.45
    assert shed.wait(True, 0.99) < 0.1
    assert shed.wait(False, 0.99) == 0
    assert shed.goodput > 0.97
    assert bulkhead.stats().rejected_by_reason[Reason.SHED] > 1000


@pytest.mark.parametrize(("load", "burst"), [(0.1, 850), (0.5, 850), (0.7, 700), (0.9, 0)])
@on_virtual_time
async def test_shed_early_absorbs_a_burst_and_the_traffic_that_follows_it(load, burst):
    result = await offer(shedding.bulkhead(max_wait=1, shed_early=True), load, burst=burst)
    assert result.served() == 1


@on_virtual_time
async def test_shed_early_absorbs_a_burst_again_once_overload_has_passed():
    bulkhead = shedding.bulkhead(max_wait=1, shed_early=True)
    await offer(bulkhead, 2, seconds=1)
    assert (await offer(bulkhead, 0.3, burst=800)).served() == 1


@on_virtual_time
async def test_shed_early_refuses_at_once_the_part_of_a_burst_that_would_time_out():
    bulkhead = fixed(1, max_wait=3.5, shed_early=True)
    await call(bulkhead, 1)
    results = await asyncio.gather(*(attempt(bulkhead, 1) for _ in range(6)))
    assert results == [None] * 4 + [Reason.SHED] * 2


@on_virtual_time
async def test_shed_early_spares_a_caller_who_would_wait_for_ever():
    bulkhead = fixed(1, max_wait=1, shed_early=True)
    calls = (attempt(bulkhead.acquire(max_wait=None), 1) for _ in range(50))
    await call(bulkhead, 1)
    assert set(await asyncio.gather(*calls)) == {None}


@on_virtual_time
async def test_unenforced_bulkhead_admits_everything_and_counts_the_excess(caplog):
    bulkhead = fixed(3, enforce=False)
    assert await fill(bulkhead, NORMAL, 10) == 10
    bulkhead.pin(0)
    assert await fill(bulkhead, NORMAL, 10) == 10
    stats = bulkhead.stats()
    assert (stats.admitted, stats.rejected, stats.would_reject) == (20, 0, 17)
    assert not caplog.records


@on_virtual_time
async def test_call_that_would_have_been_refused_does_not_count_against_later_ones():
    bulkhead = fixed(1, enforce=False)
    first, excess = await hold(bulkhead), await hold(bulkhead)
    await end(first)
    await call(bulkhead)
    assert bulkhead.stats().would_reject == 1
    await end(excess)


@pytest.mark.parametrize("load", [0.7, 2])
@pytest.mark.parametrize(
    ("options", "mix"),
    [
        ({}, None),
        ({}, shedding.A_TENTH_CRITICAL),
        ({"max_wait": 0.5}, None),
        ({"max_wait": None, "max_waiting": 200}, None),
    ],
)
@on_virtual_time
async def test_would_reject_is_close_to_what_enforcing_refuses(options, mix, load):
    real, trial = shedding.bulkhead(**options), shedding.bulkhead(enforce=False, **options)
    for bulkhead in (real, trial):
        await offer(bulkhead, load, mix, warm_up=0)
    assert trial.stats().would_reject == pytest.approx(real.stats().rejected, rel=0.15, abs=10)


@on_virtual_time
async def test_would_reject_counts_waits_that_would_time_out_behind_calls_that_hang():
    bulkhead = fixed(1, max_wait=1, enforce=False)
    await call(bulkhead, 0.01)
    tasks = [await hold(bulkhead)]
    await asyncio.sleep(2)
    tasks += [await hold(bulkhead) for _ in range(3)]
    assert bulkhead.stats().would_reject == 3
    await end(*tasks)


@on_virtual_time
async def test_enforce_can_be_switched_while_calls_run_and_wait():
    bulkhead = fixed(1, max_wait=None)
    tasks = [await hold(bulkhead) for _ in range(3)]
    bulkhead.enforce = False
    assert (bulkhead.enforce, bulkhead.limit, bulkhead.in_flight) == (False, 1, 3)
    bulkhead.enforce = True
    await end(*tasks[:2])
    assert await attempt(bulkhead.acquire(max_wait=0)) is Reason.FULL
    await end(tasks[2])
    await assert_whole(bulkhead)


@on_virtual_time
async def test_policy_goes_on_adapting_while_unenforced():
    spy = Spy(lambda load: Decision(5, "more") if load.blocked else None)
    bulkhead, began = Bulkhead("dep", initial_limit=1, policy=spy, enforce=False), time.monotonic()
    await asyncio.gather(call(bulkhead, 1), call(bulkhead, 1))
    assert (bulkhead.limit, time.monotonic() - began) == (5, 1)
