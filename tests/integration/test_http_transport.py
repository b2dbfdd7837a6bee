"""The httpx and httpx2 transports, against real servers on loopback."""

import asyncio
import gc
import importlib
import pickle
import socket
import ssl
import subprocess
import sys
import warnings
import weakref
from contextlib import AsyncExitStack

import httpx
import hypercorn.asyncio
import pytest
import respx
import trustme
import uvloop

from aiobulkhead import (
    Bulkhead,
    BulkheadFull,
    BulkheadGroup,
    Fixed,
    Outcome,
    Priority,
    Reason,
)
from aiobulkhead._bulkhead import runtime_of
from tests.support.http_helpers import Outcomes, answered, serve, until
from tests.support.virtual_time import on_virtual_time

URL = "http://host.test/"


async def open_stream(client, url):
    return await client.send(client.build_request("GET", url), stream=True)


async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"ok"})


# Settings


@pytest.mark.parametrize(
    ("bounds", "limit"),
    [
        ({}, 100),
        ({"max_limit": 50}, 50),
        ({"max_limit": 5000}, 100),
        ({"min_limit": 200}, 200),
        ({"initial_limit": 7}, 7),
    ],
)
async def test_host_starts_at_100_moved_inside_the_bounds(lib, bounds, limit):
    for options in (bounds, {"group": BulkheadGroup(**bounds)}):
        client, group = lib.client(lib.slow(), **options)
        await client.get(URL)
        assert group["host.test"].limit == limit


def test_host_set_up_ahead_of_its_first_request_starts_as_any_other(lib):
    _, group = lib.client(lib.slow())
    assert group.bulkhead("a.test").limit == 100
    assert group.bulkhead("b.test", max_limit=30).limit == 30


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("HTTP://API.Example.com:80/x", "api.example.com"),
        ("https://user:secret@api.example.com:443", "api.example.com"),
        ("https://api.example.com:80", "api.example.com:80"),
        ("http://127.0.0.1:8000", "127.0.0.1:8000"),
        ("http://[::1]:8000", "[::1]:8000"),
        ("http://BÜCHER.example", "xn--bcher-kva.example"),
    ],
)
async def test_key_is_the_lower_case_host_with_any_unusual_port(lib, url, key):
    client, group = lib.client(lib.slow())
    await client.get(url)
    assert list(group) == [key]


async def test_key_of_none_bypasses_the_bulkhead(lib):
    client, group = lib.client(lib.slow(), max_wait=0, key=lambda r: r.url.path[1:] or None)
    group.bulkhead("closed").pin(0)
    assert (await client.get(URL)).status_code == 200
    with pytest.raises(BulkheadFull):
        await client.get(URL + "closed")
    assert list(group) == ["closed"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"group": BulkheadGroup(), "max_limit": 5}, "max_limit"),
        ({"group": {}}, "group"),
        ({"verify": False}, "verify"),
        ({"proxy": "http://127.0.0.1:1"}, "proxy"),
        ({"transport": httpx.Client}, "transport"),
        ({"socket_options": []}, "socket_options"),
        ({"kind": "search"}, "kind"),
        ({"tenant": 7}, "tenant"),
        ({"respect_rate_limits": 1}, "respect_rate_limits"),
        ({"max_total": 0}, "max_total"),
        ({"max_total": 2.5}, "max_total"),
        ({"key": "host"}, "key"),
        ({"classify_response": 3}, "classify_response"),
        ({"respect_retry_after": "yes"}, "respect_retry_after"),
        ({"max_limit": "50"}, "max_limit"),
        ({"max_limit": 50, "initial_limit": 100}, "initial_limit"),
        ({"limits": httpx.Limits()}, "limits"),
    ],
)
def test_bad_or_ignored_option_is_refused_by_name(lib, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        lib.Transport(**{"transport": lib.slow(), **options})


async def test_bad_key_or_priority_is_refused_by_name_and_takes_no_slot(lib):
    client, group = lib.client(lib.slow(), key=lambda request: request.url)
    with pytest.raises(TypeError, match="key"):
        await client.get(URL)
    with pytest.raises(TypeError, match="bulkhead_priority"):
        await client.get(URL, extensions={"bulkhead_priority": "urgent"})
    assert not list(group)


async def test_shared_cap_is_attached_to_each_host(lib):
    class Cap(list):
        def _attach(self, bulkhead, key):
            self.append(key)

    client, _ = lib.client(lib.slow(), shared=(cap := Cap()))
    for host in ("a.test", "b.test", "a.test"):
        await client.get(f"http://{host}")
    assert cap == ["a.test", "b.test"]


# Waiting and refusal


@on_virtual_time
async def test_request_waits_as_long_as_its_pool_timeout(lib):
    client, _ = lib.client(lib.slow(), limit=1)
    first = asyncio.create_task(client.get(URL + "?seconds=10"))
    await asyncio.sleep(0)
    with pytest.raises(BulkheadFull) as refusal:
        await client.get(URL, timeout=lib.Timeout(60, pool=4))
    assert refusal.value.reason is Reason.TIMEOUT
    with pytest.raises(BulkheadFull):
        await client.get(URL, timeout=lib.Timeout(60, pool=-1))
    await client.get(URL, timeout=lib.Timeout(1, pool=7))
    await first


@on_virtual_time
async def test_request_built_by_hand_with_no_timeouts_waits_for_ever(lib):
    transport = lib.Transport(lib.slow(), initial_limit=1, policy=Fixed())
    requests = [lib.Request("GET", URL + "?seconds=100") for _ in range(2)]
    responses = await asyncio.gather(*map(transport.handle_async_request, requests))
    assert [response.status_code for response in responses] == [200, 200]


@on_virtual_time
async def test_max_wait_of_the_transport_group_or_member_overrides_the_pool_timeout(lib):
    member = BulkheadGroup()
    member.add(Bulkhead("host.test", initial_limit=1))
    for options in (
        {"max_wait": 0, "limit": 1},
        {"group": BulkheadGroup(max_wait=0, initial_limit=1)},
        {"group": member},
    ):
        client, _ = lib.client(lib.slow(), **options)
        calls = [client.get(URL + "?seconds=1") for _ in range(2)]
        served, refused = await asyncio.gather(*calls, return_exceptions=True)
        assert (served.status_code, refused.reason) == (200, Reason.FULL)


async def test_refusal_is_a_pool_timeout_too_and_can_be_pickled(lib):
    client, group = lib.client(lib.slow(), max_wait=0)
    group.bulkhead("host.test").pin(0)
    with pytest.raises(lib.PoolTimeout) as refusal:
        await client.get(URL)
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert isinstance(copy, BulkheadFull) and isinstance(copy, lib.PoolTimeout)
    assert (copy.name, copy.limit, copy.reason) == ("host.test", 0, Reason.CLOSED)
    assert (str(copy), copy.request.url) == (str(refusal.value), URL)


@on_virtual_time
async def test_higher_priority_request_is_served_first(lib):
    client, _ = lib.client(lib.slow(), limit=1)
    served = []

    async def get(priority):
        await client.get(URL + "?seconds=1", extensions={"bulkhead_priority": priority})
        served.append(priority)

    await asyncio.gather(*map(get, [Priority.NORMAL, Priority.LOW, Priority.CRITICAL]))
    assert served == [Priority.NORMAL, Priority.CRITICAL, Priority.LOW]


# Classification

STATUSES = {
    **dict.fromkeys([200, 301, 400, 404], Outcome.SUCCESS),
    **dict.fromkeys([500, 502], Outcome.FAILURE),
    **dict.fromkeys([429, 503, 504, 529], Outcome.OVERLOAD),
}
ERRORS = {
    **{name: [Outcome.OVERLOAD] for name in ("ConnectTimeout", "ReadTimeout", "WriteTimeout")},
    **{name: [Outcome.FAILURE] for name in ("ConnectError", "ReadError", "RemoteProtocolError")},
    "PoolTimeout": [],
}


@pytest.fixture
def mocked(lib):
    """Makes a client whose requests go to a function: through respx, where that can reach."""
    with respx.mock(assert_all_called=False) as router:

        def client(answer, **options):
            if lib.__name__ != "httpx":
                return lib.client(lib.MockTransport(answer), **options)
            router.get(URL).mock(side_effect=answer)
            return lib.client(limit=1, verify=False, **options)

        yield client


@pytest.mark.parametrize(("status", "outcome"), STATUSES.items())
async def test_status_is_classified_and_the_response_is_unchanged(lib, mocked, status, outcome):
    answer = lib.Response(status, text="body", headers={"x": "y"})
    client, group = mocked(lambda request: answer, policy=(outcomes := Outcomes()))
    response = await client.get(URL)
    assert (response.status_code, response.text, response.headers["x"]) == (status, "body", "y")
    assert outcomes == [outcome] and group["host.test"].in_flight == 0


@pytest.mark.parametrize(("name", "expected"), ERRORS.items())
async def test_error_is_classified_and_reaches_the_caller_unchanged(lib, mocked, name, expected):
    def fail(request):
        raise getattr(lib, name)("no")

    client, group = mocked(fail, policy=(outcomes := Outcomes()))
    with pytest.raises(lib.TransportError) as raised:
        await client.get(URL)
    assert type(raised.value) is getattr(lib, name)
    assert outcomes == expected and group["host.test"].in_flight == 0


async def test_classify_response_overrides_the_default_unless_it_declines_or_raises(lib, caplog):
    def classify(response):
        assert response.request.url.host == "host.test"
        return {403: Outcome.OVERLOAD, 200: None}[response.status_code]

    client, _ = lib.client(lib.slow(), classify_response=classify, policy=(outcomes := Outcomes()))
    for status in (403, 200, 500):
        await client.get(URL, params={"status": status})
    assert outcomes == [Outcome.OVERLOAD, Outcome.SUCCESS, Outcome.FAILURE]
    assert caplog.text.count("classify_response failed") == 1


@on_virtual_time
async def test_latency_ends_at_the_headers_and_the_slot_at_the_end_of_the_body(lib):
    async def body():
        await asyncio.sleep(30)
        yield b"late"

    async def answer(request):
        await asyncio.sleep(1)
        return lib.Response(200, content=body())

    client, group = lib.client(lib.MockTransport(answer))
    async with client.stream("GET", URL) as response:
        assert group["host.test"].in_flight == 1
        await response.aread()
    stats = group["host.test"].stats()
    assert (stats.in_flight, stats.p50) == (0, pytest.approx(1))


# No slot is lost


@pytest.mark.parametrize("path", ["/hang", "/stream"])
async def test_cancelling_mid_request_or_mid_body_frees_the_slot(lib, server, path):
    client, group = lib.client(limit=1, max_total=1)
    async with client:
        call = asyncio.create_task(client.get(server.url + path))
        await until(lambda: server.open)
        if path == "/stream":
            await until(lambda: answered(group[server.host]))
        call.cancel()
        await asyncio.wait([call])
        assert group[server.host].in_flight == 0
        await until(lambda: not server.open)
        assert (await client.get(server.url)).text == "ok"


@on_virtual_time
async def test_cancelling_at_any_step_loses_no_slot(lib):
    async def body():
        await asyncio.sleep(0)
        yield b"x"

    async def answer(request):
        await asyncio.sleep(0)
        return lib.Response(200, content=body())

    client, group = lib.client(lib.MockTransport(answer), limit=2, max_total=1, timeout=None)
    for steps in range(15):
        for victim in range(4):
            calls = [asyncio.create_task(client.get(URL)) for _ in range(4)]
            for _ in range(steps):
                await asyncio.sleep(0)
            calls[victim].cancel()
            await asyncio.wait(calls, timeout=10)
            assert all(call.result().content == b"x" for call in calls if call is not calls[victim])
            assert (group["host.test"].in_flight, group["host.test"].waiting) == (0, 0)


async def test_pool_is_replaced_after_many_cancellations_and_closed_after_its_last_response(
    lib, server, monkeypatch
):
    async with serve() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        client, _ = lib.client()
        monkeypatch.delenv("HTTP_PROXY")
        async with client:
            streaming = await asyncio.create_task(open_stream(client, server.url + "/stream"))
            old = streaming.extensions["network_stream"].get_extra_info("socket")
            for _ in range(2):
                calls = [asyncio.create_task(client.get(server.url + "/hang")) for _ in range(50)]
                await until(lambda: proxy.open == 51)
                for call in calls:
                    call.cancel()
                await asyncio.wait(calls)
                await until(lambda: proxy.open == 1)
            new = (await client.get(server.url)).extensions["network_stream"]
            proxy.go.set()
            assert await streaming.aread() == b"firstlast"
            await until(lambda: old.fileno() == -1)
            assert new.get_extra_info("socket").fileno() != -1
    assert not server.seen


@pytest.mark.parametrize(
    ("path", "outcome"),
    [
        ("/cut", Outcome.FAILURE),
        ("/stream", Outcome.OVERLOAD),
        ("/cut?status=503", Outcome.OVERLOAD),
    ],
)
async def test_body_that_breaks_off_or_stalls_frees_the_slot_unclosed(lib, server, path, outcome):
    client, group = lib.client(policy=(outcomes := Outcomes()))
    async with client:
        response = await open_stream(client, server.url + path)
        if path == "/stream":
            response.request.extensions["timeout"]["read"] = 0.01
        else:
            server.go.set()
        with pytest.raises(lib.TransportError):
            await response.aread()
        assert outcomes == [outcome] and group[server.host].in_flight == 0
        await response.aclose()
        assert outcomes == [outcome] and group[server.host].in_flight == 0


async def test_leaving_a_stream_early_is_no_failure(lib, server):
    client, group = lib.client(policy=(outcomes := Outcomes()))
    async with client, client.stream("GET", server.url + "/stream") as response:
        async for _ in response.aiter_bytes():
            break
    assert outcomes == [Outcome.SUCCESS] and group[server.host].in_flight == 0


@pytest.mark.parametrize("how", ["unread", "half read", "in a task", "collected by a thread"])
async def test_dropped_response_frees_its_slot_and_connection_with_a_warning(lib, server, how):
    client, group = lib.client(limit=1)
    async with client:
        opening = open_stream(client, server.url + "/stream")
        dropped = [await (asyncio.create_task(opening) if how == "in a task" else opening)]
        if how == "half read":
            dropped.append(dropped[0].aiter_raw())
            await anext(dropped[1])
        dropped.append(dropped)  # a cycle, so that only the collector frees it
        await asyncio.sleep(0)
        assert group[server.host].in_flight == 1
        with pytest.warns(ResourceWarning, match="never closed"):
            del dropped
            if how == "collected by a thread":
                await asyncio.to_thread(gc.collect)
            else:
                gc.collect()
        await until(lambda: not group[server.host].in_flight and not server.open)


async def test_closed_response_gives_no_warning_and_keeps_no_host_alive(lib, server):
    client, group = lib.client(max_size=1, key=lambda request: request.url.path)
    async with client:
        responses = [await client.get(server.url + path) for path in ("/a", "/b")]
    assert list(group) == ["/b"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gone = weakref.ref(responses.pop())
        gc.collect()
    assert gone() is None and not [w for w in caught if "never closed" in str(w.message)]


# A true drop-in


@on_virtual_time
async def test_client_never_entered_still_ticks_while_calls_hang_and_leaves_no_task(lib):
    client, _ = lib.client(lib.slow(), policy=(outcomes := Outcomes()))
    await client.get(URL + "?seconds=10")
    assert outcomes.running.count(1) > 20
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await asyncio.sleep(5)
    assert not asyncio.get_running_loop()._scheduled


async def test_client_can_be_closed_from_another_task(lib, server):
    before = asyncio.all_tasks()
    client, _ = lib.client()
    await asyncio.create_task(client.__aenter__())
    assert asyncio.all_tasks() > before
    await client.get(server.url)
    await asyncio.create_task(client.aclose())
    await until(lambda: asyncio.all_tasks() == before)


async def test_users_exception_leaves_the_client_unwrapped(lib):
    with pytest.raises(KeyError):
        async with lib.client(lib.slow())[0]:
            raise KeyError


async def test_inner_transport_is_entered_and_left(lib):
    class Inner(lib.AsyncBaseTransport):
        async def __aenter__(self):
            steps.append("entered")

        async def aclose(self):
            steps.append("closed")

    steps = []
    async with lib.client(Inner())[0]:
        assert steps == ["entered"]
    assert steps == ["entered", "closed"]


async def test_inner_transport_need_not_be_hashable(lib):
    class Inner(lib.MockTransport):
        __hash__ = None  # as for a dataclass

    client, _ = lib.client(Inner(lambda request: lib.Response(200)))
    assert (await client.get(URL)).status_code == 200


async def test_transport_serves_one_client_after_another(lib, server):
    before, transport = asyncio.all_tasks(), lib.Transport()
    for _ in range(2):
        client = lib.AsyncClient(transport=transport, timeout=60)
        await client.get(server.url)
        await client.aclose()
        await until(lambda: asyncio.all_tasks() == before)  # the server's, for the connection


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_module_level_client_outlives_loops_that_abandon_its_requests(lib):
    async def answer(request):
        return lib.Response(200, stream=lib.ByteStream(b"ok"))

    client, _ = lib.client(lib.MockTransport(answer), limit=1, max_total=1, max_wait=0)
    abandoned = [run(open_stream(client, URL)) for run in (asyncio.run, uvloop.run, asyncio.run)]
    assert [response.status_code for response in abandoned] == [200] * 3
    del abandoned
    gc.collect()


async def test_redirects_work_at_a_limit_of_one(lib, server):
    client, group = lib.client(limit=1, max_wait=0)
    async with client:
        response = await client.get(server.url + "/?status=302&location=/", follow_redirects=True)
    assert (response.text, len(response.history)) == ("ok", 1)
    assert group[server.host].stats().samples == 2


async def test_auth_flow_can_call_the_same_host_at_a_limit_of_one(lib, server):
    class Refresh(lib.Auth):
        async def async_auth_flow(self, request):
            if (yield request).status_code == 401:
                token = await client.get(server.url + "/token", auth=None)
                request.headers["Authorization"] = token.text
                yield request

    client, group = lib.client(limit=1, max_total=1, auth=Refresh())
    async with client:
        responses = await asyncio.gather(*(client.get(server.url + "/private") for _ in range(20)))
    assert [response.text for response in responses] == ["ok"] * 20
    assert group[server.host].in_flight == 0


async def test_open_response_lends_its_slot_to_one_request_of_its_own_task(lib, server):
    client, group = lib.client(limit=1, max_wait=0)
    async with client:
        first = await open_stream(client, server.url + "/stream")
        with pytest.raises(BulkheadFull):
            await asyncio.create_task(client.get(server.url))
        second = await open_stream(client, server.url + "/stream")
        with pytest.raises(BulkheadFull):
            await client.get(server.url)
        await first.aclose()
        assert group[server.host].in_flight == 1
        await second.aclose()
        assert group[server.host].in_flight == 0


async def test_asgi_transport_works_at_a_limit_of_one(lib):
    client, _ = lib.client(lib.ASGITransport(app), limit=1)
    responses = await asyncio.gather(*(client.get(URL) for _ in range(3)))
    assert [response.text for response in responses] == ["ok"] * 3


@pytest.mark.parametrize("given", [False, True])
async def test_http2_over_tls_works(lib, tmp_path, given):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    listener = socket.create_server(("127.0.0.1", 0))
    host = f"127.0.0.1:{listener.getsockname()[1]}"
    config = hypercorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}", certfile=pem, keyfile=pem, graceful_timeout=0.1
    )
    stop = asyncio.Event()
    serving = asyncio.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=stop.wait))
    options = {"http2": True, "verify": trusting}
    if given:
        options = {"inner": lib.AsyncHTTPTransport(**options)}
    client, group = lib.client(limit=3, **options)
    async with client:
        responses = await asyncio.gather(*(client.get(f"https://{host}") for _ in range(20)))
    stop.set()
    await asyncio.gather(serving, return_exceptions=True)
    assert {(response.http_version, response.text) for response in responses} == {("HTTP/2", "ok")}
    assert (group[host].in_flight, group[host].stats().samples) == (0, 20)


async def test_certificates_are_verified_unless_the_transport_is_told_otherwise(lib):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    async with serve(tls) as server, lib.client()[0] as strict, lib.client(verify=False)[0] as lax:
        with pytest.raises(lib.ConnectError):
            await strict.get(server.url)
        assert (await lax.get(server.url)).text == "ok"


@pytest.mark.parametrize(
    ("environment", "options", "proxied"),
    [
        ({"HTTP_PROXY": "{}"}, {}, True),
        ({"all_proxy": "{}"}, {}, True),
        ({"HTTPS_PROXY": "{}"}, {}, False),
        ({"HTTP_PROXY": "{}", "NO_PROXY": "example.com, 127.0.0.1"}, {}, False),
        ({"HTTP_PROXY": "{}", "NO_PROXY": "*"}, {}, False),
        ({"HTTP_PROXY": "{}"}, {"trust_env": False}, False),
        ({"NO_PROXY": "*"}, {"proxy": "{}"}, True),
    ],
)
async def test_proxies_are_honoured_as_by_a_plain_client(
    lib, server, monkeypatch, environment, options, proxied
):
    async with serve() as proxy:
        for name, value in environment.items():
            monkeypatch.setenv(name, value.format(proxy.url))
        options = {"verify": False} | {k: v and v.format(proxy.url) for k, v in options.items()}
        client, group = lib.client(**options)
        async with client, lib.AsyncClient(timeout=60, **options) as plain:
            await client.get(server.url)
            await plain.get(server.url)
    assert (len(proxy.seen), len(server.seen)) == ((2, 0) if proxied else (0, 2))
    assert list(group) == [server.host]


async def test_hung_host_does_not_delay_another(lib, server):
    client, group = lib.client()
    async with serve() as hung, client:
        stuck = [asyncio.create_task(client.get(hung.url + "/hang")) for _ in range(150)]
        await until(lambda: hung.open == 100)
        calls = [asyncio.create_task(client.get(server.url + "/hang")) for _ in range(20)]
        await until(lambda: server.open == 20)
        server.go.set()
        await asyncio.gather(*calls)
        assert (hung.open, group[hung.host].waiting) == (100, 50)
        hung.go.set()
        await asyncio.gather(*stuck)


def test_other_adapters_do_not_import_httpx():
    adapters = "aiobulkhead.httpx2, aiobulkhead.aiohttp, aiobulkhead.requests"
    code = f"import sys, {adapters}; assert 'httpx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["httpx2", "aiohttp", "requests"])
def test_adapter_names_its_extra_when_its_library_is_missing(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"aiobulkhead.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'aiobulkhead\[{name}\]'"):
        importlib.import_module(f"aiobulkhead.{name}")


# max_total


@on_virtual_time
async def test_few_hung_hosts_cannot_take_the_whole_total(lib):
    client, _ = lib.client(lib.slow(), max_total=100, timeout=None)
    hung = [client.get(f"http://{n}.test/?seconds=1000") for n in range(8) for _ in range(100)]
    stuck = asyncio.gather(*hung)
    await asyncio.sleep(1)
    async with asyncio.timeout(21):  # one at a time, each taking the reserve in its turn
        await asyncio.gather(*(client.get(URL + "?seconds=1") for _ in range(20)))
    stuck.cancel()
    await asyncio.gather(stuck, return_exceptions=True)


@on_virtual_time
async def test_waiting_for_the_total_is_not_latency_nor_a_call_that_hangs(lib):
    client, _ = lib.client(lib.slow(), max_total=1, policy=(outcomes := Outcomes()))
    async with client:
        await asyncio.gather(*(client.get(URL + "?seconds=1") for _ in range(5)))
    assert outcomes.latencies == [pytest.approx(1)] * 5
    assert max(outcomes.running) == 1


@on_virtual_time
async def test_one_pool_timeout_covers_the_wait_for_the_host_and_for_the_total(lib):
    client, group = lib.client(lib.slow(), limit=1, max_total=1, policy=(outcomes := Outcomes()))
    calls = [
        client.get("http://other.test/?seconds=10"),
        client.get(URL, timeout=6),  # holds the host's slot for 6 s
        client.get(URL, timeout=8),
    ]
    _, *refusals = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(refusal, lib.PoolTimeout) for refusal in refusals)
    stats = group["host.test"].stats()
    assert (stats.rejected_by_reason, stats.in_flight) == ({Reason.MAX_TOTAL: 2}, 0)
    assert outcomes == [Outcome.SUCCESS]


@on_virtual_time
async def test_total_refuses_nothing_while_the_bulkhead_is_not_enforced(lib):
    client, _ = lib.client(lib.slow(), max_total=1, max_wait=0, enforce=False)
    responses = await asyncio.gather(*(client.get(URL + "?seconds=1") for _ in range(3)))
    assert [response.status_code for response in responses] == [200] * 3


async def test_servers_never_see_more_than_max_total(lib):
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(serve()) for _ in range(4)]
        client, group = lib.client(max_total=10)
        await stack.enter_async_context(client)
        calls = asyncio.gather(*(client.get(s.url + "/hang") for s in servers for _ in range(10)))
        await until(lambda: sum(server.open for server in servers) >= 10)
        assert [server.open for server in servers] == [9, 1, 0, 0]
        for server in servers:
            server.go.set()
        assert len(await calls) == 40
        assert sum(member.in_flight for member in group.values()) == 0


# Retry-After


async def pause_after(lib, headers):
    """Seconds until the request that follows a 429 is answered."""
    client, _ = lib.client(lib.slow(), timeout=None, respect_retry_after=True)
    await client.get(URL, params={"status": 429, **headers})
    began = asyncio.get_running_loop().time()
    await client.get("http://other.test")
    assert asyncio.get_running_loop().time() == began
    await client.get(URL)
    return asyncio.get_running_loop().time() - began


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"RETRY-AFTER": "Fri, 15 Jan 2027 08:02:00 GMT"}, 20),
        ({"Retry-After": "86400"}, 300),
        ({"Retry-After": "7", "status": 503}, 7),
        ({"Retry-After": "7", "status": 200}, 0),
        *(({"Retry-After": nonsense}, 0) for nonsense in ("soon", "-1", "nan", "")),
    ],
)
@on_virtual_time
async def test_host_is_paused_for_the_time_that_it_asks(lib, headers, seconds):
    assert await pause_after(lib, headers) == pytest.approx(seconds, abs=0.01)


@on_virtual_time
async def test_retry_after_is_ignored_by_default(lib):
    client, _ = lib.client(lib.slow(), max_wait=0)
    await client.get(URL, params={"status": 429, "Retry-After": 7})
    assert (await client.get(URL)).status_code == 200


@on_virtual_time
async def test_paused_host_refuses_with_its_own_reason_and_is_not_forgotten(lib):
    client, group = lib.client(lib.slow(), respect_retry_after=True, max_wait=0, max_size=1)
    await client.get(URL, params={"status": 429, "Retry-After": 7})
    await client.get("http://other.test")
    with pytest.raises(BulkheadFull) as refusal:
        await client.get(URL)
    assert (refusal.value.reason, group["host.test"].limit) == (Reason.PAUSED, 0)


@on_virtual_time
async def test_pause_can_be_lengthened_but_not_shortened_and_ends_in_a_ramp(lib):
    client, group = lib.client(lib.slow(), respect_retry_after=True)
    asks = [(0, 2), (1, 4), (2, 1)]  # answered at, and the pause that it asks
    for at, seconds in asks:
        params = {"status": 429, "seconds": at + 0.01, "Retry-After": seconds}
        last = asyncio.create_task(client.get(URL, params=params))
    await last
    crowd = asyncio.gather(*(client.get(URL + "?seconds=10") for _ in range(200)))
    await asyncio.sleep(2.9)
    in_flight = []
    for _ in range(10):
        in_flight.append(group["host.test"].in_flight)
        await asyncio.sleep(0.2)
    assert in_flight == [0, 1, 2, 4, 8, 16, 32, 64, 100, 100]
    await crowd
    assert not runtime_of(group["host.test"]).limiter.constraints


def test_pause_begun_in_one_event_loop_ends_in_the_next(lib):
    client, _ = lib.client(lib.slow(), respect_retry_after=True)
    asyncio.run(client.get(URL, params={"status": 429, "retry-after-ms": 100}))
    assert asyncio.run(client.get(URL)).status_code == 200
