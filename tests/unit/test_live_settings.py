"""Steering a running bulkhead or group, and the advice that its warning gives."""

import asyncio
import math

import pytest

from aiobulkhead import Bulkhead, BulkheadGroup, Decision, Fixed, Outcome, Quota, Reason
from tests.support.core_helpers import Spy, assert_whole, attempt, call, end, fixed, hold
from tests.support.virtual_time import on_virtual_time

SETTINGS = ("enforce", "max_wait", "min_limit", "max_limit")


def settings(target):
    return [getattr(target, name) for name in SETTINGS]


@pytest.mark.parametrize("make", [lambda **options: Bulkhead("dep", **options), BulkheadGroup])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("enforce", value) for value in (0, "false", None)],
        *[("max_wait", value) for value in (-1, math.nan, "1", True)],
        *[("min_limit", value) for value in (-1, 1.5, None, 51)],
        *[("max_limit", value) for value in (0, 1.5, None, 4)],
    ],
)
def test_bad_value_is_refused_as_in_the_constructor_and_changes_nothing(make, name, value):
    options = {"max_wait": 2, "min_limit": 5, "max_limit": 50}
    with pytest.raises((TypeError, ValueError), match=name) as in_constructor:
        make(**{**options, name: value})
    target = make(**options)
    with pytest.raises(in_constructor.type) as assigned:
        setattr(target, name, value)
    assert str(assigned.value) == str(in_constructor.value)
    assert settings(target) == [True, 2, 5, 50]


@on_virtual_time
async def test_max_wait_applies_to_every_way_in_from_then_on():
    bulkhead = fixed(1)
    decorated = bulkhead(asyncio.sleep)
    bulkhead.max_wait = 5
    calls = attempt(bulkhead, 1), attempt(bulkhead, 1), attempt(bulkhead.acquire()), decorated(0)
    assert await asyncio.gather(*calls) == [None] * 4


@on_virtual_time
async def test_bounds_move_the_limit_at_once_and_then_hold_the_policy():
    bulkhead = Bulkhead("dep", max_limit=1, max_wait=None, policy=Spy(lambda _: Decision(9999, "")))
    tasks = [await hold(bulkhead) for _ in range(3)]
    bulkhead.max_limit, bulkhead.min_limit = 5000, 2
    assert (bulkhead.limit, bulkhead.in_flight) == (2, 2)
    await asyncio.sleep(1)
    await call(bulkhead)
    assert bulkhead.limit == 5000
    bulkhead.max_limit = 7
    assert [change.new for change in bulkhead.adjustments] == [2, 5000, 7]
    await end(*tasks)


def test_groups_settings_reach_all_members_present_and_future():
    group = BulkheadGroup(max_limit=10)
    members = [group.bulkhead("made", max_wait=9), group.add(fixed(90, "added", min_limit=80))]
    group.enforce, group.max_wait, group.max_limit, group.min_limit = False, 1, 40, 30
    members += [
        group.bulkhead("later"),
        group.bulkhead("with its own", initial_limit=99, max_limit=99, enforce=True, max_wait=0),
        group.add(fixed(2, "added later", max_limit=2)),
    ]
    assert [settings(target) for target in (group, *members)] == [[False, 1, 30, 40]] * 6
    assert [member.limit for member in members] == [30, 40, 30, 40, 30]


def test_groups_one_bound_takes_a_members_other_with_it():
    group = BulkheadGroup()
    before = group.bulkhead("before", min_limit=50)
    group.max_limit = 5
    for member in before, group.bulkhead("after", min_limit=50):
        assert (member.min_limit, member.limit, member.max_limit) == (5, 5, 5)


@on_virtual_time
async def test_switching_a_group_off_releases_those_who_wait_for_a_slot_or_a_quota():
    group = BulkheadGroup(initial_limit=1, max_wait=None, policy=Fixed())
    members = group.bulkhead("full"), group.bulkhead("paced", quotas=[Quota(1, per=3600)])
    tasks = [await hold(member) for member in members for _ in range(3)]
    group.enforce = False
    assert [(member.in_flight, member.waiting) for member in members] == [(3, 0)] * 2
    await end(*tasks)


@on_virtual_time
async def test_calls_let_past_by_a_dry_run_hold_slots_once_it_ends():
    bulkhead = fixed(1, enforce=False)
    first, excess = await hold(bulkhead), await hold(bulkhead.acquire(tenant="a"))
    await end(first)
    bulkhead.enforce = True
    assert (await attempt(bulkhead), bulkhead.stats().admitted) == (Reason.FULL, 2)
    await end(excess)
    await assert_whole(bulkhead)


@pytest.mark.parametrize(
    ("value", "enforces"),
    [("0", False), (" False ", False), ("OFF", False), ("1", True), ("", True)],
)
def test_environment_can_start_every_bulkhead_unenforced(monkeypatch, value, enforces):
    monkeypatch.setenv("AIOBULKHEAD_ENFORCE", value)
    group = BulkheadGroup(enforce=True)
    assert {Bulkhead("dep").enforce, group.enforce, group.bulkhead("a").enforce} == {enforces}
    assert not Bulkhead("dep", enforce=False).enforce
    group.enforce = True
    assert [group["a"].enforce, group.bulkhead("b").enforce] == [True, True]


def test_misspelt_value_in_the_environment_is_an_error(monkeypatch):
    monkeypatch.setenv("AIOBULKHEAD_ENFORCE", "flase")
    with pytest.raises(ValueError, match=r"AIOBULKHEAD_ENFORCE.*'flase'"):
        Bulkhead("dep")


async def healthy(bulkhead):
    await call(bulkhead, 5)


async def failing(bulkhead):
    await call(bulkhead, 5, Outcome.OVERLOAD)


async def hanging(bulkhead):
    await call(bulkhead, 0.01)


async def pinned(bulkhead):
    bulkhead.pin(1)


@pytest.mark.parametrize(
    ("history", "options", "advice"),
    [
        (healthy, {}, "pass max_wait="),
        (healthy, {"max_limit": 1}, "raise max_limit"),
        (healthy, {"max_wait": 1}, "faster than they finish"),
        (failing, {}, "is overloaded"),
        (hanging, {"max_wait": 1}, "is overloaded"),
        (healthy, {"initial_limit": 9, "policy": Spy(lambda _: Decision(1, "slow"))}, "overloaded"),
        (pinned, {}, "unpin()"),
    ],
)
@on_virtual_time
async def test_warning_fits_its_advice_to_the_cause(history, options, advice, caplog):
    bulkhead = Bulkhead("dep", **{"initial_limit": 1, "policy": Fixed(), **options})
    await history(bulkhead)
    await asyncio.gather(call(bulkhead, 2), attempt(bulkhead))
    [warning] = caplog.messages
    assert advice in warning
    assert ("max_wait" in warning) == ("max_wait" in advice)
