"""`@bulkhead` on plain functions and on generators of both sorts."""

import asyncio
import functools
import inspect

import pytest

from aiobulkhead import Bulkhead, BulkheadFull
from tests.support.core_helpers import Spy, fixed
from tests.support.virtual_time import on_virtual_time


def test_plain_function_takes_a_slot_and_keeps_its_face():
    bulkhead = fixed(1)

    @bulkhead
    def refund(order, again=False):
        """Pay it back."""
        return refund(order) if again else (order, bulkhead.in_flight)

    assert (refund(7), refund.__name__, refund.__doc__) == ((7, 1), "refund", "Pay it back.")
    with pytest.raises(BulkheadFull):
        refund(7, again=True)
    assert bulkhead.in_flight == 0


@pytest.mark.filterwarnings("error")
async def test_plain_function_that_returns_an_awaitable_is_a_type_error_and_no_sample():
    bulkhead = fixed(1)
    for function in (lambda: asyncio.sleep(0), asyncio.get_running_loop().create_future):
        with pytest.raises(TypeError, match="async def"):
            bulkhead(function)()
    assert (bulkhead.in_flight, bulkhead.stats().samples) == (0, 0)


async def test_partials_and_callable_objects_are_told_by_what_they_call():
    class Async:
        async def __call__(self):
            return bulkhead.in_flight

    bulkhead = fixed(1)
    assert await bulkhead(Async())() == await bulkhead(functools.partial(Async().__call__))() == 1


def test_generator_holds_its_slot_from_its_first_step_to_its_end_and_passes_everything_on():
    bulkhead = fixed(1)

    @bulkhead
    def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return "done"

    generator = echo()
    assert inspect.isgeneratorfunction(echo)
    assert (bulkhead.in_flight, next(generator), bulkhead.in_flight) == (0, "first", 1)
    assert (generator.send("sent"), generator.throw(KeyError())) == ("sent", "caught")
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    assert bulkhead.in_flight == 0


def test_generator_closed_early_cleans_up_inside_its_slot():
    bulkhead, seen = fixed(1), []

    @bulkhead
    def rows():
        try:
            yield
        finally:
            seen.append(bulkhead.in_flight)

    next(rows())
    assert (seen, bulkhead.in_flight) == ([1], 0)


async def test_async_generator_holds_its_slot_to_its_end_and_passes_everything_on():
    bulkhead, seen = fixed(1), []

    @bulkhead
    async def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        finally:
            seen.append(bulkhead.in_flight)

    generator = echo()
    assert inspect.isasyncgenfunction(echo)
    assert (bulkhead.in_flight, await anext(generator), bulkhead.in_flight) == (0, "first", 1)
    assert (await generator.asend("sent"), await generator.athrow(KeyError())) == ("sent", "caught")
    await asyncio.ensure_future(generator.aclose())
    assert [item async for item in echo()] == ["first", None]
    assert (seen, bulkhead.in_flight) == ([1, 1], 0)


@on_virtual_time
async def test_generator_is_timed_to_its_first_item_and_judged_by_its_end():
    bulkhead = Bulkhead("dep", policy=(spy := Spy()))

    @bulkhead
    async def tokens():
        await asyncio.sleep(1)
        yield
        raise TimeoutError

    with pytest.raises(TimeoutError):
        async for _ in tokens():
            await asyncio.sleep(9)
    assert spy.samples == [(1, 10, "overload")]
