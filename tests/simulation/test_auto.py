"""Auto's states and promises, through a real bulkhead on virtual time."""

import asyncio
import itertools
import math
import time
from contextlib import asynccontextmanager

import pytest

from aiobulkhead import Auto, Bulkhead, Outcome
from aiobulkhead._policies.auto.timing import Timeline
from tests.support.core_helpers import end
from tests.support.virtual_time import on_virtual_time


class Rig:
    """Callers who call again at once, and a dependency whose workers serve them in turn."""

    def __init__(self, workers, options):
        self.bulkhead = Bulkhead("dep", max_wait=None, **options)
        self.workers, self.work, self.transit, self.refuses_over = workers, 0.1, 0.0, math.inf
        self.free_at, self.callers, self.serving = [], 0, 0
        self.seen = []  # state and limit, after each call

    async def call(self):
        async with self.bulkhead as permit:
            if self.serving >= self.refuses_over:
                await asyncio.sleep(0.001)
                permit.report(Outcome.OVERLOAD)
                return
            now = time.monotonic()
            self.free_at = sorted([now] * self.workers + self.free_at)[-self.workers :]
            self.free_at[0] = done = self.free_at[0] + self.work
            self.serving += 1
            await asyncio.sleep(done - now + self.transit)
            self.serving -= 1

    async def caller(self, number):
        await asyncio.sleep(number * 0.0007)
        while True:
            if number < self.callers:
                await self.call()
                self.seen.append((self.bulkhead._limiter.state, self.bulkhead.limit))
            else:
                await asyncio.sleep(1)

    async def run(self, seconds):
        """The states that it went through in that time."""
        self.seen.clear()
        await asyncio.sleep(seconds)
        return [state for state, _ in itertools.groupby(state for state, _ in self.seen)]

    def limits(self, *states):
        return [limit for state, limit in self.seen if not states or state in states]


@asynccontextmanager
async def rig_with(workers, callers, **options):
    rig = Rig(workers, options)
    rig.callers = callers
    tasks = [asyncio.create_task(rig.caller(number)) for number in range(150)]
    yield rig
    await end(*tasks)


@on_virtual_time
async def test_warming_leads_to_open_which_grows_clear_of_the_calls():
    async with rig_with(workers=200, callers=60) as rig:
        assert rig.bulkhead.stats().state == "warming up"
        assert (await rig.run(20))[-1] == "open"
        assert 120 <= rig.bulkhead.limit <= 180
        assert rig.limits() == sorted(rig.limits())


@on_virtual_time
async def test_probing_finds_the_knee_and_says_so():
    async with rig_with(workers=30, callers=5) as rig:
        await rig.run(10)
        rig.callers = 150
        assert (await rig.run(4))[:3] == ["open", "probing", "steady"]
        assert any("calls take 100 ms unloaded" in c.reason for c in rig.bulkhead.adjustments)
        assert 30 <= rig.limits("steady")[-1] <= 38


@on_virtual_time
async def test_calls_that_have_merely_become_slower_are_no_reason_to_probe():
    async with rig_with(workers=200, callers=20) as rig:
        await rig.run(10)
        rig.transit = 0.3
        assert await rig.run(30) == ["open"]


@on_virtual_time
async def test_probing_gives_the_limit_back_if_load_is_not_the_cause():
    async with rig_with(workers=200, callers=20) as rig:
        await rig.run(10)
        rig.transit = 0.1
        await rig.run(1)
        rig.transit, rig.callers = 0.4, 100
        assert "probing" in await rig.run(10)
        await rig.run(20)
        assert max(rig.limits()) >= 100
        await rig.run(100)
        assert await rig.run(20) == ["open"]
        assert rig.bulkhead.limit > 100


@on_virtual_time
async def test_probing_uses_every_worker_of_a_dependency_that_has_become_slower():
    async with rig_with(workers=10, callers=150) as rig:
        await rig.run(20)
        rig.work = 0.5
        await rig.run(40)
        await rig.run(20)
        assert 10 <= min(rig.limits("steady")) <= max(rig.limits("steady")) <= 15


@on_virtual_time
async def test_probing_accepts_a_slower_dependency_at_once_if_its_own_queue_was_all_there_was():
    async with rig_with(workers=20, callers=5) as rig:
        await rig.run(10)
        rig.work, rig.callers = 0.3, 150
        await rig.run(5)
        assert rig.bulkhead.stats().baseline == pytest.approx(0.3, rel=0.05)


@on_virtual_time
async def test_steady_holds_the_limit_and_baseline_probes_are_short_and_below_the_knee():
    async with rig_with(workers=30, callers=150) as rig:
        await rig.run(60)
        assert set(await rig.run(60)) == {"steady", "dipping"}
        assert 30 <= min(rig.limits("steady")) <= max(rig.limits("steady")) <= 38
        assert 20 <= min(rig.limits("dipping")) < 30
        assert len(rig.limits("dipping")) < 0.05 * len(rig.limits())


@on_virtual_time
async def test_steady_follows_capacity_up_and_opens_when_the_load_has_gone():
    async with rig_with(workers=10, callers=150) as rig:
        await rig.run(20)
        rig.workers = 60
        await rig.run(10)
        assert 60 <= rig.limits("steady")[-1] <= 75
        rig.callers = 5
        await rig.run(40)
        assert await rig.run(40) == ["open"]


@on_virtual_time
async def test_429s_push_it_back():
    async with rig_with(workers=200, callers=150) as rig:
        rig.refuses_over = 30
        await rig.run(20)
        assert await rig.run(10) == ["pushed back"]
        assert 20 <= min(rig.limits()) <= max(rig.limits()) <= 33
        assert any("429" in change.reason for change in rig.bulkhead.adjustments)


@on_virtual_time
async def test_tolerance_buys_a_longer_queue():
    limits = []
    for tolerance in (0.1, 1.0):
        async with rig_with(workers=30, callers=150, policy=Auto(tolerance=tolerance)) as rig:
            await rig.run(30)
            limits.append(rig.limits("steady")[-1])
    assert 30 <= limits[0] <= 33 and 42 <= limits[1] <= 55


@on_virtual_time
async def test_finds_the_knee_in_steps_of_max_step():
    async with rig_with(workers=30, callers=150, initial_limit=100, max_step=2) as rig:
        await rig.run(60)
        assert all(abs(change.new - change.old) <= 2 for change in rig.bulkhead.adjustments)
        assert 30 <= rig.limits("steady")[-1] <= 38


@pytest.mark.parametrize(("workers", "bound"), [(2, 10), (200, 40)])
@on_virtual_time
async def test_stays_within_its_bounds(workers, bound):
    async with rig_with(workers, callers=150, min_limit=10, max_limit=40) as rig:
        await rig.run(30)
        assert 10 <= min(rig.limits()) <= max(rig.limits()) <= 40
        assert bound in rig.limits()


@pytest.mark.parametrize("after", [0.05, 0.6, 1.1, 20])  # in different states
@pytest.mark.parametrize("limit", [3, 120])
@on_virtual_time
async def test_goes_on_from_a_resize(after, limit):
    async with rig_with(workers=30, callers=150) as rig:
        await rig.run(after)
        rig.bulkhead.resize(limit)
        await rig.run(0.15)
        assert limit / 3 <= rig.bulkhead.limit <= limit * 3
        await rig.run(40)
        assert 30 <= rig.limits("steady")[-1] <= 38


@on_virtual_time
async def test_a_queue_during_a_pin_does_not_become_normal():
    async with rig_with(workers=30, callers=150) as rig:
        await rig.run(20)
        rig.bulkhead.pin(120)
        await rig.run(60)
        assert set(rig.limits()) == {120}
        rig.bulkhead.unpin()
        await rig.run(20)
        assert 30 <= rig.limits("steady")[-1] <= 38


@pytest.mark.parametrize("setting", ["tolerance", "overload_rate"])
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, 11, True, "0.1", None])
def test_bad_settings_are_refused_by_name(setting, value):
    with pytest.raises((TypeError, ValueError), match=setting):
        Auto(**{setting: value})


@on_virtual_time
async def test_two_long_calls_among_the_first_do_not_keep_it_warming_up():
    async with rig_with(workers=30, callers=0) as rig:

        async def long_call():
            async with rig.bulkhead:
                await asyncio.sleep(3600)

        long_calls = [asyncio.create_task(long_call()) for _ in range(2)]
        await rig.run(0.5)
        rig.callers = 150
        await rig.run(30)
        assert 30 <= rig.limits("steady")[-1] <= 42
        await end(*long_calls)


@on_virtual_time
async def test_a_storm_of_timeouts_in_warm_up_walks_the_calls_only_a_few_times(monkeypatch):
    walked, read = [], Timeline.read

    def counted(timeline, ended, running):
        walked.append(len(ended) + len(running))
        read(timeline, ended, running)

    monkeypatch.setattr(Timeline, "read", counted)
    bulkhead = Bulkhead("dep", initial_limit=3000, max_limit=3000)

    async def call(number):
        async with bulkhead as permit:
            await asyncio.sleep(1 + number * 1e-5)
            permit.report(Outcome.OVERLOAD)

    await asyncio.gather(*map(call, range(3000)))
    assert bulkhead.limit < 100
    assert 0 < sum(walked) <= 3 * 3000


@on_virtual_time
async def test_a_backlog_that_arrives_piecemeal_does_not_run_the_limit_up():
    async def items():
        for number in range(400):
            await asyncio.sleep(0.02)
            yield number

    bulkhead, began = Bulkhead("dep"), time.monotonic()
    async with bulkhead.map(lambda n: asyncio.sleep(1 + n % 7 / 100), items()) as results:
        async for _ in results:
            if time.monotonic() - began < 2.9:
                assert bulkhead.limit < 60
