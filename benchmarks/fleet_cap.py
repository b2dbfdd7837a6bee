"""Does a fleet stay within its cap, and use it, through faults? What does that cost Redis?

First, 8 real processes, each with 30 callers, send requests through `BulkheadTransport` with its
default policy to a real HTTP server that takes 0.5 s over each. The server notes every change in
the number of requests that it is serving. "Used" is that number's mean over time, over the cap. One
process is killed with SIGKILL; later Redis is killed, and started empty 3 s after.

Then, in one process and without HTTP: how long a newly busy process waits for its half, and how a
cap is used when there are more processes than slots.

Next, two `SharedLimit`s with a cap of 2 for each of 3,000 hosts, all of them busy, and 20 ms added
to each request to Redis. Calls take 2 s.

Last, 1,000 `SharedLimit`s with a connection each stand for 1,000 processes. Redis's load is from
its own INFO counters.
"""

import asyncio
import itertools
import multiprocessing
import resource
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import httpx
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from redis.asyncio import Redis

from aiobulkhead import Bulkhead, BulkheadGroup, BulkheadTransport, Fixed
from aiobulkhead.redis import SharedLimit
from tests.support.fleet import Link
from tests.support.redis_server import redis_server

from .report import table

CAP, PROCESSES, CALLERS, CALL_SECONDS = 50, 8, 30, 0.5


class Gauge:
    """Counts calls in progress, and keeps each change with its time."""

    def __init__(self):
        self.now, self.changes = 0, [(time.monotonic(), 0)]

    async def call(self, seconds):
        self._move(+1)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._move(-1)

    async def watch(self, seconds, cap):
        """The peak over the next `seconds`, and the part of `cap` that was used."""
        self.changes = [(time.monotonic(), self.now)]
        await asyncio.sleep(seconds)
        self._move(0)
        area = sum(level * (end - at) for (at, level), (end, _) in itertools.pairwise(self.changes))
        used = area / (self.changes[-1][0] - self.changes[0][0]) / cap
        return max(level for _, level in self.changes), used

    def _move(self, step):
        self.now += step
        self.changes.append((time.monotonic(), self.now))


def send_requests(redis_url, url):
    async def caller(client):
        while True:
            with suppress(httpx.PoolTimeout):
                await client.get(url)

    async def main():
        async with SharedLimit(Redis.from_url(redis_url), "http", total=CAP) as shared:
            transport = BulkheadTransport(shared=shared, trust_env=False, verify=False)
            async with httpx.AsyncClient(transport=transport, timeout=30) as client:
                await asyncio.gather(*(caller(client) for _ in range(CALLERS)))

    asyncio.run(main())


async def real_processes(redis):
    gauge, rows = Gauge(), []

    async def handle(request):
        await gauge.call(CALL_SECONDS)
        return web.Response()

    async def phase(name, seconds):
        peak, used = await gauge.watch(seconds, CAP)
        rows.append((name, seconds, CAP, peak, f"{used:.1%}"))

    async with RawTestServer(handle) as server:
        arguments = redis.url, str(server.make_url("/"))
        spawn = multiprocessing.get_context("forkserver")
        spawn.set_forkserver_preload(["aiobulkhead.redis", "aiohttp.web"])  # slow to import
        workers = [spawn.Process(target=send_requests, args=arguments) for _ in range(PROCESSES)]
        for worker in workers:
            worker.start()
        try:
            async with asyncio.timeout(60):
                while not gauge.now:
                    await asyncio.sleep(0.01)
            await phase("starting", 4)
            await phase("steady", 6)
            workers[0].kill()
            await phase("one process killed", 10)
            redis.stop()
            await phase("Redis down", 3)
            await asyncio.to_thread(redis.start)
            await phase("Redis restarted empty", 8)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    table("fleet_cap", ["phase", "seconds", "cap", "most at once", "cap used"], rows)


class Fleet(AsyncExitStack):
    """Simulated processes: a client, a `SharedLimit` and a bulkhead each."""

    def __init__(self, redis, name, total):
        super().__init__()
        self.redis, self.name, self.total = redis, name, total
        self.gauge, self.served = Gauge(), Counter()

    async def start(self, count):
        clients = [
            await self.enter_async_context(Redis.from_url(self.redis.url)) for _ in range(count)
        ]
        limits = [SharedLimit(client, self.name, total=self.total) for client in clients]
        self.push_async_callback(lambda: asyncio.gather(*(limit.__aexit__() for limit in limits)))

        async def enter(index, limit):
            await asyncio.sleep(index / count / 2)  # real processes do not renew in step
            await limit.__aenter__()

        await asyncio.gather(*itertools.starmap(enter, enumerate(limits)))
        options = {"policy": Fixed(), "initial_limit": 100, "max_wait": None}
        return [Bulkhead(self.name, shared=limit, **options) for limit in limits]

    def work(self, bulkhead, callers, seconds):
        async def caller():
            while True:
                async with bulkhead:
                    self.served[bulkhead] += 1
                    await self.gauge.call(seconds)

        for _ in range(callers):
            self.callback(asyncio.create_task(caller()).cancel)


async def newly_busy(redis):
    async with Fleet(redis, "newly busy", CAP) as fleet:
        first, second = await fleet.start(2)
        fleet.work(first, CAP, 0.1)
        await asyncio.sleep(1.3)
        began = time.monotonic()
        fleet.work(second, CAP, 0.1)
        async with asyncio.timeout(30):
            while second.in_flight < CAP // 2:
                await asyncio.sleep(0.005)
        row = CAP, 0.1, f"{time.monotonic() - began:.2f}"
    table(
        "fleet_handover",
        ["cap", "seconds a call", "seconds until a newly busy process has half"],
        [row],
    )


async def many_hosts(redis, hosts=3000, cap=2, seconds=12):
    gauges = [Gauge() for _ in range(hosts)]

    async def caller(bulkhead, gauge):
        while True:
            async with bulkhead:
                await gauge.call(2)

    async with AsyncExitStack() as stack:
        for _ in range(2):
            link = await stack.enter_async_context(Link.from_url(redis.url))
            link.distance = 0.02
            shared = await stack.enter_async_context(SharedLimit(link, "hosts", total=cap))
            group = BulkheadGroup(shared=shared, policy=Fixed(), max_wait=None)
            for host, gauge in list(enumerate(gauges)) * cap:
                stack.callback(asyncio.create_task(caller(group.bulkhead(str(host)), gauge)).cancel)
        await asyncio.sleep(5)
        before = redis.command("INFO", "all")
        peaks, used = zip(
            *await asyncio.gather(*(g.watch(seconds, cap) for g in gauges)), strict=True
        )
        scripts, _, cpu = load_since(redis, before)
    row = hosts, cap, max(peaks), f"{sum(used) / hosts:.1%}", scripts, cpu
    header = ["hosts", "cap", "most at once", "cap used", "scripts/s", "Redis CPU (of a core)"]
    table("fleet_hosts", header, [row])


def load_since(redis, before):
    """Scripts a second, microseconds a script, and Redis's use of a core."""
    after = redis.command("INFO", "all")
    elapsed = (after["server_time_usec"] - before["server_time_usec"]) / 1e6
    old, new = before["cmdstat_evalsha"], after["cmdstat_evalsha"]
    scripts = new["calls"] - old["calls"]
    cpu = sum(after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user"))
    return (
        round(scripts / elapsed),
        round((new["usec"] - old["usec"]) / scripts),
        f"{cpu / elapsed:.1%}",
    )


async def simulated(redis, count, total, callers, call_seconds, seconds=6):
    async with Fleet(redis, f"{count} on {total}", total) as fleet:
        for bulkhead in await fleet.start(count):
            fleet.work(bulkhead, callers, call_seconds)
        await asyncio.sleep(2)
        fleet.served.clear()
        before = redis.command("INFO", "all")
        peak, used = await fleet.gauge.watch(seconds, total)
        load = load_since(redis, before)
        served, key = len(fleet.served), max(redis.command("KEYS", "*:shares"), key=len)
        size = redis.command("MEMORY", "USAGE", key)
    return count, total, peak, f"{used:.1%}", f"{served} in {seconds} s", *load, size // 1024


async def main():
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most_files), most_files))
    with redis_server() as redis:
        await real_processes(redis)
    with redis_server() as redis:
        await newly_busy(redis)
        await many_hosts(redis)
    with redis_server() as redis:
        rows = [
            await simulated(redis, 12, 4, callers=2, call_seconds=0.05),
            await simulated(redis, 1000, 50, callers=1, call_seconds=0.2),
            await simulated(redis, 1000, 3000, callers=5, call_seconds=2),
        ]
    header = ["processes", "cap", "most at once", "cap used", "processes served", "scripts/s"]
    table("fleet_load", [*header, "µs a script", "Redis CPU (of a core)", "KB stored"], rows)


if __name__ == "__main__":
    asyncio.run(main())
