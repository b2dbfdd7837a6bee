"""Every setting takes effect, raises, or says once that it does nothing."""

import asyncio
import json
import time

import httpx
import httpx2
import openai
import pytest

from aiobulkhead import (
    AIMD,
    Auto,
    Bulkhead,
    BulkheadGroup,
    BulkheadTransport,
    Quota,
    Reason,
    asgi,
    grpc,
)
from aiobulkhead import aiohttp as for_aiohttp
from aiobulkhead import httpx2 as for_httpx2
from aiobulkhead.requests import BulkheadAdapter
from tests.support.core_helpers import attempt, call, fixed, hold
from tests.support.virtual_time import on_virtual_time

TOKENS = Quota(1000, per=10, unit="tokens")
URL = "http://host.test/"


def warnings(caplog):
    return [each.message for each in caplog.records if "refusing" not in each.message]


async def admitted_at_once(bulkhead, calls, **options):
    results = [await attempt(bulkhead.acquire(max_wait=0, **options)) for _ in range(calls)]
    return results.count(None)


def client(**options):
    transport = BulkheadTransport(httpx.MockTransport(lambda _: httpx.Response(200)), **options)
    return httpx.AsyncClient(transport=transport, timeout=None), transport.group


async def seconds_for(*requests):
    began = time.monotonic()
    await asyncio.gather(*requests)
    return time.monotonic() - began


# Live quotas


@pytest.mark.parametrize(
    ("old", "spent", "new", "left"),
    [
        ([], 5, [Quota(3, per=60)], 3),
        ([Quota(10, per=60)], 10, [], 50),
        ([Quota(10, per=60)], 4, [Quota(10, per=60)], 6),
        ([Quota(10, per=60)], 10, [Quota(25, per=60)], 15),
        ([Quota(10, per=60)], 4, [Quota(6, per=60)], 2),
        ([Quota(40, per=60)], 30, [Quota(5, per=60)], 0),
        ([Quota(10, per=60), Quota(30, per=3600)], 10, [Quota(40, per=3600)], 30),
    ],
)
@on_virtual_time
async def test_what_was_spent_stays_spent_when_quotas_are_assigned(old, spent, new, left):
    bulkhead = fixed(9, quotas=old)
    assert await admitted_at_once(bulkhead, spent) == spent
    bulkhead.quotas = new
    assert (await admitted_at_once(bulkhead, 50), list(bulkhead.quotas)) == (left, new)


@on_virtual_time
async def test_far_lower_quota_does_not_charge_for_the_past_at_its_own_rate():
    bulkhead = fixed(9, max_wait=None, quotas=[Quota(100, per=1)])
    await admitted_at_once(bulkhead, 100)
    bulkhead.quotas = [Quota(1, per=10)]
    assert await seconds_for(call(bulkhead)) == pytest.approx(10)


@pytest.mark.parametrize(
    ("new", "seconds"), [([], 0), ([Quota(100, per=5, unit="tokens")], pytest.approx(5))]
)
@on_virtual_time
async def test_waiters_follow_new_quotas_even_if_their_cost_no_longer_fits(new, seconds):
    bulkhead = fixed(9, max_wait=None, quotas=[TOKENS])
    await call(bulkhead.acquire(cost=1000))
    waiter = asyncio.create_task(call(bulkhead.acquire(cost=900)))
    await asyncio.sleep(0)
    bulkhead.quotas = new
    assert await seconds_for(waiter) == seconds


@on_virtual_time
async def test_groups_quotas_reach_each_member_present_and_future_as_its_own():
    group = BulkheadGroup()
    present = group.bulkhead("present")
    group.quotas = [Quota(2, per=60)]
    assert [await admitted_at_once(b, 5) for b in (present, group.bulkhead("future"))] == [2, 2]


@pytest.mark.parametrize("holder", [fixed(1, quotas=[TOKENS]), BulkheadGroup(quotas=[TOKENS])])
@pytest.mark.parametrize("bad", [TOKENS, [10], None])
def test_bad_quotas_are_refused_and_change_nothing(holder, bad):
    with pytest.raises(TypeError, match="quotas"):
        holder.quotas = bad
    assert holder.quotas == (TOKENS,)


# Late refunds


@pytest.mark.parametrize(
    ("seconds", "then_spent", "available"),
    [(0, 0, 1000), (5, 0, 1000), (5, 500, 500), (10, 1000, 0), (60, 1000, 0)],
)
@on_virtual_time
async def test_refund_returns_only_what_the_refill_has_not_replaced(seconds, then_spent, available):
    bulkhead = fixed(9, quotas=[TOKENS])
    async with bulkhead.acquire(cost=1000) as permit:
        await asyncio.sleep(seconds)
        await call(bulkhead.acquire(cost=then_spent))
        permit.charge(0)
    assert await admitted_at_once(bulkhead, 20, cost=100) == available // 100


@on_virtual_time
async def test_many_late_refunds_allow_no_more_than_the_burst():
    bulkhead, permits = fixed(9, quotas=[TOKENS]), []
    for _ in range(3):
        permits.append(await bulkhead.acquire(cost=1000).__aenter__())
        await asyncio.sleep(10)
    admitted = await admitted_at_once(bulkhead, 20, cost=100)
    for permit in permits:
        permit.charge(0)
        admitted += await admitted_at_once(bulkhead, 20, cost=100)
    assert admitted == 10


@on_virtual_time
async def test_late_refunds_count_in_full_while_the_bucket_is_kept_empty():
    bulkhead = fixed(500, max_wait=None, quotas=[Quota(500, per=5, unit="tokens")])

    async def overestimate():
        async with bulkhead.acquire(cost=20) as permit:
            await asyncio.sleep(2.05)
            permit.charge(10)

    assert await seconds_for(*(overestimate() for _ in range(1000))) < 1000 * 10 / 100 * 1.1


# Costs of requests


@pytest.mark.parametrize(
    ("cost", "body", "seconds"),
    [
        (lambda request: 500, b"", 20),
        (lambda request: {"tokens": 250}, b"", 5),
        (None, b"x" * 2000, 20),
        (lambda request: None, b"x" * 2000, 20),
        (None, json.dumps({"max_tokens": 500}).encode(), 20),
        (None, b"x" * 1_000_000, 50),
        (None, b"", 0),
    ],
    ids=["number", "mapping", "prompt", "declined", "output", "above the burst", "no body"],
)
@on_virtual_time
async def test_request_pays_its_cost_or_else_an_estimate(cost, body, seconds, caplog):
    http, _ = client(quotas=[TOKENS], cost=cost)
    requests = (http.post(URL, content=body) for _ in range(6))
    assert await seconds_for(*requests) == pytest.approx(seconds, abs=0.01)
    assert not warnings(caplog)


async def test_cost_that_no_quota_counts_is_an_error_until_one_does():
    http, group = client(cost=lambda request: 1)
    with pytest.raises(ValueError, match="cost= would be ignored"):
        await http.get(URL)
    group.bulkhead("other.test", quotas=[TOKENS])
    assert (await http.get(URL)).status_code == 200


@pytest.mark.parametrize("bad", [-1, "5", 1001, {"words": 1}])
async def test_bad_cost_of_a_request_is_named_and_takes_no_slot(bad):
    http, group = client(quotas=[TOKENS], cost=lambda request: bad)
    with pytest.raises((TypeError, ValueError), match="cost"):
        await http.get(URL)
    assert group["host.test"].stats().admitted == 0


async def test_unit_that_no_adapter_can_estimate_is_warned_of_once_for_all_hosts(caplog):
    http, _ = client(quotas=[Quota(5, per=1, unit="credits")])
    for host in "abc":
        await http.get(f"http://{host}.test")
    (warning,) = warnings(caplog)
    assert "'credits'" in warning and "cost=" in warning


# Warnings


async def bare(bulkhead):
    await call(bulkhead)


async def decorated(bulkhead):
    bulkhead(lambda: None)()


async def charged(bulkhead):
    async with bulkhead as permit:
        permit.charge(1)


async def costed(bulkhead):
    await call(bulkhead.acquire(cost=0))


@pytest.mark.parametrize(
    ("way", "quota", "advice"),
    [
        (bare, TOKENS, "for free"),
        (decorated, TOKENS, "for free"),
        (charged, TOKENS, None),
        (costed, TOKENS, None),
        (bare, Quota(9, per=1), None),
        (charged, Quota(9, per=1), "no quota has a unit"),
        (costed, Quota(9, per=1), "no quota has a unit"),
    ],
)
async def test_cost_and_unit_that_miss_each_other_are_warned_of_once(way, quota, advice, caplog):
    bulkhead = fixed(1, quotas=[quota])
    for _ in range(3):
        await way(bulkhead)
    assert [advice in warning for warning in warnings(caplog)] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("first", "second", "ignored"),
    [
        ({}, {"quotas": [TOKENS], "max_limit": 1}, "quotas and max_limit"),
        ({"max_limit": 5}, {"max_limit": 5, "shed_early": True}, "shed_early"),
        ({}, {"policy": AIMD()}, "policy"),
        ({}, {"max_wait": 0}, "max_wait"),
        ({"quotas": [TOKENS], "max_limit": 5}, {"quotas": (TOKENS,), "max_limit": 5}, None),
        ({"max_limit": 5}, {"policy": Auto(), "min_limit": 1}, None),
    ],
)
def test_options_for_a_member_that_exists_are_warned_of_if_they_differ(
    first, second, ignored, caplog
):
    _, group = client()
    member = group.bulkhead("host", **first)
    assert [group.bulkhead("host", **second) for _ in range(3)] == [member] * 3
    assert [f"ignored {ignored}," in text for text in warnings(caplog)] == [True] * bool(ignored)


async def app(scope, receive, send): ...


ADAPTERS = {
    "BulkheadGroup": BulkheadGroup,
    "BulkheadTransport": BulkheadTransport,
    "BulkheadAdapter": BulkheadAdapter,
    "BulkheadMiddleware": for_aiohttp.BulkheadMiddleware,
    "ServerInterceptor": grpc.ServerInterceptor,
}
EVERY_ADAPTER = [
    *ADAPTERS.items(),
    ("BulkheadTransport", for_httpx2.BulkheadTransport),
    ("BulkheadMiddleware", lambda **options: asgi.BulkheadMiddleware(app, **options)),
]


@pytest.mark.parametrize(("name", "make"), [*EVERY_ADAPTER, ("Bulkhead", lambda: Bulkhead("b"))])
def test_assigning_a_setting_that_is_not_live_is_warned_of(name, make, caplog):
    holder = make()
    holder.max_waiting = holder.max_waiting = 5
    holder.note = "a program's own attribute"
    (warning,) = warnings(caplog)
    assert f"max_waiting on a {name} has no effect" in warning


@pytest.mark.parametrize(
    ("name", "make"), [*EVERY_ADAPTER, ("client_interceptors", grpc.client_interceptors)]
)
def test_unknown_option_names_what_the_user_called(name, make):
    with pytest.raises(TypeError, match=rf"^{name}\(\) .* 'max_limt'"):
        make(max_limt=5)


@pytest.mark.parametrize(("max_wait", "count"), [(0, 1), (0.1, 0)])
@on_virtual_time
async def test_shed_early_is_warned_of_if_callers_do_not_wait(max_wait, count, caplog):
    bulkhead = fixed(1, shed_early=True, max_wait=max_wait)
    _holder = await hold(bulkhead)
    assert {await attempt(bulkhead) for _ in range(3)} <= {Reason.FULL, Reason.TIMEOUT, Reason.SHED}
    assert sum("shed_early does nothing" in text for text in warnings(caplog)) == count


# The wrong library


async def test_httpx_transport_in_the_openai_sdks_client_names_the_right_import():
    http = openai.DefaultAsyncHttpxClient(transport=BulkheadTransport())
    sdk = openai.AsyncOpenAI(api_key="key", base_url="http://127.0.0.1:9", http_client=http)
    with pytest.raises(TypeError, match=r"from aiobulkhead\.httpx2 import BulkheadTransport"):
        await sdk.models.list()


@pytest.mark.parametrize(
    ("library", "transport"), [(httpx2, BulkheadTransport), (httpx, for_httpx2.BulkheadTransport)]
)
def test_blocking_client_of_the_other_library_is_told_the_right_import(library, transport):
    with pytest.raises(TypeError, match=rf"from aiobulkhead\.{library.__name__} import"):
        library.Client(transport=transport()).get("http://127.0.0.1:9")


def test_groups_min_limit_of_0_leaves_a_member_that_cannot_use_it_at_1_and_says_so(caplog):
    group = BulkheadGroup(min_limit=3)
    members = [group.bulkhead("auto"), group.bulkhead("aimd", policy=AIMD())]
    group.min_limit = 0
    members += [group.bulkhead("later"), group.bulkhead("later aimd", policy=AIMD())]
    assert [member.min_limit for member in members] == [0, 1, 0, 1]
    assert len(warnings(caplog)) == 1
