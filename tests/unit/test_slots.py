"""Who gets a slot and when, and that none is ever lost or freed twice."""

import asyncio
import gc
import random
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

from aiobulkhead import Bulkhead, BulkheadFull, Outcome, Reason
from tests.support.core_helpers import Spy, assert_whole, attempt, call, end, fixed, hold, settle
from tests.support.virtual_time import on_virtual_time

WAYS_IN = pytest.mark.parametrize("way", [lambda b: b, Bulkhead.acquire], ids=["bare", "acquire"])


@on_virtual_time
async def test_waiters_are_served_in_order_and_a_newcomer_cannot_overtake():
    bulkhead, served = fixed(1, max_wait=None), []

    async def twice(number):
        for _ in range(2):
            async with bulkhead:
                served.append(number)
                await asyncio.sleep(1)

    await asyncio.gather(*map(twice, range(5)))
    assert served == [0, 1, 2, 3, 4] * 2


@on_virtual_time
async def test_growing_admits_waiters_at_once_and_shrinking_interrupts_nobody():
    bulkhead = fixed(1, max_wait=None)
    tasks = [await hold(bulkhead) for _ in range(4)]
    bulkhead.resize(3)
    assert (bulkhead.in_flight, bulkhead.waiting) == (3, 1)
    bulkhead.resize(1)
    await end(*tasks[:2])
    assert (bulkhead.limit, bulkhead.in_flight, bulkhead.waiting) == (1, 1, 1)
    await end(tasks[2])
    assert (bulkhead.in_flight, bulkhead.waiting) == (1, 0)
    await end(tasks[3])
    await assert_whole(bulkhead)


@pytest.mark.parametrize("arrange", [list.reverse, random.Random(0).shuffle])
async def test_cancelling_a_waiter_looks_at_no_other(arrange):
    looks = 0

    class Watched(asyncio.Future):
        def __eq__(self, other):
            nonlocal looks
            looks += 1
            return self is other

        def __hash__(self):
            nonlocal looks
            looks += 1
            return id(self)

    bulkhead, loop = fixed(1, max_wait=None), asyncio.get_running_loop()
    bulkhead.pin(0)
    loop.create_future = Watched
    tasks = [asyncio.create_task(call(bulkhead)) for _ in range(1000)]
    await settle()
    del loop.create_future
    arrange(tasks)
    await end(*tasks)
    assert bulkhead.waiting == 0
    assert 1000 <= looks <= 10 * 1000


@WAYS_IN
@pytest.mark.parametrize("error", [KeyError(), asyncio.CancelledError(), SystemExit()], ids=repr)
async def test_exception_gets_out_unchanged_and_frees_the_slot(way, error):
    bulkhead = fixed(2)
    with pytest.raises(type(error)) as raised:
        async with way(bulkhead):
            raise error
    assert raised.value is error
    await assert_whole(bulkhead)


@WAYS_IN
@pytest.mark.parametrize("cancel_first", [True, False])
async def test_waiter_cancelled_as_it_is_woken_passes_its_slot_on(way, cancel_first):
    bulkhead = fixed(1, max_wait=None)
    async with bulkhead:
        first, second = await hold(way(bulkhead)), await hold(way(bulkhead))
        if cancel_first:
            first.cancel()
    if not cancel_first:
        first.cancel()
    await settle()
    assert first.cancelled()
    assert (bulkhead.in_flight, bulkhead.waiting, bulkhead.stats().admitted) == (1, 0, 2)
    await end(second)
    await assert_whole(bulkhead)


@on_virtual_time
async def test_wait_that_times_out_just_as_a_slot_frees_goes_one_way_only():
    results = set()
    for nudge in (-1e-6, -1e-10, 0, 1e-10, 1e-6):
        bulkhead = fixed(1, max_wait=1 + nudge)
        results.add((await asyncio.gather(attempt(bulkhead, 1), attempt(bulkhead)))[1])
        await assert_whole(bulkhead)
    assert results == {None, Reason.TIMEOUT}


@on_virtual_time
async def test_waiter_cancelled_as_it_times_out_frees_nothing():
    bulkhead = fixed(1, max_wait=1)
    holder, waiter = await hold(bulkhead), await hold(bulkhead)
    asyncio.get_running_loop().call_later(1 + 1e-10, waiter.cancel)
    await asyncio.wait([waiter])
    assert (bulkhead.in_flight, bulkhead.waiting) == (1, 0)
    await end(holder)
    await assert_whole(bulkhead)


@on_virtual_time
async def test_anyio_cancellation_frees_slots_and_waiters():
    bulkhead = fixed(2, max_wait=None)
    with anyio.move_on_after(1):
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(call, bulkhead, 10)
    await assert_whole(bulkhead)


@on_virtual_time
async def test_nested_blocks_take_a_slot_each_and_record_their_own_samples():
    bulkhead = Bulkhead("dep", initial_limit=3, policy=(spy := Spy()))
    async with bulkhead as outer:
        await asyncio.sleep(1)
        outer.report(Outcome.FAILURE)
        async with bulkhead, bulkhead as inner:
            assert await attempt(bulkhead) is Reason.FULL
            await asyncio.sleep(2)
            inner.report(Outcome.OVERLOAD)
    assert spy.samples == [(2, 2, "overload"), (2, 2, "success"), (1, 3, "failure")]
    await assert_whole(bulkhead)


async def stream(entry, outcome=Outcome.SUCCESS):
    async with entry as permit:
        permit.report(outcome)
        yield


@WAYS_IN
@on_virtual_time
async def test_interleaved_generators_closed_by_other_tasks_each_end_their_own_call(way):
    bulkhead = Bulkhead("dep", initial_limit=2, policy=(spy := Spy()))
    first, second = stream(way(bulkhead), Outcome.FAILURE), stream(way(bulkhead))
    await anext(first)
    await asyncio.sleep(1)
    await anext(second)
    await asyncio.sleep(2)
    for generator in (first, second):
        await asyncio.ensure_future(generator.aclose())
    assert spy.samples == [(0, 3, "failure"), (0, 2, "success")]
    await assert_whole(bulkhead)


@WAYS_IN
async def test_generator_that_is_dropped_frees_its_slot(way):
    bulkhead = fixed(1)
    await anext(stream(way(bulkhead)))
    gc.collect()
    await settle()
    await assert_whole(bulkhead)


async def through_a_stack(entry, *seconds):
    async with AsyncExitStack() as stack:
        for pause in seconds:
            await stack.enter_async_context(entry)
            await asyncio.sleep(pause)


class Wrapper:
    def __init__(self, bulkhead):
        self.bulkhead = bulkhead

    async def __aenter__(self):
        return await self.bulkhead.__aenter__()

    async def __aexit__(self, *exc_info):
        await self.bulkhead.__aexit__(*exc_info)


@asynccontextmanager
async def managed(bulkhead):
    async with bulkhead as permit:
        yield permit


@pytest.mark.parametrize("way", [lambda b: b, Bulkhead.acquire, Wrapper, managed])
@on_virtual_time
async def test_exit_stacks_and_wrappers_record_their_own_tasks_sample(way):
    bulkhead = Bulkhead("dep", initial_limit=4, policy=(spy := Spy()))

    async def later(delay, seconds):
        await asyncio.sleep(delay)
        await through_a_stack(way(bulkhead), seconds)

    await asyncio.gather(later(0, 4), later(1, 1), later(1.5, 7), call(bulkhead, 5))
    assert [latency for latency, *_ in spy.samples] == [1, 4, 5, 7]
    await assert_whole(bulkhead)


@on_virtual_time
async def test_exit_that_could_be_either_of_two_records_nothing_and_spoils_no_other_call():
    bulkhead = Bulkhead("dep", initial_limit=3, policy=(spy := Spy()))
    await asyncio.gather(through_a_stack(bulkhead, 1, 1), through_a_stack(bulkhead, 5))
    assert spy.samples == [(5, 5, "success")]
    await assert_whole(bulkhead)


@on_virtual_time
async def test_stack_closed_by_another_task_leaves_open_blocks_alone():
    bulkhead, stack = Bulkhead("dep", initial_limit=2, policy=(spy := Spy())), AsyncExitStack()
    await stack.enter_async_context(bulkhead)
    async with bulkhead:
        await asyncio.sleep(1)
        await asyncio.create_task(stack.aclose())
        await asyncio.sleep(1)
    assert spy.samples == [(1, 1, "success"), (2, 2, "success")]
    await assert_whole(bulkhead)


async def test_block_entered_by_hand_can_be_left_by_a_generator_that_is_closing():
    bulkhead = fixed(1)

    async def leaving():
        try:
            yield
        finally:
            await bulkhead.__aexit__(*sys.exc_info())

    await Wrapper(bulkhead).__aenter__()
    await anext(generator := leaving())
    await generator.aclose()
    await assert_whole(bulkhead)


async def test_leaving_more_often_than_entering_frees_nothing():
    bulkhead = fixed(1)
    async with (entry := bulkhead.acquire()):
        pass
    await entry.__aexit__(None, None, None)
    await bulkhead.__aexit__(None, None, None)
    await assert_whole(bulkhead)


async def test_one_acquire_cannot_serve_two_blocks():
    bulkhead = fixed(2)
    async with (entry := bulkhead.acquire()):
        with pytest.raises(RuntimeError, match="acquire"):
            await call(entry)
    await assert_whole(bulkhead)


@pytest.mark.parametrize("options", [{}, {"max_wait": 9, "max_waiting": 0}])
async def test_retry_loop_around_a_full_bulkhead_lets_other_tasks_run(options):
    bulkhead = fixed(1, **options)
    (await hold(bulkhead)).cancel()
    for refusals in range(10):  # noqa: B007
        try:
            async with bulkhead:
                break
        except BulkheadFull:
            continue
    assert refusals == 1


@on_virtual_time
async def test_wait_ends_at_max_wait_and_a_call_can_choose_its_own():
    bulkhead = fixed(1, max_wait=2)
    holder = asyncio.create_task(call(bulkhead, 100))
    await settle()
    for entry, reason, seconds in (
        (bulkhead, Reason.TIMEOUT, 2),
        (bulkhead.acquire(), Reason.TIMEOUT, 2),
        (bulkhead.acquire(max_wait=0), Reason.FULL, 0),
        (bulkhead.acquire(max_wait=6), Reason.TIMEOUT, 6),
        (bulkhead.acquire(max_wait=None), None, 90),
    ):
        began = time.monotonic()
        assert (await attempt(entry), time.monotonic() - began) == (reason, pytest.approx(seconds))
    await holder


@on_virtual_time
async def test_max_waiting_bounds_the_queue():
    bulkhead = fixed(1, max_wait=None, max_waiting=2)
    results = await asyncio.gather(*(attempt(bulkhead, 1) for _ in range(4)))
    assert results == [None, None, None, Reason.QUEUE_FULL]
