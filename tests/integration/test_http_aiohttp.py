"""The aiohttp middleware, against a real server on loopback."""

import asyncio
import pickle

import aiohttp
import pytest

from aiobulkhead import BulkheadFull, Fixed, Outcome, Priority, Reason
from aiobulkhead.aiohttp import BulkheadMiddleware
from tests.support.http_helpers import Outcomes, answered, until


def session_for(server, *outer, timeout=None, **options):
    """Returns the session and the server's bulkhead."""
    middleware = BulkheadMiddleware(**{"policy": Fixed(), **options})
    session = aiohttp.ClientSession(
        server.url,
        middlewares=(*outer, middleware),
        connector=aiohttp.TCPConnector(limit=0),
        timeout=timeout,
    )
    return session, middleware.group.bulkhead(server.host)


async def fetch(session, path="/", **options):
    async with session.get(path, **options) as response:
        return await response.text()


@pytest.mark.parametrize(
    ("path", "read", "outcome"),
    [
        ("/stream", True, Outcome.SUCCESS),
        ("/stream", False, Outcome.SUCCESS),
        ("/cut", True, Outcome.FAILURE),
    ],
)
async def test_slot_is_held_until_the_body_ends_breaks_or_is_left(server, path, read, outcome):
    session, bulkhead = session_for(server, policy=(outcomes := Outcomes()))
    async with session:
        async with session.get(path) as response:
            assert bulkhead.in_flight == 1
            if read:
                server.go.set()
                await asyncio.gather(response.read(), return_exceptions=True)
        assert outcomes == [outcome] and bulkhead.in_flight == 0


@pytest.mark.parametrize("path", ["/hang", "/stream"])
async def test_cancelling_mid_request_or_mid_body_frees_the_slot(server, path):
    session, bulkhead = session_for(server)
    async with session:
        call = asyncio.create_task(fetch(session, path))
        await until(lambda: server.open)
        if path == "/stream":
            await until(lambda: answered(bulkhead))
        call.cancel()
        await asyncio.wait([call])
        assert bulkhead.in_flight == 0


async def test_refusal_comes_after_the_connect_timeout_is_one_too_and_can_be_pickled(server):
    session, bulkhead = session_for(server, timeout=aiohttp.ClientTimeout(connect=0.01))
    bulkhead.pin(0)
    async with session:
        with pytest.raises(aiohttp.ConnectionTimeoutError) as refusal:
            await fetch(session)
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert isinstance(copy, BulkheadFull) and isinstance(copy, TimeoutError)
    assert (copy.name, copy.reason, server.seen) == (server.host, Reason.CLOSED, [])
    assert str(copy) == str(refusal.value) == str(BulkheadFull(server.host, 0, Reason.CLOSED))


async def test_redirects_and_an_auth_middleware_work_at_a_limit_of_one(server):
    async def refresh(request, handler):
        async with await handler(request) as challenge:
            await challenge.content.readany()
            request.headers["Authorization"] = await fetch(session, middlewares=[limiter])
        return await handler(request)

    session, bulkhead = session_for(server, initial_limit=1, max_wait=0)
    [limiter] = session._middlewares
    async with session:
        assert await fetch(session, "/?status=302&location=/") == "ok"
        async with session.get("/stream", middlewares=[refresh, limiter]) as response:
            assert response.request_info.headers["Authorization"] == "ok"
    assert bulkhead.in_flight == 0


async def test_priority_function_orders_the_waiters(server):
    session, bulkhead = session_for(
        server, initial_limit=1, priority=lambda request: Priority[request.url.name]
    )
    bulkhead.pin(0)
    async with session:
        calls = asyncio.gather(fetch(session, "/LOW"), fetch(session, "/HIGH"))
        await until(lambda: bulkhead.waiting == 2)
        bulkhead.unpin()
        await calls
    assert server.seen == ["/HIGH", "/LOW"]


async def test_retry_after_pauses_the_host_but_not_a_request_whose_key_is_none(server):
    def key(request):
        return None if request.url.name == "health" else server.host

    session, _ = session_for(server, respect_retry_after=True, max_wait=0, key=key)
    async with session:
        await fetch(session, "/?status=429&Retry-After=200")
        with pytest.raises(BulkheadFull) as refusal:
            await fetch(session)
        assert await fetch(session, "/health") == "ok"
    assert refusal.value.reason is Reason.PAUSED


async def test_max_total_bounds_requests_and_the_session_leaves_no_task(server):
    before = asyncio.all_tasks()
    session, _ = session_for(server, max_total=1, max_wait=0)
    async with session, session.get("/stream"):
        with pytest.raises(BulkheadFull) as refusal:
            await asyncio.create_task(fetch(session))
    assert refusal.value.reason is Reason.MAX_TOTAL
    await until(lambda: asyncio.all_tasks() == before)
