"""`min_limit=0`: less than one call at a time."""

import asyncio
import logging
import random
import time
from contextlib import nullcontext, suppress

import pytest

from aiobulkhead import AIMD, Bulkhead, BulkheadFull, BulkheadGroup, Fixed, Outcome, Reason
from tests.support.core_helpers import attempt, call
from tests.support.virtual_time import on_virtual_time
from tests.support.workers import Capped, Queueing, RateLimited, Server, Thrashing, Workers


@pytest.fixture(autouse=True)
def seeded():
    random.seed(1)


def worker(**options):
    return Bulkhead("dep", **{"min_limit": 0, "max_wait": None, **options})


async def push_back(bulkhead, calls=20):
    """Have its dependency refuse that many calls in a row."""
    for _ in range(calls):
        await call(bulkhead.acquire(max_wait=None), 0.01, Outcome.OVERLOAD)
    return bulkhead


async def refusal_of(bulkhead, max_wait=0):
    with pytest.raises(BulkheadFull) as raised:
        await call(bulkhead.acquire(max_wait=max_wait))
    return raised.value


@pytest.mark.parametrize(("server", "seconds"), [(Capped, 0.05), (Capped, 5), (RateLimited, 0.5)])
@on_virtual_time
async def test_twelve_workers_share_a_server_that_refuses_all_but_three(server, seconds):
    async with Workers(server(seconds, seed=1), worker) as workers:
        workers.start(12)
        assert (await workers.watch(200 * seconds)).used >= 0.75
        result = await workers.watch(1200 * seconds)
    assert result.used >= 0.75
    assert result.waste <= 0.18
    assert result.least_share >= 0.2


@pytest.mark.parametrize("server", [Queueing, Thrashing])
@on_virtual_time
async def test_twelve_workers_rest_while_a_server_that_refuses_nothing_queues(server):
    backlog_at = time.monotonic() + 30

    def idle():
        return random.uniform(0.5, 1.5) if time.monotonic() < backlog_at else 0

    async with Workers(server(0.1, seed=1), worker) as workers:
        workers.start(12, idle)
        await asyncio.sleep(50)
        result = await workers.watch(60)
    assert result.used >= 0.75
    assert result.latency <= 2.2
    assert result.least_share >= 0.2


@pytest.mark.parametrize(("error", "takes"), [(ConnectionRefusedError, 0.01), (TimeoutError, 1)])
@on_virtual_time
async def test_dependency_that_is_down_or_hangs_gets_only_probes(error, takes):
    bulkhead, probes = worker(), 0
    for _ in range(50):
        await call(bulkhead, 0.1)
    back_at = time.monotonic() + 60
    while time.monotonic() < back_at:
        with suppress(error):
            async with bulkhead:
                await asyncio.sleep(takes)
                raise error
        probes += 1
    assert probes <= 30
    await call(bulkhead, 0.1)
    assert [await attempt(bulkhead.acquire(max_wait=0), 0.1) for _ in range(50)] == [None] * 50


@on_virtual_time
async def test_workers_lose_nothing_on_a_healthy_server():
    used = []
    for limiter in nullcontext, worker:
        async with Workers(Server(0.1, seed=1), limiter) as workers:
            workers.start(3)
            used.append((await workers.watch(60)).used)
    assert used[0] == used[1]


@on_virtual_time
async def test_workers_speed_up_again_when_the_others_leave():
    server = Capped(0.1, seed=1)
    async with Workers(server, worker) as staying:
        staying.start(3)
        async with Workers(server, worker) as leaving:
            leaving.start(9)
            await asyncio.sleep(40)
        await asyncio.sleep(45)
        assert (await staying.watch(10)).used >= 0.93


@pytest.mark.parametrize("seconds", [0.01, 0.5])
@on_virtual_time
async def test_dependency_that_answers_only_503_gets_probes_until_it_is_back(seconds):
    bulkhead, probes = worker(), 0
    for _ in range(50):
        await call(bulkhead, seconds)
    back_at = time.monotonic() + 60
    while time.monotonic() < back_at:
        await call(bulkhead, seconds / 10, Outcome.OVERLOAD)
        probes += 1
    await call(bulkhead, seconds)
    assert probes <= 50
    assert time.monotonic() - back_at < 30
    fail_fast = [await attempt(bulkhead.acquire(max_wait=0), seconds) for _ in range(100)]
    assert fail_fast == [None] * 100


@on_virtual_time
async def test_caller_that_cannot_wait_out_a_gap_is_told_how_long_it_lasts():
    bulkhead = await push_back(worker())
    refusal = await refusal_of(bulkhead)
    assert (refusal.reason, refusal.limit, bulkhead.limit) == (Reason.PAUSED, 1, 1)
    assert "min_limit=0" in str(refusal)
    assert bulkhead.stats().state == "pacing"
    await asyncio.sleep(refusal.retry_after - 0.01)
    assert (await refusal_of(bulkhead, max_wait=0.005)).retry_after == pytest.approx(0.01)
    await asyncio.sleep(0.0101)
    assert await attempt(bulkhead.acquire(max_wait=0)) is None


@on_virtual_time
async def test_those_who_wait_all_go_soon_after_a_probe_succeeds():
    bulkhead = await push_back(worker(), 40)
    probe_at = time.monotonic() + (await refusal_of(bulkhead)).retry_after
    await asyncio.gather(*(call(bulkhead, 0.01) for _ in range(200)))
    assert 0 < time.monotonic() - probe_at < 2.1


@pytest.mark.parametrize(
    "step_in",
    [
        lambda bulkhead: bulkhead.pin(1),
        lambda bulkhead: bulkhead.resize(5),
        lambda bulkhead: setattr(bulkhead, "min_limit", 1),
    ],
    ids=["pin", "resize", "min_limit"],
)
@on_virtual_time
async def test_operator_ends_a_gap_at_once(step_in):
    bulkhead = await push_back(worker())
    began, waiter = time.monotonic(), asyncio.create_task(call(bulkhead))
    await asyncio.sleep(0.01)
    assert bulkhead.waiting == 1
    step_in(bulkhead)
    await waiter
    assert time.monotonic() - began == pytest.approx(0.01)


@on_virtual_time
async def test_pinned_bulkhead_leaves_no_gaps():
    bulkhead, began = worker(), time.monotonic()
    bulkhead.pin(1)
    await push_back(bulkhead, 50)
    assert time.monotonic() - began == pytest.approx(0.5)


@on_virtual_time
async def test_dry_run_counts_the_calls_in_gaps_and_leaves_none_behind():
    bulkhead, began = worker(enforce=False, max_wait=0), time.monotonic()
    for _ in range(100):
        await call(bulkhead, 0.01, Outcome.OVERLOAD)
    assert time.monotonic() - began == pytest.approx(1)
    assert bulkhead.stats().would_reject > 70
    bulkhead.enforce = True
    assert await attempt(bulkhead) is None


@on_virtual_time
async def test_it_can_be_set_on_a_running_bulkhead_or_group():
    bulkhead, group = Bulkhead("dep"), BulkheadGroup()
    before = group.bulkhead("before")
    bulkhead.min_limit = group.min_limit = 0
    for each in bulkhead, before, group.bulkhead("after"):
        assert each.min_limit == 0
        assert (await refusal_of(await push_back(each))).reason is Reason.PAUSED


def test_limit_itself_stays_at_one_or_more():
    bulkhead = worker()
    bulkhead.resize(0)
    assert bulkhead.limit == 1
    with pytest.raises(ValueError, match="initial_limit must be at least 1"):
        worker(initial_limit=0)


@pytest.mark.parametrize("policy", [Fixed(), AIMD()])
def test_policy_that_cannot_use_it_refuses_it(policy):
    with pytest.raises(ValueError, match="min_limit=0 needs policy=Auto"):
        worker(policy=policy)
    bulkhead = Bulkhead("dep", policy=policy)
    with pytest.raises(ValueError, match="min_limit=0 needs policy=Auto"):
        bulkhead.min_limit = 0
    assert bulkhead.min_limit == 1


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "pass min_limit=0 to leave gaps"),
        ({"policy": AIMD(), "initial_limit": 2}, "pass min_limit=0 with policy=Auto()"),
        ({"min_limit": 0}, None),
        ({"initial_limit": 1}, "pass min_limit=0 to leave gaps"),
        ({"policy": Fixed(), "initial_limit": 1}, None),
    ],
)
@on_virtual_time
async def test_limit_that_sits_at_one_under_overload_says_so_once(options, advice, caplog):
    await push_back(Bulkhead("dep", **options), 2000)
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert [advice in warning for warning in warnings] == ([True] if advice else [])


@on_virtual_time
async def test_each_of_twelve_workers_that_is_pushed_back_is_told_of_it(caplog):
    async with Workers(RateLimited(0.1, seed=1), lambda: worker(min_limit=1)) as workers:
        workers.start(12)
        await workers.watch(2)
    assert sum("pass min_limit=0" in message for message in caplog.messages) == 12


@pytest.mark.parametrize("error_rate", [0.01, 0.05])
@on_virtual_time
async def test_stray_errors_cost_a_caller_who_fails_fast_nothing(error_rate):
    bulkhead, rng = worker(max_wait=0), random.Random(1)
    for _ in range(3000):
        outcome = Outcome.OVERLOAD if rng.random() < error_rate else Outcome.SUCCESS
        with suppress(BulkheadFull):
            await call(bulkhead, 0.1, outcome)
        await asyncio.sleep(0.01)
    assert bulkhead.stats().rejected <= 30
