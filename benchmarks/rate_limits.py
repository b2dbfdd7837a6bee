"""`respect_rate_limits=True`: jobs against simulated providers, and what a request costs."""

import argparse
import asyncio
import logging
import math
import time
from statistics import mean
from unittest import mock

import httpx

from aiobulkhead import Fixed
from aiobulkhead._http.rate_limits.sighting import ResetRule
from tests.support import quota_servers as servers
from tests.support import virtual_time
from tests.support.quota_jobs import JOBS, Job
from tests.support.quota_servers import FAMILIES, FixedWindow, TokenBucket, client_of, generate

from . import report

SEEDS, ITEMS = (1, 2), 1000
ONLY_RETRY_AFTER = {"respect_rate_limits": False, "respect_retry_after": True}
REQUESTS, REPEATS = 2000, 3  # of a measurement of CPU time, of which the best counts


def family_cell(family: str, processes: int, **options: bool) -> str:
    cases = [generate(family, seed, ITEMS) for seed in SEEDS]
    results = [virtual_time.run(case.run(processes, **options)) for case in cases]
    served, delay, waste = (
        mean(getattr(result, name) for result in results) for name in ("served", "delay", "waste")
    )
    return f"{served:.1%}, {delay:.2f}x, {waste:.1%}" if served > 0.9 else f"{served:.1%}"


def families() -> None:
    header = "provider", "one process", "four processes", "one, with only `respect_retry_after`"
    rows = [
        (name, family_cell(name, 1), family_cell(name, 4), family_cell(name, 1, **ONLY_RETRY_AFTER))
        for name in FAMILIES
    ]
    report.table("rate-limits", header, rows)


def job_row(name: str, job: Job) -> list[object]:
    least = virtual_time.run(job.least_time())
    deadline = 3 * least + 60
    on, off = (
        virtual_time.run(job.run(deadline=deadline, respect_rate_limits=flag))
        for flag in (True, False)
    )
    times = [
        f"{seconds:,.0f} s ({seconds / least:.2f}x)" if seconds < math.inf else "over 3x"
        for seconds in (on.seconds, off.seconds)
    ]
    counts = [f"{on.refused} / {off.refused:,}", f"{on.lost} / {off.lost}"]
    return [name, sum(item.timed for item in job.items), f"{least:,.0f} s", *times, *counts]


def providers() -> None:
    header = "provider", "items", "least", "on", "off", "refused, on / off", "lost, on / off"
    report.table("rate-limit-providers", header, [job_row(*each) for each in JOBS.items()])


def without(name: str, value: object = None):
    return mock.patch(f"aiobulkhead._http.rate_limits.{name}", value)


# Each rule, a job that needs it, and how it is switched off.
RULES = [
    ("joining scopes", "one window, 420 routes", without("stated.budget_to_join", lambda *_: None)),
    ("presuming unseen routes", "one window, 420 routes", without("scope.ROUTES_TO_PRESUME", 99)),
    ("presuming new ids", "Reddit", without("scope.IDS_TO_PRESUME", 99)),
    (
        "sharing a pause",
        "Retry-After, one limit for 12 routes",
        without("unstated.throttle_to_join", lambda *_: None),
    ),
    (
        "a long Retry-After is no overload",
        "Retry-After, beside a refused model",
        without("unstated.RATE_LIMIT_PAUSE", math.inf),
    ),
    ("probes", "GitHub, a false 429 for one worker", without("budget.LONG_HOLD", math.inf)),
    ("cached replies", "GitHub, cached replies", without("server_clock.OLDEST_FRESH", math.inf)),
    (
        "judging by the resets",
        "tokens that return after a minute",
        without("budget.rules_that_fit", lambda *_: list(ResetRule)),
    ),
    (
        "looking for room in a window",
        "Kong, a sliding window",
        without("refills.window.SLIDING_PROBES", ()),
    ),
    (
        "trying an unstated period",
        "older Azure, no reset or period",
        without("refills.sliding_log.EXPERIMENTS", (math.inf, math.inf)),
    ),
]


def ablation() -> None:
    def cell(job: Job) -> str:
        result = virtual_time.run(job.run())
        return f"{result.seconds:,.0f} s, {result.refused}"

    rows = []
    for rule, name, switched_off in RULES:
        whole = cell(JOBS[name])
        with switched_off:
            rows.append((rule, name, whole, cell(JOBS[name])))
    report.table("rate-limit-ablation", ("rule", "job", "with it", "without it"), rows)


async def cpu_of_a_request(in_flight: int = 1, waiting_keys: int = 0, **options: bool) -> float:
    """Seconds of CPU for each request of a key whose quota is ample, with the client's own."""
    ample = TokenBucket(10**9, 3600)

    async def handler(request: httpx.Request) -> httpx.Response:
        if request.headers["api-key"] != "healthy":
            spent = FixedWindow(10, 3600, time.monotonic() + 3600, used=10)
            return httpx.Response(429, headers=servers.ietf(spent) | {"Retry-After": "3600"})
        ample.take(100)
        headers = servers.openai(ample)
        await asyncio.sleep(0.1)
        return httpx.Response(200, headers=headers)

    fixed = {"policy": Fixed(), "initial_limit": 1000, "max_total": 1000}
    client, _ = client_of(handler, **fixed, **options)

    def post(key: object) -> "asyncio.Task[httpx.Response]":
        body = {"model": "m", "max_tokens": 100}
        return asyncio.create_task(client.post("/", headers={"api-key": str(key)}, json=body))

    async def work() -> None:
        for _ in range(REQUESTS // in_flight):
            await post("healthy")

    await asyncio.gather(*map(post, range(waiting_keys)))
    waiters = [post(key) for key in range(waiting_keys)]
    await asyncio.sleep(1)
    began = time.process_time()
    await asyncio.gather(*(work() for _ in range(in_flight)))
    took = time.process_time() - began
    assert not any(waiter.done() for waiter in waiters)
    return took / REQUESTS


def cost() -> None:
    loads = {
        "40 in flight, option off": {"in_flight": 40, "respect_rate_limits": False},
        "40 in flight": {"in_flight": 40},
        "400 in flight": {"in_flight": 400},
        "40 in flight, and 1,000 keys waiting": {"in_flight": 40, "waiting_keys": 1000},
    }
    rounds = [
        {name: virtual_time.run(cpu_of_a_request(**load)) for name, load in loads.items()}
        for _ in range(REPEATS)
    ]
    best = {name: min(each[name] for each in rounds) for name in loads}
    rows = [(name, f"{seconds / best['40 in flight']:.2f}x") for name, seconds in best.items()]
    report.table("rate-limit-cost", ("load", "CPU time of a request"), rows)


if __name__ == "__main__":
    parts = {"families": families, "providers": providers, "ablation": ablation, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    logging.getLogger("aiobulkhead").setLevel(logging.ERROR)
    for name, part in parts.items():
        if only in (None, name):
            part()
