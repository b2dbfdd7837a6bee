"""Send a case's requests through `BulkheadTransport` to a simulated server, on virtual time."""

import asyncio
import heapq
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import httpx

from aiobulkhead import BulkheadFull, BulkheadTransport, Policy

from . import virtual_time
from .dependency import Dependency
from .limiters import UNLIMITED
from .scenarios import Scenario, Stage
from .traffic import Case, Request

FIRST_CHUNK = 0.02  # of a stream's own time
EVENTS = {"content-type": "text/event-stream"}


@dataclass(frozen=True)
class Result:
    """Work done is set against that of a client who sends a request only to a free worker."""

    case: Case
    routes: dict[str, float]  # the work done on each route, over that client's
    delay: float  # the worst route's latency over its unloaded latency; a job's time over the least
    waste: float  # the share of the requests sent that timed out

    @property
    def served(self) -> float:
        return min(1, *self.routes.values())

    @property
    def met(self) -> bool:
        case = self.case
        for_crowded, for_others = 0.998 if case.job else 0.9, 0.98 if case.workers else 0.995
        return (
            all(
                share >= (for_crowded if route in case.workers else for_others)
                for route, share in self.routes.items()
            )
            and self.delay <= (1.25 if case.job else 1.5)
            and self.waste <= 0.05
        )


def play(case: Case, policy: Policy | None = None, seed: int = 1, **options) -> Result:
    """`policy` is by default `Auto()`. `options` are the transport's."""
    logging.disable(logging.WARNING)
    try:
        requests = sorted(case.requests(Random(seed)))
        replay = Replay(case, requests, policy=policy, **options)
        return virtual_time.run(replay.run(), 100 + 13.7 * seed)
    finally:
        logging.disable(logging.NOTSET)


class Replay:
    def __init__(self, case: Case, requests: list[Request], **options) -> None:
        self.case, self.requests = case, requests
        self.options = {"max_wait": None if case.job else 0, "max_total": UNLIMITED} | options
        if not case.kinds:
            self.options["kind"] = lambda request: None
        self.done, self.taken, self.unloaded = Counter(), Counter(), Counter()  # seconds, by route
        self.sent = self.timed_out = 0

    async def run(self) -> Result:
        routes = {request.route for request in self.requests}
        self.pools = {route: self.pool(route) for route in routes}
        self.transport = BulkheadTransport(httpx.MockTransport(self.answer), **self.options)
        start = time.monotonic()
        async with self.transport, asyncio.TaskGroup() as tasks:
            for request in self.requests:
                if request.at:
                    await asyncio.sleep(start + request.at - time.monotonic())
                tasks.create_task(self.send(request))
        return self.result(time.monotonic() - start)

    def pool(self, route: str) -> Dependency:
        stage = Stage(0, self.case.workers.get(route, UNLIMITED), 0, 0)
        return Dependency(
            Scenario(route, (stage,), 0, thrash=self.case.thrash, headers_at=FIRST_CHUNK)
        )

    async def send(self, request: Request) -> None:
        outgoing = httpx.Request(
            "POST" if request.body else "GET",
            f"http://host.test{request.path}",
            content=b" " * request.body or None,
            extensions={"simulated": request},
        )
        with suppress(BulkheadFull, httpx.ReadTimeout):
            await (await self.transport.handle_async_request(outgoing)).aread()

    async def answer(self, outgoing: httpx.Request) -> httpx.Response:
        request = outgoing.extensions["simulated"]
        if request.streamed:
            return httpx.Response(200, headers=EVENTS, content=self.stream(request))
        await self.work(request, lambda: None)
        return httpx.Response(200)

    async def stream(self, request: Request) -> AsyncIterator[bytes]:
        begun = asyncio.Event()
        work = asyncio.create_task(self.work(request, begun.set))
        work.add_done_callback(lambda _: begun.set())
        await begun.wait()
        if not work.done():
            yield b"data: 1\n\n"
        await work

    async def work(self, request: Request, on_first_chunk) -> None:
        began = time.monotonic()
        self.sent += 1
        try:
            async with asyncio.timeout(self.case.timeout):
                await self.pools[request.route].call(request.seconds, on_first_chunk)
            self.done[request.route] += request.seconds
        except TimeoutError:
            self.timed_out += 1
            raise httpx.ReadTimeout("the server took too long") from None
        finally:
            self.taken[request.route] += time.monotonic() - began
            self.unloaded[request.route] += request.seconds

    def result(self, seconds: float) -> Result:
        routes, least = {}, 0.0
        for route in sorted(self.pools):
            own = [request for request in self.requests if request.route == route]
            work, end = _with_no_queue(own, self.case.workers.get(route, len(own)), self.case.job)
            routes[route], least = self.done[route] / work, max(least, end)
        slowest = max((self.taken[route] / self.unloaded[route] for route in self.taken), default=1)
        delay = seconds / least if self.case.job else slowest
        return Result(self.case, routes, delay, self.timed_out / max(1, self.sent))


def _with_no_queue(requests: Iterable[Request], workers: int, wait: bool) -> tuple[float, float]:
    """The work done, and when it ends, if only a free worker is ever sent a request."""
    free_at, work = [0.0] * workers, 0.0
    for request in requests:
        if wait or free_at[0] <= request.at:
            heapq.heapreplace(free_at, max(free_at[0], request.at) + request.seconds)
            work += request.seconds
    return work, max(free_at)
