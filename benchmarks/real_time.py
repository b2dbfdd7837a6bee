"""Every limiter in real time, over HTTP on loopback, with three real bottlenecks.

The server has a process of its own. Its pool has 10 workers that take 50 ms a request, and its
CPU-bound handler computes for 10 ms on the event loop. In the third case the server answers after
20 ms, and it is the client that computes for 5 ms on each reply, so that its own loop is the queue.

Unloaded latency is measured with one caller, and capacity with 20. Then callers arrive at random
at twice the capacity, fail fast, and give up after 2 s. The cold start counts. Latency is the time
for which an admitted call held its slot. Lag is how late the client's loop started a call.
"""

import asyncio
import logging
import math
import random
import sys
import time
from dataclasses import dataclass, field
from statistics import mean

import aiohttp
from aiohttp import web
from tqdm import tqdm

from aiobulkhead import BulkheadFull
from tests.support.limiters import LIMITERS, Limiter
from tests.support.servers import free_port, serving

from .plots import plot
from .report import output, table

SECONDS, OVERLOAD, PATIENCE, STEP = 20, 2, 2.0, 0.5
CASES = {"pool": "worker pool", "cpu": "CPU-bound handlers", "idle": "client's own loop"}


def compute(seconds: float) -> None:
    done = time.thread_time() + seconds
    while time.thread_time() < done:
        pass


async def serve(port: int) -> None:
    workers = asyncio.Semaphore(10)

    async def handle(request: web.BaseRequest) -> web.Response:
        if request.path == "/pool":
            async with workers:
                await asyncio.sleep(0.05)
        elif request.path == "/cpu":
            compute(0.01)
        else:
            await asyncio.sleep(0.02)
        return web.Response(text="ok")

    server = web.Server(handle)
    await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, backlog=4096)
    await asyncio.Future()


@dataclass
class Client:
    session: aiohttp.ClientSession
    path: str
    latencies: list[float] = field(default_factory=list)
    lags: list[float] = field(default_factory=list)
    served: int = 0

    async def get(self) -> None:
        async with asyncio.timeout(PATIENCE), self.session.get(f"/{self.path}") as response:
            await response.read()
        if self.path == "idle":
            compute(0.005)

    async def rate_with(self, callers: int, seconds: float) -> float:
        began, calls = time.monotonic(), 0

        async def repeat() -> None:
            nonlocal calls
            while time.monotonic() < began + seconds:
                await self.get()
                calls += 1

        await asyncio.gather(*(repeat() for _ in range(callers)))
        return calls / (time.monotonic() - began)

    async def call(self, limiter: Limiter, due: float) -> None:
        began = time.monotonic()
        self.lags.append(began - due)
        try:
            async with limiter.acquire():
                await self.get()
            self.served += 1
        except BulkheadFull:
            return
        except (TimeoutError, aiohttp.ClientError):
            pass
        self.latencies.append(time.monotonic() - began)

    async def offer(self, limiter: Limiter, rate: float) -> list[tuple]:
        rng, timeline, calls = random.Random(0), [], set()
        start = due = noted = time.monotonic()
        served = timed = 0
        while (now := time.monotonic()) < start + SECONDS:
            while due <= now:
                calls.add(task := asyncio.create_task(self.call(limiter, due)))
                task.add_done_callback(calls.discard)
                due += rng.expovariate(rate)
            if now - noted >= STEP:
                latency = mean(self.latencies[timed:] or [math.nan])
                goodput = (self.served - served) / (now - noted)
                timeline.append((now - start, limiter.limit, goodput, latency))
                noted, served, timed = now, self.served, len(self.latencies)
            await asyncio.sleep(due - now)
        self.seconds = now - start
        for task in calls:
            task.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        return timeline


async def play(port: int, path: str, name: str) -> tuple[str, list[tuple]]:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        client = Client(session, path)
        await client.get()
        unloaded, capacity = 1 / await client.rate_with(1, 0.5), await client.rate_with(20, 1.5)
        timeline = await client.offer(LIMITERS[name](0, unloaded, 20), OVERLOAD * capacity)
    goodput = client.served / client.seconds / capacity
    text = f"{goodput:.0%}, {mean(client.latencies) / unloaded:.1f}x"
    return text + (f", lag {mean(client.lags) * 1000:.0f} ms" if path == "idle" else ""), timeline


def main(names: list[str]) -> None:
    logging.disable(logging.WARNING)
    cells, timelines = {name: [] for name in names}, {path: {} for path in CASES}
    for path, name in tqdm([(path, name) for path in CASES for name in names]):
        port = free_port()
        code = f"from benchmarks.real_time import *; asyncio.run(serve({port}))"
        with serving([sys.executable, "-c", code], port):
            text, timelines[path][name] = asyncio.run(play(port, path, name))
        cells[name].append(text)
    table("real_time", ["limiter", *CASES.values()], [[name, *cells[name]] for name in names])
    for path, title in CASES.items():
        plot(f"real time: {title}", timelines[path], output(f"real-time-{path}.png"))


if __name__ == "__main__":
    main(sys.argv[1:] or list(LIMITERS))
