"""The public face of a bulkhead: settings, samples, controls, logs and event loops."""

import asyncio
import copy
import dataclasses
import gc
import inspect
import logging
import math
import pickle
import subprocess
import sys
import time

import pytest
import uvloop

from aiobulkhead import AIMD, Bulkhead, BulkheadFull, Decision, Outcome, Reason
from tests.support import memory
from tests.support.core_helpers import Spy, assert_whole, attempt, call, end, fixed, hold, settle
from tests.support.virtual_time import on_virtual_time

BAD_LIMITS = [0, -1, 2.0, True, math.nan, "3"]
BAD_SETTINGS = {
    "initial_limit": [*BAD_LIMITS, 1001],
    "min_limit": [*BAD_LIMITS[1:], None, 1001],
    "max_limit": [2**1024, *BAD_LIMITS, None],
    "max_step": BAD_LIMITS,
    "max_wait": [-1, math.nan, -math.inf, 2**1024, True, "1"],
    "max_waiting": [-1, 1.5, True, None],
    "policy": [AIMD, "auto", 3],
    "overload_on": [KeyError(), ["KeyError"], int, None, iter([KeyError])],
    "classify": [Outcome.FAILURE, asyncio.sleep],
    "shed_early": ["yes", 1],
    "enforce": ["false", None],
    "shared": [50],
    "quotas": [5, [5], "10/s", None],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, vs in BAD_SETTINGS.items() for v in vs])
def test_bad_setting_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Bulkhead("dep", **{name: value})


@pytest.mark.parametrize(
    ("name", "misuse"),
    [
        ("name", lambda b: Bulkhead(None)),
        ("limit", lambda b: b.resize(2.5)),
        ("limit", lambda b: b.resize(-1)),
        ("limit", lambda b: b.pin(-1)),
        ("limit", lambda b: b.pin(None)),
        ("max_wait", lambda b: b.acquire(max_wait=math.nan)),
        ("priority", lambda b: b.acquire(priority="high")),
        ("enforce", lambda b: setattr(b, "enforce", 0)),
        ("kind", lambda b: b.acquire(kind=3)),
        ("tenant", lambda b: b.acquire(tenant=[])),
        ("function", lambda b: b(3)),
    ],
)
def test_bad_argument_is_refused_by_name(name, misuse):
    with pytest.raises((TypeError, ValueError), match=name):
        misuse(fixed(3))


def test_limit_starts_at_20_moved_inside_the_bounds():
    limits = [Bulkhead("dep", **o).limit for o in ({}, {"max_limit": 5}, {"min_limit": 50})]
    assert limits == [20, 5, 50]


@pytest.mark.parametrize("name", ["name", "limit", "in_flight", "waiting", "adjustments"])
def test_figures_are_read_only(name):
    with pytest.raises(AttributeError):
        setattr(fixed(1), name, 1)


async def test_refusal_says_what_to_do_and_survives_pickling():
    bulkhead = fixed(1, "payments")
    with pytest.raises(BulkheadFull, match=r"'payments'.*max_wait=") as raised:
        async with bulkhead, bulkhead:
            pass
    raised.value.add_note("order 7")
    for twin in (pickle.loads(pickle.dumps(raised.value)), copy.copy(raised.value)):
        assert (twin.name, twin.limit, twin.reason) == ("payments", 1, Reason.FULL)
        assert (str(twin), twin.__notes__) == (str(raised.value), ["order 7"])


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_advice(reason):
    assert "max_wait" in str(BulkheadFull("dep", 1, reason))


async def test_decorator_takes_a_slot_and_keeps_the_functions_face():
    bulkhead = fixed(1)

    class Shop:
        @bulkhead
        async def refund(self, order: int, *, note=""):
            """Pay it back."""
            return order, note, bulkhead.in_flight

    assert await Shop().refund(7, note="late") == (7, "late", 1)
    assert inspect.iscoroutinefunction(Shop.refund)
    assert (Shop.refund.__name__, Shop.refund.__doc__) == ("refund", "Pay it back.")
    assert list(inspect.signature(Shop.refund).parameters) == ["self", "order", "note"]


@on_virtual_time
async def test_first_report_stops_the_clock_and_a_later_one_replaces_only_the_outcome():
    bulkhead = Bulkhead("dep", policy=(spy := Spy()))
    with pytest.raises(TimeoutError):
        async with bulkhead as permit:
            await asyncio.sleep(1)
            permit.report(Outcome.SUCCESS)
            await asyncio.sleep(2)
            permit.report(Outcome.FAILURE)
            assert bulkhead.in_flight == 1
            with pytest.raises(TypeError, match="outcome"):
                permit.report(429)
            raise TimeoutError
    assert spy.samples == [(1, 3, Outcome.FAILURE)]


@on_virtual_time
async def test_waiting_is_never_latency():
    bulkhead = Bulkhead("dep", initial_limit=1, max_wait=None, policy=(spy := Spy()))
    await asyncio.gather(call(bulkhead, 5), call(bulkhead, 1))
    assert spy.samples == [(5, 5, "success"), (1, 1, "success")]


@on_virtual_time
async def test_stats_is_a_frozen_snapshot_of_the_window_and_the_lifetime():
    bulkhead = fixed(1)
    for _ in range(50):
        await call(bulkhead, 500, Outcome.FAILURE)
    for seconds in range(1, 101):
        await call(bulkhead, seconds, Outcome.OVERLOAD if seconds % 10 == 0 else Outcome.SUCCESS)
    await call(bulkhead, 900, Outcome.IGNORE)
    tasks = [await hold(bulkhead), await hold(bulkhead.acquire(max_wait=None))]
    await attempt(bulkhead)
    await attempt(bulkhead.acquire(max_wait=7))
    stats = bulkhead.stats()
    await attempt(bulkhead)
    await end(*tasks)
    assert dataclasses.asdict(stats) == {
        **{"name": "dep", "limit": 1, "in_flight": 1, "waiting": 1, "state": "fixed"},
        **{"samples": 100, "p50": 50, "p95": 95, "p99": 99, "error_rate": 0.1},
        **{"admitted": 152, "rejected": 2, "would_reject": 0, "oldest_call_age": 7},
        "rejected_by_reason": {"full": 1, "timeout": 1},
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.limit = 2


async def tick(bulkhead, times=1):
    for _ in range(times):
        await asyncio.sleep(1.01)
        await attempt(bulkhead)


@pytest.mark.parametrize(("wanted", "limits"), [(999, [13, 16, 18]), (-5, [7, 4, 2])])
@on_virtual_time
async def test_policy_moves_by_at_most_max_step_and_stays_in_bounds(wanted, limits):
    policy = Spy(lambda load: Decision(wanted, "because"))
    bulkhead = Bulkhead("d", initial_limit=10, min_limit=2, max_limit=18, max_step=3, policy=policy)
    await tick(bulkhead, 6)
    assert [change.new for change in bulkhead.adjustments] == limits


@on_virtual_time
async def test_resize_is_clamped_ignores_max_step_and_the_policy_goes_on_from_there():
    policy = Spy(lambda load: Decision(load.limit + 1, "up"))
    bulkhead = Bulkhead("dep", min_limit=5, max_limit=50, max_step=1, policy=policy)
    bulkhead.resize(99)
    bulkhead.resize(0)
    await tick(bulkhead)
    assert [(c.old, c.new) for c in bulkhead.adjustments] == [(20, 50), (50, 5), (5, 6)]
    assert policy.loads[0].overridden


@on_virtual_time
async def test_pin_overrules_the_policy_and_the_bounds_until_unpin():
    bulkhead = Bulkhead("dep", max_limit=30, policy=Spy(lambda load: Decision(3, "down")))
    bulkhead.pin(40)
    await tick(bulkhead, 3)
    assert (bulkhead.limit, bulkhead.stats().state) == (40, "pinned")
    await assert_whole(bulkhead)
    bulkhead.unpin()
    await tick(bulkhead)
    assert [change.new for change in bulkhead.adjustments] == [40, 20, 3]


@on_virtual_time
async def test_pin_at_zero_closes_and_unpin_lets_the_waiters_in():
    bulkhead = fixed(2)
    bulkhead.pin(0)
    assert await attempt(bulkhead) is Reason.CLOSED
    assert await attempt(bulkhead.acquire(max_wait=1)) is Reason.CLOSED
    waiter = await hold(bulkhead.acquire(max_wait=None))
    bulkhead.unpin()
    assert bulkhead.in_flight == 1
    await end(waiter)


@on_virtual_time
async def test_policy_hears_of_demand_since_its_last_tick():
    bulkhead = Bulkhead("dep", initial_limit=2, policy=(spy := Spy()))
    await asyncio.gather(*(attempt(bulkhead, 0.01) for _ in range(5)))
    await tick(bulkhead, 2)
    assert [(load.peak, load.blocked) for load in spy.loads] == [(0, 0), (2, 3), (1, 0)]


@on_virtual_time
async def test_policy_sees_an_overload_before_its_slot_is_reused():
    spy = Spy(lambda load: Decision(1, "429") if spy.samples else None)
    bulkhead = Bulkhead("dep", initial_limit=2, max_wait=None, policy=spy)
    holder = await hold(bulkhead)
    async with bulkhead as permit:
        waiter = await hold(bulkhead)
        permit.report(Outcome.OVERLOAD)
    assert (bulkhead.in_flight, bulkhead.waiting) == (1, 1)
    await end(holder, waiter)


@pytest.mark.parametrize("fault", ["record", "tick", "decision"])
@on_virtual_time
async def test_policy_that_raises_is_logged_once_and_calls_go_on(fault, caplog):
    policy = Spy(lambda load: Decision(math.nan, "nonsense") if fault == "decision" else None)
    setattr(policy, fault, lambda *args: 1 / 0)
    bulkhead = Bulkhead("dep", policy=policy)
    await tick(bulkhead, 5)
    assert [(r.levelname, bool(r.exc_info)) for r in caplog.records] == [("ERROR", True)]
    assert (bulkhead.limit, bulkhead.stats().samples) == (20, 5)
    await assert_whole(bulkhead)


@on_virtual_time
async def test_each_change_is_logged_with_its_figures_and_routine_ones_at_debug(caplog):
    caplog.set_level(logging.DEBUG, "aiobulkhead")
    decisions = iter([None, Decision(9, "too slow"), Decision(10, "probing", routine=True)])
    bulkhead = Bulkhead("a\nb %s", policy=Spy(lambda load: next(decisions)))
    await call(bulkhead, 0.25, Outcome.FAILURE)
    when = time.time()
    await tick(bulkhead)
    assert dataclasses.astuple(bulkhead.adjustments[0]) == (20, 9, "too slow", when, 1, 1, 0.25, 1)
    assert [record.levelname for record in caplog.records] == ["INFO", "DEBUG"]
    assert tuple(record.adjustment for record in caplog.records) == bulkhead.adjustments
    assert caplog.messages[0] == (
        r"bulkhead 'a\nb %s': limit 20 -> 9: too slow (in flight 1, p95 250.0 ms, errors 100%)"
    )


def test_history_keeps_the_latest_fifty_changes():
    bulkhead = fixed(1)
    for limit in range(2, 201):
        bulkhead.resize(limit)
    assert [change.new for change in bulkhead.adjustments] == list(range(151, 201))


@on_virtual_time
async def test_one_warning_when_refusals_start_and_one_info_when_they_stop(caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    bulkhead = fixed(1)
    async with bulkhead:
        await tick(bulkhead, 200)
    await tick(bulkhead, 20)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert "(full)" in caplog.messages[0]
    assert "after 200" in caplog.messages[1]


@on_virtual_time
async def test_refusals_that_come_and_go_warn_once_a_minute(caplog):
    bulkhead = fixed(1)
    for _ in range(18):
        await asyncio.gather(attempt(bulkhead, 10), attempt(bulkhead))
    assert len(caplog.records) == 3


async def contend(bulkhead):
    await asyncio.gather(*(call(bulkhead) for _ in range(10)))
    await assert_whole(bulkhead)


def test_one_bulkhead_serves_successive_event_loops_and_uvloop():
    bulkhead = fixed(2, max_wait=None)
    for run in (asyncio.run, uvloop.run, asyncio.run):
        run(contend(bulkhead))
    assert bulkhead.stats().admitted == 36
    assert bulkhead.stats().p50 > 0


def test_calls_abandoned_with_their_loop_do_not_keep_or_free_slots_in_the_next():
    bulkhead, loop = fixed(2, max_wait=None), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *args: None)
    entries = bulkhead, bulkhead.acquire(), bulkhead, bulkhead.acquire()
    abandoned = [loop.run_until_complete(hold(entry)) for entry in entries]
    loop.close()

    async def next_loop():
        async with bulkhead:
            abandoned.clear()
            gc.collect()
            assert bulkhead.in_flight == 1
        await contend(bulkhead)

    asyncio.run(next_loop())


async def test_operator_can_resize_and_read_from_another_thread():
    bulkhead = fixed(1, max_wait=None)
    async with bulkhead:
        waiter = asyncio.create_task(call(bulkhead))
        await settle()
        assert (await asyncio.to_thread(bulkhead.stats)).waiting == 1
        await asyncio.to_thread(bulkhead.resize, 2)
        await waiter


FORKING = """
import asyncio, os
from aiobulkhead import Bulkhead

bulkhead = Bulkhead("dep", max_limit=1)

async def child():
    async with bulkhead:
        print("admitted", flush=True)

async def parent():
    async with bulkhead:
        if not os.fork():
            try:
                asyncio.run(child())
            finally:
                os._exit(0)
        os.wait()

asyncio.run(parent())
"""


def test_forked_child_starts_with_every_slot_free():
    assert subprocess.check_output([sys.executable, "-c", FORKING]) == b"admitted\n"


@pytest.mark.parametrize("make", [memory.fresh, memory.used])
def test_idle_bulkhead_takes_at_most_16_kb(make):
    assert 1000 < memory.bytes_each(make, 1) <= 16_000
