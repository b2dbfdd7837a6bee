"""`with SharedLimit(...)` on a blocking client, from threads and from trio."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
import redis.asyncio
import trio

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Quota
from aiobulkhead._fleet.drivers import NAME
from aiobulkhead.redis import SharedLimit
from tests.support.fleet import LEASE, OPTIONS, logged, until, wait_until


@pytest.fixture
def client(server):
    server.skip_cold_start()
    with redis.Redis.from_url(server.url) as client:
        yield client


def renewing_threads():
    return [thread for thread in threading.enumerate() if thread.name == NAME]


def test_the_first_call_is_admitted_and_leaving_returns_the_share_and_the_thread(client):
    with SharedLimit(client, "x", 5, [Quota(10, per=3600, unit="tokens")]) as shared:
        bulkhead = Bulkhead("x", shared=shared)
        with bulkhead.acquire(cost=10), pytest.raises(BulkheadFull), bulkhead.acquire(cost=1):
            pass
        with pytest.raises(RuntimeError, match="already"), shared:
            pass
    assert bulkhead.limit == 0
    assert not client.keys("*shares*")
    wait_until(lambda: not renewing_threads())


async def test_threads_and_another_processs_tasks_share_one_cap(fleet, client):
    release = threading.Event()

    def call():
        with bulkhead:
            release.wait(60)

    with SharedLimit(client, "x", total=10, lease=LEASE) as shared, ThreadPoolExecutor(12) as pool:
        bulkhead = Bulkhead("x", shared=shared, **OPTIONS)
        try:
            calls = [pool.submit(call) for _ in range(12)]
            await until(lambda: (bulkhead.in_flight, bulkhead.waiting) == (10, 2))
            other = (await fleet.join(10)).work()
            await until(lambda: bulkhead.limit == 5)
            await other.renewals(3)
            assert other.share == 0
        finally:
            release.set()
        await asyncio.gather(*map(asyncio.wrap_future, calls))
    await until(lambda: other.share == 10)


def test_a_trio_program_uses_the_blocking_form(client):
    counts = []

    async def call(bulkhead):
        async with bulkhead:
            counts.append(bulkhead.in_flight)
            await trio.sleep(0.01)

    async def main(group):
        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(call, group.bulkhead("new.example"))

    with SharedLimit(client, "x", total=3, lease=LEASE) as shared:
        trio.run(main, BulkheadGroup(shared=shared, **OPTIONS))
    assert (len(counts), max(counts)) == (30, 3)


async def test_an_async_clients_share_serves_other_threads(fleet):
    group = BulkheadGroup(shared=await fleet.limit(3), **OPTIONS)

    def call():
        with group.bulkhead("new.example").acquire(max_wait=60):
            return True

    assert await asyncio.to_thread(call)


@pytest.mark.parametrize("on_outage", ["keep", "refuse"])
def test_a_frozen_redis_holds_up_no_call_and_no_exit(server, client, caplog, on_outage):
    caplog.set_level(logging.INFO, "aiobulkhead")
    with ExitStack() as block:
        shared = block.enter_context(SharedLimit(client, "x", 4, on_outage=on_outage, lease=0.5))
        bulkhead = Bulkhead("x", shared=shared)
        wait_until(lambda: bulkhead.limit)
        with server.frozen():
            wait_until(lambda: any("no reply" in line for line in logged(caplog, logging.WARNING)))
            time.sleep(0.5)
            assert bool(bulkhead.limit) == (on_outage == "keep")
            caplog.clear()
        wait_until(lambda: logged(caplog, logging.INFO) and bulkhead.limit)
        with server.frozen():
            block.close()
            assert bulkhead.limit == 0


async def test_the_wrong_form_of_with_says_which_is_right():
    with pytest.raises(TypeError, match="use plain `with"):
        async with SharedLimit(redis.Redis(), "x", total=1):
            pass
    with pytest.raises(TypeError, match="use `async with"):  # noqa: SIM117
        with SharedLimit(redis.asyncio.Redis(), "x", total=1):
            pass


def test_an_async_client_under_trio_says_what_to_do():
    with pytest.raises(RuntimeError, match="under trio, pass a blocking"):
        trio.run(SharedLimit(redis.asyncio.Redis(), "x", total=1).__aenter__)
