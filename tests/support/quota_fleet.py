"""Real processes that share a token quota, and an HTTP server that enforces it with 429s."""

import asyncio
import logging
import multiprocessing
import random
import threading
import time
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx
import redis
import redis.asyncio
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from aiobulkhead import Bulkhead, Outcome, Quota
from aiobulkhead.redis import SharedLimit

CALL_SECONDS = 0.05


class Load(NamedTuple):
    """What one process asks for. It states `overestimate` times a cost, then charges the truth."""

    costs: tuple[int, int]
    callers: int = 4
    pause: float = 0  # mean seconds between a caller's calls
    overestimate: float = 1
    blocking: bool = False


class Reading(NamedTuple):
    at: float
    tokens: float  # accepted so far
    level: float  # of the server's bucket
    requests: int
    refused: int


class Provider:
    """Takes a request's tokens as it arrives, from a bucket that has nothing to spare."""

    def __init__(self, quota):
        self.rate, self.burst = quota.limit / quota.per, quota.burst
        self.callers = set()
        self._last = Reading(time.monotonic(), 0, self.burst, 0, 0)

    def read(self):
        now, last = time.monotonic(), self._last
        level = min(self.burst, last.level + (now - last.at) * self.rate)
        return last._replace(at=now, level=level)

    def since(self, first):
        """The accepted part of the tokens on offer, and the refused part of the requests."""
        last = self.read()
        on_offer = (last.at - first.at) * self.rate + first.level
        refused = (last.refused - first.refused) / max(1, last.requests - first.requests)
        return (last.tokens - first.tokens) / on_offer, refused

    async def handle(self, request):
        self.callers.add(request.query["process"])
        now, cost = self.read(), int(request.query["tokens"])
        now = now._replace(requests=now.requests + 1)
        if cost > now.level:
            self._last = now._replace(refused=now.refused + 1)
            return web.Response(status=429)
        self._last = now._replace(tokens=now.tokens + cost, level=now.level - cost)
        await asyncio.sleep(CALL_SECONDS)
        return web.Response()


@asynccontextmanager
async def quota_fleet(redis_url, quota, loads, lease=5.0):
    """Yields the provider and the processes, once each has made a call."""
    provider = Provider(quota)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # slow to import
    async with RawTestServer(provider.handle) as server:
        url = str(server.make_url("/"))
        workers = [
            context.Process(target=_work, args=(index, redis_url, url, quota, load, lease))
            for index, load in enumerate(loads)
        ]
        try:
            for worker in workers:
                await asyncio.to_thread(worker.start)
            async with asyncio.timeout(90):
                while len(provider.callers) < len(workers):
                    await asyncio.sleep(0.02)
            yield provider, workers
        finally:
            for worker in workers:
                if worker.pid:
                    worker.kill()
                    worker.join()


def _work(index, redis_url, url, quota: Quota, load, lease):
    logging.disable()  # the outage is no news
    client = (redis.Redis if load.blocking else redis.asyncio.Redis).from_url(redis_url)
    shared = SharedLimit(client, "llm", quotas=[quota], lease=lease)
    llm, rng = Bulkhead("llm", shared=shared, max_wait=None), random.Random(index)
    options = {"trust_env": False, "verify": False, "timeout": 60}

    def next_call():
        tokens = rng.randint(*load.costs)
        pause = rng.expovariate(1 / load.pause) if load.pause else 0
        return {"process": index, "tokens": tokens}, tokens * load.overestimate, pause

    def settle(permit, query, response):
        permit.charge(query["tokens"])
        if response.status_code == 429:
            permit.report(Outcome.OVERLOAD)

    async def task(http):
        while True:
            query, estimate, pause = next_call()
            async with llm.acquire(cost=estimate) as permit:
                settle(permit, query, await http.get(url, params=query))
            await asyncio.sleep(pause)

    def thread(http):
        while True:
            query, estimate, pause = next_call()
            with llm.acquire(cost=estimate) as permit:
                settle(permit, query, http.get(url, params=query))
            time.sleep(pause)

    async def tasks():
        async with httpx.AsyncClient(**options) as http, shared:
            await asyncio.gather(*(task(http) for _ in range(load.callers)))

    if not load.blocking:
        return asyncio.run(tasks())
    with httpx.Client(**options) as http, shared:
        for _ in range(load.callers - 1):
            threading.Thread(target=thread, args=[http], daemon=True).start()
        thread(http)
