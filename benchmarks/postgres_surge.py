"""A surge on a real PostgreSQL: `Auto` beside a fixed limit of 4 and no limiter.

Each query computes for about 60 ms, so the server shares its processors among all that it is sent.
Callers arrive at random, fail fast, and give up after 2 s. They offer 0.4 of the measured capacity
for 8 s, 2.5 times it for 10 s, and 0.4 again for 5 s, through a pool of 90 connections. An answer
is timely if it comes within 0.25 s. With four bulkheads, each call goes through one at random, as
it would through one of four processes. The fixed limit suits two cores.

It needs every core, so run it on a quiet machine: scripts/ensure-postgres.sh installs the server.
"""

import argparse
import asyncio
import logging
import signal
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from random import Random
from statistics import mean

import asyncpg

from aiobulkhead import Bulkhead, BulkheadFull, Fixed
from examples.postgres import throwaway_postgres

from .report import table

QUERY = "SELECT count(*) FROM generate_series(1, $1) AS n WHERE md5(n::text) LIKE 'a%'"
QUERY_SECONDS, TIMELY, TIMEOUT = 0.06, 0.25, 2.0
CONNECTIONS, FIXED_LIMIT = 90, 4
PHASES = ((0.4, 8), (2.5, 10), (0.4, 5))  # load over capacity, and seconds

RIVAL = f"fixed at {FIXED_LIMIT}"
LIMITERS = {
    RIVAL: lambda: [Bulkhead("fixed", policy=Fixed(), initial_limit=FIXED_LIMIT)],
    "none": lambda: [nullcontext()],
    "`Auto`": lambda: [Bulkhead("auto")],
    "`Auto`, four bulkheads": lambda: [Bulkhead(f"auto {n}") for n in range(4)],
}


@dataclass
class Run:
    timely: int = 0
    in_flight: int = 0
    most_in_flight: int = 0
    latencies: list[float] = field(default_factory=list)  # of every call sent, timeouts too


async def rows_for_one_query(pool: asyncpg.Pool) -> int:
    """How many rows take `QUERY_SECONDS` on this machine."""
    rows, times = 50_000, []
    for _ in range(9):
        began = time.monotonic()
        await pool.fetchval(QUERY, rows)
        times.append(time.monotonic() - began)
    return round(rows * QUERY_SECONDS / min(times))


async def capacity_of(pool: asyncpg.Pool, rows: int, seconds: float) -> float:
    """Queries a second, with the fixed limit's number always in flight."""
    began = time.monotonic()

    async def caller() -> int:
        count = 0
        while time.monotonic() < began + seconds:
            await pool.fetchval(QUERY, rows)
            count += 1
        return count

    counts = await asyncio.gather(*(caller() for _ in range(FIXED_LIMIT)))
    return sum(counts) / (time.monotonic() - began)


def arrivals(rng: Random, capacity: float, scale: float) -> list[float]:
    """Seconds from the start at which callers come."""
    times, start = [], 0.0
    for load, seconds in PHASES:
        at, start = start, start + scale * seconds
        while (at := at + rng.expovariate(load * capacity)) < start:
            times.append(at)
    return times


async def surge(pool: asyncpg.Pool, rows: int, limiters: list, times: list[float]) -> Run:
    run, rng = Run(), Random(0)

    async def query() -> None:
        began = time.monotonic()
        run.in_flight += 1
        run.most_in_flight = max(run.most_in_flight, run.in_flight)
        try:
            async with asyncio.timeout(TIMEOUT):
                await pool.fetchval(QUERY, rows)
            run.timely += time.monotonic() - began <= TIMELY
        finally:
            run.in_flight -= 1
            run.latencies.append(time.monotonic() - began)

    async def caller() -> None:
        try:
            async with rng.choice(limiters):
                await query()
        except (BulkheadFull, TimeoutError):
            pass

    start = time.monotonic()
    async with asyncio.TaskGroup() as callers:
        for at in times:
            await asyncio.sleep(start + at - time.monotonic())
            callers.create_task(caller())
    return run


async def keep_session(connection: asyncpg.Connection) -> None:
    """In place of the pool's reset, which would be a second query for each call."""


async def measure(dsn: str, names: list[str], runs: int, scale: float) -> dict[str, list[Run]]:
    results: dict[str, list[Run]] = {name: [] for name in names}
    size = {"min_size": CONNECTIONS, "max_size": CONNECTIONS}
    async with asyncpg.create_pool(dsn, reset=keep_session, **size) as pool:
        rows = await rows_for_one_query(pool)
        capacity = await capacity_of(pool, rows, 3 * scale)
        print(f"{rows} rows a query, {capacity:.1f} queries a second", flush=True)
        # The limiters take turns on the same arrivals, so that all of them meet the same noise.
        for seed in range(runs):
            times = arrivals(Random(seed), capacity, scale)
            for name in names:
                results[name].append(await surge(pool, rows, LIMITERS[name](), times))
                print(f"run {seed + 1}, {name}: {results[name][-1].timely} timely", flush=True)
    return results


def report(results: dict[str, list[Run]]) -> None:
    rival = sum(run.timely for run in results[RIVAL])
    header = ["limiter", "timely answers in each run", "of the fixed limit's"]
    table(
        "postgres-surge",
        [*header, "mean latency", "most in flight"],
        [
            (
                name,
                ", ".join(str(run.timely) for run in runs),
                f"{sum(run.timely for run in runs) / max(1, rival):.0%}",
                f"{1000 * mean(took for run in runs for took in run.latencies):.0f} ms",
                max(run.most_in_flight for run in runs),
            )
            for name, runs in results.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.postgres_surge", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each limiter, 25 s each")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each phase's length")
    parser.add_argument("--only", default="", help="the fixed limit, and names that hold this")
    parser.add_argument("--log", action="store_true", help="show the bulkheads' INFO log")
    args = parser.parse_args()
    level = logging.INFO if args.log else logging.ERROR
    logging.basicConfig(level=level, format="%(relativeCreated)7.0f ms %(message)s")
    names = [name for name in LIMITERS if name == RIVAL or args.only in name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    with throwaway_postgres() as dsn:
        report(asyncio.run(measure(dsn, names, args.runs, args.scale)))


if __name__ == "__main__":
    main()
