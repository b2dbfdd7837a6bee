"""Which requests a quota or a pause holds, for how long, and what the policy hears of it."""

import asyncio
import time
from collections import defaultdict
from email.utils import formatdate
from itertools import pairwise

import httpx
import pytest

from aiobulkhead import BulkheadFull, Fixed, Reason
from aiobulkhead._bulkhead import runtime_of
from aiobulkhead._http.rate_limits import account, follow
from aiobulkhead._http.rate_limits.budget import FIRST_PROBE, LONGEST_PROBE
from aiobulkhead._policies.pacing import Pacer
from tests.support import quota_servers as servers
from tests.support.quota_servers import FixedWindow, Provider, TokenBucket, client_of
from tests.support.virtual_time import on_virtual_time

HOST = "api.test"


async def seconds(*requests):
    began = time.monotonic()
    assert all(response.is_success for response in await asyncio.gather(*requests))
    return time.monotonic() - began


async def is_held(client, url, **options):
    try:
        await asyncio.wait_for(client.post(url, **options), 3)
    except TimeoutError:
        return True
    return False


def quota_for_each(scope, headers, limit=3, period=600, **options):
    providers = defaultdict(lambda: Provider(FixedWindow(limit, period), headers, **options))
    return lambda request: providers[scope(request)](request)


def by_path(request):
    return request.url.path


class Timed:
    """A handler that notes when each request came."""

    def __init__(self, handler):
        self.handler, self.times = handler, []

    async def __call__(self, request):
        self.times.append(time.monotonic())
        return await self.handler(request)


# Scope


@pytest.mark.parametrize(
    ("headers", "spent", "other"),
    [
        (servers.x, {"url": "/2/tweets"}, {"url": "/2/users/me"}),
        (servers.discord, {"url": "/channels/1/messages"}, {"url": "/channels/2/messages"}),
        (servers.silent, {"url": "/api/users.list"}, {"url": "/api/chat.postMessage"}),
        (servers.silent, {"url": "/hooks/1"}, {"url": "/hooks/2"}),
        (servers.silent, {"json": {"model": "a"}}, {"json": {"model": "b"}}),
        (servers.silent, {"headers": {"api-key": "a"}}, {"headers": {"api-key": "b"}}),
        (servers.silent, {"url": "/openai/deployments/a/c"}, {"url": "/openai/deployments/b/c"}),
    ],
)
@on_virtual_time
async def test_waiters_of_a_spent_scope_do_not_hold_up_another(headers, spent, other):
    def scope(request):
        return request.url.path, request.content, request.headers.get("api-key")

    client, _ = client_of(quota_for_each(scope, headers, retry_after=True))
    spent, other = {"url": "/"} | spent, {"url": "/"} | other
    await asyncio.gather(*(client.post(**spent) for _ in range(5)))
    waiters = [asyncio.create_task(client.post(**spent)) for _ in range(5)]
    await asyncio.sleep(1)
    assert await seconds(*(client.post(**other) for _ in range(3))) < 1
    assert not any(waiter.done() for waiter in waiters)


@on_virtual_time
async def test_new_id_is_held_only_once_two_ids_have_shown_one_counter():
    for ids, held in ((1, 1, 1), False), ((1, 2, 2), True):
        client, _ = client_of(Provider(FixedWindow(3, 600), servers.ietf))
        for n in ids:
            await client.post(f"/items/{n}")
        assert await is_held(client, "/items/9") == held


@on_virtual_time
async def test_ids_that_ran_out_together_are_parted_when_they_show_separate_counters():
    quotas = defaultdict(lambda: servers.AlignedWindow(5, 10))
    for path in ("/channels/1", "/channels/2"):
        quotas[path].take(5)
    client, _ = client_of(lambda r: Provider(quotas[r.url.path], servers.discord)(r))
    await asyncio.gather(client.post("/channels/1"), client.post("/channels/2"))
    await asyncio.sleep(10.5)
    for n in (1, 2, 1, 2, 1, 1, 1):
        await client.post(f"/channels/{n}")
    assert await is_held(client, "/channels/1")
    assert await seconds(client.post("/channels/2"), client.post("/channels/3")) < 1


@on_virtual_time
async def test_counter_of_one_channel_covers_all_its_messages_and_no_other_channels():
    client, _ = client_of(quota_for_each(lambda r: r.url.path.split("/")[2], servers.discord))
    for n in range(3):
        await client.post(f"/channels/1/messages/{n}")
    assert await is_held(client, "/channels/1/messages/9")
    assert not await is_held(client, "/channels/2/messages/9")


@on_virtual_time
async def test_quota_of_many_routes_lets_one_unseen_route_look_and_then_holds_the_rest():
    provider = Provider(FixedWindow(5, 60), servers.x)
    client, _ = client_of(provider)
    for route in ("one", "two", "three", "four", "five"):
        await client.post(f"/{route}")
    assert (await client.post("/six")).status_code == 429
    assert await is_held(client, "/seven")


@on_virtual_time
async def test_retry_after_reaches_new_ids_once_two_have_been_refused():
    client, _ = client_of(Provider(FixedWindow(1, 60), servers.silent, retry_after=True))
    assert [await is_held(client, f"/items/{n}") for n in range(4)] == [False, False, False, True]


@on_virtual_time
async def test_ids_with_a_quota_of_their_own_are_remembered_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(account, "MOST_IDS", 3)
    client, _ = client_of(quota_for_each(by_path, servers.discord, limit=1))
    for n in range(6):
        await client.post(f"/channels/{n}")
    assert [await is_held(client, f"/channels/{n}") for n in (5, 0)] == [True, False]


@on_virtual_time
async def test_claim_that_is_never_admitted_spends_nothing_and_evicts_nobody():
    client, group = client_of(Provider(FixedWindow(2, 600), servers.ietf))
    await client.post("/")
    limiter = runtime_of(group.bulkhead(HOST)).limiter
    for n in range(2000):
        follow(limiter, "POST", "/", {"api-key": str(n)} if n % 2 else {}, b"")
    assert [await is_held(client, "/") for _ in range(2)] == [False, True]


# What the caller and the policy are told


@on_virtual_time
async def test_retry_after_that_no_quota_explains_refuses_as_a_pause_with_its_wait():
    client, _ = client_of(lambda r: httpx.Response(429, headers={"Retry-After": "40"}), max_wait=0)
    await client.get("/")
    with pytest.raises(BulkheadFull) as refusal:
        await client.get("/")
    assert (refusal.value.reason, refusal.value.retry_after) == (Reason.PAUSED, pytest.approx(40))


@on_virtual_time
async def test_service_keeps_all_of_a_healthy_model_beside_one_that_is_always_refused():
    async def handler(request):
        if b"big" in request.content:
            return httpx.Response(429, headers={"Retry-After": "1"})
        await asyncio.sleep(1)
        return httpx.Response(200)

    client, _ = client_of(handler, max_wait=0)
    calls = defaultdict(list)
    for _ in range(600):
        for model in ("small", "big"):
            calls[model].append(asyncio.create_task(client.post("/", json={"model": model})))
        await asyncio.sleep(0.025)
    await asyncio.gather(*calls["big"], return_exceptions=True)
    await seconds(*calls["small"])


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "1"}], ids=["bare", "Retry-After"])
@pytest.mark.parametrize("routes", [["/items/{}"], ["/one", "/two", "/three"]], ids=len)
@on_virtual_time
async def test_cap_on_concurrency_still_lowers_the_limit(headers, routes):
    busy = 0

    async def handler(request):
        nonlocal busy
        if busy >= 10:
            await asyncio.sleep(0.01)
            return httpx.Response(429, headers=headers)
        busy += 1
        await asyncio.sleep(0.2)
        busy -= 1
        return httpx.Response(200)

    client, group = client_of(handler)
    urls = [routes[n % len(routes)].format(n) for n in range(500)]
    responses = await asyncio.gather(*map(client.get, urls))
    assert group.bulkhead(HOST).limit < 30
    assert sum(response.is_success for response in responses) > 330


def test_success_that_was_in_flight_when_a_pause_began_does_not_set_a_slow_pace():
    pacer = Pacer()
    pacer.refused(sent=0.0, asked=30, now=0.01)
    pacer.accepted(sent=0.0, now=0.1)
    pacer.refused(sent=0.0, asked=30, now=0.2)
    pacer.accepted(sent=30.2, now=30.3)
    assert pacer.gap == 0


# Doubt


@on_virtual_time
async def test_long_hold_is_tested_by_single_requests_at_growing_intervals():
    handler = Timed(Provider(FixedWindow(1, 5000), servers.github, refusal=403))
    client, _ = client_of(handler)
    await client.get("/")
    waiters = [asyncio.create_task(client.get("/")) for _ in range(20)]
    await asyncio.sleep(3000)
    gaps = [round(later - earlier) for earlier, later in pairwise(handler.times)]
    assert gaps == [FIRST_PROBE, 60, 120, 240, 480, LONGEST_PROBE, LONGEST_PROBE]
    assert sum(waiter.done() for waiter in waiters) == len(gaps)


@on_virtual_time
async def test_wait_that_retry_after_gave_is_not_tested():
    handler = Timed(Provider(FixedWindow(1, 1000), servers.github, retry_after=True))
    client, _ = client_of(handler)
    await asyncio.gather(client.get("/"), client.get("/"))
    assert await seconds(client.get("/")) == pytest.approx(1000, abs=2)
    assert len(handler.times) == 3


@pytest.mark.parametrize("url", ["/", "/items/{}"])
@on_virtual_time
async def test_probe_that_finds_room_releases_everyone(url):
    provider = Provider(FixedWindow(3, 3600), servers.github, refusal=403)
    client, _ = client_of(provider)
    for n in range(3):
        await client.get(url.format(n))
    provider.quota = FixedWindow(3, 3600)  # it was reset early
    assert await seconds(*(client.get(url.format(n)) for n in (7, 8, 9))) < FIRST_PROBE + 2


@on_virtual_time
async def test_absurd_hold_is_waited_out_to_its_probe_by_a_caller_with_a_timeout():
    provider, lies = Provider(FixedWindow(5000, 3600), servers.github), [20 * 86400]

    async def handler(request):
        if not lies:
            return await provider(request)
        return httpx.Response(429, headers=servers.github(FixedWindow(5000, 0, lies.pop(), 5000)))

    client, _ = client_of(handler, max_wait=600)
    await client.get("/")
    assert await seconds(*(client.get("/") for _ in range(200))) < FIRST_PROBE + 2


@pytest.mark.parametrize("sign", ["Date", "Age"])
@on_virtual_time
async def test_cached_reply_is_not_believed(sign):
    provider = Provider(FixedWindow(5000, 3600), servers.ietf)

    async def handler(request):
        response = await provider(request)
        if provider.served == 2:
            old = formatdate(servers.provider_time() - 600) if sign == "Date" else "600"
            response.headers.update({"RateLimit": '"default";r=0;t=3000', sign: old})
        return response

    client, _ = client_of(handler)
    assert max([await seconds(client.get("/")) for _ in range(4)]) < 1


@on_virtual_time
async def test_server_whose_clock_steps_back_is_followed_again(monkeypatch):
    provider = Provider(FixedWindow(20, 60), servers.ietf, latency=1)
    client, _ = client_of(provider)
    await client.get("/")
    monkeypatch.setattr(servers, "CLOCK_ERROR", servers.CLOCK_ERROR - 3600)
    for _ in range(30):
        await client.get("/")
    assert provider.refused == 0


@on_virtual_time
async def test_cached_prompts_larger_than_the_quota_are_paced_by_what_they_really_cost():
    def input_tokens(quota):
        return servers.anthropic(quota, "input-tokens")

    provider = Provider(TokenBucket(20_000, 60), input_tokens, lambda n: 1000, latency=1)
    client, _ = client_of(provider, policy=Fixed(), initial_limit=4)
    took = await seconds(*(client.post("/", content="word" * 50_000) for _ in range(80)))
    assert took < 1.15 * provider.quota.least_time(80 * 1000)
