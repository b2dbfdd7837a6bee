"""Simulated replicas and keys behind one URL, and the traffic to send them, on virtual time."""

import asyncio
import random
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from statistics import mean

import httpx

from aiobulkhead import Bulkhead, BulkheadTransport, Endpoint, is_refusal
from aiobulkhead._engine.balancing.choice import dice

from .quota_servers import Provider, TokenBucket, openai

SERVICE = "http://service.test/v1"
FAULTS = "hangs", "refuses connections", "answers 500"


@dataclass
class Replica:
    """A pool of workers behind a queue. It does the work of a caller who has given up, too."""

    workers: int = 20
    seconds: float = 0.1  # of work for a request, on average
    fault: str | None = None
    slowdown: float = 1.0
    rng: Random = field(default_factory=lambda: Random(0))
    arrivals: list[float] = field(default_factory=list)
    peak: int = 0  # the most requests that it has had at once
    _working: int = 0
    _queue: deque = field(default_factory=deque)

    async def __call__(self, request):
        self.arrivals.append(time.monotonic())
        if self.fault:
            return await misbehave(self.fault, request)
        self._queue.append(done := asyncio.Event())
        self.peak = max(self.peak, self._working + len(self._queue))
        self._start()
        await within_timeout(done, request)
        return httpx.Response(200)

    def _start(self):
        while self._queue and self._working < self.workers:
            self._working += 1
            work = self.seconds * self.slowdown * self.rng.lognormvariate(-0.045, 0.3)
            asyncio.get_running_loop().call_later(work, self._finish, self._queue.popleft())

    def _finish(self, done):
        self._working -= 1
        done.set()
        self._start()


async def within_timeout(event, request):
    try:
        async with asyncio.timeout(request.extensions["timeout"]["read"]):
            await event.wait()
    except TimeoutError:
        raise httpx.ReadTimeout("timed out", request=request) from None


async def misbehave(fault, request):
    if fault == "hangs":
        await within_timeout(asyncio.Event(), request)
    await asyncio.sleep(0.001)
    if fault == "refuses connections":
        raise httpx.ConnectError("connection refused", request=request)
    return httpx.Response(int(fault.removeprefix("answers ")))


def network(servers):
    """An inner transport, on which server number n is the host `n.test`."""
    return httpx.MockTransport(lambda request: servers[int(request.url.host[:-5])](request))


def balanced(servers, **options):
    """Our transport, with an endpoint for each server."""
    listed = [Endpoint(f"http://{n}.test/v1", name=str(n)) for n in range(len(servers))]
    return BulkheadTransport(network(servers), endpoints={SERVICE: listed}, **options)


Router = Callable[..., httpx.AsyncBaseTransport]  # like `balanced`


@dataclass
class Sample:
    sent: float
    latency: float
    result: str  # "ok", "failed" or "refused"


class Service:
    """Clients that get requests at random, and refuse what their transports have no room for."""

    def __init__(self, replicas, router=balanced, processes=1, timeout=2.0, seed=0, **options):
        dice.seed(seed)
        self.replicas, self.samples, self._rng = replicas, [], Random(seed)
        for replica in replicas:
            replica.rng = self._rng
        options.setdefault("max_wait", 0)
        self.transports = [router(replicas, **options) for _ in range(processes)]
        self._clients = [httpx.AsyncClient(transport=t, timeout=timeout) for t in self.transports]
        self._tasks = set()

    async def offer(self, rate, seconds):
        """Returns the samples of the requests that it sent. Each is filled in when it ends."""
        end, first = time.monotonic() + seconds, len(self.samples)
        while time.monotonic() < end:
            self.samples.append(sample := Sample(time.monotonic(), 0, "unfinished"))
            self._tasks.add(task := asyncio.create_task(self._request(sample)))
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(self._rng.expovariate(rate))
        return self.samples[first:]

    async def drain(self):
        await asyncio.gather(*self._tasks)

    async def shares(self, rate, seconds):
        """Offer that traffic, and return the part of it that each replica got."""
        before = [len(replica.arrivals) for replica in self.replicas]
        await self.offer(rate, seconds)
        got = [len(r.arrivals) - count for r, count in zip(self.replicas, before, strict=True)]
        return [count / sum(got) for count in got]

    async def _request(self, sample):
        try:
            response = await self._rng.choice(self._clients).get(f"{SERVICE}/work")
            sample.result = "ok" if response.is_success else "failed"
        except httpx.TransportError as error:
            sample.result = "refused" if is_refusal(error) else "failed"
        sample.latency = time.monotonic() - sample.sent


def lost(samples):
    """The part that failed or was refused."""
    return mean(sample.result != "ok" for sample in samples)


async def unequal(router, workers=(5, 10, 40), load=1.5, seconds=0.5, length=60, **options):
    """After a third of `length`: the part of the capacity served, and latency over unloaded."""
    service = Service(
        [Replica(n, seconds) for n in workers], router, timeout=20 * seconds, **options
    )
    capacity = sum(workers) / seconds
    await service.offer(load * capacity, length / 3)
    samples = await service.offer(load * capacity, length * 2 / 3)
    await service.drain()
    latencies = [sample.latency for sample in samples if sample.result == "ok"]
    return len(latencies) / (capacity * length * 2 / 3), mean(latencies or [0]) / seconds


@dataclass
class Outage:
    lost: float  # of the requests during it
    attracted: float  # the part of them that the faulty replica got
    peak: int  # the most requests that it had at once, while it was slow
    share: float  # of the requests from 20 to 30 s after it came back, over an equal share
    lost_after: float


async def one_of_five(router, fault, rate=100, seconds=0.1, slow_for=10, **options):
    """It is faulty for a minute, and then five times slower for `slow_for` seconds."""
    replicas = [Replica(max(2, round(rate * seconds / 2)), seconds) for _ in range(5)]
    service, bad = Service(replicas, router, **options), replicas[2]
    await service.offer(rate, 10)
    bad.fault, began = fault, len(service.samples)
    attracted = (await service.shares(rate, 60))[2]
    bad.fault, bad.slowdown, bad.peak, ended = None, 5, 0, len(service.samples)
    await service.offer(rate, slow_for)
    bad.slowdown, peak = 1, bad.peak
    await service.offer(rate, 20 - slow_for)
    share = (await service.shares(rate, 10))[2] * 5
    await service.drain()
    samples = service.samples
    return Outage(lost(samples[began:ended]), attracted, peak, share, lost(samples[ended:]))


async def all_down(router, fault, rate=50, **options):
    """The slowest failure in a minute's outage. From 20 s after it, the least share and loss."""
    replicas = [Replica() for _ in range(5)]
    service = Service(replicas, router, **options)
    await service.offer(rate, 10)
    for replica in replicas:
        replica.fault = fault
    during = await service.offer(rate, 60)
    for replica in replicas:
        replica.fault = None
    await service.offer(rate, 20)
    first = len(service.samples)
    least = min(await service.shares(rate, 10)) * 5
    await service.drain()
    return max(sample.latency for sample in during), least, lost(service.samples[first:])


async def herd(router, processes=8, rate=200, **options):
    """The largest part of any half second's requests that one of five replicas got."""
    service = Service([Replica() for _ in range(5)], router, processes, **options)
    largest = max([max(await service.shares(rate, 0.5)) for _ in range(40)])
    await service.drain()
    return largest


class Key(Provider):
    fault, calls = None, 0

    async def __call__(self, request):
        self.calls += 1
        return await (misbehave(self.fault, request) if self.fault else super().__call__(request))


@dataclass
class JobResult:
    lost: int
    seconds: float
    least: float
    refused: float  # the part of the requests sent that got no answer, or a 429


async def job(
    router, fault, prompts=3000, limits=(1500, 500, 100), burst=1.0, down=(0, 60), seed=0, **options
):
    """Keys of so many requests a minute, with `burst` seconds' worth saved up. The first fails."""
    dice.seed(seed)
    random.seed(seed)  # for the pauses between retries
    keys = [
        Key(
            TokenBucket(size := max(2, round(limit * burst / 60)), 60 * size / limit),
            lambda quota: openai(quota, "requests"),
            latency=0.5,
            retry_after=True,
            rng=Random(seed + limit),
        )
        for limit in limits
    ]
    loop, began = asyncio.get_running_loop(), time.monotonic()
    keys[0].fault = None if down[0] else fault
    loop.call_later(down[0], setattr, keys[0], "fault", fault)
    loop.call_later(down[1], setattr, keys[0], "fault", None)
    transport = router(keys, respect_rate_limits=True, max_wait=None, **options)
    client = httpx.AsyncClient(transport=transport, timeout=10)

    async def ask(prompt):
        response = await client.post(f"{SERVICE}/chat", json={"model": "m", "prompt": prompt})
        response.raise_for_status()

    errors = httpx.TransportError, httpx.HTTPStatusError
    batch = Bulkhead("job").map(
        ask, range(prompts), retries=8, retry_on=errors, ordered=False, return_exceptions=True
    )
    async with batch as results:
        outcomes = Counter([result is None async for result in results])
    sent = sum(key.calls for key in keys)
    least = least_time([key.quota for key in keys], prompts, down) + keys[0].latency
    return JobResult(outcomes[False], time.monotonic() - began, least, 1 - outcomes[True] / sent)


def least_time(quotas, prompts, down, step=0.01):
    """Until the last prompt is sent, if every token is spent as soon as its key is up."""
    tokens, now = [quota.limit for quota in quotas], 0.0
    while True:
        for n, quota in enumerate(quotas):
            if n or not down[0] <= now < down[1]:
                prompts, tokens[n] = prompts - tokens[n], 0
            tokens[n] = min(quota.limit, tokens[n] + step * quota.limit / quota.period)
        if prompts <= 0:
            return now
        now += step
