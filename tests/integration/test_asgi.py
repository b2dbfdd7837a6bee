"""The middleware around FastAPI under uvicorn, over loopback."""

import asyncio
import logging
import socket
import time
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import httpx
import hypercorn.trio
import pytest
import trio
import uvicorn
import uvloop
from fastapi import FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.responses import StreamingResponse

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Fixed, Outcome, Priority, Quota
from aiobulkhead.asgi import BulkheadMiddleware
from tests.support.virtual_time import on_virtual_time


class Recorder:
    """A policy that never moves the limit, and keeps the samples that it is given."""

    state, interval = "recording", 1.0

    def __init__(self):
        self.outcomes, self.latencies, self.holds, self.ticks = [], [], [], 0

    def start(self):
        return self

    def record(self, began, latency, held, outcome):
        self.outcomes.append(outcome)
        self.latencies.append(latency)
        self.holds.append(held)

    def tick(self, load):
        self.ticks += 1


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def make_app(gate, events):
    @asynccontextmanager
    async def lifespan(app):
        events.append("startup")
        yield {"greeting": "hello"}
        events.append("shutdown")

    app, closed = FastAPI(lifespan=lifespan), Bulkhead("secret-dependency")
    closed.pin(0)

    @closed
    async def refused():
        pass

    async def broken():
        raise KeyError("a bug")

    @app.get("/ok")
    @app.get("/health")
    async def ok(request: Request):
        events.append("ran")
        return request.state.greeting

    @app.get("/hold")
    async def hold():
        await gate.wait()

    @app.get("/status/{status}")
    async def status(status: int):
        return Response("mine", status)

    @app.get("/raise/{kind}")
    async def fail(kind: str):
        raise {"bug": KeyError, "timeout": TimeoutError, "custom": OSError}[kind]()

    @app.get("/refusal/{wrapping}")
    async def refusal(wrapping: str):
        try:
            await refused()
        except BulkheadFull as exc:
            group = ExceptionGroup("tasks", [exc])
            mixed = ExceptionGroup("tasks", [exc, KeyError("a bug")])
            wrappers = {"cause": RuntimeError(), "group": group, "mixed": mixed}
            if wrapping == "bare":
                raise
            raise wrappers.get(wrapping) or HTTPException(int(wrapping)) from exc

    @app.get("/stream")
    async def stream(then: str = ""):
        async def chunks():
            yield "first"
            await gate.wait()
            if then:
                await {"refusal": refused, "bug": broken}[then]()
            yield "last"

        return StreamingResponse(chunks())

    @app.post("/upload")
    async def upload(request: Request):
        events.append("reading")
        return len(await request.body())

    @app.websocket("/echo")
    async def echo(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())
        await websocket.close()

    return app


class Service:
    """Runs the app in the test's own event loop, so that a test can see its bulkhead."""

    def __init__(self, added):
        self.gate, self.events, self.samples = asyncio.Event(), [], Recorder()
        self.app, self.added = make_app(self.gate, self.events), added

    @asynccontextmanager
    async def running(self, limit=1, max_wait=0, root_path="", group=None, **options):
        self.group = group or BulkheadGroup(
            initial_limit=limit, max_wait=max_wait, policy=self.samples
        )
        self.bulkhead, app = self.group.bulkhead("asgi"), self.app
        if self.added:
            app.add_middleware(BulkheadMiddleware, group=self.group, **options)
        else:
            app = BulkheadMiddleware(app, group=self.group, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, root_path=root_path))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
            self.url = "http://{}:{}".format(*self.address)
            task = asyncio.create_task(server.serve([listener]))
            try:
                await until(lambda: server.started)
                async with httpx.AsyncClient(base_url=self.url, timeout=60, verify=False) as client:
                    yield client
                await self.idle()
            finally:
                self.gate.set()
                server.should_exit = True
                await task

    @asynccontextmanager
    async def full(self, client, **request):
        holder = asyncio.create_task(client.get("/hold", **request))
        await until(lambda: any(member.in_flight for member in self.group.values()))
        yield
        self.gate.set()
        assert (await holder).status_code == 200

    async def idle(self):
        await until(lambda: not any(member.in_flight for member in self.group.values()))


@pytest.fixture(params=[True, False], ids=["add_middleware", "wrapped"])
def either(request):
    """For what depends on whether Starlette's error page is inside the middleware or outside."""
    return Service(request.param)


@pytest.fixture
def service():
    return Service(added=True)


def logged_errors(caplog):
    return [record.exc_info[0] for record in caplog.records if record.levelno >= logging.ERROR]


async def test_the_excess_gets_503_with_retry_after_and_never_runs(either, caplog):
    async with either.running(retry_after=7) as client:
        async with either.full(client):
            refused = await client.get("/ok")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "7")
        assert "ran" not in either.events
        assert (await client.get("/ok")).json() == "hello"
    assert not logged_errors(caplog)


async def test_a_refused_head_or_upload_leaves_its_connection_usable(service):
    async with service.running() as client, service.full(client):
        for method, body in (("HEAD", None), ("POST", b"x" * 200_000), ("GET", None)):
            assert (await client.request(method, "/upload", content=body)).status_code == 503


async def test_each_key_has_its_own_bulkhead_and_none_bypasses(service):
    async with (
        service.running(key=lambda scope: scope["query_string"].decode() or None) as client,
        service.full(client, params="tenant=a"),
    ):
        replies = [await client.get(f"/ok{query}") for query in ("?tenant=a", "?tenant=b", "")]
    assert [reply.status_code for reply in replies] == [503, 200, 200]
    assert set(service.group) - {"asgi"} == {"tenant=a", "tenant=b"}


async def test_a_higher_priority_is_served_first(service):
    def priority(scope):
        return Priority.HIGH if scope["path"] == "/status/201" else Priority.LOW

    async with service.running(max_wait=None, priority=priority) as client:
        async with service.full(client):
            low = asyncio.create_task(client.get("/status/500"))
            await until(lambda: service.bulkhead.waiting == 1)
            high = asyncio.create_task(client.get("/status/201"))
            await until(lambda: service.bulkhead.waiting == 2)
        await asyncio.gather(low, high)
    assert service.samples.outcomes[1:] == [Outcome.SUCCESS, Outcome.FAILURE]


@pytest.mark.parametrize(
    ("exempt", "root_path"),
    [
        (["/health"], ""),
        ("/health", ""),
        ({"/health/"}, "/api"),
        (lambda scope: scope["path"] == "/health", ""),
    ],
)
async def test_a_health_check_is_exempt(service, exempt, root_path):
    async with service.running(exempt=exempt, root_path=root_path) as client:
        service.bulkhead.pin(0)
        replies = [await client.get(path) for path in ("/health?deep=1", "/healthy", "/", "/ok")]
    assert [reply.status_code for reply in replies] == [200, 503, 503, 503]
    assert service.samples.outcomes == []


async def test_lifespan_and_websockets_pass_a_closed_bulkhead(either):
    before = asyncio.all_tasks()
    async with either.running(), aiohttp.ClientSession() as session:
        either.bulkhead.pin(0)
        async with session.ws_connect(f"{either.url}/echo") as websocket:
            await websocket.send_str("ping")
            assert await websocket.receive_str() == "ping"
    assert either.events == ["startup", "shutdown"]
    assert either.bulkhead.stats().rejected == 0
    await until(lambda: asyncio.all_tasks() == before)


async def test_the_policy_is_consulted_while_every_request_hangs(service):
    async with service.running() as client, service.full(client):
        ticks = service.samples.ticks
        await until(lambda: service.samples.ticks > ticks)


async def test_the_status_gives_the_outcome_and_reaches_the_client_unchanged(service):
    expected = {200: "success", 404: "success", 500: "failure", 429: "overload", 503: "overload"}
    async with service.running(max_wait=None) as client:
        for status in expected:
            reply = await client.get(f"/status/{status}")
            assert (reply.status_code, reply.text) == (status, "mine")
    assert service.samples.outcomes == list(expected.values())


async def test_an_exception_is_classified_and_still_reaches_the_server(either, caplog):
    group = BulkheadGroup(policy=either.samples, overload_on=OSError)
    async with either.running(group=group) as client:
        for kind in ("bug", "timeout", "custom"):
            reply = await client.get(f"/raise/{kind}", headers={"Connection": "close"})
            assert reply.status_code == 500
    assert either.samples.outcomes == ["failure", "overload", "overload"]
    assert logged_errors(caplog) == [KeyError, TimeoutError, OSError]


async def test_a_refusal_in_a_handler_becomes_503_and_is_no_sample(either, caplog):
    async with either.running(max_wait=None) as client:
        for wrapping in ("bare", "cause", "group", "500"):
            reply = await client.get(f"/refusal/{wrapping}")
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert "secret" not in reply.text
    assert either.samples.outcomes == logged_errors(caplog) == []


async def test_a_refusal_becomes_503_on_an_exempt_path_and_through_other_middleware(either):
    either.app.middleware("http")(lambda request, call_next: call_next(request))
    async with either.running(exempt="/refusal/bare") as client:
        assert (await client.get("/refusal/bare")).status_code == 503
        assert (await client.get("/refusal/cause")).status_code == 503


async def test_the_apps_own_answer_to_a_refusal_stands_and_is_no_sample(either):
    async with either.running() as client:
        assert (await client.get("/refusal/429")).status_code == 429
    assert either.samples.outcomes == []


async def test_a_bug_beside_a_refusal_is_not_swallowed(either, caplog):
    async with either.running() as client:
        assert (await client.get("/refusal/mixed")).status_code == 503
    assert logged_errors(caplog) == [ExceptionGroup]


async def test_a_stream_holds_its_slot_but_its_length_is_not_latency(service):
    async with service.running() as client, client.stream("GET", "/stream") as reply:
        assert (await client.get("/ok")).status_code == 503
        await asyncio.sleep(0.1)
        service.gate.set()
        assert await reply.aread() == b"firstlast"
    assert service.samples.holds[0] - service.samples.latencies[0] >= 0.09


async def test_a_slow_upload_is_not_latency(service):
    async def body():
        await until(lambda: "reading" in service.events)
        yield b"a"
        await asyncio.sleep(0.1)
        yield b"b"

    async with service.running() as client:
        assert (await client.post("/upload", content=body())).json() == 2
    assert service.samples.holds[0] - service.samples.latencies[0] >= 0.09


@pytest.mark.parametrize(("then", "outcomes"), [("bug", ["failure"]), ("refusal", [])])
async def test_an_exception_in_mid_stream_breaks_the_reply(either, then, outcomes):
    async with either.running() as client, client.stream("GET", f"/stream?then={then}") as reply:
        either.gate.set()
        with pytest.raises(httpx.RemoteProtocolError):
            await reply.aread()
    assert either.samples.outcomes == outcomes


async def test_a_disconnect_in_mid_stream_frees_the_slot_and_is_no_failure(either):
    async with either.running() as client, client.stream("GET", "/stream"):
        assert either.bulkhead.in_flight == 1
    assert either.samples.outcomes == ["success"]


async def test_a_disconnect_in_mid_upload_frees_the_slot_and_is_no_sample(either):
    async with either.running():
        with socket.create_connection(either.address) as client:
            client.sendall(b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nabc")
            await until(lambda: "reading" in either.events)
    assert either.samples.outcomes == []


@pytest.mark.parametrize("body", [b"", b"x" * 100_000], ids=["no body", "body"])
async def test_no_handler_runs_for_a_client_that_left_while_queued(either, body, caplog):
    head = b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body)
    async with either.running(max_wait=None) as client, either.full(client):
        _, writer = await asyncio.open_connection(*either.address)
        writer.write(head + body)
        await until(lambda: either.bulkhead.waiting == 1)
        writer.close()
        await until(lambda: either.bulkhead.waiting == 0)
    assert "reading" not in either.events
    assert (either.bulkhead.stats().admitted, logged_errors(caplog)) == (1, [])


@pytest.mark.parametrize("size", [0, 10, 3_000_000])
async def test_a_queued_client_that_stays_loses_none_of_its_body(either, size):
    async with either.running(max_wait=None) as client:
        async with either.full(client):
            upload = asyncio.create_task(client.post("/upload", content=b"x" * size))
            await until(lambda: either.bulkhead.waiting == 1)
        assert (await upload).json() == size


async def test_a_queued_client_that_asks_first_is_told_to_send_only_once_admitted(service):
    head = b"POST /upload HTTP/1.1\r\nHost: a\r\nExpect: 100-Continue\r\nContent-Length: 2\r\n\r\n"
    async with service.running(max_wait=0.01) as client:
        async with service.full(client):
            reader, writer = await asyncio.open_connection(*service.address)
            writer.write(head)
            assert await reader.readexactly(12) == b"HTTP/1.1 503"
            writer.close()
            service.group.max_wait = None
            reader, writer = await asyncio.open_connection(*service.address)
            writer.write(head)
            await until(lambda: service.bulkhead.waiting == 1)
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(b"ab")
        assert await reader.readexactly(12) == b"HTTP/1.1 200"
        writer.close()


async def test_a_quota_says_when_to_retry(service):
    async with service.running(group=BulkheadGroup(quotas=[Quota(1, per=3600)])) as client:
        served, refused = await client.get("/ok"), await client.get("/ok")
    assert (served.status_code, refused.status_code) == (200, 503)
    assert 3500 < int(refused.headers["Retry-After"]) <= 3600


async def test_the_log_tells_a_dependencys_503_from_the_services_own(either, caplog):
    caplog.set_level(logging.DEBUG, "aiobulkhead")
    async with either.running() as client:
        for wrapping in ("bare", "cause", "503"):
            assert (await client.get(f"/refusal/{wrapping}")).status_code == 503
            await either.idle()
        async with either.full(client):
            assert (await client.get("/ok")).status_code == 503
    blamed = [record for record in caplog.records if hasattr(record, "dependency")]
    assert [record.levelname for record in blamed] == ["WARNING", "DEBUG", "DEBUG"]
    assert "'GET /refusal/bare'" in blamed[0].message and "'secret-dependency'" in blamed[0].message
    assert sum("bulkhead 'asgi' is refusing" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_requests_queued_for_handlers_that_never_await_are_shed(service, run):
    """Blocking calls fill the accept queue while the server's loop stands still."""

    async def statuses():
        async with service.running(limit=3):
            clients = [socket.create_connection(service.address) for _ in range(20)]
            for client in clients:
                client.sendall(b"GET /ok HTTP/1.1\r\nHost: a\r\n\r\n")
            replies = Counter()
            for client in clients:
                with client:
                    replies[await asyncio.to_thread(client.recv, 12)] += 1
            return replies

    assert run(statuses()) == {b"HTTP/1.1 200": 3, b"HTTP/1.1 503": 17}


def test_under_hypercorn_on_trio_a_queued_client_may_leave_or_stay():
    events, head = [], b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc"
    middleware = BulkheadMiddleware(make_app(None, events), max_wait=None)
    bulkhead = middleware.group.bulkhead("asgi")
    bulkhead.pin(0)

    async def waiting(count):
        while bulkhead.waiting != count:
            await trio.sleep(0.005)

    async def main():
        config, stop = hypercorn.Config(), trio.Event()
        config.bind, config.errorlog = "127.0.0.1:0", None
        serve = partial(hypercorn.trio.serve, middleware, config, shutdown_trigger=stop.wait)
        async with trio.open_nursery() as nursery:
            (url,) = await nursery.start(serve)
            async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port) as stays:
                async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port) as leaves:
                    await stays.send_all(head)
                    await leaves.send_all(head)
                    await waiting(2)
                await waiting(1)
                bulkhead.unpin()
                reply = b""
                while not reply.endswith(b"\r\n\r\n3"):
                    reply += await stays.receive_some()
            stop.set()

    trio.run(main)
    assert events == ["startup", "reading", "shutdown"]


# What uvicorn never does, or what needs exact times, takes a bare ASGI call.


async def answer(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


async def call(middleware, send=None):
    sent = asyncio.Queue()
    await middleware({"type": "http", "path": "/"}, None, send or sent.put)
    return None if sent.empty() else sent.get_nowait()["status"]


async def test_the_wait_for_the_event_loop_is_latency():
    async def busy(*arguments):
        time.sleep(0.01)
        await answer(*arguments)

    middleware = BulkheadMiddleware(busy, policy=(samples := Recorder()))
    await asyncio.gather(*(call(middleware) for _ in range(5)))
    assert samples.latencies[-1] >= 0.05


@on_virtual_time
async def test_an_endless_trickle_of_arrivals_does_not_starve_an_admitted_request():
    middleware, requests = BulkheadMiddleware(answer, max_limit=1), []
    for _ in range(100):
        requests.append(asyncio.create_task(call(middleware)))
        await asyncio.sleep(0)
    assert requests[0].done() and requests[0].result() == 200
    await asyncio.gather(*requests)


async def test_a_send_that_raises_because_the_client_left_is_no_failure():
    async def send(message):
        raise ConnectionResetError

    middleware = BulkheadMiddleware(answer, policy=(samples := Recorder()))
    with pytest.raises(ConnectionResetError):
        await call(middleware, send)
    assert samples.outcomes == ["success"]


async def test_an_app_that_sends_nothing_has_failed():
    middleware = BulkheadMiddleware(lambda *_: asyncio.sleep(0), policy=(samples := Recorder()))
    await call(middleware)
    assert samples.outcomes == ["failure"]


@pytest.mark.parametrize("turns", range(4))
async def test_a_cancelled_request_frees_its_slot(turns):
    middleware = BulkheadMiddleware(lambda *_: asyncio.Event().wait())
    request = asyncio.create_task(call(middleware))
    for _ in range(turns):
        await asyncio.sleep(0)
    request.cancel()
    await asyncio.wait([request])
    assert request.cancelled()
    assert middleware.group.bulkhead("asgi").in_flight == 0


async def test_options_are_the_bulkheads_and_enforce_false_admits_everything():
    middleware = BulkheadMiddleware(answer, initial_limit=2, policy=Fixed(), enforce=False)
    assert await asyncio.gather(*(call(middleware) for _ in range(5))) == [200] * 5
    assert middleware.group["asgi"].stats().would_reject == 3


@pytest.mark.parametrize(
    "options",
    [
        {"group": "asgi"},
        {"max_limit": 5, "group": BulkheadGroup()},
        {"key": "path"},
        {"priority": Priority.HIGH},
        {"kind": "search"},
        {"tenant": "x-tenant"},
        {"exempt": ["health"]},
        {"exempt": True},
        {"retry_after": 0.5},
        {"retry_after": -1},
        {"max_wait": -1},
        {"max_limt": 5},
    ],
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        BulkheadMiddleware(answer, **options)
