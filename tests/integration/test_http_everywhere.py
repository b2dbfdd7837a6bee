"""One adapter across threads, event loops and forks, and what is particular to blocking clients."""

import asyncio
import copy
import io
import os
import socket
import threading

import aiohttp
import httpx
import pytest
import requests
import trio
import urllib3
import uvloop

from aiobulkhead import BulkheadFull, Fixed, Priority, Reason
from aiobulkhead.aiohttp import BulkheadMiddleware
from aiobulkhead.requests import BulkheadAdapter
from tests.support.http_clients import connected
from tests.support.http_helpers import Library, Outcomes, serve, until

RUNNERS = {"asyncio": asyncio.run, "uvloop": uvloop.run, "trio": lambda c: trio.run(lambda: c)}


def session_with(**options):
    session, adapter = requests.Session(), BulkheadAdapter(**{"policy": Fixed(), **options})
    session.mount("http://", adapter)
    return session, adapter.group


async def test_one_transport_serves_threads_asyncio_and_trio_under_one_limit(lib, server):
    transport = lib.Transport(initial_limit=2, policy=Fixed(), verify=False)
    blocking = lib.Client(transport=transport, timeout=60)

    async def fetch():
        async with lib.AsyncClient(transport=transport, timeout=60) as client:
            return await client.get(server.url + "/hang")

    calls = asyncio.gather(
        fetch(),
        *(asyncio.to_thread(run, fetch()) for run in RUNNERS.values()),
        asyncio.to_thread(blocking.get, server.url + "/hang"),
    )
    bulkhead = transport.group.bulkhead(server.host)
    await until(lambda: server.open == 2 and bulkhead.waiting == 3)
    server.go.set()
    assert [response.text for response in await calls] == ["ok"] * 5
    blocking.close()
    assert (server.peak, bulkhead.in_flight) == (2, 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_loop_that_ends_with_a_response_open_takes_no_slot_or_connection_with_it(lib, server):
    transport = lib.Transport(initial_limit=1, max_total=1, max_wait=0, verify=False)
    client, kept = lib.AsyncClient(transport=transport, timeout=60), []

    async def abandon():
        assert (await client.get(server.url)).text == "ok"
        kept.append(await client.send(client.build_request("GET", server.url), stream=True))

    for run in (*RUNNERS.values(), RUNNERS["trio"], asyncio.run, RUNNERS["trio"]):
        await asyncio.to_thread(run, abandon())
    with lib.Client(transport=transport) as blocking:
        assert (await asyncio.to_thread(blocking.get, server.url)).text == "ok"
    assert transport.group[server.host].in_flight == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["httpx-sync", "httpx2-sync", "requests-sync"])
async def test_forked_child_has_every_slot_and_none_of_its_parents_connections(name, server):
    async def scenario():
        held = await client.open(server.url + "/stream")
        await client.get(server.url)  # leaves an idle connection
        if not (child := os.fork()):
            try:
                await client.get(server.url + "/child")
                os._exit(client.group[server.host].in_flight)
            finally:
                os._exit(99)
        status = os.waitpid(child, 0)[1]
        assert client.group[server.host].in_flight == 1
        await client.get(server.url)
        await client.close(held)
        return status

    async with connected(name, limit=1, max_total=1, max_wait=0) as client:
        assert await client.run(scenario) == 0
    _, before, child, after = server.ports
    assert before == after != child


def test_client_never_entered_ticks_on_trio_while_its_call_hangs(lib):
    async def answer(request):
        while 1 not in outcomes.running:
            await trio.sleep(0.01)
        return lib.Response(200)

    client, _ = lib.client(lib.MockTransport(answer), policy=(outcomes := Outcomes()))
    assert trio.run(client.get, "http://a.test").status_code == 200


def test_inner_transport_that_cannot_serve_the_client_is_named(lib):
    with pytest.raises(TypeError, match="AsyncHTTPTransport"):
        lib.Client(transport=lib.Transport(lib.AsyncHTTPTransport(verify=False))).get(
            "http://a.test"
        )
    client = lib.AsyncClient(transport=lib.Transport(lib.HTTPTransport(verify=False)))
    with pytest.raises(TypeError, match="not HTTPTransport"):
        asyncio.run(client.get("http://a.test"))


def test_blocking_inner_transport_is_entered_used_and_left(lib):
    class Inner(lib.BaseTransport):
        def __enter__(self):
            steps.append("entered")

        def handle_request(self, request):
            return lib.Response(200, content=iter([b"o", b"k"]))

        def close(self):
            steps.append("closed")

    steps, transport = [], lib.Transport(Inner())
    with lib.Client(transport=transport) as client:
        steps.append(client.get("http://a.test").text)
    assert steps == ["entered", "ok", "closed"] and transport.group["a.test"].in_flight == 0


async def test_client_that_leaves_a_shared_transport_breaks_no_other_clients_request(lib, server):
    transport = lib.Transport(verify=False)

    def blocking(path):
        with lib.Client(transport=transport, timeout=60) as client:
            return client.get(server.url + path).text

    async def awaited(path):
        async with lib.AsyncClient(transport=transport, timeout=60) as client:
            return (await client.get(server.url + path)).text

    slow = asyncio.gather(asyncio.to_thread(blocking, "/hang"), awaited("/hang"))
    await until(lambda: server.open == 2)
    assert [await asyncio.to_thread(blocking, "/"), await awaited("/")] == ["ok"] * 2
    server.go.set()
    assert await slow == ["ok"] * 2


async def test_blocking_client_will_not_wait_on_a_running_loop(lib):
    transport = lib.Transport(lib.MockTransport(lambda request: lib.Response(200)))
    (bulkhead := transport.group.bulkhead("a.test")).pin(0)
    with pytest.raises(RuntimeError, match="event loop"):
        lib.Client(transport=transport).get("http://a.test")
    assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)


async def test_blocking_borrower_will_not_wait_on_a_running_loop(lib):
    inner = lib.MockTransport(lambda request: lib.Response(200, content=iter([b"ok"])))
    client = lib.Client(transport=(transport := lib.Transport(inner, max_wait=0.1)))
    with client.stream("GET", "http://a.test"):
        transport.group["a.test"].pin(0)
        with pytest.raises(RuntimeError, match="event loop"):
            client.get("http://a.test")
    assert transport.group["a.test"].in_flight == 0


async def test_socket_options_reach_the_socket(lib, server):
    keep_alive = socket.SOL_SOCKET, socket.SO_KEEPALIVE
    transport = lib.Transport(socket_options=iter([(*keep_alive, 1)]), verify=False)
    async with lib.AsyncClient(transport=transport) as client:
        with lib.Client(transport=transport) as blocking:
            responses = (
                await client.get(server.url),
                await asyncio.to_thread(blocking.get, server.url),
            )
            for response in responses:
                stream = response.extensions["network_stream"]
                assert stream.get_extra_info("socket").getsockopt(*keep_alive)


async def test_blocking_client_reads_the_proxy_variables(lib, server, monkeypatch):
    """Also fails if the library moves the private names that do it."""
    async with serve() as proxy, serve() as other:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", other.url)
        with lib.Client(transport=lib.Transport(verify=False)) as client:
            for url in (server.url, other.url):
                await asyncio.to_thread(client.get, url)
    assert (len(server.seen), len(proxy.seen), len(other.seen)) == (0, 1, 1)


async def test_blocking_auth_flow_can_call_the_same_host_at_a_limit_of_one(server):
    class Refresh(httpx.Auth):
        def sync_auth_flow(self, request):
            if (yield request).status_code == 401:
                request.headers["Authorization"] = client.get(server.url, auth=None).text
                yield request

    transport = Library("httpx").Transport(initial_limit=1, max_limit=1, verify=False)
    with httpx.Client(transport=transport, auth=Refresh(), timeout=60) as client:
        calls = (asyncio.to_thread(client.get, server.url + "/private") for _ in range(5))
        assert [response.text for response in await asyncio.gather(*calls)] == ["ok"] * 5


async def test_websocket_holds_its_slot_and_lends_it_to_nobody(server):
    middleware = BulkheadMiddleware(initial_limit=1, policy=Fixed(), max_wait=0)
    async with aiohttp.ClientSession(server.url, middlewares=[middleware]) as session:
        async with session.ws_connect("/socket"):
            with pytest.raises(BulkheadFull):
                await session.get("/")
        async with session.get("/") as response:
            assert await response.text() == "ok"
    assert middleware.group[server.host].in_flight == 0


# requests


async def test_requests_frees_the_slot_however_the_body_is_read(server):
    session, group = session_with(initial_limit=1, max_wait=0, policy=(outcomes := Outcomes()))
    server.go.set()
    readers = [
        lambda response: response.content,
        lambda response: b"".join(response.iter_lines()),
        lambda response: b"".join(response.iter_content(None)),
        lambda response: response.raw.read(),
        lambda response: b"".join(iter(lambda: response.raw.read1(2), b"")),
        lambda response: io.BufferedReader(response.raw).peek(100),
    ]

    def read_all():
        for read in readers:
            for path, body in ("/", b"ok"), ("/stream", b"firstlast"):
                response = session.get(server.url + path, stream=True)
                assert isinstance(response.raw, urllib3.HTTPResponse)
                assert (read(response), group[server.host].in_flight) == (body, 0)
        session.head(server.url, stream=True)
        assert session.get(server.url + "/?status=302&location=/").text == "ok"

    with session:
        await asyncio.to_thread(read_all)
    assert (len(outcomes), group[server.host].in_flight) == (2 * len(readers) + 3, 0)


@pytest.mark.parametrize("timeout", [0.01, (0.01, 3600), urllib3.Timeout(connect=0.01, read=3600)])
def test_requests_waits_as_long_as_the_connect_timeout_in_any_form(timeout):
    session, group = session_with()
    group.bulkhead("127.0.0.1").pin(0)
    with pytest.raises(requests.ConnectTimeout) as refusal:
        session.get("HTTP://127.0.0.1:80/x", timeout=timeout)
    assert refusal.value.reason is Reason.CLOSED and refusal.value.request.path_url == "/x"


async def test_requests_priority_function_orders_the_waiters(server):
    session, group = session_with(initial_limit=1, priority=lambda r: Priority[r.path_url[1:]])
    (bulkhead := group.bulkhead(server.host)).pin(0)
    threads = [
        threading.Thread(target=session.get, args=[server.url + p]) for p in ("/LOW", "/HIGH")
    ]
    for waiting, thread in enumerate(threads, 1):
        thread.start()
        await until(lambda waiting=waiting: bulkhead.waiting == waiting)
    bulkhead.unpin()
    await until(lambda: not any(thread.is_alive() for thread in threads))
    session.close()
    assert server.seen == ["/HIGH", "/LOW"]


async def test_copy_of_a_session_has_the_settings_and_bulkheads_of_its_own(server):
    session, group = session_with(max_limit=7)
    with copy.deepcopy(session) as twin:
        assert (await asyncio.to_thread(twin.get, server.url)).text == "ok"
    assert twin.get_adapter(server.url).group[server.host].limit == 7 and not list(group)
