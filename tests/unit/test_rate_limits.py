"""`respect_rate_limits=True`, through a real httpx client on virtual time."""

import asyncio
import logging
import time
from collections import defaultdict

import httpx
import pytest

from aiobulkhead import BulkheadFull, Reason
from aiobulkhead._http.rate_limits import account, claim
from aiobulkhead._http.rate_limits.budget import LONGEST_WAIT
from tests.support import quota_servers as servers
from tests.support.quota_servers import FixedWindow, Provider, TokenBucket, client_of
from tests.support.virtual_time import on_virtual_time

HOST = "api.test"
SECRET = "sk-very-secret"


async def seconds(*requests):
    began = time.monotonic()
    assert all(response.is_success for response in await asyncio.gather(*requests))
    return time.monotonic() - began


def stating(status=200, **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return lambda request: httpx.Response(status, headers=headers)


@on_virtual_time
async def test_whole_window_goes_at_once_and_the_next_request_waits_for_its_end():
    provider = Provider(FixedWindow(20, 30), servers.ietf)
    client, _ = client_of(provider)
    await client.get("/")
    assert await seconds(*(client.get("/") for _ in range(19))) < 0.5
    assert 29 < await seconds(client.get("/")) < 31
    assert provider.refused == 0


@on_virtual_time
async def test_hold_is_named_with_its_end_and_without_the_key(caplog):
    caplog.set_level(logging.DEBUG, "aiobulkhead")
    client, group = client_of(Provider(FixedWindow(1, 600), servers.github), max_wait=5)
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}, "json": {"model": "m1"}}
    await client.post("/", **options)
    began = time.monotonic()
    with pytest.raises(BulkheadFull) as refusal:
        await client.post("/", **options)
    assert time.monotonic() == began  # the wait was known to be too long
    assert refusal.value.reason is Reason.QUOTA
    assert refusal.value.retry_after == pytest.approx(600, abs=2)
    [(label, until)] = group.bulkhead(HOST).stats().held_by_quota.items()
    assert label.startswith("core, model m1, key #")
    assert until == pytest.approx(time.time() + 600, abs=2)
    assert label in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("headers", "spent", "other"),
    [
        (servers.ietf, {"headers": {"Authorization": "a"}}, {"headers": {"Authorization": "b"}}),
        (servers.ietf, {"headers": {"X-Api-Key": "a"}}, {"headers": {"X-Api-Key": "b"}}),
        (servers.ietf, {"params": {"api_key": "a"}}, {"params": {"api_key": "b"}}),
        (servers.ietf, {"json": {"model": "a"}}, {"json": {"model": "b"}}),
        (servers.github, {"url": "/api/v3/search/code"}, {"url": "/api/v3/repos/a/b"}),
        (servers.discord, {"url": "/channels/1/messages"}, {"url": "/channels/1/pins"}),
    ],
)
@on_virtual_time
async def test_quota_that_has_run_out_does_not_stop_the_others(headers, spent, other):
    providers = defaultdict(lambda: Provider(FixedWindow(3, 60), headers, retry_after=True))

    async def handler(request):
        response = await providers[request.url, request.content, *request.headers.values()](request)
        for name in {"x-ratelimit-resource", "x-ratelimit-bucket"} & set(response.headers):
            response.headers[name] = request.url.path
        return response

    client, _ = client_of(handler)
    spent, other = {"url": "/"} | spent, {"url": "/"} | other
    await asyncio.gather(*(client.post(**spent) for _ in range(5)))  # two get a Retry-After
    held = asyncio.create_task(seconds(client.post(**spent)))
    await asyncio.sleep(1)
    for _ in range(3):
        assert await seconds(client.post(**other)) < 0.5
    assert await held > 55


@on_virtual_time
async def test_first_request_of_an_unseen_route_goes_out_and_its_refusal_holds_the_next():
    client, _ = client_of(Provider(FixedWindow(1, 60), servers.github, refusal=403))
    await client.get("/repos/one/issues")
    assert (await client.get("/repos/two/pulls")).status_code == 403
    assert await seconds(client.get("/repos/two/pulls")) > 55


@on_virtual_time
async def test_route_that_states_no_quota_is_not_held_by_anothers():
    limited = Provider(FixedWindow(2, 60), servers.ietf)

    async def handler(request):
        return await limited(request) if request.url.path == "/api" else httpx.Response(200)

    client, _ = client_of(handler)
    for path in ("/api", "/health", "/api"):
        assert await seconds(client.get(path)) < 0.5
    assert await seconds(*(client.get("/health") for _ in range(10))) == 0


@pytest.mark.parametrize(("remaining", "lowered"), [(0, False), (900, True)])
@on_virtual_time
async def test_429_lowers_the_limit_only_if_no_quota_explains_it(remaining, lowered):
    refuse = stating(429, ratelimit=f"limit=1000, remaining={remaining}, reset=1")

    async def handler(request):
        await asyncio.sleep(0.05)
        return refuse(request)

    client, group = client_of(handler, initial_limit=20)
    await asyncio.gather(*(client.get("/") for _ in range(60)))
    assert (group.bulkhead(HOST).limit < 20) == lowered


@on_virtual_time
async def test_retry_after_wins_over_the_reset_and_is_obeyed_with_no_quota():
    for quota in {"ratelimit": '"a";r=0;t=50'}, {"ratelimit": '"a";r=0;t=2'}, {}:
        client, _ = client_of(stating(429, retry_after=7, **quota))
        await client.get("/")
        began = time.monotonic()
        await client.get("/")
        assert time.monotonic() - began == pytest.approx(7, abs=0.1)


@on_virtual_time
async def test_no_wait_is_longer_than_the_maximum():
    client, _ = client_of(stating(ratelimit="limit=9, remaining=0, reset=86400"), max_wait=0)
    await client.get("/")
    with pytest.raises(BulkheadFull) as refusal:
        await client.get("/")
    await asyncio.sleep(refusal.value.retry_after + 0.001)
    assert refusal.value.retry_after == pytest.approx(LONGEST_WAIT)
    assert (await client.get("/")).is_success


@on_virtual_time
async def test_request_larger_than_the_quota_holds_nobody_up():
    provider = Provider(TokenBucket(1000, 60), servers.openai, lambda n: n, retry_after=True)
    client, _ = client_of(provider)
    await client.post("/", content="word" * 500)
    began = time.monotonic()
    assert (await client.post("/", content="word" * 5000)).status_code == 429
    assert (await client.post("/", content="word" * 100)).is_success
    assert time.monotonic() - began < 1


@on_virtual_time
async def test_cancelled_waiter_spends_nothing():
    provider = Provider(FixedWindow(2, 10), servers.ietf)
    client, _ = client_of(provider)
    await seconds(client.get("/"), client.get("/"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.gather(client.get("/"), client.get("/")), 5)
    assert await seconds(client.get("/"), client.get("/")) < 6


@on_virtual_time
async def test_group_keeps_a_host_whose_quota_has_run_out():
    client, _ = client_of(stating(ratelimit="limit=9, remaining=0, reset=20"), max_size=1)
    for host in ("a", "b", "c"):
        await client.get(f"http://{host}.test/")
    assert await seconds(client.get("http://a.test/")) > 19


@on_virtual_time
async def test_keys_and_quotas_that_are_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(claim, "MOST_ACCOUNTS", 3)
    monkeypatch.setattr(account, "MOST_ROUTES", 4)
    spent = {
        f"x_ratelimit_{name}": 0 if name == "remaining" else 9 for name in ("remaining", "reset")
    }
    for place in (lambda c: f"/?api_key={c}"), (lambda c: f"/{c}"):
        client, _ = client_of(stating(x_ratelimit_bucket="b", **spent))
        for letter in "abcdef":
            await client.get(place(letter))
        assert await seconds(client.get(place("a"))) == 0  # forgotten
        assert await seconds(client.get(place("f"))) > 8
