"""Each row of the rules, with the error that the real client raises on loopback."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import asyncpg
import botocore.config
import botocore.exceptions
import botocore.session
import grpc
import httpx
import openai
import psycopg
import pytest
import redis
import requests
import sqlalchemy
import valkey
from botocore.retries.standard import ThrottledRetryableChecker
from sqlalchemy.ext.asyncio import create_async_engine

from aiobulkhead import Bulkhead
from aiobulkhead._outcomes.defaults import (
    is_hopeless,
    needs_body,
    outcome_of_event,
    outcome_of_exception,
    outcome_of_response,
)
from aiobulkhead._outcomes.waits import retry_after_in
from examples.postgres import throwaway_postgres
from tests.support.redis_server import redis_server

DATE = "Mon, 01 Jan 2001 00:00:00 GMT"  # far from our own clock
EPOCH = 978307200


class Replier(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.wfile.write(self.server.reply)

    do_POST = do_GET


@pytest.fixture(scope="module")
def replying():
    """`replying(status, body, headers)` is the URL of a server that answers just that."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Replier)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def reply(status, body="", headers=None):
        body = body if isinstance(body, str) else json.dumps(body)
        usual = {"content-type": "application/json", "connection": "close", "date": DATE}
        fields = usual | {"content-length": len(body)} | (headers or {})
        lines = [f"HTTP/1.1 {status} X", *(f"{k}: {v}" for k, v in fields.items()), "", body]
        server.reply = "\r\n".join(lines).encode()
        return f"http://127.0.0.1:{server.server_port}"

    yield reply
    server.shutdown()
    server.server_close()


@contextmanager
def raises(kind, outcome, *, hopeless=False, wait=None):
    with pytest.raises(kind) as raised:
        yield raised
    exc = raised.value
    assert (outcome_of_exception(exc), is_hopeless(exc)) == (outcome, hopeless)
    assert retry_after_in(exc) == wait


@pytest.fixture
async def grpc_address():
    inside = 0

    async def abort(request, context):
        code, _, pushback = request.decode().partition(" ")
        trailers = [("grpc-retry-pushback-ms", pushback)] if pushback else []
        await context.abort(grpc.StatusCode[code], "no", tuple(trailers))

    async def capped_at_five(request, context):
        nonlocal inside
        if inside >= 5:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        inside += 1
        await asyncio.sleep(0.02)
        inside -= 1
        return request

    methods = {"Abort": abort, "Capped": capped_at_five}
    handlers = {name: grpc.unary_unary_rpc_method_handler(fn) for name, fn in methods.items()}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


@pytest.mark.parametrize(
    ("asked", "outcome", "more"),
    [
        (b"RESOURCE_EXHAUSTED", "overload", {}),
        (b"UNAVAILABLE", "overload", {}),
        (b"DEADLINE_EXCEEDED", "overload", {}),
        (b"INTERNAL", "failure", {}),
        (b"UNAVAILABLE 2500", "overload", {"wait": 2.5}),
        (b"UNAVAILABLE -1", "overload", {"hopeless": True}),
    ],
)
async def test_grpc_codes_and_pushback(grpc_address, asked, outcome, more):
    async with grpc.aio.insecure_channel(grpc_address) as channel:
        with raises(grpc.RpcError, outcome, **more):
            await channel.unary_unary("/test/Abort")(asked)
    with grpc.insecure_channel(grpc_address) as channel, raises(grpc.RpcError, outcome, **more):
        await asyncio.to_thread(channel.unary_unary("/test/Abort"), asked)


async def test_grpc_message_that_is_too_large_is_hopeless(grpc_address):
    options = [("grpc.max_receive_message_length", 10)]
    async with grpc.aio.insecure_channel(grpc_address, options) as channel:
        with raises(grpc.RpcError, "failure", hopeless=True):
            await channel.unary_unary("/test/Capped")(b"x" * 100)


async def test_map_loses_nothing_to_a_capped_grpc_server(grpc_address):
    items = [b"%d" % n for n in range(30)]
    async with grpc.aio.insecure_channel(grpc_address) as channel:

        async def call(item):
            return await channel.unary_unary("/test/Capped")(item)

        async with Bulkhead("grpc", initial_limit=8).map(call, items, retries=10) as results:
            assert [reply async for reply in results] == items


def aws(service, url):
    return botocore.session.Session().create_client(
        service,
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
    )


def test_every_code_that_botocore_calls_throttling_is_overload(replying):
    client = aws("dynamodb", replying(200))
    throttles = dict.fromkeys(ThrottledRetryableChecker._THROTTLED_ERROR_CODES, "overload")
    for code, outcome in (throttles | {"ValidationException": "success"}).items():
        replying(400, {"__type": f"com.amazonaws#{code}"})
        with raises(botocore.exceptions.ClientError, outcome):
            client.list_tables()


def test_s3_slow_down_is_overload_and_other_errors_follow_their_status(replying):
    client = aws("s3", replying(200))
    for status, code, outcome in [
        (503, "SlowDown", "overload"),
        (500, "InternalError", "failure"),
        (404, "NoSuchKey", "success"),
    ]:
        replying(status, f"<Error><Code>{code}</Code></Error>", {"Retry-After": 3})
        with raises(botocore.exceptions.ClientError, outcome, wait=3):
            client.get_object(Bucket="bucket", Key="key")


async def test_postgres_through_each_driver(monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "utf8")  # or psycopg hands SQLAlchemy bytes
    with throwaway_postgres() as dsn:
        admin = await asyncpg.connect(dsn)
        await admin.execute("CREATE ROLE nobody LOGIN PASSWORD 'pw' CONNECTION LIMIT 0")
        full = "postgresql://nobody:pw@" + dsn.partition("@")[2]
        slow = "SET statement_timeout = 5", "SELECT pg_sleep(60)"
        cancelled = ("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(60)",)
        for run in (by_asyncpg, by_psycopg, by_sqlalchemy("asyncpg"), by_sqlalchemy("psycopg")):
            for address, statements, outcome in [
                (full, (), "overload"),
                (dsn, slow, "overload"),
                (dsn, cancelled, "failure"),
                (dsn, ("SELECT 'too many clients', 1 / 0",), "failure"),
            ]:
                with raises(Exception, outcome):
                    await run(address, statements)
        await admin.close()


async def by_asyncpg(dsn, statements):
    async with AsyncExitStack() as stack:
        connection = await asyncpg.connect(dsn)
        stack.push_async_callback(connection.close)
        for statement in statements:
            await connection.execute(statement)


async def by_psycopg(dsn, statements):
    async with await psycopg.AsyncConnection.connect(dsn) as connection:
        for statement in statements:
            await connection.execute(statement)


def by_sqlalchemy(driver):
    async def run(dsn, statements):
        url = dsn.replace("postgresql", f"postgresql+{driver}", 1)
        async with create_async_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            for statement in statements:
                await connection.execute(sqlalchemy.text(statement))

    return run


@pytest.mark.parametrize("library", [redis, valkey])
def test_redis_at_maxclients_is_overload(library):
    with redis_server() as server, redis.Redis(port=server.port, host="127.0.0.1") as holder:
        holder.config_set("maxclients", 1)
        for _ in range(100):  # the server hangs up at once, which can beat its own message
            with pytest.raises(library.ConnectionError) as raised:
                library.Connection(host="127.0.0.1", port=server.port).connect()
            if "max number" in str(raised.value):
                break
        assert outcome_of_exception(raised.value) == "overload"


@pytest.mark.parametrize(
    ("message", "headers", "outcome", "wait"),
    [
        ("", {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": EPOCH + 90}, "overload", 90),
        ("", {"Retry-After": "Mon, 01 Jan 2001 00:00:07 GMT"}, "overload", 7),
        ("You have exceeded a secondary rate limit.", {}, "overload", 60),
        ("Must have admin rights.", {"X-RateLimit-Remaining": 4999}, "success", None),
    ],
)
def test_githubs_403_is_overload_only_for_a_rate_limit(replying, message, headers, outcome, wait):
    url = replying(403, {"message": message}, headers)
    for get, error in [(httpx.get, httpx.HTTPStatusError), (requests.get, requests.HTTPError)]:
        response = get(url)
        assert needs_body(403, response.headers)
        assert outcome_of_response(403, response.headers, response.content) == outcome
        with raises(error, outcome, wait=wait):
            response.raise_for_status()


def ask(sdk, url, prompt="hello", **options):
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
    make = openai.OpenAI if sdk is openai else anthropic.Anthropic
    with make(base_url=url, api_key="dummy", max_retries=0) as client:
        endpoint = client.chat.completions if sdk is openai else client.messages
        return list(endpoint.create(**request, **options))


@pytest.mark.parametrize(
    ("kind", "outcome"), [("overloaded_error", "overload"), ("api_error", "failure")]
)
def test_anthropics_error_inside_a_stream(replying, kind, outcome):
    event = f"event: error\ndata: {json.dumps({'type': 'error', 'error': {'type': kind}})}\n\n"
    with raises(anthropic.APIStatusError, outcome):
        ask(anthropic, replying(200, event, {"content-type": "text/event-stream"}), stream=True)
    assert outcome_of_event(event.encode()) == (outcome if outcome == "overload" else None)


def test_model_that_quotes_an_overload_event_is_not_one():
    text = json.dumps({"type": "overloaded_error"})
    assert outcome_of_event(f"data: {json.dumps({'text': text})}\n\n".encode()) is None


LONG = "word" * 2000


@pytest.mark.parametrize(
    ("sdk", "error", "headers", "prompt", "hopeless"),
    [
        (openai, {"code": "insufficient_quota"}, {}, "", True),
        (anthropic, {"details": {"error_code": "enforced_spend_limit_reached"}}, {}, "", True),
        (anthropic, {}, {"x-should-retry": "false"}, "", True),
        (openai, {"message": "Request too large for m: Limit 9, Requested 10."}, {}, "", True),
        (openai, {}, {"x-ratelimit-limit-tokens": 1000}, LONG, True),
        (anthropic, {}, {"anthropic-ratelimit-input-tokens-limit": 1000}, LONG, True),
        (openai, {}, {"x-ratelimit-limit-tokens": 1500}, f"data:image/png;base64,{LONG}", False),
        (openai, {}, {"x-ratelimit-limit-tokens": 0}, LONG, False),
        (openai, {"code": "rate_limit_exceeded"}, {"x-ratelimit-limit-tokens": 3000}, LONG, False),
    ],
    ids=range(9),
)
def test_429_that_no_wait_will_mend_is_not_overload(
    replying, sdk, error, headers, prompt, hopeless
):
    outcome = "failure" if hopeless else "overload"
    with raises(sdk.RateLimitError, outcome, hopeless=hopeless) as raised:
        ask(sdk, replying(429, {"error": error}, headers), prompt)
    response, sent = raised.value.response, raised.value.request.content
    assert outcome_of_response(429, response.headers, response.content, sent) == outcome


@pytest.mark.parametrize(
    ("status", "headers", "outcome"),
    [
        ("nonsense", {}, "failure"),
        (200, {"content-length": "many"}, "failure"),
        (200, {"content-type": "text/html"}, "failure"),
        (429, {"content-type": "text/html"}, "overload"),
    ],
)
async def test_reply_that_aiohttp_cannot_parse_is_no_success(replying, status, headers, outcome):
    async with aiohttp.ClientSession() as session:
        with raises(aiohttp.ClientResponseError, outcome):
            async with session.get(replying(status, "<p>", headers)) as response:
                await response.json()


def test_classifying_does_not_read_a_streamed_body(replying):
    with requests.get(replying(429, "[1]"), stream=True) as response:
        with raises(requests.HTTPError, "overload"):
            response.raise_for_status()
        assert response.raw.read() == b"[1]"
