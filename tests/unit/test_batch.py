import asyncio
import itertools
import random
import time
import weakref
from email.utils import formatdate

import aiohttp
import anyio
import pytest

from aiobulkhead import Bulkhead, Decision, Outcome, Priority, Reason
from tests.support.batch_helpers import (
    EITHER_ORDER,
    Endless,
    Flaky,
    assert_nothing_left,
    collect,
    nap,
    slowly,
    throttled,
)
from tests.support.core_helpers import Spy, attempt, end, fixed, hold, settle
from tests.support.virtual_time import on_virtual_time


@pytest.mark.parametrize("source", [list, iter, slowly])
@on_virtual_time
async def test_results_come_in_order_or_as_completed(source):
    assert await collect(fixed(3), nap, source([3, 1, 2])) == [3, 1, 2]
    assert await collect(fixed(3), nap, source([3, 1, 2]), ordered=False) == [1, 2, 3]
    assert await collect(fixed(3), nap, source([])) == []


@EITHER_ORDER
@on_virtual_time
async def test_batch_keeps_every_slot_busy_and_uses_no_more(ordered):
    began = time.monotonic()
    await collect(fixed(10), nap, [1] * 200, ordered=ordered)
    assert time.monotonic() - began == pytest.approx(20)


@on_virtual_time
async def test_slow_first_item_does_not_idle_the_dependency():
    began = time.monotonic()
    await collect(fixed(10), nap, [6] + [1] * 194)
    assert time.monotonic() - began == pytest.approx(20)


@on_virtual_time
async def test_item_that_hangs_holds_up_a_bounded_number_of_results():
    async with fixed(10).map(nap, items := Endless(1e6)) as results:
        await anext(results)
        assert items.pulled <= 80


@EITHER_ORDER
@on_virtual_time
async def test_slow_consumer_holds_the_batch_back(ordered):
    async with fixed(10).map(nap, items := Endless(), ordered=ordered) as results:
        for taken in range(100):
            await asyncio.sleep(50)
            assert items.pulled <= taken + 20
            await anext(results)


@EITHER_ORDER
async def test_items_and_results_that_were_yielded_are_not_kept(ordered):
    class Thing:
        pass

    alive = weakref.WeakSet()

    async def keep(thing):
        alive.add(thing)
        return thing

    async with fixed(5).map(keep, (Thing() for _ in range(2000)), ordered=ordered) as results:
        assert max([len(alive) async for _ in results]) <= 20


@pytest.mark.parametrize("options", [{}, {"max_waiting": 0}, {"max_wait": 0.1, "shed_early": True}])
@on_virtual_time
async def test_batch_is_never_refused(options):
    bulkhead = fixed(2, **options)
    bulkhead.pin(0)
    asyncio.get_running_loop().call_later(100, bulkhead.unpin)
    assert await collect(bulkhead, nap, [5] * 20) == [5] * 20
    assert bulkhead.stats().rejected == 0


@on_virtual_time
async def test_low_priority_batch_gives_way_but_is_not_pushed_out_of_a_full_queue():
    bulkhead = fixed(2, max_wait=None, max_waiting=3)
    batch = asyncio.create_task(collect(bulkhead, nap, [5] * 20, priority=Priority.LOW))
    await settle()
    began = time.monotonic()
    assert await asyncio.gather(attempt(bulkhead), attempt(bulkhead)) == [None, Reason.QUEUE_FULL]
    assert time.monotonic() - began == 5
    assert await batch == [5] * 20


@pytest.mark.parametrize("enforce", [True, False])
@on_virtual_time
async def test_policy_sees_the_demand_and_the_batch_follows_the_limit(enforce):
    spy = Spy(lambda load: Decision(load.limit * 2, "more") if load.blocked else None)
    bulkhead = Bulkhead("dep", initial_limit=1, max_limit=64, policy=spy, enforce=enforce)
    await collect(bulkhead, nap, [1] * 500)
    assert max(load.peak for load in spy.loads) == bulkhead.limit == 64


@on_virtual_time
async def test_overloads_are_retried_with_growing_jittered_pauses():
    bulkhead, fn = Bulkhead("dep", policy=(spy := Spy())), Flaky(*[TimeoutError()] * 10)
    assert await collect(bulkhead, fn, ["done"], retries=10) == ["done"]
    parts = [pause / min(60, 0.5 * 2**n) for n, pause in enumerate(fn.pauses)]
    assert 0.5 <= min(parts) < max(parts) - 0.01 <= 1
    assert spy.outcomes == [Outcome.OVERLOAD] * 10 + [Outcome.SUCCESS]


@pytest.mark.parametrize(
    ("error", "options", "retries", "attempts"),
    [
        (TimeoutError(), {}, 0, 1),
        (TimeoutError(), {}, 2, 3),
        (KeyError(), {}, 2, 1),
        (KeyError(), {"overload_on": KeyError}, 2, 3),
        (TimeoutError(), {"classify": lambda exc: Outcome.FAILURE}, 2, 1),
    ],
)
@on_virtual_time
async def test_only_overloads_are_retried_and_only_so_often(error, options, retries, attempts):
    with pytest.raises(type(error)):
        await collect(fixed(1, **options), fn := Flaky(*[error] * 9), [0], retries=retries)
    assert len(fn.times) == attempts


def wrapped(cause):
    (error := TimeoutError()).__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (lambda: throttled({"Retry-After": "30"}), 30),
        (lambda: throttled({"retry-after-ms": "7000"}), 7),
        (lambda: throttled({"Retry-After": formatdate(time.time() + 40, usegmt=True)}), 40),
        (lambda: throttled({"Retry-After": "86400"}), 300),
        (lambda: throttled({"Retry-After": "soon"}), 0),
        (lambda: throttled({"Retry-After": "-5"}), 0),
        (lambda: wrapped(throttled({"Retry-After": "30"})), 30),
        (
            lambda: aiohttp.ClientResponseError(None, (), status=429, headers={"RETRY-AFTER": "9"}),
            9,
        ),
        (lambda: aiohttp.ClientResponseError(None, (), status=429), 0),
    ],
)
@on_virtual_time
async def test_retry_waits_as_long_as_the_server_asks(error, seconds):
    await collect(fixed(1), fn := Flaky(error()), [0], retries=1)
    assert seconds < fn.pauses[0] <= seconds + 0.5


@on_virtual_time
async def test_items_back_off_without_a_slot_and_stop_the_batch_when_all_are_refused():
    bulkhead, fn = fixed(5), Flaky(*[throttled({"Retry-After": "30"})] * 1000)
    async with bulkhead.map(fn, Endless(), retries=1, ordered=False):
        await asyncio.sleep(29)
        assert (bulkhead.in_flight, bulkhead.waiting, len(fn.times)) == (0, 0, 10)
    await assert_nothing_left(bulkhead)


async def fail_at_three(seconds):
    if await nap(seconds) == 3:
        raise KeyError(seconds)
    return seconds


@pytest.mark.parametrize(("ordered", "before"), [(True, [5]), (False, [1, 2])])
@on_virtual_time
async def test_exception_comes_out_unwrapped_in_its_turn_and_ends_the_batch(ordered, before):
    bulkhead, items, seen = fixed(5), itertools.chain([5, 3, 2, 1], itertools.repeat(99)), []
    async with bulkhead.map(fail_at_three, items, ordered=ordered) as results:
        with pytest.raises(KeyError):
            async for result in results:
                seen.append(result)
        await assert_nothing_left(bulkhead)
        assert [result async for result in results] == []
    assert seen == before


@on_virtual_time
async def test_no_call_starts_after_one_has_failed():
    started = []

    async def fn(seconds):
        started.append(seconds)
        return await fail_at_three(seconds)

    with pytest.raises(KeyError):
        await collect(fixed(2), fn, Endless(100, 3))
    assert started == [100, 3]


@pytest.mark.parametrize("tenant", [None, lambda item: item % 7 == 0])
@on_virtual_time
async def test_error_in_order_follows_every_earlier_result_however_calls_interleave(tenant):
    for seed in range(100):
        rng, bulkhead, seen = random.Random(seed), fixed(4), []
        bad = rng.randrange(40)

        async def fn(item, rng=rng, bad=bad):
            if item == bad:
                raise KeyError(item)
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)
            return item

        with pytest.raises(KeyError):
            async with bulkhead.map(fn, range(100), tenant=tenant) as results:
                async for result in results:
                    seen.append(result)
        assert seen == list(range(bad)), seed
        await assert_nothing_left(bulkhead)


@on_virtual_time
async def test_earlier_item_still_gets_its_retry_after_a_later_one_has_failed():
    fn = Flaky(TimeoutError(), KeyError())
    async with fixed(2).map(fn, "ab", retries=1) as results:
        assert await anext(results) == "a"
        with pytest.raises(KeyError):
            await anext(results)


@on_virtual_time
async def test_return_exceptions_puts_each_in_the_place_of_its_result():
    results = await collect(fixed(1), fail_at_three, [1, 3, 2] * 5, return_exceptions=True)
    assert list(map(repr, results)) == ["1", "KeyError(3)", "2"] * 5


@on_virtual_time
async def test_stop_async_iteration_from_fn_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopAsyncIteration"):
        await collect(fixed(1), Flaky(StopAsyncIteration()), [1, 2])


@EITHER_ORDER
@pytest.mark.parametrize("source", [iter, slowly])
@on_virtual_time
async def test_error_from_the_items_follows_the_results_before_it(source, ordered):
    items, seen = source(2 // n for n in (2, 1, 0)), []
    with pytest.raises(ZeroDivisionError):
        async with fixed(5).map(nap, items, ordered=ordered, return_exceptions=True) as results:
            async for result in results:
                seen.append(result)
    assert seen == [1, 2]


@pytest.mark.parametrize("leave", ["at once", "break", "raise", "cancel", "anyio"])
@on_virtual_time
async def test_leaving_early_waits_for_clean_up_and_leaves_nothing_behind(leave):
    bulkhead, items = fixed(3), slowly(Endless())

    async def tidy(seconds):
        try:
            await nap(seconds)
        finally:
            await nap(0.1)

    async def use():
        with anyio.move_on_after(2.5 if leave == "anyio" else 99):
            async with bulkhead.map(tidy, items) as results:
                if leave == "at once":
                    return
                async for _ in results:
                    if leave == "break":
                        break
                    if leave == "raise":
                        raise KeyError

    task = asyncio.create_task(use())
    await asyncio.wait([task], timeout=4.5)
    task.cancel()
    (result,) = await asyncio.gather(task, return_exceptions=True)
    expected = {"raise": KeyError, "cancel": asyncio.CancelledError}.get(leave, type(None))
    assert type(result) is expected
    await assert_nothing_left(bulkhead)
    assert leave == "at once" or items.ag_frame is None


@on_virtual_time
async def test_second_cancellation_reaches_the_calls_that_are_cleaning_up():
    async def stubborn(seconds):
        try:
            await nap(seconds)
        finally:
            await nap(1e6)

    bulkhead, began = fixed(2), time.monotonic()
    task = asyncio.create_task(collect(bulkhead, stubborn, [9] * 9))
    await nap(1)
    task.cancel()
    await nap(1)
    await end(task)
    assert time.monotonic() - began == 2
    await assert_nothing_left(bulkhead)


@EITHER_ORDER
@on_virtual_time
async def test_call_that_is_cancelled_from_within_cancels_the_iteration(ordered):
    bulkhead = fixed(2)
    with pytest.raises(asyncio.CancelledError):
        await collect(bulkhead, Flaky(asyncio.CancelledError()), Endless(), ordered=ordered)
    await assert_nothing_left(bulkhead)


@on_virtual_time
async def test_batch_shares_the_limit_with_other_callers():
    bulkhead, began = fixed(2), time.monotonic()
    other = await hold(bulkhead)
    await collect(bulkhead, nap, [1] * 10)
    assert time.monotonic() - began == 10
    await end(other)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fn", 3),
        ("items", 3),
        ("ordered", "no"),
        ("retries", -1),
        ("retries", True),
        ("return_exceptions", None),
        ("priority", 1),
        ("with_items", 1),
        ("retry_on", "KeyError"),
        ("retry_on", (KeyError, KeyboardInterrupt)),
        ("cost", -1),
        ("cost", nap),
        ("kind", 3),
        ("tenant", []),
    ],
)
def test_bad_argument_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        fixed(1).map(**{"fn": nap, "items": [], name: value})


async def test_batch_must_be_entered_and_only_once():
    batch = fixed(1).map(nap, [0])
    with pytest.raises(RuntimeError, match="async with"):
        await anext(batch)
    async with batch:
        pass
    with pytest.raises(RuntimeError, match="anew"):
        await batch.__aenter__()
