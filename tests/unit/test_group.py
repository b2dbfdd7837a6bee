import asyncio
import time
from collections.abc import Mapping

import anyio
import pytest

from aiobulkhead import AIMD, BulkheadGroup, Decision, Fixed, Outcome
from aiobulkhead._bulkhead import runtime_of
from aiobulkhead._engine.constraint import Constraint
from tests.support.core_helpers import Spy, attempt, call, end, fixed, hold, settle
from tests.support.virtual_time import on_virtual_time


def test_group_is_a_read_only_mapping_that_creates_members_with_its_defaults():
    group, payments = BulkheadGroup(max_limit=7), fixed(30, "payments")
    assert group.add(payments) is group.add(payments) is group.bulkhead("payments") is payments
    search = group.bulkhead("search")
    assert (search.limit, group.bulkhead("small", max_limit=2).limit) == (7, 2)
    assert group.bulkhead("search") is group["search"] is search
    assert isinstance(group, Mapping)
    assert sorted(group) == ["payments", "search", "small"]
    assert (len(group), group.get("other")) == (3, None)
    with pytest.raises(TypeError):
        group["other"] = payments


def test_group_is_always_true_and_compares_by_identity():
    one, other = BulkheadGroup(), BulkheadGroup()
    assert one
    assert one == one != other
    assert one != {}
    assert len({one, other}) == 2


@pytest.mark.parametrize(
    "settings", [{"max_size": 0}, {"max_limit": 1.5}, {"max_limt": 1}, {"shared": 5}]
)
def test_bad_defaults_are_refused_at_once(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        BulkheadGroup(**settings)


def test_add_refuses_a_second_bulkhead_of_one_name_and_anything_else():
    group = BulkheadGroup()
    group.bulkhead("dep")
    with pytest.raises(ValueError, match="'dep'"):
        group.add(fixed(1))
    with pytest.raises(TypeError, match="bulkhead"):
        group.add("dep")


async def test_full_group_forgets_the_idle_member_least_recently_used():
    group = BulkheadGroup(max_size=3)
    for name in "abcad":
        await call(group.bulkhead(name))
    assert sorted(group) == ["a", "c", "d"]


class Pause(Constraint):
    def pending(self, now):
        return True


async def test_group_never_forgets_a_member_that_matters():
    group = BulkheadGroup(max_size=5, policy=Fixed())
    group.add(fixed(1, "added"))
    referenced = group.bulkhead("referenced")
    group.bulkhead("pinned").pin(3)
    runtime_of(group.bulkhead("paused")).limiter.add_constraint(Pause())
    await group.bulkhead("in use").__aenter__()
    for number in range(50):
        group.bulkhead(str(number))
    assert set(group) == {"added", "referenced", "pinned", "paused", "in use", "49"}
    assert group["referenced"] is referenced


def test_group_keeps_a_member_whose_acquire_has_yet_to_be_entered():
    group = BulkheadGroup(max_size=2)
    entry = group.bulkhead("dep").acquire()
    for number in range(10):
        group.bulkhead(str(number))
    with entry:
        assert group.bulkhead("dep").in_flight == 1


@on_virtual_time
async def test_group_that_outgrew_its_size_while_busy_shrinks_back():
    async with BulkheadGroup(max_size=2) as group:
        calls = asyncio.gather(*(call(group.bulkhead(str(number)), 5) for number in range(300)))
        await asyncio.sleep(4)
        assert len(group) == 300
        await calls
        await asyncio.sleep(5)
        assert len(group) == 2


@on_virtual_time
async def test_adjuster_ticks_a_member_whose_calls_hang_and_so_lets_waiters_in():
    began = time.monotonic()
    policy = Spy(lambda load: Decision(2, "up") if load.now > began + 30 else None)
    async with BulkheadGroup(initial_limit=1, max_wait=None, policy=policy) as group:
        holder = await hold(group.bulkhead("dep"))
        await call(group["dep"])
        assert 30 < time.monotonic() - began < 31
        await end(holder)


@on_virtual_time
async def test_policy_sees_the_last_calls_of_a_member_gone_idle():
    spy = Spy(lambda load: Decision(5, "down") if spy.samples else None, interval=1)
    async with BulkheadGroup(policy=spy) as group:
        await call(group.bulkhead("dep"), 0.01, Outcome.FAILURE)
        await asyncio.sleep(2)
        assert group["dep"].limit == 5


@on_virtual_time
async def test_idle_group_sets_no_timer_and_wakes_for_the_next_call():
    async with BulkheadGroup(policy=(spy := Spy())) as group:
        for _ in range(2):
            spy.loads.clear()
            await call(group.bulkhead("dep"), 10)
            assert len(spy.loads) > 30
            await asyncio.sleep(2)
            assert not asyncio.get_running_loop()._scheduled


@on_virtual_time
async def test_adjuster_says_when_refusals_have_stopped(caplog):
    caplog.set_level("INFO", "aiobulkhead")
    async with BulkheadGroup() as group:
        bulkhead = group.add(fixed(1))
        await asyncio.gather(attempt(bulkhead), attempt(bulkhead))
        await asyncio.sleep(10)
    assert "stopped refusing" in caplog.messages[-1]


@on_virtual_time
async def test_policy_that_raises_stops_no_other_member(caplog):
    async with BulkheadGroup() as group:
        broken = group.bulkhead("broken", policy=Spy(lambda load: 1 / 0))
        sound = group.bulkhead("sound", policy=AIMD())
        tasks = [await hold(bulkhead) for bulkhead in (broken, sound) for _ in range(20)]
        await asyncio.sleep(2)
        assert (broken.limit, sound.limit) == (20, 16)
        await end(*tasks)
    assert "ZeroDivisionError" in caplog.text


async def test_tasks_do_not_grow_with_members_and_none_outlives_the_group():
    before = asyncio.all_tasks()
    async with BulkheadGroup() as group:
        await settle()
        running = asyncio.all_tasks()
        async with group:
            await asyncio.gather(*(call(group.bulkhead(str(number))) for number in range(50)))
        assert asyncio.all_tasks() == running > before
    assert asyncio.all_tasks() == before


async def test_users_exception_leaves_the_group_unwrapped():
    before = asyncio.all_tasks()
    with pytest.raises(KeyError):
        async with BulkheadGroup():
            raise KeyError
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("deadline", [asyncio.timeout, anyio.fail_after])
@on_virtual_time
async def test_cancelled_group_leaves_no_task(deadline):
    async def run():
        async with BulkheadGroup():
            await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        if deadline is asyncio.timeout:
            async with deadline(1):
                await run()
        else:
            with deadline(1):
                await run()
    assert len(asyncio.all_tasks()) == 1


async def test_group_can_be_left_by_another_task():
    before = asyncio.all_tasks()
    group = await BulkheadGroup().__aenter__()
    await settle()
    await asyncio.create_task(group.__aexit__(None, None, None))
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("left", [True, False])
def test_group_serves_successive_event_loops_even_if_the_last_never_left_it(left):
    group = BulkheadGroup(policy=(spy := Spy()))

    @on_virtual_time
    async def use():
        await group.__aenter__()
        spy.loads.clear()
        await call(group.bulkhead("dep"), 10)
        assert len(spy.loads) > 30
        if left:
            await group.__aexit__(None, None, None)

    use()
    use()


def test_group_keeps_a_member_whose_map_has_yet_to_be_entered():
    group = BulkheadGroup(max_size=2)
    batch = group.bulkhead("dep").map(lambda _: group.bulkhead("dep").in_flight, [0])
    for number in range(10):
        group.bulkhead(str(number))
    with batch as results:
        assert list(results) == [1]
