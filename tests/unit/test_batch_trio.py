import contextvars
import itertools
import threading

import pytest
import trio
import trio.testing

from tests.support.batch_helpers import EITHER_ORDER, Flaky
from tests.support.core_helpers import fixed


def run(main):
    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def nap(seconds):
    await trio.sleep(seconds)
    return seconds


@EITHER_ORDER
def test_results_come_in_order_or_as_completed_within_the_limit(ordered):
    async def items():
        for seconds in (5, 1, 2, 4):
            yield seconds

    async def main():
        async with fixed(4).map(nap, items(), ordered=ordered) as results:
            assert [r async for r in results] == ([5, 1, 2, 4] if ordered else [1, 2, 4, 5])
        began = trio.current_time()
        async with fixed(2).map(nap, [1] * 10, ordered=ordered) as results:
            assert [r async for r in results] == [1] * 10
        assert trio.current_time() - began == 5

    run(main)


def test_calls_are_retried_and_see_the_callers_context():
    request, flaky = contextvars.ContextVar("request"), Flaky(TimeoutError())

    async def fn(item):
        return await flaky(item) + request.get()

    async def main():
        request.set("!")
        async with fixed(2).map(fn, "ab", retries=1) as results:
            return [result async for result in results]

    assert run(main) == ["a!", "b!"]


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_exception_comes_out_unwrapped(error):
    async def main():
        with pytest.raises(error):
            async with fixed(2).map(Flaky(error()), "ab") as results:
                await anext(results)

    run(main)


def test_cancellation_waits_for_clean_up_and_frees_every_slot():
    bulkhead, tidied = fixed(3), []

    async def fn(item):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                tidied.append(await nap(1))

    async def main():
        with trio.move_on_after(5) as scope:
            async with bulkhead.map(fn, itertools.count()) as results:
                await anext(results)
        assert (scope.cancelled_caught, tidied) == (True, [1, 1, 1])
        assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)

    run(main)


def test_stop_from_another_thread_drains():
    async def main():
        async with fixed(3).map(nap, itertools.repeat(10)) as results:
            await trio.sleep(1)
            (thread := threading.Thread(target=results.stop)).start()
            thread.join()
            return [result async for result in results]

    assert run(main) == [10] * 3
