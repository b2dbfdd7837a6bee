"""Keys and replicas that differ, fail and recover."""

from statistics import mean

import httpx
import pytest

from aiobulkhead import AIMD, Fixed
from tests.support.replicas import (
    FAULTS,
    Replica,
    Service,
    all_down,
    balanced,
    herd,
    job,
    lost,
    one_of_five,
    unequal,
)
from tests.support.virtual_time import on_virtual_time


@pytest.mark.parametrize(
    ("fault", "burst"), [("hangs", 1), ("refuses connections", 1), ("answers 500", 60)]
)
@on_virtual_time
async def test_job_loses_nothing_and_little_time_while_its_largest_key_is_down(fault, burst):
    result = await job(balanced, fault, burst=burst)
    assert (result.lost, result.refused < 0.03) == (0, True)
    assert result.seconds < 1.15 * result.least


@on_virtual_time
async def test_overloaded_replicas_of_unequal_size_are_all_kept_busy_and_quick():
    served, latency = await unequal(balanced, seconds=1.0)
    assert (served > 0.9, latency < 1.5) == (True, True)


@pytest.mark.parametrize(
    ("fault", "policy"),
    list(zip(FAULTS, [None, AIMD(slow_latency=3, fast_latency=2), Fixed()], strict=True)),
)
@on_virtual_time
async def test_faulty_replica_is_avoided_and_then_eased_back_whatever_the_policy(fault, policy):
    outage = await one_of_five(balanced, fault, rate=20, seconds=0.4, timeout=8, policy=policy)
    assert (outage.lost < 0.02, outage.attracted < 0.02) == (True, True)
    assert (outage.peak <= 6, outage.share > 0.6, outage.lost_after) == (True, True, 0)


@pytest.mark.parametrize("max_wait", [0, None])
@on_virtual_time
async def test_with_all_down_requests_fail_at_once_and_all_are_used_afterwards(max_wait):
    slowest, share, lost_after = await all_down(
        balanced, "answers 503", rate=15, max_wait=max_wait, respect_rate_limits=True
    )
    assert (slowest < 0.1, share > 0.6, lost_after) == (True, True, 0)


@on_virtual_time
async def test_processes_with_one_list_do_not_rush_to_one_replica():
    assert await herd(balanced, rate=100) < 0.45


@on_virtual_time
async def test_slow_or_flaky_replica_gets_little():
    class Flaky(Replica):
        def __call__(self, request):
            self.fault = "answers 500" if len(self.arrivals) % 2 else None
            return super().__call__(request)

    service = Service([Replica(), Replica(), Replica(slowdown=10), Flaky()])
    await service.offer(40, 10)
    assert max((await service.shares(40, 20))[2:]) < 0.05
    await service.drain()


@on_virtual_time
async def test_404s_from_all_replicas_alike_leave_the_load_even():
    class HalfEmpty(Replica):
        async def __call__(self, request):
            await super().__call__(request)
            return httpx.Response(self.rng.choice([200, 404]))

    service = Service([HalfEmpty(10, 0.5) for _ in range(4)], policy=Fixed(), timeout=60)
    samples = await service.offer(60, 30)
    await service.drain()
    assert mean(sample.latency for sample in samples) < 1.08 * 0.5


@on_virtual_time
async def test_errors_and_slow_calls_on_all_replicas_alike_cause_no_refusal(caplog):
    class Erratic(Replica):
        def __call__(self, request):
            self.fault = "answers 500" if self.rng.random() < 0.1 else None
            self.slowdown = 50 if self.rng.random() < 0.1 else 1
            return super().__call__(request)

    service = Service([Erratic(100) for _ in range(3)], timeout=60)
    assert min(await service.shares(30, 60)) > 0.25
    await service.drain()
    assert not any(sample.result == "refused" for sample in service.samples)
    assert lost(service.samples) < 0.13
