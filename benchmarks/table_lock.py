"""What a lock on one table costs the queries on another, through SQLAlchemy on a real PostgreSQL.

Queries of 20 ms arrive at random: 50 a second on `products`, and 20 on `orders`. After 4 s,
`orders` is locked for 6 s. The figure is the share of the queries on `products`, during the lock,
that are answered within 0.25 s. Each bulkhead has `max_wait=1`, and the pool has a connection for
every slot.
"""

import argparse
import asyncio
import logging
import signal
import time
from contextlib import nullcontext
from random import Random

import asyncpg
from sqlalchemy import exc, text
from sqlalchemy.ext.asyncio import create_async_engine

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup
from examples.postgres import throwaway_postgres

from .report import table

RATES = {"products": 50, "orders": 20}  # queries a second
BEFORE, LOCKED, TIMELY, MAX_WAIT = 4, 6, 0.25, 1  # seconds
# Connections, and the statement timeout. One of 10 s outlasts the lock.
CASES = {
    "pool of 50": (50, "10s"),
    "pool of 20": (20, "10s"),
    "pool of 50, timeout of 1 s": (50, "1s"),
}


def unlimited(connections):
    return lambda statement: nullcontext()


def one_bulkhead(connections):
    database = Bulkhead("database", max_limit=connections, max_wait=MAX_WAIT)
    return lambda statement: database.acquire()


def with_kinds(connections):
    database = Bulkhead("database", max_limit=connections, max_wait=MAX_WAIT)
    return lambda statement: database.acquire(kind=str(statement))


def one_for_each_table(connections):
    group = BulkheadGroup(max_limit=connections // len(RATES), max_wait=MAX_WAIT)
    return lambda statement: group.bulkhead(str(statement)).acquire()


LIMITERS = {
    "none": unlimited,
    "one bulkhead": one_bulkhead,
    "one bulkhead, kind from the statement": with_kinds,
    "a bulkhead for each table, with half the pool": one_for_each_table,
}


async def run(dsn, limiter, connections, timeout, seed):
    engine = create_async_engine(
        dsn.replace("postgresql:", "postgresql+asyncpg:"),
        pool_size=connections,
        max_overflow=0,
        connect_args={"server_settings": {"statement_timeout": timeout}},
    )
    slot_for, rng, timely = limiter(connections), Random(seed), []

    async def query(name, at):
        await asyncio.sleep(at)
        statement, began = text(f"SELECT pg_sleep(0.02) FROM {name}"), time.monotonic()
        try:
            async with slot_for(statement), engine.begin() as connection:
                await connection.execute(statement)
            in_time = time.monotonic() - began <= TIMELY
        except (BulkheadFull, exc.DBAPIError):
            in_time = False
        if name == "products" and at > BEFORE:
            timely.append(in_time)

    async def lock():
        await asyncio.sleep(BEFORE)
        await execute(dsn, f"BEGIN; LOCK TABLE orders; SELECT pg_sleep({LOCKED}); COMMIT")

    seconds = BEFORE + LOCKED
    arrivals = [name for name, rate in RATES.items() for _ in range(rate * seconds)]
    await asyncio.gather(lock(), *(query(name, rng.uniform(0, seconds)) for name in arrivals))
    await engine.dispose()
    return sum(timely) / len(timely)


async def execute(dsn, sql):
    connection = await asyncpg.connect(dsn)
    await connection.execute(sql)
    await connection.close()


async def measure(dsn, runs):
    for name in RATES:
        await execute(dsn, f"CREATE TABLE {name} AS SELECT 1 AS id")
    rows = []
    for name, limiter in LIMITERS.items():
        rows.append(row := [name])
        for case in CASES.values():
            shares = [await run(dsn, limiter, *case, seed) for seed in range(runs)]
            row.append(", ".join(f"{share:.0%}" for share in shares))
        print(*row, sep=" | ", flush=True)
    table("table-lock", ["limiter", *CASES], rows)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.table_lock", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each cell, 10 s each")
    runs = parser.parse_args().runs
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    with throwaway_postgres() as dsn:
        asyncio.run(measure(dsn, runs))


if __name__ == "__main__":
    main()
