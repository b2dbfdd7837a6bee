"""Auto in the incidents that a bulkhead exists for, on simulated time."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import httpx
import pytest

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadTransport
from tests.support.core_helpers import end
from tests.support.incidents.incident import HARMLESS, Incident
from tests.support.incidents.process import Process
from tests.support.incidents.score import score
from tests.support.virtual_time import on_virtual_time

SMALL = partial(Incident, workers=8, seconds=50)


@pytest.mark.parametrize("event", HARMLESS)
def test_a_service_loses_nothing_in_a_harmless_event(event):
    assert score(SMALL(event=event)).met


@pytest.mark.parametrize(
    "incident",
    [
        SMALL("time-shared", "surge"),
        SMALL("queue", "surge", processes=4, workers=16),
        SMALL("queue", "slowdown"),
        SMALL("queue", "hang"),
        SMALL("queue", "stalls"),
        SMALL("cap", "restart"),
        SMALL("time-shared", "nothing", "job"),
    ],
    ids=lambda incident: f"{incident.event}, {incident.server}, {incident.processes}",
)
def test_it_comes_close_to_the_best_fixed_limit(incident):
    result = score(incident)
    assert result.met, result


def test_a_contended_server_does_not_collapse_in_a_surge():
    result = score(SMALL("contended", "surge"))
    assert result.served > 0.8 and result.delay < 1.5, result


def test_the_score_finds_no_limit_bad_in_a_surge():
    assert score(SMALL("time-shared", "surge"), partial(Process, None, 10**6)).bad


async def offer(rate, seconds, request, seed=1):
    rng, until = random.Random(seed), time.monotonic() + seconds
    async with asyncio.TaskGroup() as tasks:
        while time.monotonic() < until:
            await asyncio.sleep(rng.expovariate(rate))
            tasks.create_task(request())


@pytest.mark.parametrize("healthy_for", [0, 10])
@pytest.mark.parametrize(("takes", "error"), [(2, TimeoutError), (2, OSError), (0.005, OSError)])
@on_virtual_time
async def test_a_kind_that_fails_costs_the_others_under_2_percent(takes, error, healthy_for):
    bulkhead, counts = Bulkhead("service", max_wait=0), Counter()
    breaks_at = time.monotonic() + healthy_for

    async def broken():
        with suppress(BulkheadFull, error):
            async with bulkhead.acquire(kind="broken"):
                fails = time.monotonic() > breaks_at
                await asyncio.sleep(takes if fails else 0.05)
                if fails:
                    raise error

    async def healthy():
        counts["offered"] += 1
        with suppress(BulkheadFull):
            async with bulkhead.acquire(kind="healthy"):
                await asyncio.sleep(0.05)
                counts["served"] += 1

    await asyncio.gather(offer(60, 30, broken), offer(20, 30, healthy, seed=2))
    assert counts["served"] > 0.98 * counts["offered"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("rate", "takes"), [(20, 0.005), (3, 0.005), (1, 0.2)])
@on_virtual_time
async def test_a_kind_that_queues_costs_nothing_to_one_that_is_seldom_in_flight(rate, takes, seed):
    bulkhead, pool = Bulkhead("service", max_wait=0, initial_limit=100), asyncio.Semaphore(5)
    counts = Counter()

    async def pooled():
        with suppress(BulkheadFull):
            async with bulkhead.acquire(kind="pooled"), pool:
                await asyncio.sleep(0.2)

    async def healthy():
        counts["offered"] += 1
        with suppress(BulkheadFull):
            async with bulkhead.acquire(kind="healthy"):
                await asyncio.sleep(takes)
                counts["served"] += 1

    async def surge():
        await offer(9, 25, pooled, seed)
        await offer(60, 15, pooled, seed)

    await asyncio.gather(surge(), offer(rate, 40, healthy, seed + 10))
    assert counts["served"] == counts["offered"]
    assert list(bulkhead.stats().kind_limits) == ["pooled"]


@pytest.mark.parametrize(("takes", "error"), [(10, TimeoutError), (0.001, ConnectionRefusedError)])
@on_virtual_time
async def test_an_outage_keeps_the_limit_down_and_its_end_is_seen_quickly(takes, error):
    bulkhead, began = Bulkhead("dep", max_wait=0), time.monotonic()
    sent_while_down, refused_at = [], [0.0]

    async def request():
        at = time.monotonic() - began
        try:
            async with bulkhead:
                down = 30 < at < 60
                sent_while_down.extend([bulkhead.limit] * (35 < at < 60))
                await asyncio.sleep(takes if down else 0.2)
                if down:
                    raise error
        except BulkheadFull:
            refused_at.append(at)
        except error:
            pass

    await offer(15, 90, request)
    assert len(sent_while_down) < 15 or max(sent_while_down) == 1
    assert len([at for at in refused_at if at > 65]) < 10
    assert not any("ignoring" in change.reason for change in bulkhead.adjustments)


@on_virtual_time
async def test_a_server_that_gains_nothing_beyond_two_is_found_within_100_requests():
    bulkhead, rng, workers = Bulkhead("llm", max_wait=None), random.Random(1), asyncio.Semaphore(2)
    limits = []

    async def request():
        async with bulkhead, workers:
            await asyncio.sleep(rng.lognormvariate(0, 0.4))
        limits.append(bulkhead.limit)

    await asyncio.gather(*(request() for _ in range(400)))
    assert sorted(limits[100:])[270] <= 4


@on_virtual_time
async def test_a_limit_that_is_said_to_be_lower_never_rises():
    bulkhead, workers = Bulkhead("dep", max_wait=0), asyncio.Semaphore(4)

    async def request():
        with suppress(BulkheadFull):
            async with bulkhead, workers:
                await asyncio.sleep(0.1)

    await offer(15, 20, request)
    await offer(120, 3, request)
    lowered = [change for change in bulkhead.adjustments if "a lower limit" in change.reason]
    assert lowered
    assert all(change.new < change.old for change in lowered)


@pytest.mark.parametrize("tasks", [150, 400])
@on_virtual_time
async def test_open_streams_make_room_for_the_requests_that_their_holders_wait_on(tasks):
    async def answer(request):
        async def body():
            for _ in itertools.count():
                yield b"data: 1\n\n"
                await asyncio.sleep(1)

        await asyncio.sleep(0.02)
        if request.url.path == "/events":
            return httpx.Response(
                200, headers={"content-type": "text/event-stream"}, content=body()
            )
        return httpx.Response(200)

    async def task():
        async with client.stream("GET", "http://host.test/events"):
            await asyncio.gather(*(client.get("http://host.test/item") for _ in range(2)))

    transport = BulkheadTransport(httpx.MockTransport(answer), max_total=10_000)
    async with httpx.AsyncClient(transport=transport) as client:
        running = [asyncio.create_task(task()) for _ in range(tasks)]
        done, pending = await asyncio.wait(running, timeout=3)
        await end(*pending)
    assert not pending
    assert not any(each.exception() for each in done)


@on_virtual_time
async def test_the_end_of_a_hang_is_seen_long_before_the_hung_calls_time_out():
    bulkhead, began, refused_at = Bulkhead("dep", max_wait=0), time.monotonic(), []

    async def request():
        at = time.monotonic() - began
        try:
            async with bulkhead:
                await asyncio.sleep(600 if 30 < at < 40 else 0.2)
        except BulkheadFull:
            refused_at.append(at)

    await offer(15, 100, request)
    assert 30 < min(refused_at) < 33
    assert len([at for at in refused_at if at > 45]) < 0.02 * 15 * 55


@on_virtual_time
async def test_no_call_is_said_to_be_stuck_until_a_later_one_has_succeeded():
    bulkhead, began = Bulkhead("dep", max_wait=0), time.monotonic()

    async def request():
        with suppress(BulkheadFull):
            async with bulkhead:
                await asyncio.sleep(600 if time.monotonic() > began + 30 else 0.2)

    await offer(15, 40, request)
    reasons = {change.reason for change in bulkhead.adjustments}
    assert "one more call has had its turn: going back" in reasons
    assert not any("stuck" in reason for reason in reasons)


@on_virtual_time
async def test_first_calls_that_never_end_do_not_keep_it_warming_up():
    bulkhead = Bulkhead("dep", max_wait=None)

    async def request(seconds=0.2):
        async with bulkhead:
            await asyncio.sleep(seconds)

    hung = [asyncio.create_task(request(3600)) for _ in range(12)]
    await offer(15, 20, request)
    assert bulkhead.stats().state == "open"
    await end(*hung)


@pytest.mark.parametrize("spread", [0.05, 0.5])
@pytest.mark.parametrize(
    ("seconds", "rate", "takes", "workers"),
    [
        pytest.param(5, 30, 0.125, 1000, id="four times, soon after the start"),
        pytest.param(30, 30, 0.05, 1000, id="ten times"),
        pytest.param(30, 10, 0.01, 1000, id="fifty times"),
        pytest.param(30, 8, 0.1, 1000, id="five times, with four times the traffic"),
        pytest.param(30, 30, 0.1, 1, id="five times, from a limit of one or two"),
    ],
)
@on_virtual_time
async def test_calls_that_become_slower_for_good_on_a_server_with_room_are_all_served_again(
    seconds, rate, takes, workers, spread
):
    bulkhead, rng, served = Bulkhead("dep", max_wait=0), random.Random(1), []

    async def request(mean, pool):
        with suppress(BulkheadFull):
            async with bulkhead, pool:
                served.append(time.monotonic())
                await asyncio.sleep(mean * rng.lognormvariate(-(spread**2) / 2, spread))

    slower = partial(request, 0.5, asyncio.Semaphore(1000))
    await offer(rate, seconds, partial(request, takes, asyncio.Semaphore(workers)))
    await offer(30, 60, slower)
    served.clear()
    refused = bulkhead.stats().rejected
    await offer(30, 40, slower, seed=2)
    assert bulkhead.stats().rejected == refused
    assert len(served) > 1000


@on_virtual_time
async def test_kinds_that_all_become_slower_for_good_are_searched_only_once():
    bulkhead, rng = Bulkhead("dep", max_wait=0), random.Random(1)

    async def request(mean):
        with suppress(BulkheadFull):
            async with bulkhead.acquire(kind=rng.choice("ab")):
                await asyncio.sleep(mean * rng.uniform(0.8, 1.2))

    await offer(30, 30, partial(request, 0.05))
    await offer(30, 60, partial(request, 0.6))
    refused = bulkhead.stats().rejected
    await offer(30, 120, partial(request, 0.6), seed=2)
    assert bulkhead.stats().rejected == refused > 0
