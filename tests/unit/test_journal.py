import asyncio
from contextlib import suppress

import pytest

from aiobulkhead import Bulkhead, BulkheadFull, Fixed
from tests.support.virtual_time import on_virtual_time


async def overload(bulkhead, seconds):
    async def call():
        with suppress(BulkheadFull):
            async with bulkhead:
                await asyncio.sleep(1)

    async with asyncio.TaskGroup() as calls:
        for _ in range(4 * seconds):
            calls.create_task(call())
            await asyncio.sleep(0.25)


@on_virtual_time
async def test_overload_first_taken_for_a_burst_is_corrected_once(caplog):
    bulkhead = Bulkhead("dep", policy=Fixed(), initial_limit=1)
    async with bulkhead:
        await asyncio.sleep(1)
    await overload(bulkhead, 200)
    first, second = caplog.messages
    assert "for bursts, pass max_wait=" in first
    assert "is still refusing calls at a limit of 1 (full)" in second
    assert "send less" in second
    assert "max_wait" not in second


@on_virtual_time
async def test_nothing_is_called_healthy_before_a_call_has_finished(caplog):
    await overload(Bulkhead("dep", initial_limit=1), 1)
    [warning] = caplog.messages
    assert "no call has finished yet" in warning
    assert "max_wait" not in warning


@pytest.mark.parametrize("pin", [0, 1])
@on_virtual_time
async def test_advice_that_still_fits_is_not_repeated(caplog, pin):
    bulkhead = Bulkhead("dep")
    bulkhead.pin(pin)
    await overload(bulkhead, 200)
    [warning] = caplog.messages
    assert "unpin()" in warning
