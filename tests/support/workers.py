"""Sequential workers that never talk, as under prefork Celery, against one small server."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from random import Random
from statistics import mean

from .dependency import Throttled

ROOM = 3  # calls that the server serves at once at full speed
TRANSIT = (
    0.02  # the part of a call's time that is spent on the way there, and again on the way back
)
TIMEOUT = 30  # in calls' times


class Server:
    """Serves `ROOM` calls at once, each in about `seconds`. A subclass deals with any more."""

    def __init__(self, seconds: float, seed: int) -> None:
        self.seconds, self.capacity = seconds, ROOM / seconds
        self.running = 0
        self._rng = Random(seed)

    async def call(self) -> None:
        await asyncio.sleep(TRANSIT * self.seconds)
        try:
            await self.serve(self.seconds * self._rng.lognormvariate(-0.045, 0.3))
        finally:
            await asyncio.sleep(TRANSIT * self.seconds)

    async def serve(self, work: float) -> None:
        self.running += 1
        try:
            await self.work(work)
        finally:
            self.running -= 1

    async def work(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Capped(Server):
    """Answers 429 to a call for which it has no room."""

    async def serve(self, work: float) -> None:
        if self.running >= ROOM:
            raise Throttled
        await super().serve(work)


class RateLimited(Server):
    """Answers 429 beyond its capacity in calls a second, with a burst of ten."""

    _full_at = -math.inf

    async def serve(self, work: float) -> None:
        now = time.monotonic()
        if self._full_at - now > 9 / self.capacity:
            raise Throttled
        self._full_at = max(self._full_at, now) + 1 / self.capacity
        await super().serve(work)


class Queueing(Server):
    def __init__(self, seconds: float, seed: int) -> None:
        super().__init__(seconds, seed)
        self._workers = asyncio.Semaphore(ROOM)

    async def work(self, seconds: float) -> None:
        async with self._workers:
            await asyncio.sleep(seconds)


class Thrashing(Server):
    """Gets less done with each call beyond its room: with four times as many, half as much."""

    async def work(self, seconds: float) -> None:
        for _ in range(4):  # in steps, so that a call feels those that come after it
            await asyncio.sleep(seconds / 4 * max(1, self.running / ROOM) ** 1.5)


@dataclass
class Result:
    used: float  # calls served, over the server's capacity
    waste: float  # the part of the calls sent that failed
    latency: float  # of the calls served, over the unloaded
    least_share: float  # the calls of the worst-served worker, over an even share


class Workers:
    """Each has a limiter of its own, and makes one call after another until it is stopped."""

    def __init__(self, server: Server, limiter: Callable[[], AbstractAsyncContextManager]) -> None:
        self.server, self._make = server, limiter
        self._tasks: list[asyncio.Task[None]] = []
        self._served: Counter[int] = Counter()
        self._failed = 0
        self._latencies: list[float] = []

    async def __aenter__(self) -> "Workers":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def start(self, count: int, idle: Callable[[], float] = lambda: 0) -> None:
        """`idle` gives the seconds for which a worker has nothing to do after a call."""
        for _ in range(count):
            self._tasks.append(asyncio.create_task(self._work(len(self._tasks), idle)))

    async def watch(self, seconds: float) -> Result:
        self._served.clear()
        self._failed, self._latencies = 0, []
        await asyncio.sleep(seconds)
        for task in self._tasks:
            if task.done():
                task.result()
        served, workers = self._served.total(), len(self._tasks)
        return Result(
            used=served / (self.server.capacity * seconds),
            waste=self._failed / max(1, self._failed + served),
            latency=mean(self._latencies or [0]) / ((1 + 2 * TRANSIT) * self.server.seconds),
            least_share=min(self._served[n] for n in range(workers)) * workers / max(1, served),
        )

    async def _work(self, worker: int, idle: Callable[[], float]) -> None:
        limiter = self._make()
        while True:
            await asyncio.sleep(idle())
            try:
                async with limiter, asyncio.timeout(TIMEOUT * self.server.seconds):
                    began = time.monotonic()
                    await self.server.call()
            except (Throttled, TimeoutError):
                self._failed += 1
            else:
                self._served[worker] += 1
                self._latencies.append(time.monotonic() - began)
