"""Jobs and services against generated providers, with `respect_rate_limits=True`."""

import asyncio
import time
from random import Random

import httpx
import pytest

from aiobulkhead import Fixed
from tests.support import quota_servers as servers
from tests.support.quota_servers import (
    FAMILIES,
    FixedWindow,
    Provider,
    TokenBucket,
    client_of,
    generate,
    run_job,
)
from tests.support.virtual_time import on_virtual_time

SEED = 3


@pytest.mark.parametrize("family", FAMILIES)
@on_virtual_time
async def test_job_takes_what_the_quota_allows_and_is_seldom_refused(family):
    result = await generate(family, SEED, items=150 if family == "silent" else 300).run()
    served, delay, waste = (0.98, 1.3, 0.15) if family == "silent" else (1, 1.1, 0.01)
    assert result.served >= served
    assert result.delay <= delay
    assert result.waste <= waste


@pytest.mark.parametrize("family", ["openai", "openai requests", "ietf", "shopify"])
@on_virtual_time
async def test_processes_on_one_key_converge(family):
    result = await generate(family, SEED, items=500).run(processes=4)
    assert result.served == 1
    assert result.delay <= 1.15
    assert result.waste <= 0.05


@on_virtual_time
async def test_processes_do_not_dawdle_over_a_long_window():
    result = await run_job(Provider(FixedWindow(200, 60), servers.ietf), 590, processes=3)
    assert result.served == 1
    assert result.delay <= 1.1


@on_virtual_time
async def test_calls_that_outlast_the_buckets_period_are_not_taken_for_cheap():
    provider = Provider(TokenBucket(20_000, 5), servers.openai, lambda n: n, latency=10)
    result = await run_job(provider, 400, prompt=1000, policy=Fixed(), initial_limit=100)
    assert result.waste <= 0.01
    assert result.delay <= 1.25


@pytest.mark.parametrize("headers", [servers.ietf, servers.discord])
@on_virtual_time
async def test_window_that_is_stated_only_when_it_is_empty_is_used_in_full(headers):
    provider = Provider(FixedWindow(100, 60), lambda q: {} if q.remaining else headers(q))
    result = await run_job(provider, 350)
    assert result.served == 1
    assert result.delay <= 1.1
    assert result.waste <= 0.05


@on_virtual_time
async def test_first_guess_at_a_silent_sites_rate_is_soon_corrected():
    result = await run_job(Provider(TokenBucket(3, 1), servers.silent), 300)
    assert result.delay <= 1.1
    assert result.waste <= 0.15


@on_virtual_time
async def test_job_recovers_when_refusals_count_against_the_quota():
    class Punishing(TokenBucket):
        def wait(self, cost):
            if super().wait(cost):
                self.take(cost)
                return super().wait(cost)
            return 0

    provider = Provider(
        Punishing(60, 20), lambda q: servers.openai(q, "requests"), retry_after=True
    )
    result = await run_job(provider, 300)
    assert (result.served, result.waste) == (1, 0)


@on_virtual_time
async def test_azure_gets_no_more_bursts_once_it_has_refused_one_within_its_limit():
    class EnforcedOverTenSeconds(TokenBucket):
        short = TokenBucket(50, 10)

        def wait(self, cost):
            return self.short.wait(cost)

        def take(self, cost):
            super().take(cost)
            self.short.take(cost)

    provider = Provider(EnforcedOverTenSeconds(300, 60), servers.azure, retry_after=True)
    result = await run_job(provider, 300)
    assert result.served == 1
    assert result.waste < 0.02


@pytest.mark.parametrize(
    "provider",
    [
        Provider(TokenBucket(10**6, 60), servers.openai, lambda n: 900, latency=3),
        Provider(TokenBucket(60_000, 60), servers.anthropic, output=50, latency=3),
        Provider(FixedWindow(400, 10), servers.ietf),
        Provider(TokenBucket(10**6, 1), servers.silent),
    ],
    ids=["openai", "anthropic", "ietf", "silent"],
)
@on_virtual_time
async def test_service_within_its_quota_is_never_refused(provider):
    client, _ = client_of(provider, max_wait=0, min_limit=100)
    rng, calls, body = (
        Random(SEED),
        [],
        {"model": "m", "max_tokens": 32_000 * provider.output or 900},
    )
    for rate in [1] * 30 + [1000] * 50 + [8] * 100:  # quiet, a burst, busy
        await asyncio.sleep(rng.expovariate(rate))
        calls.append(asyncio.create_task(client.post("/", json=body)))
    assert all(response.is_success for response in await asyncio.gather(*calls))


@pytest.mark.parametrize(
    "refuses",
    [lambda rng, elapsed: rng.random() < 0.1, lambda rng, elapsed: 2 < elapsed < 12],
    ids=["stray 503s", "an outage"],
)
@on_virtual_time
async def test_refusals_that_no_rate_explains_do_not_start_pacing(refuses):
    rng, began = Random(SEED), time.monotonic()

    async def handler(request):
        await asyncio.sleep(0.05)
        return httpx.Response(503 if refuses(rng, time.monotonic() - began) else 200)

    client, _ = client_of(handler)
    for _ in range(100):
        await client.get("/")
    later = time.monotonic()
    for _ in range(100):
        await client.get("/")
    assert time.monotonic() - later < 1.05 * 100 * 0.05


@on_virtual_time
async def test_pacing_ends_when_the_site_allows_more():
    provider = Provider(TokenBucket(1, 1), servers.silent)
    client, _ = client_of(provider)
    for n in range(220):
        if n == 40:
            assert provider.refused < 20
            provider.quota = TokenBucket(10**6, 1)
        await client.get("/")
    began = time.monotonic()
    await asyncio.gather(*(client.get("/") for _ in range(10)))
    assert time.monotonic() - began < 1.5
