import asyncio
import logging
import re
from contextlib import suppress
from itertools import pairwise
from unittest import mock

import pytest

from aiobulkhead import Auto, Bulkhead, BulkheadFull, Decision, Fixed
from tests.support.core_helpers import Spy, attempt, call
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


async def follow(script, seconds_each=0.1):
    """A bulkhead whose policy goes through the script's states and limits, all as routine."""
    policy = Spy(interval=0)
    policy.state, limit = script[0]
    bulkhead = Bulkhead("dep", policy=policy, initial_limit=limit)
    for policy.state, limit in script:
        policy.decide = lambda load, limit=limit: Decision(limit, "why", routine=True)
        await call(bulkhead, seconds_each)
    return bulkhead


def headlines(caplog):
    lines = [record.message for record in caplog.records if record.levelno == logging.INFO]
    return [re.match(r"bulkhead 'dep': (.*? -> [^:,]*)", line)[1] for line in lines]


@pytest.mark.parametrize(
    ("script", "lines"),
    [
        pytest.param([("a", n) for n in (20, 22, 18, 25, 15)], [], id="small steps"),
        pytest.param(
            [("a", n) for n in (*range(19, 3, -1), *range(5, 20))],
            [f"limit {a} -> {b}" for a, b in pairwise([19, 12, 8, 5, 8, 12, 18])],
            id="a fall and a recovery in small steps",
        ),
        pytest.param(
            [("a", 20), ("b", 20), ("b", 21), ("c", 9), ("a", 9)],
            ["state 'a' -> 'b'", "state 'b' -> 'c'", "limit 20 -> 9", "state 'c' -> 'a'"],
            id="states",
        ),
    ],
)
@on_virtual_time
async def test_info_log_has_each_state_and_each_far_move_of_the_limit(script, lines, caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    await follow(script)
    assert headlines(caplog) == lines


CYCLE = [("steady", 20)] * 9 + [("dipping", 10)]


@on_virtual_time
async def test_cycle_of_a_steady_state_is_logged_a_few_times_and_then_at_debug(caplog):
    caplog.set_level(logging.DEBUG, "aiobulkhead")
    await follow(CYCLE * 300)
    assert headlines(caplog).count("state 'steady' -> 'dipping'") == 3
    assert headlines(caplog)[-2:] == ["state 'dipping' -> 'steady'", "limit 10 -> 20"]
    assert sum("'steady' -> 'dipping'" in message for message in caplog.messages) == 300


@pytest.mark.parametrize(
    ("then", "lines"),
    [
        ([("steady", 4)], ["limit 20 -> 4"]),
        ([("open", 20)], ["state 'steady' -> 'open'"]),
        ([("dipping", 10)] * 60, ["state 'steady' -> 'dipping'", "limit 20 -> 10"]),
    ],
    ids=["a new limit", "a new state", "a part of the cycle that lasts"],
)
@on_virtual_time
async def test_cycle_hides_nothing_that_breaks_it(then, lines, caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    await follow(CYCLE * 20 + then)
    assert headlines(caplog)[12:] == lines


@on_virtual_time
async def test_end_of_a_dip_that_was_logged_is_logged_too(caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    await follow(CYCLE * 5 + [("steady", 20), ("dipping", 4)] * 5 + [("steady", 20)])
    assert headlines(caplog)[-2:] == ["state 'dipping' -> 'steady'", "limit 4 -> 20"]


@on_virtual_time
async def test_rise_from_a_limit_that_was_not_logged_is_not_shown_as_a_fall(caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    await follow([*CYCLE * 5, ("steady", 12)])
    assert headlines(caplog)[12:] == ["limit 10 -> 12"]


@on_virtual_time
async def test_pin_is_a_change_of_state(caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    Bulkhead("dep", policy=Fixed()).pin(20)
    assert headlines(caplog) == ["state 'fixed' -> 'pinned'"]


@pytest.mark.parametrize("policy", [Auto(), Fixed()])
@on_virtual_time
async def test_lasting_slowdown_never_brings_advice_to_raise_max_limit(policy, caplog):
    bulkhead = Bulkhead("dep", policy=policy, max_limit=10)
    async with asyncio.TaskGroup() as calls:
        for seconds in [0.1] * 300 + [2] * 2000:
            calls.create_task(attempt(bulkhead, seconds))
            await asyncio.sleep(0.1)
    assert caplog.messages
    assert all("overloaded or slow" in message for message in caplog.messages)


@pytest.mark.parametrize("finished", [0, 1])
def test_limit_that_keeps_threads_free_is_not_told_to_rise_or_to_wait(finished, caplog):
    bulkhead = Bulkhead("dep", max_limit=1)
    with mock.patch("time.monotonic", return_value=100.0):
        for _ in range(finished):
            with bulkhead:
                pass
        with bulkhead, pytest.raises(BulkheadFull), bulkhead:
            pass
    [warning] = caplog.messages
    assert "refusing keeps the others free" in warning
    assert not re.search("raise|max_wait", warning)
