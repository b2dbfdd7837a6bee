"""Jobs through `Bulkhead.map` against hosts that go down, or that each have a quota."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import anyio
import httpx
import trio
import trio.testing

from aiobulkhead import Bulkhead, BulkheadTransport, Quota

from . import virtual_time


def on_trio(main):
    """Run a coroutine on trio, with `time.monotonic` on a clock that skips every wait."""
    clock = trio.testing.MockClock(autojump_threshold=0)
    clock.jump(100)

    async def run():
        return await main

    with mock.patch("time.monotonic", clock.current_time):
        return trio.run(run, clock=clock)


RUNNERS = {"asyncio": virtual_time.run, "trio": on_trio}


def host_of(item):
    return item[0]


def pages(hosts, each, order="mixed"):
    """Items of the form (host, page): "sorted" by host, "mixed" in turns, or "shuffled"."""
    items = [(host, page) for host in range(hosts) for page in range(each)]
    if order == "mixed":
        items.sort(key=lambda item: item[1])
    elif order == "shuffled":
        random.Random(0).shuffle(items)
    return items


@dataclass
class Hosts:
    """Those that are `down`, or all of them, refuse connections from `start` for `seconds`."""

    start: float = math.inf
    seconds: float = math.inf
    down: range | None = None
    latency: float = 0.1
    time_to_fail: float = 0.001

    def __post_init__(self):
        self.began = None
        self.refused = Counter()  # attempts, by item
        self.connected = []  # the time and the item

    def now(self):
        if self.began is None:
            self.began = time.monotonic()
        return time.monotonic() - self.began

    def connects(self, item):
        in_outage = self.start <= self.now() < self.start + self.seconds
        if in_outage and (self.down is None or host_of(item) in self.down):
            self.refused[item] += 1
            return False
        self.connected.append((self.now(), item))
        return True

    async def fetch(self, item):
        if not self.connects(item):
            await anyio.sleep(self.time_to_fail)
            raise ConnectionRefusedError
        await anyio.sleep(self.latency)
        return item

    def fetch_blocking(self, item):
        if not self.connects(item):
            raise ConnectionRefusedError
        time.sleep(self.latency)
        return item

    def resumed_after(self, calls=10):
        """Seconds from the end of the outage until this many calls had connected."""
        end = self.start + self.seconds
        return [at for at, _ in self.connected if at >= end][calls - 1] - end


@dataclass
class Crawl:
    seconds: float
    lost: list


async def crawl(bulkhead, fn, items, **options):
    random.seed(0)  # the jitter of retries
    began = time.monotonic()
    async with bulkhead.map(fn, items, return_exceptions=True, with_items=True, **options) as batch:
        pairs = [pair async for pair in batch]
    yielded = [item for item, _ in pairs]
    assert yielded == items if options.get("ordered", True) else sorted(yielded) == sorted(items)
    lost = [item for item, result in pairs if isinstance(result, Exception)]
    return Crawl(time.monotonic() - began, lost)


async def polite_crawl(items, **options):
    """Each host allows one request a second, which only the function's transport knows."""

    async def answer(request):
        await anyio.sleep(0.1)
        return httpx.Response(200)

    transport = BulkheadTransport(httpx.MockTransport(answer), quotas=[Quota(1, per=1)])
    async with httpx.AsyncClient(transport=transport, timeout=None) as client:

        async def fetch(item):
            return await client.get(f"http://host{host_of(item)}.test/{item[1]}")

        return await crawl(Bulkhead("crawl"), fetch, items, tenant=host_of, **options)
