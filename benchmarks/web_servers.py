"""Flask under gunicorn, while the dependency of one route goes from 0.1 s to 2 s and back.

The app is examples/flask_shop. Requests arrive at random: 30 a second to /charge, which calls the
dependency, and 10 to /products, which does not. Customers give up on /products after 1 s, and on
/charge after 4 s. The dependency is healthy for 10 s, slow for 20 s, and healthy for 10 s.
"""

import argparse
import asyncio

from tests.support.flask_shop import flask_shop
from tests.support.redis_server import redis_server

from .report import table

CHARGES_A_SECOND = 30
WARM_UP = 5  # seconds, for every worker to start
PHASES = {"healthy": (10, 0.1), "slow": (20, 2), "afterwards": (10, 0.1)}  # seconds, and a call's
# The example's configuration, and settings that replace its own.
CASES = [
    ("threads", "enforce=False"),
    ("threads", "initial_limit=100, max_wait=None"),
    ("threads", "max_limit=10, max_wait=1"),
    ("threads", "max_limit=10"),
    ("sync", "enforce=False"),
    ("sync", "enforce=False, timeout=0.5"),
    ("sync", "min_limit=0"),
    ("sync", "min_limit=0, timeout=0.5"),
    ("sync", "total=5"),
    ("sync", "total=5, max_wait=1"),
    ("gevent", "enforce=False"),
    ("gevent", "max_limit=20, max_wait=0.5, max_waiting=10"),
    ("shared", "max_limit=10, total=14"),
]
SERVERS = {
    "threads": "16 threads",
    "sync": "8 sync workers",
    "gevent": "gevent, 50 connections",
    "shared": "2 workers of 16 threads",
}


async def run(config: str, settings: str) -> list[str]:
    row = [SERVERS[config], f"`{settings}`"]
    arguments = f"--config={config}.conf.py", f"shop:create_app({settings})"
    with redis_server() as redis:
        async with flask_shop(*arguments, REDIS_URL=redis.url) as shop:
            await shop.traffic(WARM_UP, CHARGES_A_SECOND)
            for seconds, shop.payments.seconds in PHASES.values():
                tallies = await shop.traffic(seconds, CHARGES_A_SECOND)
                row.append(", ".join(f"{tally.served / tally.sent:.0%}" for tally in tallies))
    print(*row, sep=" | ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.web_servers", description=__doc__)
    parser.add_argument("--only", choices=SERVERS, help="run one configuration's cases")
    only = parser.parse_args().only
    rows = [asyncio.run(run(*case)) for case in CASES if only in (None, case[0])]
    table("web-servers", ["server", "settings", *PHASES], rows)


if __name__ == "__main__":
    main()
