"""Tenants and kinds: whoever holds the fewest slots is served first and refused last."""

import asyncio
import dataclasses
import gc
import time
import tracemalloc

import pytest

from aiobulkhead import Bulkhead, Priority, Reason
from tests.support.core_helpers import Spy, assert_whole, attempt, call, end, fixed, hold
from tests.support.virtual_time import on_virtual_time

LABELS = pytest.mark.parametrize("label", ["tenant", "kind"])


async def order(bulkhead, *calls):
    """The order in which calls that arrive at once, each with these options, are served."""
    served = []

    async def one(number, options):
        async with bulkhead.acquire(**options):
            served.append(number)
            await asyncio.sleep(1)

    await asyncio.gather(*map(one, range(len(calls)), calls))
    return served


async def served_of(bulkhead, calls, **options):
    attempts = (attempt(bulkhead.acquire(**options), 0.01) for _ in range(calls))
    return (await asyncio.gather(*attempts)).count(None)


class KindsAtLimits(Spy):
    baseline = 0.25

    def __init__(self, **kind_limits):
        super().__init__()
        self.kind_limits = kind_limits

    def observe(self, call, latency, held, outcome):
        self.samples.append((call.kind, latency))


@LABELS
@on_virtual_time
async def test_those_who_hold_none_take_turns_and_each_keeps_its_own_order(label):
    calls = [{label: name} for name in "aaaabbc"]
    assert await order(fixed(1, max_wait=None), *calls) == [0, 1, 4, 6, 2, 5, 3]


@LABELS
@on_virtual_time
async def test_freed_slot_goes_to_whoever_holds_the_fewest(label):
    bulkhead = fixed(4, max_wait=None)
    tasks = [await hold(bulkhead.acquire(**{label: name})) for name in "aaaaabbb"]
    await end(*tasks[:3])
    assert getattr(bulkhead.stats(), label + "s") == {"a": 2, "b": 2}
    await end(*tasks)
    await assert_whole(bulkhead)


@on_virtual_time
async def test_tenant_gains_nothing_by_sending_many_kinds():
    calls = [{"tenant": "a", "kind": kind} for kind in "vwxyz"] + [{"tenant": "b"}] * 2
    assert await order(fixed(1, max_wait=None), *calls) == [0, 1, 5, 2, 6, 3, 4]


@on_virtual_time
async def test_priority_comes_before_fairness():
    calls = [{"tenant": "a"}, {"tenant": "b"}, *[{"tenant": "a", "priority": Priority.HIGH}] * 2]
    assert await order(fixed(1, max_wait=None), *calls) == [0, 2, 3, 1]


@LABELS
@on_virtual_time
async def test_full_queue_drops_the_floods_newest_waiter_for_a_quiet_one(label):
    bulkhead = fixed(1, max_wait=None, max_waiting=3)
    calls = (attempt(bulkhead.acquire(**{label: name}), 1) for name in "aaaaba")
    assert await asyncio.gather(*calls) == [None, None, None, "queue_full", None, "queue_full"]


@on_virtual_time
async def test_shed_early_does_not_count_the_floods_queue_against_a_quiet_tenant():
    bulkhead = fixed(1, max_wait=3.5, shed_early=True)
    await call(bulkhead, 1)
    calls = (attempt(bulkhead.acquire(tenant=name), 1) for name in "aaaaab")
    assert (await asyncio.gather(*calls))[-2:] == [Reason.SHED, None]


@LABELS
@on_virtual_time
async def test_slots_are_kept_free_only_from_a_light_ones_refusal_until_it_goes_quiet(label):
    bulkhead, flood, quiet = fixed(40), {label: "flood"}, {label: "quiet"}

    async def contest():
        return await asyncio.gather(
            served_of(bulkhead, 99, **flood), served_of(bulkhead, 2, **quiet)
        )

    assert await served_of(bulkhead, 2, **quiet) == 2
    assert await contest() == [40, 0]
    assert await contest() == [36, 2]
    assert await served_of(bulkhead, 99, priority=Priority.HIGH, max_wait=1e-6, **flood) == 40
    await asyncio.sleep(6)
    assert await served_of(bulkhead, 99, **flood) == 40


@pytest.mark.parametrize("favoured", [{"tenant": "quiet"}, {"priority": Priority.HIGH}])
@on_virtual_time
async def test_waiter_gets_a_reserved_slot_when_the_reserve_lapses_though_no_call_ends(favoured):
    bulkhead, began = fixed(10), time.monotonic()
    await asyncio.gather(served_of(bulkhead, 10), served_of(bulkhead, 1, **favoured))
    tasks = [await hold(bulkhead.acquire(max_wait=None)) for _ in range(9)]
    await call(bulkhead.acquire(max_wait=None))
    assert time.monotonic() - began == pytest.approx(5)
    await end(*tasks)


@on_virtual_time
async def test_kind_at_its_limit_holds_up_no_other_and_the_policy_hears_of_it():
    policy = KindsAtLimits(slow=1)
    bulkhead = Bulkhead("dep", initial_limit=3, max_wait=None, policy=policy)
    calls = [{"kind": "slow", "tenant": name} for name in "abc"] + [{"kind": "quick"}] * 4
    assert await order(bulkhead, *calls) == [0, 3, 4, 1, 5, 6, 2]
    assert sum(load.blocked_by_kind.get("slow", 0) for load in policy.loads) == 2
    assert policy.samples.count(("slow", 1)) == 3
    bulkhead.pin(3)
    assert await served_of(bulkhead, 3, kind="slow", max_wait=0) == 3


@on_virtual_time
async def test_stats_shows_the_baseline_and_the_top_holders_beside_its_fixed_fields():
    bulkhead = Bulkhead("dep", initial_limit=50, policy=KindsAtLimits(a=9))
    tasks = [await hold(bulkhead.acquire(kind="a", tenant=n)) for n in (*range(7), 6, 6)]
    stats = bulkhead.stats()
    assert (stats.baseline, stats.kinds, stats.kind_limits) == (0.25, {"a": 9}, {"a": 9})
    assert list(stats.tenants.values()) == [3, 1, 1, 1, 1]
    assert "tenants={6: 3, " in repr(stats)
    assert "tenants" not in dataclasses.asdict(stats)
    await end(*tasks)


@on_virtual_time
async def test_tenants_and_kinds_that_have_gone_take_no_memory():
    bulkhead = fixed(10, max_wait=None)

    async def visit(numbers):
        await asyncio.gather(*(call(bulkhead.acquire(tenant=n, kind=str(n))) for n in numbers))
        await asyncio.sleep(0)
        gc.collect()
        ours = tracemalloc.Filter(True, "*/aiobulkhead/_engine/*")
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    tracemalloc.start()
    try:
        few, many = await visit(range(50)), await visit(range(50, 1500))
    finally:
        tracemalloc.stop()
    assert 0 < many < few + 2000


@on_virtual_time
async def test_serving_a_waiter_looks_at_no_more_tenants_than_hold_slots():
    looks = 0

    class Tenant:
        def __hash__(self):
            nonlocal looks
            looks += 1
            return id(self)

    bulkhead = fixed(5, max_wait=None)
    await asyncio.gather(*(call(bulkhead.acquire(tenant=Tenant()), 1) for _ in range(1000)))
    assert looks < 50 * 1000
