"""Less than one call at a time: twelve sequential workers, and a server with room for three.

On virtual time. Each worker has a bulkhead of its own, and makes its next call as soon as the last
has ended. Calls take about 0.2 s, and time out after 6 s. The workers either start together on a
backlog, or meet it after a minute of light traffic. The first 40 s of it are not scored, and the
next 240 s are; a twentieth of each where nothing slows the retries of 429s, which are then very
many. Then one worker meets a dependency that fails for a minute, in each of three ways.
Last, one worker makes 3,000 calls to a dependency that has room for all of them.
"""

import asyncio
import logging
import random
import time
from contextlib import nullcontext, suppress
from dataclasses import astuple
from statistics import mean

from aiobulkhead import Bulkhead
from tests.support import virtual_time
from tests.support.dependency import Throttled
from tests.support.workers import (
    TIMEOUT,
    Capped,
    Queueing,
    RateLimited,
    Result,
    Server,
    Thrashing,
    Workers,
)

from .report import table

SECONDS, WORKERS, SEEDS, OUTAGE = 0.2, 12, range(11, 14), 60


def with_gaps() -> Bulkhead:
    return Bulkhead("dep", max_wait=None, min_limit=0)


LIMITERS = {
    "no limiter": nullcontext,
    "`min_limit=1`": lambda: Bulkhead("dep", max_wait=None),
    "`min_limit=0`": with_gaps,
}
CASES = {
    "429 beyond three at once": (Capped, False),
    "429 beyond a rate": (RateLimited, False),
    "queues, after light traffic": (Queueing, True),
    "thrashes, after light traffic": (Thrashing, True),
    "thrashes from the first call": (Thrashing, False),
}
FAULTS = {
    "refuses connections": (ConnectionRefusedError, SECONDS / 20),
    "answers 429": (Throttled, SECONDS / 20),
    "hangs": (TimeoutError, TIMEOUT * SECONDS),
}
# For the nth call, a factor on its length; and the share of calls that get a 429 whatever the load.
HEALTHY = {
    "is steady": (lambda n: 1, 0),
    "refuses 5% at random": (lambda n: 1, 0.05),
    "becomes four times slower for good": (lambda n: 4 if n > 1000 else 1, 0),
    "gets 50 light and 50 heavy calls in turn": (lambda n: 4 if n // 50 % 2 else 1, 0),
}


async def share(server: type[Server], light_first: bool, limiter, seed: int) -> Result:
    random.seed(seed)
    backlog_at = time.monotonic() + (60 if light_first else 0)

    def idle() -> float:
        return random.expovariate(1 / (10 * SECONDS)) if time.monotonic() < backlog_at else 0

    async with Workers(server(SECONDS, seed), limiter) as workers:
        workers.start(WORKERS, idle)
        scale = 1 / 20 if server in (Capped, RateLimited) and limiter is not with_gaps else 1
        await asyncio.sleep(backlog_at + 40 * scale - time.monotonic())
        return await workers.watch(240 * scale)


def sharing_cell(server: type[Server], light_first: bool, limiter) -> str:
    runs = [astuple(virtual_time.run(share(server, light_first, limiter, seed))) for seed in SEEDS]
    used, waste, latency, least_share = map(mean, zip(*runs, strict=True))
    return f"{used:.0%}, {waste:.0%}, {latency:.1f}x, {least_share:.0%}"


async def outage(error: type[Exception], takes: float, limiter, seed: int) -> tuple[int, float]:
    """The calls sent during the outage, and the seconds from its end to the next call."""
    random.seed(seed)
    guard, probes = limiter(), 0
    down_at = time.monotonic() + 20
    while True:
        with suppress(error):
            async with guard:
                if (down_for := time.monotonic() - down_at) >= OUTAGE:
                    return probes, down_for - OUTAGE
                await asyncio.sleep(SECONDS if down_for < 0 else takes)
                if down_for >= 0:
                    probes += 1
                    raise error


def outage_cell(error: type[Exception], takes: float, limiter) -> str:
    runs = [virtual_time.run(outage(error, takes, limiter, seed)) for seed in SEEDS]
    probes, late = map(mean, zip(*runs, strict=True))
    return f"{probes:,.0f}, {late:.1f} s"


async def gap_share(length, refused: float, limiter, seed: int) -> float:
    """The part of the time that went on gaps."""
    random.seed(seed)
    guard, rng, began, working = limiter(), random.Random(seed), time.monotonic(), 0.0
    for n in range(3000):
        seconds = SECONDS * length(n) * rng.lognormvariate(0, 0.3)
        working += seconds
        with suppress(Throttled):
            async with guard:
                await asyncio.sleep(seconds)
                if rng.random() < refused:
                    raise Throttled
    return abs(1 - working / (time.monotonic() - began))


def healthy_cell(length, refused: float, limiter) -> str:
    runs = [virtual_time.run(gap_share(length, refused, limiter, seed)) for seed in SEEDS]
    return f"{mean(runs):.1%}"


def main() -> None:
    logging.disable(logging.WARNING)
    for name, heading, cell, cases in [
        ("gaps", "the server", sharing_cell, CASES),
        ("gaps-outage", "for a minute, the dependency", outage_cell, FAULTS),
        ("gaps-healthy", "the dependency", healthy_cell, HEALTHY),
    ]:
        rows = [
            (case, *(cell(*settings, limiter) for limiter in LIMITERS.values()))
            for case, settings in cases.items()
        ]
        table(name, [heading, *LIMITERS], rows)


if __name__ == "__main__":
    main()
