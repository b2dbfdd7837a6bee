"""Quotas across a fleet. A bucket that refills over a day stands still for the length of a test."""

import asyncio
import logging
import time

import pytest

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Quota, Reason
from aiobulkhead.redis import SharedLimit
from tests.support.fleet import LEASE, OPTIONS, logged, until
from tests.support.quota_fleet import Load, quota_fleet

DAY = 86_400
DAILY = [Quota(1000, per=DAY, unit="tokens")]


async def spend(process, cost, charge=None, max_wait=30):
    async with process.bulkhead.acquire(cost=cost, max_wait=max_wait) as permit:
        if charge is not None:
            permit.charge(charge)


async def refusal(process, cost=None, max_wait=0):
    with pytest.raises(BulkheadFull) as refused:
        await spend(process, cost, max_wait=max_wait)
    assert refused.value.reason is Reason.QUOTA
    return refused.value


async def drain(*processes, cost=10, at_least):
    """All the tokens that they can get between them."""
    for process in processes:
        process.work(2, lambda: asyncio.sleep(0), cost)
    await until(lambda: cost * sum(p.served for p in processes) >= at_least)
    await asyncio.gather(*(process.renewals(6) for process in processes))
    await asyncio.gather(*(process.rest() for process in processes))
    return cost * sum(process.served for process in processes)


async def test_a_lone_process_has_the_whole_burst_and_no_call_waits_on_redis(fleet):
    process = await fleet.join(quotas=[Quota(10, per=DAY)], max_wait=0)
    assert process.calls_without_redis(10)
    assert (await refusal(process)).retry_after == pytest.approx(DAY / 10, rel=0.01)
    assert list(process.bulkhead.stats().held_by_quota) == ["10 calls per 86400 s"]


async def test_processes_spend_one_burst_between_them(fleet):
    processes = [await fleet.join(quotas=DAILY) for _ in range(4)]
    assert 960 <= await drain(*processes, at_least=960) <= 1000


async def test_one_busy_process_gets_the_tokens_of_the_idle_ones(fleet):
    busy, *_ = [await fleet.join(quotas=DAILY) for _ in range(4)]
    assert await drain(busy, at_least=1000) == 1000


@pytest.mark.parametrize("cost", [600, 1000, {"tokens": 600}])
async def test_a_cost_larger_than_an_even_share_goes_through(fleet, cost):
    first, *_ = [await fleet.join(quotas=DAILY) for _ in range(4)]
    await spend(first, cost)


async def test_large_costs_take_turns_with_a_flood_of_small_ones_and_stay_in_the_quota(fleet):
    quotas, began = [Quota(1000, per=0.1, unit="tokens"), Quota(50, per=0.1)], time.monotonic()
    costs = 10, 700, 1000
    processes = [(await fleet.join(quotas=quotas)).work(cost=cost) for cost in costs]
    for _ in range(2):
        before = [p.served for p in processes]
        await until(lambda b=before: all(p.served > n for p, n in zip(processes, b, strict=True)))
    spent = sum(process.served * cost for process, cost in zip(processes, costs, strict=True))
    assert spent <= 1000 + 10_000 * (time.monotonic() - began)


async def test_with_more_processes_than_calls_in_the_burst_each_has_its_turn(fleet):
    quotas, began = [Quota(50, per=1, burst=1)], time.monotonic()
    processes = [(await fleet.join(quotas=quotas)).work(3) for _ in range(3)]
    before = [process.served for process in processes]
    await until(lambda: all(p.served > n for p, n in zip(processes, before, strict=True)))
    assert sum(process.served for process in processes) <= 1 + 50 * (time.monotonic() - began)


async def test_waiters_that_something_else_holds_do_not_keep_the_quota_from_others(fleet):
    quotas = [Quota(1000, per=0.1, unit="tokens")]
    stuck = (await fleet.join(quotas=quotas)).work(cost=1000)
    await until(lambda: stuck.served)
    stuck.bulkhead.pin(0)
    await spend(await fleet.join(quotas=quotas), 1000)


@pytest.mark.parametrize("cost", [1001, {"tokens": 1001}, -1, {"words": 1}])
async def test_a_cost_that_could_never_fit_the_fleets_quota_is_a_value_error(fleet, cost):
    with pytest.raises(ValueError, match="cost"):
        await spend(await fleet.join(quotas=DAILY), cost)


async def test_a_wait_that_is_known_to_be_too_long_is_refused_at_once(fleet):
    first, second = [await fleet.join(quotas=DAILY) for _ in range(2)]
    await spend(first, 900)
    await first.renewals(2)
    await second.renewals(2)
    refused = await refusal(second, 600, max_wait=3600)
    assert refused.retry_after == pytest.approx(DAY / 2, rel=0.01)


@pytest.mark.parametrize(("cost", "charge"), [(10, 800), (900, 100), (None, 300)])
async def test_the_whole_fleet_pays_the_true_cost(fleet, cost, charge):
    first, second = [await fleet.join(quotas=DAILY) for _ in range(2)]
    await spend(first, cost, charge)
    await first.renewals(3)
    await second.renewals(3)
    await first.renewals(3)
    await first.leave()
    assert await drain(second, at_least=1000 - charge) == 1000 - charge


async def test_a_debt_beyond_the_burst_holds_every_process(fleet):
    first, second = [await fleet.join(quotas=DAILY) for _ in range(2)]
    await spend(first, 10, charge=1500)
    for process in first, second, first, second:
        await process.renewals(2)
    assert (await refusal(second, 10)).retry_after == pytest.approx(0.51 * DAY, rel=0.01)


async def test_what_was_spent_is_remembered_after_everyone_has_left(fleet):
    first = await fleet.join(quotas=DAILY)
    await spend(first, 700)
    await first.leave()
    (key,) = [key for key in fleet.stored() if ":quota:" in key]
    assert key == "aiobulkhead:v1:{limit:x}:quota:unit-tokens:86400:1"
    assert fleet.server.command("TTL", key) == pytest.approx(0.7 * DAY, rel=0.01)
    assert await drain(await fleet.join(quotas=DAILY), at_least=300) == 300


@pytest.mark.parametrize(("on_outage", "tokens"), [("keep", 700), ("refuse", 0)])
async def test_a_dead_processs_tokens_return_unless_it_was_promised_them(fleet, on_outage, tokens):
    dead = await fleet.join(quotas=DAILY, on_outage=on_outage)
    await spend(dead, 300)
    await dead.renewals(2)
    dead.link.cut = True
    heir = await fleet.join(quotas=DAILY)
    await asyncio.sleep(LEASE)  # until then the tokens are rightly still its own
    await heir.renewals(3)
    assert await drain(heir, at_least=tokens) == tokens
    dead.link.cut = False  # it was only cut off, and the tokens are not spent again
    await dead.renewals(2)
    await refusal(dead, 10)


async def test_an_empty_restart_of_redis_does_not_refill_the_bucket(fleet):
    first, second = [await fleet.join(quotas=DAILY, lease=2) for _ in range(2)]
    await spend(first, 800)
    await second.renewals(2)
    fleet.server.stop()
    fleet.server.start()
    await first.renewals(2)
    assert await drain(first, second, at_least=180) <= 200


@pytest.mark.parametrize("on_outage", ["keep", "refuse"])
async def test_in_an_outage_a_process_keeps_its_rate_or_stops(fleet, on_outage):
    quotas = [Quota(1000, per=0.1, unit="tokens")]
    first, _ = [await fleet.join(quotas=quotas, on_outage=on_outage) for _ in range(2)]
    await first.renewals(2)
    fleet.server.stop()
    await first.attempts(11)  # a lease
    if on_outage == "keep":
        await spend(first, 900)  # though its share cannot grow to take it
    else:
        assert (await refusal(first, 1)).retry_after > 0


async def test_a_cap_and_a_quota_both_apply(fleet):
    processes = [await fleet.join(4, quotas=[Quota(60, per=DAY)]) for _ in range(2)]
    for process in processes:
        process.work()
    await until(lambda: sum(process.served for process in processes) >= 58)
    await asyncio.gather(*(process.renewals(5) for process in processes))
    assert sum(process.served for process in processes) <= 60
    assert fleet.dependency.peak <= 4


async def test_each_member_of_a_group_has_the_quota_to_itself(fleet):
    groups = [BulkheadGroup(shared=await fleet.limit(quotas=DAILY), **OPTIONS) for _ in range(2)]
    for group, host in zip(groups, "ab", strict=True):
        async with group.bulkhead(host).acquire(cost=1000):
            pass
    with pytest.raises(BulkheadFull):
        async with groups[1].bulkhead("a").acquire(cost=500, max_wait=0.5):
            pass


async def test_processes_that_disagree_on_a_quota_use_the_lowest(fleet, caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    old = await fleet.join(quotas=DAILY)
    new = await fleet.join(quotas=[Quota(400, per=DAY, unit="tokens")])
    await old.renewals(2)
    assert await drain(old, new, at_least=380) <= 400
    assert any("burst=400" in line for line in logged(caplog, logging.INFO))


async def test_outside_the_block_there_are_no_tokens(fleet):
    bulkhead = Bulkhead("x", shared=SharedLimit(fleet.link(), "x", quotas=DAILY))
    with pytest.raises(BulkheadFull):
        async with bulkhead.acquire(cost=1):
            pass


@pytest.mark.slow
async def test_eight_real_processes_use_the_quota_through_a_kill_and_a_restart(server):
    quota = Quota(10_000, per=1, unit="tokens")
    loads = [Load((50, 350), overestimate=1.25, blocking=index % 2 == 1) for index in range(8)]
    async with quota_fleet(server.url, quota, loads, lease=2) as (provider, workers):
        await until(lambda: provider.read().level < quota.burst / 4)
        first = provider.read()
        await asyncio.sleep(1)
        workers[0].kill()
        await asyncio.sleep(2)
        server.stop()
        await asyncio.sleep(0.5)
        await asyncio.to_thread(server.start)
        await asyncio.sleep(4)
        # The figures settle as the run goes on; a fleet that had lost a share would not get there.
        await until(lambda: provider.since(first)[0] >= 0.95 and provider.since(first)[1] < 0.01)
        assert provider.since(first)[0] <= 1


async def test_a_late_refund_returns_nothing_that_the_refill_has_replaced(fleet):
    process = await fleet.join(quotas=[Quota(1000, per=0.5, unit="tokens")])
    async with process.bulkhead.acquire(cost=1000) as permit:
        await asyncio.sleep(0.6)
        began = time.monotonic()
        await spend(process, 1000)
        permit.charge(0)
    await spend(process, 1000)
    assert time.monotonic() - began >= 0.49


async def test_a_late_refund_counts_in_full_though_the_share_has_shrunk(fleet):
    first = await fleet.join(quotas=DAILY)
    async with first.bulkhead.acquire(cost=900) as permit:
        second = await fleet.join(quotas=DAILY)
        await first.renewals(8)  # its large cost is forgotten
        await spend(second, 10)
        permit.charge(100)
    await first.renewals(2)
    await first.leave()
    assert await drain(second, at_least=890) == 890
