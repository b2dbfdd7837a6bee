"""A fleet in one process, on a real Redis. Each SharedLimit and its client stand for a process."""

import asyncio
import time
from contextlib import suppress

import redis as sync_redis
from redis.asyncio import Redis

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Fixed
from aiobulkhead.redis import SharedLimit

LEASE = 1.0  # every period of the protocol scales with it, so the tests run five times as fast
BEAT = LEASE / 10
OPTIONS = {"policy": Fixed(), "initial_limit": 100, "max_wait": None}


class Link(Redis):
    """A real client that counts its requests, and can be cut off or `distance` seconds away."""

    cut, sent, answered, distance = False, 0, 0, 0

    async def evalsha(self, *arguments):
        self.sent += 1
        if self.cut:
            raise sync_redis.ConnectionError("partitioned")
        if self.distance:
            await asyncio.sleep(self.distance)
        reply = await super().evalsha(*arguments)
        self.answered += 1
        return reply


class Dependency:
    def __init__(self):
        self.now = self.peak = 0

    async def call(self, wait):
        self.now += 1
        self.peak = max(self.peak, self.now)
        try:
            await wait()
        finally:
            self.now -= 1


class Process:
    def __init__(self, dependency, link, shared, bulkhead):
        self.dependency, self.link, self.shared, self.bulkhead = dependency, link, shared, bulkhead
        self.workers, self.served = [], 0

    @property
    def share(self):
        return self.bulkhead.limit

    def work(self, callers=30, wait=lambda: asyncio.sleep(0.02), cost=None):
        async def caller():
            while True:
                with suppress(BulkheadFull):
                    async with self.bulkhead.acquire(cost=cost):
                        await self.dependency.call(wait)
                        self.served += 1
                    continue
                await asyncio.sleep(0.01)

        self.workers += [asyncio.create_task(caller()) for _ in range(callers)]
        return self

    def calls_without_redis(self, count):
        """Whether that many calls run without once being suspended, or sending anything."""

        async def calls():
            for _ in range(count):
                async with self.bulkhead:
                    pass

        sent = self.link.sent
        try:
            calls().send(None)
        except StopIteration:
            return self.link.sent == sent
        return False

    async def rest(self):
        for worker in self.workers:
            worker.cancel()
        await asyncio.gather(*self.workers, return_exceptions=True)

    async def renewals(self, count):
        goal = self.link.answered + count
        await until(lambda: self.link.answered >= goal)

    async def attempts(self, count):
        goal = self.link.sent + count
        await until(lambda: self.link.sent >= goal)

    async def leave(self):
        await self.shared.__aexit__(None, None, None)


class Fleet:
    def __init__(self, server, stack):
        self.server, self.stack, self.dependency = server, stack, Dependency()

    def link(self, **options):
        link = Link(host="127.0.0.1", port=self.server.port, **options)
        self.stack.push_async_callback(link.aclose)
        return link

    async def limit(self, total=None, name="x", link=None, lease=LEASE, **options):
        shared = SharedLimit(link or self.link(), name, total=total, lease=lease, **options)
        return await self.stack.enter_async_context(shared)

    async def join(self, total=None, link=None, max_wait=None, member=None, **options):
        link = link or self.link()
        shared = await self.limit(total, link=link, **options)
        settings = OPTIONS | {"max_wait": max_wait, "shared": shared}
        bulkhead = (
            BulkheadGroup(**settings).bulkhead(member) if member else Bulkhead("x", **settings)
        )
        process = Process(self.dependency, link, shared, bulkhead)
        self.stack.push_async_callback(process.rest)
        return process

    async def busy(self, count, total, **options):
        processes = [(await self.join(total, **options)).work() for _ in range(count)]
        await until(
            lambda: all(p.share == p.bulkhead.in_flight == total // count for p in processes)
        )
        return processes

    def stored(self):
        return self.server.command("KEYS", "*")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def logged(caplog, level):
    lines = [record.getMessage() for record in caplog.records if record.levelno == level]
    return [line for line in lines if line.startswith("shared limit")]
