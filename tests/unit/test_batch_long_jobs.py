"""What a job that runs all night needs of `map`: retries, quotas, a stop, figures and a log."""

import asyncio
import logging
import random
import time
from collections import Counter

import httpx
import pytest

import aiobulkhead
from aiobulkhead import BulkheadFull, Outcome, Quota, Reason
from tests.support.batch_helpers import (
    EITHER_ORDER,
    Endless,
    Flaky,
    assert_nothing_left,
    collect,
    nap,
    throttled,
)
from tests.support.core_helpers import end, fixed, hold
from tests.support.virtual_time import on_virtual_time


def logged(caplog, level):
    records = (r for r in caplog.records if r.levelno == level and "batch" in r.msg)
    return [record.getMessage() for record in records]


def counts(results):
    stats = results.stats()
    return stats.done, stats.failed, stats.retried, stats.in_flight


# Retries


@pytest.mark.parametrize("retry_on", [LookupError, (OSError, KeyError), [KeyError]])
@on_virtual_time
async def test_retry_on_repeats_those_errors_and_does_not_call_them_overload(retry_on):
    fn = Flaky(KeyError(), TimeoutError(), KeyError())
    assert await collect(fixed(1), fn, "a", retries=3, retry_on=retry_on) == ["a"]
    with pytest.raises(ValueError):
        await collect(fixed(1), Flaky(ValueError()), "a", retries=3, retry_on=retry_on)


@on_virtual_time
async def test_429_that_no_wait_will_mend_is_not_retried():
    fn = Flaky(throttled({"x-should-retry": "false"}))
    with pytest.raises(httpx.HTTPStatusError):
        await collect(fixed(1), fn, "a", retries=3, retry_on=Exception)
    assert len(fn.times) == 1


@on_virtual_time
async def test_another_bulkheads_refusal_is_retried_after_the_time_that_it_gives():
    refusal = BulkheadFull("inner", 1, Reason.QUOTA, retry_after=40)
    assert await collect(fixed(1), fn := Flaky(refusal), "a", retries=1) == ["a"]
    assert 40 < fn.pauses[0] <= 40.5
    with pytest.raises(BulkheadFull):
        outer = fixed(1, classify=lambda exc: Outcome.FAILURE)
        await collect(outer, Flaky(refusal), "a", retries=1)


@on_virtual_time
async def test_calls_through_a_transport_that_refuses_some_all_get_through():
    async def answer(request):
        return httpx.Response(await nap(1) and 200)

    transport = aiobulkhead.BulkheadTransport(httpx.MockTransport(answer), max_wait=0)
    (inner := transport.group.bulkhead("host.test")).pin(3)
    async with httpx.AsyncClient(transport=transport) as client:
        replies = await collect(fixed(5), client.get, ["http://host.test"] * 30, retries=10)
    assert [reply.status_code for reply in replies] == [200] * 30
    assert inner.stats().rejected > 0


@on_virtual_time
async def test_thousands_of_retries_keep_the_longest_pause():
    await collect(fixed(1), fn := Flaky(*[TimeoutError()] * 1100), "a", retries=1100)
    assert 30 <= fn.pauses[-1] <= 60


class FirstIsThrottled:
    def __init__(self, times=1, seconds=1.0):
        self.times, self.seconds, self.calls = times, seconds, []

    async def __call__(self, item):
        self.calls.append(item)
        if item == 0 and self.times:
            self.times -= 1
            raise throttled({"Retry-After": "200"})
        await asyncio.sleep(self.seconds)
        return item


@on_virtual_time
async def test_long_retry_after_of_one_item_does_not_hold_up_an_ordered_job():
    began = time.monotonic()
    assert await collect(fixed(10), FirstIsThrottled(), range(2100), retries=1) == [*range(2100)]
    assert time.monotonic() - began <= 211


@on_virtual_time
async def test_results_behind_a_retry_are_bounded():
    async with fixed(10).map(FirstIsThrottled(99, 0.01), items := Endless(0), retries=99):
        await asyncio.sleep(500)
        assert items.pulled == 10_000 + 8 * 10


# Items, costs, kinds and tenants


@EITHER_ORDER
@on_virtual_time
async def test_with_items_pairs_each_result_or_error_with_its_item(ordered):
    async def invert(number):
        return 4 / await nap(number)

    options = {"with_items": True, "return_exceptions": True, "ordered": ordered}
    pairs = await collect(fixed(3), invert, [2, 0, 1], **options)
    assert [item for item, _ in pairs] == ([2, 0, 1] if ordered else [0, 1, 2])
    assert (dict(pairs)[2], dict(pairs)[1], type(dict(pairs)[0])) == (2, 4, ZeroDivisionError)


@pytest.mark.parametrize("cost", [50, {"tokens": 50}, len, lambda item: {"tokens": len(item)}])
@on_virtual_time
async def test_cost_is_paid_from_the_quota_at_every_attempt(cost):
    bulkhead, fn = fixed(10, quotas=[Quota(100, per=10, unit="tokens")]), Flaky(TimeoutError())
    await collect(bulkhead, fn, ["x" * 50] * 11, cost=cost, retries=1)
    assert fn.times[-1] - fn.times[0] == pytest.approx(50, abs=0.1)


@on_virtual_time
async def test_cost_that_is_impossible_or_raises_fails_its_own_item_only():
    bulkhead, fn = fixed(2, quotas=[Quota(100, per=10, unit="tokens")]), Flaky()
    options = {"cost": int, "return_exceptions": True, "retries": 5, "retry_on": Exception}
    results = await collect(bulkhead, fn, [1, 101, None, 2], **options)
    assert [type(result) for result in results] == [int, ValueError, TypeError, int]
    assert len(fn.times) == 2


@pytest.mark.parametrize("label", ["kind", "tenant"])
@on_virtual_time
async def test_slots_are_held_in_the_name_of_the_kind_or_tenant(label):
    bulkhead = fixed(5)
    async with (
        bulkhead.map(nap, [7, 7, 8], **{label: str}),
        bulkhead.map(nap, [9, 9], **{label: "all"}),
    ):
        await asyncio.sleep(1)
        assert dict(getattr(bulkhead.stats(), label + "s")) == {"7": 2, "8": 1, "all": 2}


@on_virtual_time
async def test_batches_of_two_tenants_share_the_slots_evenly():
    bulkhead, running = fixed(10), Counter()

    async def fn(tenant):
        running[tenant] += 1
        await nap(1 if tenant == "quick" else 10)
        running[tenant] -= 1

    batches = [
        asyncio.create_task(collect(bulkhead, fn, [name] * 999, tenant=name))
        for name in ("slow", "quick")
    ]
    await asyncio.sleep(45.5)
    assert running == {"slow": 5, "quick": 5}
    await end(*batches)


# Stopping


@EITHER_ORDER
@on_virtual_time
async def test_stop_starts_nothing_more_and_yields_every_call_that_was_made(ordered):
    bulkhead, started = fixed(4), []

    async def fn(item):
        started.append((time.monotonic(), item))
        await nap(100 if item == 0 else 1)
        return item

    async with bulkhead.map(fn, range(999), ordered=ordered) as results:
        asyncio.get_running_loop().call_later(5.5, results.stop)
        seen = [result async for result in results]
        await assert_nothing_left(bulkhead)
    assert started[-1][0] - started[0][0] == pytest.approx(5)
    assert sorted(seen) == [item for _, item in started] == [*range(19)]


@pytest.mark.parametrize("return_exceptions", [False, True])
@on_virtual_time
async def test_stop_does_not_wait_for_a_retry_and_keeps_the_results_behind_it(
    return_exceptions, caplog
):
    fn, began = FirstIsThrottled(), time.monotonic()
    options = {"retries": 9, "return_exceptions": return_exceptions}
    async with fixed(2).map(fn, range(999), **options) as results:
        await asyncio.sleep(9.5)
        results.stop()
        seen = [result async for result in results]
    assert time.monotonic() - began == pytest.approx(10)
    if return_exceptions:
        assert isinstance(seen.pop(0), httpx.HTTPStatusError)
    assert seen == fn.calls[1:] == [*range(1, 21)]
    warnings = logged(caplog, logging.WARNING)
    assert ["with_items=True" in line for line in warnings] == [True] * (not return_exceptions)


@on_virtual_time
async def test_stop_ends_waits_for_a_slot_and_for_an_item():
    bulkhead, queue, began = fixed(2), asyncio.Queue(), time.monotonic()
    bulkhead.pin(0)

    async def items():
        yield 1
        yield await queue.get()

    async with bulkhead.map(nap, items()) as results:
        await asyncio.sleep(1)
        results.stop()
        await asyncio.sleep(1)
        queue.put_nowait(2)
        assert [result async for result in results] == []
    assert (time.monotonic() - began, queue.qsize(), bulkhead.waiting) == (2, 1, 0)


def test_stop_is_safe_before_the_block_and_after_its_loop_has_closed():
    batch = fixed(1).map(nap, items := Endless())

    async def read():
        async with batch as results:
            return [result async for result in results]

    batch.stop()
    assert (asyncio.run(read()), items.pulled) == ([], 0)
    batch.stop()


# Figures and the log


@on_virtual_time
async def test_stats_count_items_and_calls():
    errors = {3: [KeyError()], 4: [TimeoutError()] * 2}

    async def fn(item):
        if errors.get(item):
            raise errors[item].pop()
        await nap(1)

    async with fixed(5).map(fn, range(101), retries=2, return_exceptions=True) as results:
        assert (*counts(results), results.stats().rate) == (0, 0, 0, 0, 0)
        await asyncio.sleep(0.1)
        assert counts(results) == (0, 1, 0, 5)
        async for _ in results:
            pass
    await asyncio.sleep(100)
    assert counts(results) == (100, 1, 2, 0)
    assert results.stats().rate == pytest.approx(5, rel=0.06)


@on_virtual_time
async def test_rate_is_recent_and_a_long_job_logs_its_progress(caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    await collect(fixed(1), nap, [1] * 20)
    assert not logged(caplog, logging.INFO)
    async with fixed(1).map(nap, [0.5] * 200 + [2] * 52) as results:
        async for _ in results:
            pass
    assert results.stats().rate == pytest.approx(0.5, rel=0.05)
    lines = logged(caplog, logging.INFO)
    assert len(lines) == 6
    assert "0 failed, 0 retried" in lines[-1]
    assert not logged(caplog, logging.WARNING)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("retries", "the last error was TimeoutError('down\\nagain')"),
        ("failures", "the last error was KeyError"),
        ("hang", "have not answered (2)"),
        ("pin", "pinned at 0"),
        ("others", "other callers hold"),
        ("quota", "the quota"),
    ],
)
@on_virtual_time
async def test_minute_with_no_success_logs_one_warning_with_the_cause(trouble, cause, caplog):
    bulkhead = fixed(2, **({"quotas": [Quota(1, per=3600)]} if trouble == "quota" else {}))
    others = [await hold(bulkhead) for _ in range({"others": 2, "quota": 1}.get(trouble, 0))]
    if trouble == "pin":
        bulkhead.pin(0)

    async def fn(item):
        await nap(1e6 if trouble == "hang" else 1)
        raise TimeoutError("down\nagain") if trouble == "retries" else KeyError()

    job = asyncio.create_task(collect(bulkhead, fn, Endless(), retries=99, return_exceptions=True))
    await asyncio.sleep(59)
    assert not logged(caplog, logging.WARNING)
    await asyncio.sleep(2)
    [warning] = logged(caplog, logging.WARNING)
    assert cause in warning
    await asyncio.sleep(600)
    assert len(logged(caplog, logging.WARNING)) == 1
    await end(job, *others)


@on_virtual_time
async def test_each_stall_is_warned_of_but_not_each_slow_call(caplog):
    await collect(fixed(1), nap, [100, 100, 100, 1, 100])
    assert len(logged(caplog, logging.WARNING)) == 2


@on_virtual_time
async def test_waiting_for_items_or_for_the_consumer_is_no_stall(caplog):
    async def items():
        for _ in range(9):
            yield await nap(200) and 40

    async with fixed(1).map(nap, items()) as results:
        async for _ in results:
            await asyncio.sleep(500)
    assert not logged(caplog, logging.WARNING)


# All at once


@on_virtual_time
async def test_no_success_is_lost_or_repeated_whatever_fails_and_whenever_it_stops():
    for seed in range(60):
        rng, succeeded, starts = random.Random(seed), [], []
        bulkhead = fixed(rng.randint(1, 6), enforce=rng.random() < 0.8)

        async def fn(item, rng=rng, succeeded=succeeded, starts=starts):
            starts.append(time.monotonic())
            await nap(rng.expovariate(1))
            if error := rng.choice([TimeoutError, KeyError, None, None, None]):
                raise error
            succeeded.append(item)
            return -item

        options = {"ordered": rng.random() < 0.5, "tenant": rng.choice([None, lambda n: n % 3])}
        async with bulkhead.map(
            fn, range(60), retries=2, return_exceptions=True, with_items=True, **options
        ) as results:
            stopped_at = time.monotonic() + rng.uniform(0, 30)
            asyncio.get_running_loop().call_at(stopped_at, results.stop)
            pairs = [pair async for pair in results]
        items, stats = [item for item, _ in pairs], results.stats()
        assert sorted(n for n, result in pairs if result == -n) == sorted(succeeded), seed
        assert (stats.done, stats.done + stats.failed) == (len(succeeded), len(set(items))), seed
        assert len(starts) == len(pairs) + stats.retried, seed
        assert max(starts) <= stopped_at, seed
        assert items == sorted(items) or not options["ordered"], seed
        bulkhead.enforce = True
        await assert_nothing_left(bulkhead)
