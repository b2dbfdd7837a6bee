"""SharedLimit against real servers. Each SharedLimit, with its own client, stands for a process."""

import asyncio
import gc
import logging
import math
import subprocess
import sys
import time
import weakref
from collections import Counter
from contextlib import AsyncExitStack

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from redis.asyncio import Redis, RedisCluster

from aiobulkhead import (
    Bulkhead,
    BulkheadFull,
    BulkheadGroup,
    BulkheadTransport,
    Fixed,
    Quota,
    Reason,
)
from aiobulkhead._fleet.renewer import WARM_HOSTS
from aiobulkhead.redis import SharedLimit
from tests.support.fleet import BEAT, LEASE, OPTIONS, Dependency, Fleet, Process, logged, until
from tests.support.redis_server import redis_cluster

# Calls and Redis.


@pytest.mark.parametrize("options", [{}, {"decode_responses": True, "protocol": 3}])
async def test_the_first_call_after_entering_is_admitted_without_waiting(fleet, options):
    fleet.server.command("FLUSHALL")
    shared = await fleet.limit(50, link=fleet.link(**options))
    payments = Bulkhead("payments", shared=shared)
    async with payments:
        assert payments.in_flight == 1


async def test_no_call_waits_on_redis_or_sends_it_anything(fleet):
    process = await fleet.join(10, max_wait=0)
    assert process.calls_without_redis(1000)


async def test_traffic_does_not_grow_with_calls_or_refusals(fleet):
    process = await fleet.join(10, max_wait=0)
    process.work(wait=lambda: asyncio.sleep(0))
    await until(lambda: process.served > 5000 and process.share == 10)
    await process.renewals(3)
    began, sent = time.monotonic(), process.link.sent
    await process.renewals(5)
    assert process.link.sent - sent <= 2 + (time.monotonic() - began) / BEAT


async def test_a_clients_clock_has_no_say_in_whose_lease_has_ended(fleet, monkeypatch):
    (first,) = await fleet.busy(1, 4, lease=60)
    first.link.cut = True
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    second = (await fleet.join(4, lease=60)).work()
    await second.renewals(5)
    assert second.share == 0


# Following demand.


async def test_one_busy_process_among_idle_ones_gets_the_whole_cap(fleet):
    processes = [await fleet.join(20) for _ in range(5)]
    processes[0].work()
    await until(lambda: processes[0].bulkhead.in_flight == 20)
    assert fleet.dependency.peak <= 20


async def test_a_light_process_gets_what_it_wants_and_the_rest_is_split(fleet):
    light, *heavy = [(await fleet.join(20)).work(callers) for callers in (2, 30, 30)]
    await until(lambda: [p.share for p in (light, *heavy)] == [2, 9, 9])
    await until(lambda: fleet.dependency.peak >= 20)
    await heavy[0].rest()
    await until(lambda: heavy[1].share >= 17)
    assert fleet.dependency.peak == 20


async def test_a_newly_busy_process_gets_its_part_in_a_few_renewals(fleet):
    """Routine renewals are 0.5 s apart, and those of a hand-over 0.05 s."""
    (first,) = await fleet.busy(1, 20, lease=5)
    second = await fleet.join(20, lease=5)
    sent = second.link.answered
    second.work(wait=asyncio.Event().wait)
    await until(lambda: second.link.answered >= sent + 2)  # the fleet has heard
    await first.renewals(2)  # one may have been under way
    assert first.share == 10
    await until(lambda: first.bulkhead.in_flight <= 10)
    await first.renewals(2)
    await second.renewals(2)
    assert second.share == 10
    assert fleet.dependency.peak == 20


async def test_with_more_processes_than_slots_each_has_its_turn_again_and_again(fleet):
    processes = [(await fleet.join(2)).work(3) for _ in range(6)]
    for _ in range(2):
        before = [p.served for p in processes]
        await until(lambda b=before: all(p.served > n for p, n in zip(processes, b, strict=True)))
    await until(lambda: fleet.dependency.peak >= 2)
    assert fleet.dependency.peak == 2


async def test_a_refusal_has_its_own_reason_and_counts_as_demand(fleet):
    await fleet.busy(1, 10)
    second = await fleet.join(10, max_wait=0)
    with pytest.raises(BulkheadFull) as refusal:
        async with second.bulkhead:
            pass
    assert refusal.value.reason is Reason.NO_SHARE
    second.work()
    await until(lambda: second.bulkhead.in_flight == 5)
    assert set(second.bulkhead.stats().rejected_by_reason) == {Reason.NO_SHARE}


async def test_a_process_asks_for_no_more_than_its_own_limit(fleet):
    first, second = await fleet.busy(2, 20)
    first.bulkhead.resize(3)
    await until(lambda: second.share == 17)
    with pytest.raises(BulkheadFull) as refusal:
        async with first.bulkhead.acquire(max_wait=0):
            pass
    assert refusal.value.reason is Reason.FULL


async def test_processes_that_disagree_on_total_use_the_lowest_while_it_runs(fleet, caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    (old,) = await fleet.busy(1, 20)
    new = (await fleet.join(8)).work()
    await until(lambda: old.bulkhead.in_flight == new.bulkhead.in_flight == 4)
    fleet.dependency.peak = 0
    await old.renewals(5)
    await until(lambda: fleet.dependency.peak >= 8)
    assert fleet.dependency.peak == 8
    assert ["total=8" in line for line in logged(caplog, logging.INFO)] == [True]
    await new.leave()
    await until(lambda: old.share == 20)


async def test_two_bulkheads_on_one_limit_stay_within_it_together(fleet):
    first = (await fleet.join(10)).work()
    bulkhead = Bulkhead("other", shared=first.shared, **OPTIONS)
    second = Process(fleet.dependency, first.link, first.shared, bulkhead).work()
    await until(lambda: first.share == second.share == 5 and fleet.dependency.now == 10)
    await second.rest()
    assert fleet.dependency.peak == 10


# When a slot passes on.


async def test_a_slot_stays_with_its_call_for_longer_than_a_lease(fleet):
    release = asyncio.Event()
    first = (await fleet.join(10)).work(10, release.wait)
    await until(lambda: fleet.dependency.now == 10)
    second = (await fleet.join(10)).work()
    await until(lambda: first.share == 5)
    await asyncio.sleep(1.2 * LEASE)
    assert second.share == 0
    await first.rest()
    await until(lambda: second.share >= 9)
    assert fleet.dependency.peak == 10


HOLD_EVERYTHING = """
import asyncio, sys
from redis.asyncio import Redis
from aiobulkhead import Bulkhead
from aiobulkhead.redis import SharedLimit

async def main():
    async with SharedLimit(Redis.from_url(sys.argv[1]), "x", total=1, lease=2) as shared:
        async with Bulkhead("x", shared=shared, max_wait=None):
            print("holding", flush=True)
            await asyncio.sleep(300)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_killed_processs_share_returns_when_its_lease_ends(fleet):
    command = [sys.executable, "-c", HOLD_EVERYTHING, fleet.server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
        try:
            assert victim.stdout.readline() == b"holding\n"
            survivor = (await fleet.join(1)).work()
            await survivor.renewals(3)
            assert survivor.share == 0
        finally:
            victim.kill()
    await until(lambda: survivor.served)


async def test_a_clean_exit_returns_the_share_at_once_and_leaves_no_task(fleet):
    first, second = await fleet.busy(2, 10, lease=60)
    await first.rest()
    await first.leave()
    assert first.share == 0
    await second.renewals(2)
    assert second.share == 10
    await second.rest()
    await second.leave()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert not [key for key in fleet.stored() if "shares" in key]


async def test_calls_that_outlast_the_block_keep_their_slots_for_one_more_lease(fleet):
    first = (await fleet.join(10, lease=60)).work(3, asyncio.Event().wait)
    await until(lambda: fleet.dependency.now == 3)
    await first.leave()
    second = (await fleet.join(10)).work()
    await until(lambda: second.share >= 7)
    await second.renewals(5)
    assert (second.share, fleet.dependency.peak) == (7, 10)


# Outages.


@pytest.mark.parametrize("fault", ["down", "slow"])
async def test_in_an_outage_processes_keep_their_shares_log_once_and_rejoin(fleet, caplog, fault):
    caplog.set_level(logging.INFO, "aiobulkhead")
    first, second = await fleet.busy(2, 10)
    async with AsyncExitStack() as outage:
        if fault == "down":
            fleet.server.stop()
            outage.callback(fleet.server.start)
        else:
            outage.enter_context(fleet.server.frozen())
        await asyncio.gather(first.attempts(4), second.attempts(4), asyncio.sleep(1.2 * LEASE))
        served = first.served
        await until(lambda: first.served > served + 20)
        assert first.share == second.share == 5
        # One line for each process. On a loaded machine an earlier outage may have come and gone.
        assert len(logged(caplog, logging.WARNING)) == 2 + len(logged(caplog, logging.INFO))
        caplog.clear()
    await second.rest()
    await until(lambda: first.share >= 9)
    await until(lambda: logged(caplog, logging.INFO).count("shared limit 'x': Redis is back") >= 2)
    assert fleet.dependency.peak == 10


@pytest.mark.parametrize("fault", ["empty restart", "flush", "old snapshot", "long freeze"])
@pytest.mark.slow
async def test_holders_reclaim_their_shares_before_a_newcomer_is_granted_any(fleet, fault):
    holder, server = await fleet.join(10, lease=2), fleet.server
    if fault == "old snapshot":
        server.command("SAVE")
    holder.work(10, asyncio.Event().wait)
    await until(lambda: fleet.dependency.now == 10)
    holder.link.cut = True  # so that the newcomer is heard first
    if fault == "flush":
        server.command("FLUSHALL")
    elif fault == "long freeze":
        with server.frozen():
            await asyncio.sleep(2.1)
    else:
        server.stop()
        await asyncio.sleep(0.9 if fault == "old snapshot" else 0)
        server.start()
    link = fleet.link()
    shared = SharedLimit(link, "x", total=10, lease=2)
    newcomer = Process(fleet.dependency, link, shared, Bulkhead("x", shared=shared, **OPTIONS))
    fleet.stack.push_async_callback(newcomer.work().rest)
    entering = asyncio.create_task(fleet.stack.enter_async_context(shared))
    await newcomer.renewals(1)
    holder.link.cut = False
    await entering
    await until(lambda: holder.share == 5)
    await newcomer.renewals(3)
    assert (newcomer.share, fleet.dependency.peak) == (0, 10)


async def test_a_process_that_starts_in_an_outage_has_no_share_until_redis_is_back(fleet, caplog):
    fleet.server.stop()
    process = await fleet.join(10, max_wait=0)
    with pytest.raises(BulkheadFull) as refusal:
        async with process.bulkhead:
            pass
    assert refusal.value.reason is Reason.NO_SHARE
    assert len(logged(caplog, logging.WARNING)) == 1
    fleet.server.start()
    process.work()
    await until(lambda: process.share == 10)


async def test_a_partition_breaks_the_cap_by_default_until_it_heals(fleet):
    cut_off, other = await fleet.busy(2, 10)
    cut_off.link.cut = True
    await until(lambda: fleet.dependency.now == 15)
    cut_off.link.cut = False
    await until(lambda: cut_off.share == other.share == 5 and fleet.dependency.now == 10)


@pytest.mark.parametrize("restart", [False, True])
async def test_on_outage_refuse_gives_the_share_up_before_it_passes_on(fleet, restart):
    cut_off, other = await fleet.busy(2, 10, on_outage="refuse")
    cut_off.link.cut = True
    if restart:
        fleet.server.stop()
        fleet.server.start()
    await until(lambda: other.share > 5)
    assert cut_off.share == 0
    cut_off.link.cut = False
    await until(lambda: cut_off.share == other.share == 5)


async def test_leaving_in_an_outage_ends_and_leaves_no_task(fleet):
    process = await fleet.join(10)
    with fleet.server.frozen():
        await process.leave()
        assert asyncio.all_tasks() == {asyncio.current_task()}


# Keys.

NAMES = ["", "}", "{a}b", "a:shares", "a", "A", "%41", "* ?\r\n\0", "naïve\udc80", "]]..'\"" * 99]


async def test_keys_carry_a_version_and_expire(fleet):
    process = await fleet.join(10, lease=5)
    member = BulkheadGroup(shared=process.shared).bulkhead("a.example:8000")
    await until(lambda: member.limit)
    prefix = "aiobulkhead:v1:{limit:x}:"
    keys = [prefix + end for end in ("alive", "shares", "shares:a.example%3A8000")]
    await until(lambda: sorted(fleet.stored()) == keys)
    lives = [fleet.server.command("PTTL", key) for key in keys]
    assert all(life != -1 and life <= 60_000 for life in lives)


@pytest.mark.slow
async def test_on_a_cluster_any_name_has_a_cap_of_its_own_and_outlives_a_node_restart():
    with redis_cluster() as nodes:
        async with AsyncExitStack() as stack:
            fleet = Fleet(nodes[0], stack)
            cluster = await stack.enter_async_context(RedisCluster("127.0.0.1", nodes[0].port))
            limits = await asyncio.gather(*(fleet.limit(1, name, cluster, 2) for name in NAMES))
            group = BulkheadGroup(shared=limits[0], **OPTIONS)
            bulkheads = [Bulkhead("x", shared=shared, **OPTIONS) for shared in limits]
            async with AsyncExitStack() as calls, asyncio.timeout(60):
                for bulkhead in (*bulkheads, *map(group.bulkhead, NAMES)):
                    await calls.enter_async_context(bulkhead)
            await until(lambda: all(node.command("DBSIZE") for node in nodes))
            await asyncio.gather(*(shared.__aexit__() for shared in limits))

            first, second = await fleet.busy(2, 10, link=cluster, lease=2)
            for node in nodes:
                node.stop()
                node.start()
            await second.rest()
            await until(lambda: first.share >= 9)
            assert fleet.dependency.peak == 10


# Groups and transports.


async def test_through_transports_the_total_applies_to_each_host(fleet):
    hosts, served = {}, Counter()

    async def handle(request):
        await hosts.setdefault(request.host, Dependency()).call(lambda: asyncio.sleep(0.05))
        served[request.host] += 1
        return web.Response()

    servers = [await fleet.stack.enter_async_context(RawTestServer(handle)) for _ in range(2)]
    urls = [str(server.make_url("/")) for server in servers]
    clients = []
    for _ in range(2):
        transport = BulkheadTransport(shared=await fleet.limit(4), policy=Fixed())
        client = httpx.AsyncClient(transport=transport, timeout=60)
        clients.append(await fleet.stack.enter_async_context(client))
    await asyncio.gather(*(client.get(url) for client in clients for url in urls * 40))
    assert list(served.values()) == [80, 80]
    assert [host.peak for host in hosts.values()] == [4, 4]


async def test_a_new_host_has_a_share_after_one_round_trip(fleet):
    link = fleet.link()
    group = BulkheadGroup(shared=await fleet.limit(10, link=link, lease=5), **OPTIONS)
    answered = link.answered
    async with group.bulkhead("new.example"):
        assert link.answered - answered <= 2  # its own, and perhaps a routine renewal


async def test_idle_hosts_cost_no_task_no_traffic_and_no_key_and_can_be_forgotten(fleet):
    group = BulkheadGroup(shared=await fleet.limit(10, lease=5), max_size=100, **OPTIONS)
    first = weakref.ref(group.bulkhead("0"))
    gc.disable()  # a cycle through the lease would keep the bulkhead alive
    try:
        for host in range(400):
            async with group.bulkhead(str(host)):
                pass
        assert first() is None
    finally:
        gc.enable()
    assert len(group) == 100
    await until(lambda: len(fleet.stored()) == WARM_HOSTS + 2)  # the anchor's key, the fleet's
    await until(lambda: len(asyncio.all_tasks()) == 2)  # this test and the renewer
    assert group["399"].limit > 0 and group["350"].limit == 0
    async with asyncio.timeout(60), group["350"]:
        pass


# Lifetime and settings.


def test_a_module_level_limit_works_across_event_loops_and_only_while_entered(server, caplog):
    client = Redis.from_url(server.url)
    shared = SharedLimit(client, "x", total=5, lease=LEASE)
    bulkhead = Bulkhead("x", shared=shared)

    async def main():
        with pytest.raises(BulkheadFull, match="share"):
            async with bulkhead:
                pass
        async with client, shared, bulkhead.acquire(max_wait=60):
            with pytest.raises(RuntimeError, match="already"):
                await shared.__aenter__()

    for _ in range(2):
        asyncio.run(main())
    assert sum("async with" in line for line in logged(caplog, logging.WARNING)) == 1


FORK_AFTER_SET_UP = """
import asyncio, os, sys
from redis.asyncio import Redis
from aiobulkhead import Bulkhead
from aiobulkhead.redis import SharedLimit

redis = Redis.from_url(sys.argv[1])
shared = SharedLimit(redis, "x", total=2, lease=1)
bulkhead = Bulkhead("x", shared=shared, max_wait=None)

async def main():
    async with redis, shared, bulkhead, asyncio.timeout(60):
        await redis.incr("arrived")
        while await redis.get("arrived") != b"2":
            await asyncio.sleep(0.01)
        await redis.rpush("fields", await redis.hlen("aiobulkhead:v1:{limit:x}:shares"))

child = os.fork()
asyncio.run(main())
if child:
    os.waitpid(child, 0)
"""


def test_workers_forked_after_the_limit_was_made_hold_separate_shares(server):
    subprocess.run([sys.executable, "-c", FORK_AFTER_SET_UP, server.url], check=True)
    assert "3" in server.command("LRANGE", "fields", 0, -1)  # two holders and the summary


async def test_the_users_exception_leaves_unwrapped_and_the_share_is_returned(fleet):
    with pytest.raises(KeyError):
        async with SharedLimit(fleet.link(), "x", total=5, lease=2):
            raise KeyError
    assert not [key for key in fleet.stored() if "shares" in key]


async def test_an_entry_that_is_cancelled_leaves_no_task(fleet):
    link = fleet.link()
    entering = asyncio.create_task(SharedLimit(link, "x", total=5).__aenter__())
    while not link.sent:  # not `until`, whose pause is time enough for the reply
        await asyncio.sleep(0)
    entering.cancel()
    await asyncio.wait([entering])
    assert entering.cancelled() and asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_share_that_nothing_renews_any_more_is_not_used(fleet):
    process = await fleet.join(10)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:  # as some shutdown handlers do
        task.cancel()
    await until(lambda: process.share == 0)
    await process.leave()


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("redis", "redis://:secret@localhost"),
        ("name", b"x"),
        *(("total", total) for total in (0, -1, 2.0, True, None, 10**20)),
        *(("quotas", quotas) for quotas in (Quota(1, per=1), [100], None)),
        ("on_outage", "ignore"),
        *(("lease", lease) for lease in (0, -1, math.nan, 61, "5")),
    ],
)
def test_a_bad_setting_is_refused_at_once_by_name(argument, value):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} must") as error:
        SharedLimit(**{"redis": Redis(), "name": "x", "total": 5, argument: value})
    assert "secret" not in str(error.value)


def test_a_missing_redis_py_names_the_extra():
    code = "import sys; sys.modules['redis'] = None; import aiobulkhead.redis"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'aiobulkhead[redis]'" in result.stderr
