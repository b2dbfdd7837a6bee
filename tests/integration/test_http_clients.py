"""What every HTTP client's adapter promises, against a real server on loopback."""

import asyncio
import gc
import gzip
import json
import pickle
import time
import warnings
from contextlib import AsyncExitStack
from urllib.parse import urlencode, urlsplit

import pytest

from aiobulkhead import BulkheadFull, BulkheadGroup, Outcome, Quota, Reason
from tests.support.http_clients import CLIENTS, connected
from tests.support.http_helpers import Calls, Outcomes, until

EVENTS = {"Content-Type": "Text/Event-Stream; charset=utf-8"}
JSON = {"Content-Type": "application/json"}
NO_CREDIT = json.dumps({"error": {"code": "insufficient_quota"}}).encode()


@pytest.fixture(params=CLIENTS)
async def connect(request, server):
    """Makes a client, and gives it with the server's bulkhead."""
    async with AsyncExitStack() as stack:

        async def connect(**options):
            client = await stack.enter_async_context(connected(request.param, **options))
            return client, client.group.bulkhead(server.host)

        yield connect
        server.go.set()


def at(server, path, headers=(), **more):
    return f"{server.url}{path}?{urlencode(dict(headers) | more)}"


def path_of(request):
    return urlsplit(str(request.url)).path


async def refusal_of(request):
    with pytest.raises(BulkheadFull) as refusal:
        await request
    return refusal.value


# Admission


async def test_server_never_sees_more_than_the_limit_and_the_rest_wait(connect, server):
    client, bulkhead = await connect(limit=3)
    calls = asyncio.gather(*(client.fetch(server.url + "/hang") for _ in range(10)))
    await until(lambda: server.open == 3 and bulkhead.waiting == 7)
    server.go.set()
    assert await calls == [b"ok"] * 10
    assert (server.peak, bulkhead.in_flight, list(client.group)) == (3, 0, [server.host])


async def test_refusal_comes_after_the_clients_own_timeout_and_is_one_too(connect, server):
    client, bulkhead = await connect()
    bulkhead.pin(0)
    refusal = await refusal_of(client.fetch(server.url, wait=0.01))
    copy = pickle.loads(pickle.dumps(refusal))
    assert isinstance(copy, BulkheadFull) and isinstance(copy, client.Timeout)
    assert (copy.name, copy.reason, server.seen) == (server.host, Reason.CLOSED, [])
    assert str(copy) == str(refusal) and server.host in str(copy)


@pytest.mark.parametrize("own_group", [False, True])
async def test_max_wait_set_on_the_group_or_a_member_holds_from_the_next_request(
    connect, server, own_group
):
    options = {"group": BulkheadGroup()} if own_group else {}
    client, bulkhead = await connect(key=path_of, **options)
    await client.fetch(server.url + "/old")
    client.group.max_wait = 0
    await client.fetch(server.url + "/new")
    for path in ("/old", "/new"):
        (bulkhead := client.group[path]).pin(0)
        await refusal_of(client.fetch(server.url + path, wait=3600))
    bulkhead.max_wait = None
    call = client.fetch(server.url + "/new", wait=30)
    await until(lambda: bulkhead.waiting)
    bulkhead.unpin()
    assert await call == b"ok"


async def test_total_refuses_with_its_own_reason_and_is_lifted_with_enforcement(connect, server):
    client, bulkhead = await connect(max_total=1)
    first = client.fetch(server.url + "/hang")
    await until(lambda: server.open)
    assert (await refusal_of(client.fetch(server.url, wait=0.01))).reason is Reason.MAX_TOTAL
    second = client.fetch(server.url)
    await until(lambda: bulkhead.waiting == 1)
    client.group.enforce = False
    assert await second == b"ok"
    server.go.set()
    await first


async def test_stated_quota_refuses_with_the_time_to_wait(connect, server):
    client, _ = await connect(quotas=[Quota(1, per=1000)])
    await client.fetch(server.url)
    refusal = await refusal_of(client.fetch(server.url))
    assert refusal.reason is Reason.QUOTA and 900 < refusal.retry_after <= 1000
    assert pickle.loads(pickle.dumps(refusal)).retry_after == refusal.retry_after


@pytest.mark.parametrize("flag", ["respect_retry_after", "respect_rate_limits"])
async def test_retry_after_holds_the_next_request(connect, server, flag):
    client, _ = await connect(**{flag: True})
    await client.fetch(at(server, "/echo", JSON | {"Retry-After": 200}, status=429), body=b"{}")
    refusal = await refusal_of(client.fetch(server.url + "/echo", body=b"{}"))
    assert 100 < refusal.retry_after <= 201


async def test_quota_in_the_headers_holds_only_its_own_key_and_is_no_overload(connect, server):
    client, _ = await connect(respect_rate_limits=True, policy=(outcomes := Outcomes()))
    spent = {"RateLimit-Limit": 10, "RateLimit-Remaining": 0, "RateLimit-Reset": 200}
    await client.fetch(at(server, "/echo", JSON | spent, status=429, api_key="a"), body=b"{}")
    refusal = await refusal_of(client.fetch(at(server, "/echo", api_key="a"), body=b"{}"))
    assert refusal.reason is Reason.QUOTA and 100 < refusal.retry_after < 210
    assert await client.fetch(at(server, "/echo", api_key="b"), body=b"{}") == b"{}"
    assert outcomes == [Outcome.SUCCESS]


# Kinds and tenants


async def test_kind_is_the_route(connect, server):
    client, _ = await connect(policy=(calls := Calls()))
    server.go.set()
    await client.fetch(server.url + "/users/42?page=2")
    await client.fetch(server.url + "/echo", body=b"12345")
    await client.fetch(server.url + "/stream")
    assert [call.kind for call in calls] == ["GET /users/{}", "POST /echo", "GET /stream"]


async def test_kind_can_be_chosen(connect, server):
    client, _ = await connect(kind=lambda r: path_of(r)[1:] or None, policy=(calls := Calls()))
    await client.fetch(server.url + "/search")
    await client.fetch(server.url + "/")
    assert [call.kind for call in calls] == ["search", None]


async def test_tenant_that_holds_the_fewest_is_served_first(connect, server):
    client, bulkhead = await connect(limit=1, tenant=lambda request: path_of(request) == "/quiet")
    calls = []
    for path in ("/hang", "/hang", "/hang", "/quiet"):
        calls.append(client.fetch(server.url + path))
        await until(lambda: bulkhead.in_flight + bulkhead.waiting == len(calls))
    bulkhead.pin(2)
    assert await calls.pop() == b"ok"
    server.go.set()
    await asyncio.gather(*calls)


@pytest.mark.parametrize(("name", "bad"), [("key", 3), ("kind", 3), ("tenant", [])])
async def test_function_that_returns_nonsense_is_named_and_takes_no_slot(
    connect, server, name, bad
):
    client, bulkhead = await connect(**{name: lambda request: bad})
    with pytest.raises(TypeError, match=name):
        await client.fetch(server.url)
    assert (bulkhead.in_flight, server.seen) == (0, [])


# Outcomes


async def test_status_is_classified(connect, server):
    client, _ = await connect(policy=(outcomes := Outcomes()))
    for status in (404, 500, 429):
        assert await client.fetch(at(server, "/", status=status)) == b"ok"
    assert outcomes == [Outcome.SUCCESS, Outcome.FAILURE, Outcome.OVERLOAD]


@pytest.mark.parametrize(
    ("path", "read", "outcome"),
    [
        ("/reset", 60, Outcome.FAILURE),
        ("/cut", 60, Outcome.FAILURE),
        ("/hang", 0.02, Outcome.OVERLOAD),
        ("/stream", 0.1, Outcome.OVERLOAD),
    ],
)
async def test_break_or_stall_is_classified_and_frees_the_slot_unclosed(
    connect, server, path, read, outcome
):
    client, bulkhead = await connect(policy=(outcomes := Outcomes()))

    async def scenario():
        with pytest.raises(client.Error):
            response = await client.open(server.url + path, read=read)
            if path == "/cut":
                server.release()
            await client.read(response)
        assert set(outcomes) == {outcome} and bulkhead.in_flight == 0

    await client.run(scenario)


@pytest.mark.parametrize(
    ("path", "status", "headers", "body", "outcome"),
    [
        ("/echo", 429, JSON, NO_CREDIT, Outcome.FAILURE),
        ("/late", 429, JSON, NO_CREDIT + b" " * 100_000, Outcome.FAILURE),
        ("/echo", 429, JSON | {"Content-Encoding": "gzip"}, NO_CREDIT, Outcome.FAILURE),
        ("/echo", 429, JSON, b'{"error": "slow down"}', Outcome.OVERLOAD),
        ("/echo", 403, JSON, b'{"message": "a secondary rate limit"}', Outcome.OVERLOAD),
        ("/echo", 403, JSON, b'{"message": "forbidden"}', Outcome.SUCCESS),
        ("/late", 200, EVENTS, b'data: {"type": "overloaded_error"}\n\n', Outcome.OVERLOAD),
        ("/echo", 200, EVENTS, b'data: {"type": "overloaded_error"}\n\n', Outcome.OVERLOAD),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_body_decides_the_outcome_and_still_arrives_whole(
    connect, server, path, status, headers, body, outcome
):
    client, _ = await connect(policy=(outcomes := Outcomes()))
    sent = gzip.compress(body) if "Content-Encoding" in headers else body

    async def scenario():
        response = await client.open(at(server, path, headers, status=status), body=sent)
        server.release()  # so the headers did not wait for the body
        return await client.read(response)

    assert await client.run(scenario) == body
    assert outcomes == [outcome]


# Streams


async def first_chunk_after(client, server, headers, seconds):
    """Returns the seconds that the headers took, and then the body."""

    async def scenario():
        began = time.monotonic()
        response = await client.open(at(server, "/late", headers), body=b"data")
        to_headers = time.monotonic() - began
        loop.call_soon_threadsafe(loop.call_later, seconds, server.go.set)
        began = time.monotonic()
        assert await client.read(response) == b"data"
        return to_headers, time.monotonic() - began

    loop = asyncio.get_running_loop()
    return await client.run(scenario)


@pytest.mark.parametrize("headers", [EVENTS, {"Content-Type": "application/x-ndjson"}])
async def test_stream_is_timed_to_its_first_chunk(connect, server, headers):
    client, _ = await connect(policy=(calls := Calls()))
    _, waited = await first_chunk_after(client, server, headers, 0.1)
    assert calls[0].latency > min(0.05, waited / 2)


async def test_other_body_is_timed_to_its_headers(connect, server):
    client, _ = await connect(policy=(calls := Calls()))
    to_headers, _ = await first_chunk_after(client, server, JSON, 0.05)
    assert calls[0].latency <= to_headers


async def test_reader_that_comes_late_adds_no_latency(connect, server):
    client, _ = await connect(policy=(calls := Calls()))

    async def scenario():
        began = time.monotonic()
        response = await client.open(at(server, "/stream", EVENTS))
        await client.until(lambda: server.open)
        idle_from = time.monotonic()
        await client.sleep(0.1)
        idle = time.monotonic() - idle_from
        server.release()
        await client.read(response)
        return time.monotonic() - began - idle / 2

    busy = await client.run(scenario)
    assert calls[0].latency < busy


async def test_stream_that_never_sends_is_timed_to_its_headers(connect, server):
    client, bulkhead = await connect(policy=(calls := Calls()))

    async def scenario():
        began = time.monotonic()
        response = await client.open(at(server, "/late", EVENTS), body=b"data")
        to_headers = time.monotonic() - began
        await client.sleep(0.05)
        assert bulkhead.in_flight == 1
        await client.close(response)
        return to_headers

    to_headers = await client.run(scenario)
    assert calls[0].latency <= to_headers
    assert (calls[0].outcome, bulkhead.in_flight) == (Outcome.SUCCESS, 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_dropped_response_frees_its_slot_on_whatever_thread_collects_it(connect, server):
    client, bulkhead = await connect(limit=1, max_total=1)
    dropped = []

    async def scenario():
        dropped.append([await client.open(server.url + "/stream")])
        dropped[0].append(dropped[0])  # a cycle, so that only the collector frees it

    gc.freeze()  # or each collection goes through the whole test session
    try:
        await client.run(scenario)
        waiter = client.fetch(server.url)
        await until(lambda: bulkhead.waiting)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dropped.clear()
            if "aiohttp" in client.name:  # its connection keeps the response until the body is in
                server.go.set()
            await until(lambda: gc.collect() >= 0 and waiter.done() and not server.open)
    finally:
        gc.unfreeze()
    assert (await waiter, bulkhead.in_flight) == (b"ok", 0)
    assert "aiohttp" in client.name or any("never closed" in str(w.message) for w in caught)


# An open response's slot


async def test_open_response_lends_its_slot_but_the_borrower_cannot(connect, server):
    client, bulkhead = await connect(limit=1, max_total=1, max_wait=0)

    async def scenario():
        first = await client.open(server.url + "/stream")
        for _ in range(2):
            assert await client.get(server.url) == b"ok"
        second = await client.open(server.url + "/stream")
        await refusal_of(client.get(server.url))
        await client.close(first)
        await refusal_of(client.get(server.url))
        assert bulkhead.in_flight == 1
        await client.close(second)
        assert bulkhead.in_flight == 0

    await client.run(scenario)


async def test_borrower_passes_no_pin_at_zero_pause_or_quota(connect, server):
    client, bulkhead = await connect(max_wait=0, respect_retry_after=True)
    metered, _ = await connect(max_wait=0, quotas=[Quota(2, per=1000)])

    async def closed():
        response = await client.open(server.url + "/stream")
        bulkhead.pin(0)
        assert (await refusal_of(client.get(server.url))).reason is Reason.CLOSED
        bulkhead.unpin()
        await client.get(at(server, "/", {"Retry-After": 100}, status=429))
        refusal = await refusal_of(client.get(server.url))
        assert refusal.reason is Reason.PAUSED and refusal.retry_after > 10
        await client.close(response)

    async def spent():
        response = await metered.open(server.url + "/stream")
        await metered.get(server.url)
        assert (await refusal_of(metered.get(server.url))).reason is Reason.QUOTA
        await metered.close(response)

    await client.run(closed)
    await metered.run(spent)
    assert bulkhead.in_flight == 0


async def test_borrower_waits_out_a_pause_and_not_for_its_own_slot(connect, server):
    client, _ = await connect(limit=1, respect_retry_after=True)

    async def scenario():
        began = time.monotonic()
        response = await client.open(at(server, "/stream", {"retry-after-ms": 50}, status=429))
        assert await client.get(server.url) == b"ok"
        assert time.monotonic() - began >= 0.05
        await client.close(response)

    await client.run(scenario)
