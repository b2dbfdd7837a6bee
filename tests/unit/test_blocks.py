"""A bare block that is left from somewhere other than where it was entered."""

import asyncio
import gc
import sys
from contextlib import AsyncExitStack, ExitStack

import pytest

from aiobulkhead import Bulkhead
from tests.support.core_helpers import Spy, assert_whole, call, end, fixed, hold, settle
from tests.support.virtual_time import on_virtual_time


async def entered_by_hand(bulkhead):
    async with AsyncExitStack() as stack:
        await bulkhead.__aenter__()
        stack.push_async_exit(bulkhead)
        yield


async def entered_by_the_stack(bulkhead):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(bulkhead)
        yield


async def stay_in_a_stack(bulkhead):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(bulkhead)
        await asyncio.Event().wait()


@pytest.mark.parametrize("generate", [entered_by_hand, entered_by_the_stack])
@pytest.mark.parametrize("beside", [0, 3, 50])
@on_virtual_time
async def test_generator_closed_by_another_task_frees_its_slot_and_spoils_no_other(
    generate, beside
):
    bulkhead = Bulkhead("dep", initial_limit=60, policy=(spy := Spy()))
    others = asyncio.gather(*(call(bulkhead, 5) for _ in range(beside)))
    await asyncio.ensure_future(anext(generator := generate(bulkhead)))
    await asyncio.ensure_future(generator.aclose())
    assert bulkhead.in_flight == beside
    await others
    assert spy.samples == [(5, 5, "success")] * beside
    await assert_whole(bulkhead)


@on_virtual_time
async def test_exit_that_cannot_be_told_frees_one_slot_and_its_doubt_dies_out():
    bulkhead = Bulkhead("dep", policy=(spy := Spy()))

    async def enter_and_stay():
        await bulkhead.__aenter__()
        await asyncio.Event().wait()

    async def traffic(delay):
        await asyncio.sleep(delay)
        for _ in range(10):
            await call(bulkhead, 3)

    busy = asyncio.gather(*map(traffic, range(3)))
    await asyncio.sleep(2.5)
    task = asyncio.create_task(enter_and_stay())
    await settle()
    await asyncio.create_task(bulkhead.__aexit__(None, None, None))
    assert bulkhead.in_flight == 3
    await busy
    assert set(spy.samples) == {(3, 3, "success")}
    assert len(spy.samples) >= 30 - 3
    await end(task)
    await assert_whole(bulkhead)


def test_exit_stack_in_blocking_code_records_its_sample():
    bulkhead = fixed(2)
    with bulkhead, ExitStack() as stack:
        stack.enter_context(bulkhead)
        assert bulkhead.in_flight == 2
    assert (bulkhead.in_flight, bulkhead.stats().samples) == (0, 2)


@pytest.mark.parametrize(
    "crowd", [hold, lambda b: asyncio.sleep(0, asyncio.create_task(stay_in_a_stack(b)))]
)
async def test_leaving_through_a_stack_takes_no_more_steps_with_more_calls_in_flight(crowd):
    async def steps_with(calls):
        bulkhead, steps = fixed(1000), 0

        def count(frame, event, arg):
            nonlocal steps
            steps += 1
            return count

        await (stack := AsyncExitStack()).enter_async_context(bulkhead)
        tasks = [await crowd(bulkhead) for _ in range(calls)]
        before = sys.gettrace()
        sys.settrace(count)
        await stack.aclose()
        sys.settrace(before)
        assert (bulkhead.in_flight, bulkhead.stats().samples) == (calls, 1)
        await end(*tasks)
        return steps

    assert await steps_with(640) <= await steps_with(64)


def test_stack_abandoned_with_its_loop_frees_no_slot_of_the_next():
    bulkhead, loop = fixed(2), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *args: None)
    abandoned = [loop.create_task(stay_in_a_stack(bulkhead))]
    loop.run_until_complete(settle())
    loop.close()

    async def next_loop():
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(bulkhead)
            abandoned.clear()
            gc.collect()
            assert bulkhead.in_flight == 1
        await assert_whole(bulkhead)

    asyncio.run(next_loop())
