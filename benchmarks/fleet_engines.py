"""Do the workers of a distributed engine use one quota, and stay within it, when one is killed?

Four single-threaded workers run `llm(ask)` under `SharedLimit.from_url`, with the default lease.
The HTTP server has a token bucket of exactly the quota's size, and answers 429 when it is empty.
Counting starts once every worker has made a call. One is killed with SIGKILL a second later, and
the run goes on for 20 s. Dask and Celery are left out unless they are installed, as they are in the
environment of `make test-heavy`.
"""

import asyncio
from importlib.util import find_spec

from tests.support.engines import job_with_a_kill
from tests.support.redis_server import redis_server

from .report import table

RUNS = {  # the engine, and the package that it needs
    "ProcessPoolExecutor, fork": ("fork", "concurrent"),
    "ProcessPoolExecutor, spawn": ("spawn", "concurrent"),
    "Dask": ("dask", "distributed"),
    "Celery, prefork": ("celery", "celery"),
}


async def run(engine):
    with redis_server() as redis:
        async with job_with_a_kill(engine, redis.url, lease=5, calls=1500) as figures:
            await asyncio.sleep(20)
            used, refused = figures()
    return f"{used:.1%}", f"{refused:.2%}"


async def main():
    rows = [
        (name, *await run(engine)) for name, (engine, needs) in RUNS.items() if find_spec(needs)
    ]
    table("fleet_engines", ["engine", "quota used", "429s"], rows)


if __name__ == "__main__":
    asyncio.run(main())
