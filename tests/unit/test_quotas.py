"""Quotas that the user states: rates, costs, and their place in the queue."""

import asyncio
import dataclasses
import logging
import math
import pickle
import time

import pytest

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Priority, Quota, Reason
from tests.support.core_helpers import Spy, attempt, call, end, fixed, hold, settle
from tests.support.virtual_time import on_virtual_time

TOKENS = Quota(100, per=10, unit="tokens")


def limited(*quotas, max_wait=None, **options):
    return fixed(50, quotas=quotas, max_wait=max_wait, **options)


async def starts(*entries):
    """When each of these calls, made at once, was admitted."""
    began = time.monotonic()

    async def start(entry):
        async with entry:
            return round(time.monotonic() - began, 3)

    return await asyncio.gather(*map(start, entries))


async def refusal(entry):
    began = time.monotonic()
    with pytest.raises(BulkheadFull) as raised:
        await call(entry)
    return raised.value.reason, raised.value.retry_after, time.monotonic() - began


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *[("limit", lambda v=v: Quota(v, per=1)) for v in (0, -1, math.nan, math.inf, "5", True)],
        *[("per", lambda v=v: Quota(5, per=v)) for v in (0, -1, math.nan, math.inf, None)],
        *[("burst", lambda v=v: Quota(5, per=1, burst=v)) for v in (0, 0.5, math.nan, "1")],
        ("burst", lambda: Quota(0.5, per=1)),
        ("unit", lambda: Quota(5, per=1, unit=3)),
    ],
)
def test_bad_quota_is_refused_by_name(name, make):
    with pytest.raises((TypeError, ValueError), match=name):
        make()


def test_quota_is_immutable_and_its_burst_is_its_limit():
    assert TOKENS.burst == 100
    with pytest.raises(dataclasses.FrozenInstanceError):
        TOKENS.limit = 5


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf, 101, {"tokens": -1}, {"tokns": 1}])
def test_cost_that_is_negative_nan_or_could_never_fit_is_a_value_error(cost):
    with pytest.raises(ValueError, match="cost"):
        limited(TOKENS).acquire(cost=cost)


@on_virtual_time
async def test_burst_goes_at_once_and_the_rest_at_the_rate():
    bulkhead = limited(Quota(4, per=2, burst=2))
    assert await starts(*[bulkhead] * 5) == [0, 0, 0.5, 1, 1.5]


@on_virtual_time
async def test_number_is_charged_to_every_unit_and_a_mapping_to_those_it_names():
    bulkhead = limited(TOKENS, Quota(100, per=100, unit="bytes"), Quota(1000, per=1))
    costs = 100, {"tokens": 50}, {"bytes": 10}, None
    assert await starts(*(bulkhead.acquire(cost=cost) for cost in costs)) == [0, 5, 10, 10]


@on_virtual_time
async def test_call_pays_only_when_it_also_has_its_slot_and_the_wait_is_not_latency():
    spy, quotas = Spy(), [Quota(1, per=1)]
    bulkhead = Bulkhead("dep", initial_limit=1, max_wait=None, quotas=quotas, policy=spy)
    first = asyncio.create_task(call(bulkhead, 10))
    assert await starts(bulkhead, bulkhead, bulkhead) == [10, 11, 12]
    await first
    assert [latency for latency, *_ in spy.samples] == [10, 0, 0, 0]


@pytest.mark.parametrize("small", [{}, {"kind": "small"}, {"tenant": "small"}])
@on_virtual_time
async def test_large_cost_is_not_starved_by_small_ones(small):
    bulkhead = limited(TOKENS)
    busy = await hold(bulkhead.acquire(cost=100))  # so the large call's like hold the most

    async def trickle():
        while True:
            await asyncio.sleep(0.1)
            await call(bulkhead.acquire(cost=1, **small))

    task = asyncio.create_task(trickle())
    assert await starts(bulkhead.acquire(cost=100)) == [10]
    await end(task, busy)


@pytest.mark.parametrize("label", ["tenant", "kind"])
@on_virtual_time
async def test_large_cost_is_not_starved_by_a_queue_of_those_who_hold_fewer_slots(label):
    bulkhead = limited(TOKENS)
    busy = [await hold(bulkhead.acquire(cost=25, **{label: "large"})) for _ in range(4)]
    small = [bulkhead.acquire(cost=10, **{label: "small"}) for _ in range(50)]
    *_, large = await starts(*small, bulkhead.acquire(cost=100, **{label: "large"}))
    assert large == 11
    await end(*busy)


@on_virtual_time
async def test_higher_priority_goes_before_one_who_waits_for_the_quota():
    bulkhead = limited(TOKENS)
    large, urgent = bulkhead.acquire(cost=100), bulkhead.acquire(cost=10, priority=Priority.HIGH)
    assert await starts(bulkhead.acquire(cost=100), large, urgent) == [0, 11, 1]


@on_virtual_time
async def test_cancelled_waiter_pays_nothing_and_the_next_takes_over_the_clock():
    bulkhead = limited(TOKENS)
    await call(bulkhead.acquire(cost=100))
    asyncio.get_running_loop().call_later(1, (await hold(bulkhead.acquire(cost=100))).cancel)
    assert await starts(bulkhead.acquire(cost=30)) == [3]


@on_virtual_time
async def test_waiter_cancelled_as_it_is_woken_gets_its_cost_back():
    bulkhead = fixed(1, quotas=[TOKENS, Quota(2, per=1000)], max_wait=None)
    async with bulkhead:
        waiter = await hold(bulkhead.acquire(cost=100))
    await end(waiter)
    assert await starts(bulkhead.acquire(cost=100)) == [0]


@pytest.mark.parametrize(("true_cost", "wait"), [(20, 2), (50, 5), (300, 30), ({}, 5)])
@on_virtual_time
async def test_charge_replaces_the_estimate(true_cost, wait):
    bulkhead = limited(TOKENS)
    async with bulkhead.acquire(cost=50) as permit:
        permit.charge(70)
        permit.charge(50)
        permit.charge(true_cost)
        with pytest.raises(ValueError, match="cost"):
            permit.charge(-1)
    assert await starts(bulkhead.acquire(cost=100)) == [wait]


@on_virtual_time
async def test_refund_wakes_a_waiter_and_a_debt_holds_even_a_free_call():
    bulkhead = limited(TOKENS)
    async with bulkhead.acquire(cost=100) as permit:
        waiter = await hold(bulkhead.acquire(cost=50))
        permit.charge(10)
        assert bulkhead.in_flight == 2
    permit.charge(60)
    assert await starts(bulkhead) == [1]
    await end(waiter)


@on_virtual_time
async def test_wait_known_to_be_too_long_is_refused_at_once_with_its_length():
    bulkhead = limited(TOKENS, max_wait=5)
    await call(bulkhead.acquire(cost=100))
    assert await refusal(bulkhead.acquire(cost=60)) == (Reason.QUOTA, 6, 0)
    assert await refusal(bulkhead.acquire(cost=1, max_wait=0)) == (Reason.QUOTA, 0.1, 0)
    ahead = await hold(bulkhead.acquire(cost=40))
    assert await refusal(bulkhead.acquire(cost=30)) == (Reason.QUOTA, 7, 0)
    assert await starts(bulkhead.acquire(cost=10)) == [5]
    await end(ahead)


@on_virtual_time
async def test_wait_behind_another_kind_ends_at_max_wait_as_a_quotas_refusal():
    bulkhead = limited(TOKENS)
    await call(bulkhead.acquire(cost=100))
    ahead = await hold(bulkhead.acquire(cost=100, kind="large"))
    assert await refusal(bulkhead.acquire(cost=1, max_wait=2)) == (Reason.QUOTA, 8, 2)
    assert await refusal(bulkhead.acquire(cost=1, max_wait=0)) == (Reason.QUOTA, 8, 0)
    await end(ahead)


def test_retry_after_survives_pickling():
    assert pickle.loads(pickle.dumps(BulkheadFull("a", 1, Reason.QUOTA, 2.5))).retry_after == 2.5


@on_virtual_time
async def test_a_quota_that_has_been_replaced_is_no_longer_said_to_hold_calls():
    bulkhead = limited(TOKENS)
    await call(bulkhead.acquire(cost=100))
    waiter = await hold(bulkhead.acquire(cost=70))
    bulkhead.quotas = [Quota(100, per=20, unit="tokens")]
    assert list(bulkhead.stats().held_by_quota) == ["100 tokens per 20 s"]
    bulkhead.quotas = []
    assert bulkhead.stats().held_by_quota == {}
    await end(waiter)


@on_virtual_time
async def test_stats_and_the_log_say_which_quota_holds_calls_and_until_when(caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    bulkhead = limited(TOKENS, Quota(1000, per=1))
    await call(bulkhead.acquire(cost=100))
    waiter = await hold(bulkhead.acquire(cost=70))
    assert bulkhead.stats().held_by_quota == {"100 tokens per 10 s": time.time() + 7}
    await asyncio.sleep(8)
    assert bulkhead.stats().held_by_quota == {}
    assert caplog.messages == [
        "bulkhead 'dep': the quota '100 tokens per 10 s' is holding calls for the next 7.0 s"
    ]
    await end(waiter)


@on_virtual_time
async def test_calls_held_by_a_quota_are_no_demand_for_slots():
    bulkhead = Bulkhead("dep", max_wait=None, quotas=[Quota(1, per=1)], policy=(spy := Spy()))
    await starts(*[bulkhead] * 5)
    assert {(load.blocked, load.waiting) for load in spy.loads} == {(0, 0)}


@on_virtual_time
async def test_dry_run_counts_what_a_quota_would_refuse_and_leaves_no_debt():
    bulkhead = limited(Quota(2, per=2), max_wait=0, enforce=False)
    assert await starts(*[bulkhead] * 5) == [0] * 5
    assert bulkhead.stats().would_reject == 3
    bulkhead.max_wait = None
    await starts(*[bulkhead] * 100)
    bulkhead.enforce = True
    assert await starts(bulkhead) == [1]


@on_virtual_time
async def test_each_member_of_a_group_has_its_own_bucket_and_is_kept_until_that_is_full():
    group = BulkheadGroup(max_size=1, quotas=[Quota(1, per=60)])
    assert [await attempt(group.bulkhead(name)) for name in "aba"] == [None, None, Reason.QUOTA]
    await asyncio.sleep(60)
    group.bulkhead("c")
    await settle()
    assert list(group) == ["c"]
