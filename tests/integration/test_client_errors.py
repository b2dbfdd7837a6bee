"""Each row of the rules, with the error that the real client raises on loopback."""

import asyncio
import json
import select
import socket
import struct
import threading
import urllib.request
import zlib
from contextlib import AsyncExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import asyncpg
import boto3
import boto3.s3.transfer
import botocore.config
import botocore.exceptions
import grpc
import httpx
import openai
import psycopg
import pytest
import redis
import requests
import sqlalchemy
import urllib3
import valkey
from botocore.retries.standard import ThrottledRetryableChecker
from sqlalchemy.ext.asyncio import create_async_engine

from aiobulkhead import Bulkhead
from aiobulkhead._batch import retries
from aiobulkhead._outcomes.defaults import (
    is_hopeless,
    is_unreachable,
    needs_body,
    outcome_of_exception,
    outcome_of_response,
)
from aiobulkhead._outcomes.event_stream import EventStreamWatcher
from aiobulkhead._outcomes.waits import retry_after_in
from examples.postgres import throwaway_postgres
from tests.support.redis_server import redis_server

DATE = "Mon, 01 Jan 2001 00:00:00 GMT"  # far from our own clock
EPOCH = 978307200


@pytest.fixture(autouse=True)
def no_aws_metadata_service(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Replier(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        hang = self.server.hang
        self.wfile.write(self.server.reply)
        if hang:
            self.rfile.read()  # until the client gives up

    do_POST = do_PUT = do_GET


@pytest.fixture(scope="module")
def replying():
    """`replying(status, body, headers)` is the URL of a server that answers just that.

    With `hang_after`, it sends only that part of the reply and then falls silent.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), Replier)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def reply(status, body="", headers=None, hang_after=None):
        body = body if isinstance(body, (str, bytes)) else json.dumps(body)
        body = body.encode() if isinstance(body, str) else body
        usual = {"content-type": "application/json", "connection": "close", "date": DATE}
        fields = usual | {"content-length": len(body)} | (headers or {})
        lines = [f"HTTP/1.1 {status} X", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        server.reply = ("\r\n".join(lines).encode() + body)[:hang_after]
        server.hang = hang_after is not None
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
    assert not is_unreachable(exc)  # each of these servers is up


@pytest.fixture
async def grpc_address():
    inside = 0

    async def abort(request, context):
        asked, _, details = request.decode().partition(": ")
        code, _, pushback = asked.partition(" ")
        trailers = [("grpc-retry-pushback-ms", pushback)] if pushback else []
        await context.abort(grpc.StatusCode[code], details or "no", tuple(trailers))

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
        (b"UNAVAILABLE soon", "overload", {"hopeless": True}),
        (b"UNAVAILABLE 1.5", "overload", {"hopeless": True}),
        (b"UNAVAILABLE 0", "overload", {}),
        (b"RESOURCE_EXHAUSTED: message rate exceeds the quota", "overload", {}),
        *(
            (b"RESOURCE_EXHAUSTED: " + details, "failure", {"hopeless": True})
            for details in (
                b"grpc: received message larger than max (9 vs. 4)",
                b"gRPC message exceeds maximum size 4: 9",
                b"Received message exceeds the maximum configured message size.",
                b"Received message that decompresses to a size larger than 4",
            )
        ),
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


async def test_grpc_metadata_that_is_too_large_is_hopeless(grpc_address):
    async with grpc.aio.insecure_channel(grpc_address) as channel:
        with raises(grpc.RpcError, "failure", hopeless=True):
            await channel.unary_unary("/test/Capped")(b"", metadata=[("token", "x" * 40_000)])


@pytest.mark.parametrize(("text", "hopeless"), [("soon", True), ("", True), ("20", False)])
def test_pushback_that_grpc_has_not_normalised_is_read_the_same(text, hopeless):
    trailers = grpc.aio.Metadata(("grpc-retry-pushback-ms", text))
    error = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), trailers)
    assert is_hopeless(error) == hopeless


async def test_map_loses_nothing_to_a_capped_grpc_server(grpc_address):
    items = [b"%d" % n for n in range(30)]
    async with grpc.aio.insecure_channel(grpc_address) as channel:

        async def call(item):
            return await channel.unary_unary("/test/Capped")(item)

        async with Bulkhead("grpc", initial_limit=8).map(call, items, retries=10) as results:
            assert [reply async for reply in results] == items


def aws(service, url, **config):
    return boto3.Session().client(
        service,
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(
            retries={"total_max_attempts": 1}, defaults_mode="legacy", **config
        ),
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


@pytest.mark.parametrize(
    ("status", "code", "outcome"),
    [(503, "SlowDown", "overload"), (500, "InternalError", "failure"), (404, "Gone", "success")],
)
def test_failed_s3_upload_is_read_as_the_error_inside_it(replying, tmp_path, status, code, outcome):
    (file := tmp_path / "SlowDown").touch()
    url = replying(status, f"<Error><Code>{code}</Code></Error>", {"Retry-After": 3})
    # With threads, a race in s3transfer's shutdown now and then unlinks the error inside.
    config = boto3.s3.transfer.TransferConfig(use_threads=False)
    with raises(boto3.exceptions.S3UploadFailedError, outcome, wait=3):
        aws("s3", url).upload_file(str(file), "bucket", "key", Config=config)


def test_s3_download_that_keeps_timing_out_is_overload(replying, tmp_path, monkeypatch):
    monkeypatch.setattr(Replier, "do_HEAD", Replier.do_GET, raising=False)
    client = aws("s3", replying(200, "body", {"etag": "1"}, hang_after=-1), read_timeout=0.5)
    config = boto3.s3.transfer.TransferConfig(num_download_attempts=1)
    with raises(boto3.exceptions.RetriesExceededError, "overload"):
        client.download_file("bucket", "key", str(tmp_path / "file"), Config=config)


def aws_error_event(kind):
    """One frame of AWS's binary event stream."""
    headers = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in [(b":message-type", b"exception"), (b":exception-type", kind.encode())]
    )
    payload = b'{"message": "no"}'
    frame = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack("!I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack("!I", zlib.crc32(frame))


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        ("throttlingException", "overload"),
        ("serviceUnavailableException", "overload"),
        ("validationException", "failure"),
    ],
)
def test_bedrocks_error_inside_a_stream(replying, kind, outcome):
    headers = {"content-type": "application/vnd.amazon.eventstream"}
    url = replying(200, aws_error_event(kind), headers)
    reply = aws("bedrock-runtime", url).invoke_model_with_response_stream(modelId="m", body=b"{}")
    with raises(botocore.exceptions.EventStreamError, outcome):
        list(reply["body"])
    keys = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
    with (
        anthropic.AnthropicBedrock(base_url=url, max_retries=0, **keys) as client,
        raises(anthropic.APIStatusError, outcome),
    ):
        list(client.messages.create(model="m", max_tokens=9, messages=[], stream=True))


def get_with_retries(url, max_retries, **options):
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=max_retries))
        return session.get(url, **options)


@pytest.mark.parametrize(
    ("status", "outcome"), [(429, "overload"), (503, "overload"), (500, "failure")]
)
def test_exhausted_retries_are_read_as_the_last_status(replying, status, outcome):
    url = replying(status) + "/too many 503 error responses"
    retry = urllib3.Retry(1, status_forcelist=[status])
    with raises(requests.exceptions.RetryError, outcome):
        get_with_retries(url, retry)
    with urllib3.PoolManager() as pool, raises(urllib3.exceptions.MaxRetryError, outcome):
        pool.request("GET", url, retries=retry)


def test_timeout_that_is_wrapped_in_a_connection_error_is_overload(replying):
    silent = replying(200, hang_after=0)
    with raises(requests.ConnectionError, "overload"):
        get_with_retries(silent, 1, timeout=(60, 0.02))
    with urllib3.PoolManager() as pool, raises(urllib3.exceptions.MaxRetryError, "overload"):
        pool.request("GET", silent, retries=1, timeout=urllib3.Timeout(60, read=0.02))
    with raises((requests.ConnectionError, requests.ReadTimeout), "overload"):
        requests.get(replying(200, "body", hang_after=-1), timeout=(60, 0.2))


def test_timeout_while_a_request_is_being_sent_is_overload():
    with socket.create_server(("127.0.0.1", 0)) as never_reads:
        url, body = f"http://127.0.0.1:{never_reads.getsockname()[1]}", bytes(32 << 20)
        with raises(requests.ConnectionError, "overload"):
            requests.post(url, body, timeout=0.1)
        with raises(urllib.error.URLError, "overload"):
            urllib.request.urlopen(url, body, timeout=0.1)


def test_other_wrapped_errors_stay_failures(replying):
    with raises(requests.ConnectionError, "failure"):
        get_with_retries(replying("nonsense"), 1)
    with urllib3.PoolManager() as pool, raises(urllib3.exceptions.MaxRetryError, "failure"):
        pool.request("GET", replying(302, "", {"location": "/"}), retries=1)


def test_error_that_holds_a_response_is_read_by_it_whatever_it_wraps(replying):
    with raises(requests.HTTPError, "overload"):
        raise requests.HTTPError(ValueError("not JSON"), response=requests.get(replying(429)))


def test_callers_own_error_is_not_read_as_the_one_that_it_was_handling(replying):
    with raises(KeyError, "failure"):
        try:
            requests.get(replying(429)).raise_for_status()
        except requests.HTTPError as error:
            error.response.headers["no such header"]


async def test_postgres_ending_an_idle_session_is_not_overload():
    with throwaway_postgres() as dsn:
        for setting, autocommit, sqlstate in [
            ("idle_session_timeout", True, "57P05"),
            ("idle_in_transaction_session_timeout", False, "25P03"),
        ]:
            with psycopg.connect(dsn, autocommit=autocommit) as connection:
                connection.execute(f"SET {setting} = 10")
                select.select([connection], [], [], 60)
                with raises(psycopg.errors.lookup(sqlstate), "failure"):
                    connection.execute("SELECT 1")
            with raises(asyncpg.PostgresError, "failure"):  # if it comes while a query is sent
                raise asyncpg.PostgresError.new({"C": sqlstate, "M": "terminating connection"})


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
    assert EventStreamWatcher().feed(event.encode()) == (None if outcome == "success" else outcome)


def sse(data, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


EVENTS = {"content-type": "text/event-stream"}
RATE_LIMIT = {"type": "tokens", "code": "rate_limit_exceeded", "message": "Rate limit reached"}


@pytest.mark.parametrize(
    ("error", "outcome", "hopeless"),
    [
        (RATE_LIMIT, "overload", False),
        ({"type": "too_many_requests", "code": None}, "overload", False),
        ({"type": "server_error", "code": "server_is_overloaded"}, "overload", False),
        ({"code": "429"}, "overload", False),
        ({"code": 503}, "overload", False),
        (RATE_LIMIT | {"message": "Request too large for m"}, "failure", True),
        ({"type": "insufficient_quota", "code": "insufficient_quota"}, "failure", True),
        ({"type": "server_error", "message": "not rate_limit_exceeded"}, "failure", False),
    ],
)
def test_openais_error_inside_a_stream(replying, error, outcome, hopeless):
    chat, responses = sse({"error": error}), sse({"type": "error", "error": error}, "error")
    with raises(openai.APIError, outcome, hopeless=hopeless):
        ask(openai, replying(200, chat, EVENTS), stream=True)
    azure = {"azure_endpoint": replying(200, responses, EVENTS), "api_version": "preview"}
    with (
        openai.AzureOpenAI(api_key="dummy", **azure) as client,
        raises(openai.APIError, outcome, hopeless=hopeless),
    ):
        list(client.responses.create(model="m", input="hello", stream=True))
    assert [EventStreamWatcher().feed(body.encode()) for body in (chat, responses)] == [outcome] * 2


@pytest.mark.parametrize(
    ("sdk", "error", "attempts"),
    [
        (openai, RATE_LIMIT, 2),
        (anthropic, {"type": "rate_limit_error"}, 2),
        (openai, RATE_LIMIT | {"message": "Request too large for m"}, 1),
        (openai, {"type": "invalid_request_error", "message": "rate_limit_exceeded"}, 1),
        (anthropic, {"type": "invalid_request_error", "message": "overloaded_error"}, 1),
    ],
)
def test_map_retries_only_a_rate_limit_inside_a_stream(replying, monkeypatch, sdk, error, attempts):
    monkeypatch.setattr(retries, "FIRST_BACKOFF", 0.001)
    calls = []

    def call(prompt):
        calls.append(prompt)
        body = sse({"type": "error", "error": error}, "error") if len(calls) == 1 else ""
        return ask(sdk, replying(200, body, EVENTS), prompt, stream=True)

    with suppress(sdk.APIError), Bulkhead("llm").map(call, ["hello"], retries=1) as results:
        assert list(results) == [[]]
    assert len(calls) == attempts


def test_model_that_quotes_an_overload_event_is_not_one():
    text = json.dumps({"type": "overloaded_error"})
    assert EventStreamWatcher().feed(f"data: {json.dumps({'text': text})}\n\n".encode()) is None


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


def text(words, cached=False):
    return {"type": "text", "text": words} | (CACHED if cached else {})


CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize(
    ("prompt", "options", "hopeless"),
    [
        ([text(LONG, cached=True), text("why?")], {}, False),
        ([text(LONG), text("end", cached=True)], {}, False),
        ([text("why?", cached=True)], {"system": LONG}, False),
        ("why?", {"system": [text(LONG, cached=True)]}, False),
        ("why?", {"tools": [{"name": "t", "description": LONG} | CACHED]}, False),
        (LONG, CACHED, False),
        (LONG, {"system": [text("Be brief.", cached=True)]}, True),
        ([text("start", cached=True), text(LONG)], {}, True),
        ([text(LONG) | {"cache_control": None}], {}, True),
        (LONG + json.dumps(CACHED), {}, True),
    ],
    ids=range(10),
)
def test_only_the_uncached_part_of_a_prompt_can_be_too_large(replying, prompt, options, hopeless):
    url = replying(429, {"error": {}}, {"anthropic-ratelimit-input-tokens-limit": 1000})
    with raises(anthropic.RateLimitError, "failure" if hopeless else "overload", hopeless=hopeless):
        ask(anthropic, url, prompt, **options)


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
