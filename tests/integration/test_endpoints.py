"""Endpoints on real servers: under the SDKs, on threads, trio and forks, and when they fail."""

import asyncio
import os
import pickle
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anthropic
import httpx
import httpx2
import openai
import pytest
import trio
from aiohttp import web

from aiobulkhead import BulkheadTransport, Endpoint, Fixed, Quota, is_refusal
from aiobulkhead.httpx2 import BulkheadTransport as SdkTransport
from tests.support.http_helpers import running, until

POOL = "http://pool.invalid"  # never resolved: every request under it goes to loopback
REPLY = {"choices": [{"message": {"content": "hi"}}], "content": [{"type": "text", "text": "hi"}]}
PROMPT = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "?"}]}


class Replica:
    """Keeps its port while it refuses connections."""

    def __init__(self):
        self._reserved = self._bound(0)
        self.host = f"127.0.0.1:{self._reserved.getsockname()[1]}"
        self.url, self.seen, self.fault = f"http://{self.host}", [], None
        self._stack = AsyncExitStack()

    def _bound(self, port):
        (bound := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    async def behave(self, fault=None):
        await self._stack.aclose()
        self.fault = fault
        if fault != "refuses connections":
            listener = self._bound(self._reserved.getsockname()[1])
            await self._stack.enter_async_context(running(self.handle, listener))

    async def handle(self, request):
        self.seen.append(request)
        if self.fault == "answers 500":
            return web.Response(status=500)
        await asyncio.sleep(60 if self.fault == "hangs" else 0.01)
        if location := request.query.get("to"):
            return web.Response(status=307, headers={"Location": location})
        return web.json_response(REPLY)

    async def close(self):
        await self._stack.aclose()
        self._reserved.close()


@asynccontextmanager
async def replicas(count):
    async with AsyncExitStack() as stack:
        for replica in (made := [Replica() for _ in range(count)]):
            stack.push_async_callback(replica.close)
            await replica.behave()
        yield made


@asynccontextmanager
async def traffic(client, callers=5):
    """Yields a count of the results, which grows."""
    results = Counter()

    async def call():
        while True:
            try:
                results["ok" if (await client.get(POOL)).is_success else "failed"] += 1
            except (httpx.TransportError, httpx2.TransportError) as error:
                results["refused" if is_refusal(error) else "failed"] += 1
                await asyncio.sleep(0.01)

    async with client:
        tasks = [asyncio.create_task(call()) for _ in range(callers)]
        try:
            yield results
        finally:
            while tasks := [task for task in tasks if task.cancel()]:
                await asyncio.wait(tasks, timeout=0.1)


FAULTS = pytest.mark.parametrize("fault", ["hangs", "refuses connections", "answers 500"])


@pytest.mark.slow
@FAULTS
async def test_faulty_replica_loses_few_requests_and_is_used_again(fault):
    async with replicas(5) as servers:
        transport = SdkTransport(endpoints={POOL: [server.url for server in servers]}, max_wait=0)
        client = openai.DefaultAsyncHttpxClient(transport=transport, timeout=1)
        async with traffic(client) as results:
            await until(lambda: results["ok"] > 100)
            await servers[0].behave(fault)
            results.clear()
            await until(lambda: results["ok"] > 700)
            assert 0 < results.total() - results["ok"] <= 0.02 * results.total()
            await servers[0].behave()
            servers[0].seen.clear()
            await until(lambda: len(servers[0].seen) > 30)


@pytest.mark.parametrize("fault", ["refuses connections", "answers 500"])
async def test_with_all_down_requests_fail_without_waiting_and_all_are_used_again(lib, fault):
    async with replicas(3) as servers:
        transport = lib.Transport(endpoints={POOL: [server.url for server in servers]})
        for server in servers:
            await server.behave(fault)
        async with traffic(lib.AsyncClient(transport=transport, timeout=600)) as results:
            await until(lambda: results["failed"] > 200)  # probes alone would take minutes
            for server in servers:
                await server.behave()
                server.seen.clear()
            await until(lambda: min(len(server.seen) for server in servers) > 10)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("sdk", "header"), [(openai, "authorization"), (anthropic, "x-api-key")])
async def test_sdk_uses_each_key_at_its_own_endpoint_and_retries_at_another(sdk, header, blocking):
    async with replicas(3) as servers:
        await servers[0].behave("answers 500")
        listed = [Endpoint(f"{s.url}/base", headers={header: s.host}) for s in servers]
        transport = SdkTransport(respect_rate_limits=True, endpoints={POOL: listed})
        name = "OpenAI" if sdk is openai else "Anthropic"
        http = sdk.DefaultHttpxClient if blocking else sdk.DefaultAsyncHttpxClient
        client = getattr(sdk, name if blocking else f"Async{name}")(
            base_url=POOL, api_key="unused", http_client=http(transport=transport), max_retries=5
        )
        create = client.chat.completions.create if sdk is openai else client.messages.create
        run = asyncio.to_thread if blocking else lambda function, **options: function(**options)
        await asyncio.gather(*(run(create, **PROMPT) for _ in range(12)))
        await run(client.close)
    for server in servers:
        assert {(r.headers["host"], r.headers[header]) for r in server.seen} == {(server.host,) * 2}
        assert all(
            r.path.startswith("/base/") and "unused" not in str(r.headers) for r in server.seen
        )


async def test_key_does_not_follow_a_redirect_or_show_in_a_real_error(lib):
    async with replicas(2) as (keyed, other):
        endpoint = Endpoint(f"{keyed.url}?key=s3cr3t", headers={"api-key": "s3cr3t"})
        transport = lib.Transport(endpoints={POOL: [endpoint]})
        async with lib.AsyncClient(transport=transport, follow_redirects=True) as client:
            await client.get(POOL, params={"to": other.url})
            await keyed.behave("refuses connections")
            with pytest.raises(lib.TransportError) as caught:
                await client.get(POOL)
    assert (keyed.seen[0].headers["api-key"], keyed.seen[0].query["key"]) == ("s3cr3t", "s3cr3t")
    request = caught.value.request
    shown = other.seen[0].headers, other.seen[0].url, caught.value, request, request.headers.raw
    assert "s3cr3t" not in repr(shown)


def one_slot_each(answer=lambda request: httpx.Response(200, stream=httpx.ByteStream(b"")), **more):
    options = {"policy": Fixed(), "initial_limit": 1, "max_wait": None} | more
    endpoints = {POOL: ["http://a.test", "http://b.test"]}
    return BulkheadTransport(httpx.MockTransport(answer), endpoints=endpoints, **options)


def figures(transport):
    members = transport.group.values()
    return sum(m.in_flight for m in members), sum(m.waiting for m in members)


async def hold_both(client):
    """From tasks of their own, so that nobody can borrow their slots."""
    sends = (client.send(client.build_request("GET", POOL), stream=True) for _ in range(2))
    return await asyncio.gather(*sends)


def test_threads_asyncio_and_trio_share_the_queue():
    busy, overlaps = set(), []

    def answer(request):
        overlaps.append(request.url.host in busy)
        busy.add(request.url.host)
        time.sleep(0.0005)
        busy.discard(request.url.host)
        return httpx.Response(200)

    async def from_a_task():
        for _ in range(50):
            await httpx.AsyncClient(transport=transport).get(POOL)

    def from_a_thread():
        for _ in range(50):
            httpx.Client(transport=transport).get(POOL)

    transport = one_slot_each(answer)
    callers = [from_a_thread, lambda: asyncio.run(from_a_task()), lambda: trio.run(from_a_task)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda caller: caller(), callers * 2))
    assert (overlaps, figures(transport)) == ([False] * 300, (0, 0))


async def test_blocking_call_on_a_loops_thread_waits_only_where_it_safely_can():
    transport = one_slot_each(quotas=[Quota(1, per=0.05)])
    blocking = httpx.Client(transport=transport)
    for _ in range(4):
        blocking.get(POOL)
    held = await hold_both(httpx.AsyncClient(transport=transport))
    with pytest.raises(RuntimeError, match="a task of that loop holds the slot"):
        blocking.get(POOL)
    assert figures(transport) == (2, 0)
    for response in held:
        await response.aclose()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_loop_that_is_closed_takes_no_slot_or_place_with_it():
    async def hang(request):
        await asyncio.Event().wait()

    async def start():
        client = httpx.AsyncClient(transport=transport)
        tasks = [asyncio.create_task(client.get(POOL)) for _ in range(2000)]
        await until(lambda: figures(transport) == (2, 1998))
        return tasks

    transport, loop = one_slot_each(hang), asyncio.new_event_loop()
    tasks = loop.run_until_complete(start())
    loop.close()
    assert figures(transport) == (0, 0)
    for task in tasks:
        task._log_destroy_pending = False
        with suppress(RuntimeError):
            task.get_coro().close()


async def test_forked_child_has_every_slot_and_no_waiter():
    client = httpx.AsyncClient(transport=(transport := one_slot_each()))
    held, waiter = await hold_both(client), asyncio.create_task(client.get(POOL))
    await until(lambda: figures(transport) == (2, 1))
    if not (child := os.fork()):
        try:
            httpx.Client(transport=transport).get(POOL)
            os._exit(sum(figures(transport)))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    for response in held:
        await response.aclose()
    await waiter


async def test_transport_pickles_with_its_endpoints():
    async with replicas(1) as (server,):
        endpoint = Endpoint(server.url, headers={"api-key": "k"}, name="one")
        (transport := BulkheadTransport(endpoints={POOL: [endpoint]})).group["one"].max_limit = 7
        code = (
            "import httpx, pickle, sys; transport = pickle.load(sys.stdin.buffer);"
            f"httpx.Client(transport=transport).get({POOL!r}); print(transport.group['one'].limit)"
        )
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", code, stdin=pipe, stdout=pipe
        )
        printed, _ = await child.communicate(pickle.dumps(transport))
    assert (server.seen[0].headers["api-key"], printed.strip()) == ("k", b"7")
