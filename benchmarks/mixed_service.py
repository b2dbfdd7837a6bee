"""A FastAPI service with mixed endpoints under uvicorn, with and without the middleware.

Its handlers only sleep, and one first takes a connection from a pool. Two server processes get the
same Poisson arrivals, whatever their replies, at the same time, and so meet the same noise.
A request belongs to the phase in which it was due, and none is left out.
"""

import asyncio
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from random import Random
from typing import NamedTuple

import uvloop

from aiobulkhead._window import quantile
from aiobulkhead.asgi import BulkheadMiddleware
from tests.support.servers import free_port, serving
from tests.support.traffic import arrivals

from .asgi import Client, milliseconds
from .report import table

SECONDS = {"users": 0.005, "reports": 2.0, "orders": 0.2}  # that a handler sleeps
POOL = 5  # connections, so /orders can serve 25 a second
PATIENCE = 5.0
NOISE = 0.25  # seconds; if the p99 of a quick, healthy endpoint is over this, the run is void


class Phase(NamedTuple):
    name: str
    seconds: float
    rates: dict[str, float]  # requests a second


CALM = {"users": 49, "reports": 1.2, "orders": 9.8}
PHASES = (
    Phase("2% slow", 30, CALM),
    Phase("30% slow", 40, CALM | {"users": 32.2, "reports": 18}),
    Phase("2% slow again", 20, CALM),
    Phase("pool overloaded", 60, CALM | {"orders": 60}),
    Phase("afterwards", 20, CALM),
)

# By phase and endpoint, each request's latency, or None if it got no 200 in time.
Replies = dict[tuple[str, str], list[float | None]]


def serve(port: int, protected: bool) -> None:
    import uvicorn
    from fastapi import FastAPI

    app, pool = FastAPI(), asyncio.Semaphore(POOL)
    if protected:
        app.add_middleware(BulkheadMiddleware, exempt=["/health"], max_wait=0.05)

    @app.get("/users/{number}")
    async def user(number: int):
        await asyncio.sleep(SECONDS["users"])

    @app.get("/reports/{number}")
    async def report(number: int):
        await asyncio.sleep(SECONDS["reports"])

    @app.get("/orders/{number}")
    async def order(number: int):
        async with pool:
            await asyncio.sleep(SECONDS["orders"])

    uvicorn.run(app, port=port, log_level="error")


async def offer(port: int) -> Replies:
    rng, client, replies = Random(1), Client(port, "", keep_alive=True), defaultdict(list)

    async def request(phase: str, endpoint: str, due: float) -> None:
        status = None
        with suppress(OSError, asyncio.IncompleteReadError):  # a timeout is an OSError
            async with asyncio.timeout(PATIENCE):
                status = await client.get(f"{endpoint}/{rng.randrange(10**6)}")
        replies[phase, endpoint].append(time.monotonic() - due if status == 200 else None)

    start, schedule = time.monotonic(), []
    for name, seconds, rates in PHASES:
        for endpoint, rate in rates.items():
            schedule += [(start + at, name, endpoint) for at in arrivals(rng, seconds, rate)]
        start += seconds
    async with asyncio.TaskGroup() as tasks:
        for due, phase, endpoint in sorted(schedule):
            await asyncio.sleep(due - time.monotonic())
            tasks.create_task(request(phase, endpoint, due))
    return replies


def served(replies: list[float | None]) -> list[float]:
    return sorted(latency for latency in replies if latency is not None)


def cells(run: Replies, phase: Phase, endpoint: str) -> tuple[str, str]:
    capacity = POOL / SECONDS[endpoint] * phase.seconds if endpoint == "orders" else sys.maxsize
    latencies = served(replies := run[phase.name, endpoint])
    share = len(latencies) / min(len(replies), capacity)
    return f"{share:.1%}", f"{milliseconds(latencies, 0.5)}, {milliseconds(latencies, 0.99)}"


async def main() -> None:
    with ExitStack() as servers:

        def start(protected: bool) -> int:
            port = free_port()
            code = f"from benchmarks.mixed_service import serve; serve({port}, {protected})"
            servers.enter_context(serving([sys.executable, "-c", code], port))
            return port

        plain, protected = await asyncio.gather(offer(start(False)), offer(start(True)))
    rows = [
        (phase.name, f"/{name}", *cells(plain, phase, name), *cells(protected, phase, name))
        for phase in PHASES
        for name in SECONDS
    ]
    header = "phase", "endpoint", "served, no limiter", "p50, p99", "served, middleware", "p50, p99"
    table("mixed_service", header, rows)
    if any(quantile(served(plain[phase.name, "users"]), 0.99) > NOISE for phase in PHASES):
        sys.exit("the machine was too busy: even with no limiter, /users was slow")


if __name__ == "__main__":
    uvloop.run(main())
