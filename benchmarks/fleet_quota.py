"""Does a fleet use all of a token quota, and stay within it, through faults?

Eight real processes, half of them async and half blocking, share one quota. The HTTP server has a
token bucket of exactly that size, takes each request's tokens as it arrives, and answers 429 if
they are not there. A caller states a cost, and then charges the true one.

Each run lasts 30 s from when every process has made a call. After 8 s one process is killed with
SIGKILL. After 16 s Redis is killed, and it is started empty 2 s later. "Used" is the tokens that
the server accepted, over those in its bucket at the start and all that have come since. The 429s
are counted from the first request.
"""

import asyncio

from aiobulkhead import Quota
from tests.support.quota_fleet import Load, quota_fleet
from tests.support.redis_server import redis_server

from .report import table

SMALL, LARGE = Load((50, 350)), Load((1000, 10_000))
LIGHT = Load((50, 350), callers=1, pause=0.2)
EACH_SECOND = Quota(20_000, per=1, unit="tokens")
RUNS = {
    "all busy": (EACH_SECOND, [SMALL] * 8),
    "all busy, 10 s of burst": (Quota(200_000, per=10, unit="tokens"), [SMALL] * 8),
    "all busy, 0.1 s of burst": (Quota(20_000, per=1, unit="tokens", burst=2000), [SMALL] * 8),
    "two busy, six light": (EACH_SECOND, [SMALL._replace(callers=8)] * 2 + [LIGHT] * 6),
    "costs up to half the burst": (EACH_SECOND, [LARGE] * 8),
    "estimates a quarter too high": (EACH_SECOND, [SMALL._replace(overestimate=1.25)] * 8),
    "estimates a fifth too low": (EACH_SECOND, [SMALL._replace(overestimate=0.8)] * 8),
}


async def run(name):
    quota, loads = RUNS[name]
    loads = [load._replace(blocking=index % 2 == 1) for index, load in enumerate(loads)]
    with redis_server() as redis:
        async with quota_fleet(redis.url, quota, loads) as (provider, workers):
            first = provider.read()
            await asyncio.sleep(8)
            steady, _ = provider.since(first)
            workers[0].kill()
            await asyncio.sleep(8)
            redis.stop()
            await asyncio.sleep(2)
            await asyncio.to_thread(redis.start)
            await asyncio.sleep(12)
            (used, _), last = provider.since(first), provider.read()
    shares = f"{steady:.1%}", f"{used:.1%}", f"{last.refused / last.requests:.2%}"
    return name, str(quota), last.requests, *shares


async def main():
    header = ["processes", "quota", "requests", "used before the faults", "used in all", "429s"]
    table("fleet_quota", header, [await run(name) for name in RUNS])


if __name__ == "__main__":
    asyncio.run(main())
