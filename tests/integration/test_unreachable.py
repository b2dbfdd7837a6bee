"""Which errors say that a dependency is down, as each real client raises them on loopback."""

import asyncio
import errno
import os
import socket
import ssl
import threading
import urllib.request
from contextlib import suppress

import aiohttp
import anthropic
import asyncpg
import botocore.config
import botocore.session
import grpc
import httpx
import httpx2
import openai
import psycopg
import pytest
import redis
import requests
import sqlalchemy
import trustme
import urllib3
import valkey
from sqlalchemy.ext.asyncio import create_async_engine

from aiobulkhead import BulkheadFull
from aiobulkhead._outcomes.defaults import is_unreachable, outcome_of_exception


async def by_async_httpx(url, library=httpx):
    async with library.AsyncClient() as client:
        await client.get(url)


async def by_aiohttp(url):
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector) as session:
        await session.get(url)


def by_botocore(url):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    session = botocore.session.Session()
    session.create_client("sqs", "us-east-1", endpoint_url=url, config=config, **keys).list_queues()


def by_sdk(make):
    return lambda url: make(base_url=url, api_key="dummy", max_retries=0).models.list()


def by_sqlalchemy(driver):
    def connect(url):
        url = url.replace("http", f"postgresql+{driver}")
        return create_async_engine(url, poolclass=sqlalchemy.NullPool).connect().start()

    return connect


def by_redis(library):
    def connect(url):
        scheme, host, port = url.replace("//", "").split(":")
        make = library.SSLConnection if scheme == "https" else library.Connection
        return make(host=host, port=int(port)).connect()

    return connect


HTTP_CLIENTS = {
    "httpx": httpx.get,
    "httpx2": httpx2.get,
    "async httpx": by_async_httpx,
    "async httpx2": lambda url: by_async_httpx(url, httpx2),
    "aiohttp": by_aiohttp,
    "requests": requests.get,
    "urllib3": lambda url: urllib3.request("GET", url, retries=1),
    "urllib3, no retries": lambda url: urllib3.request("GET", url, retries=False),
    "urllib": urllib.request.urlopen,
    "openai": by_sdk(openai.OpenAI),
    "anthropic": by_sdk(anthropic.Anthropic),
    "botocore": by_botocore,
}
REDIS_CLIENTS = {
    "redis": by_redis(redis),
    "async redis": by_redis(redis.asyncio),
    "valkey": by_redis(valkey),
}
CLIENTS = {
    **HTTP_CLIENTS,
    **REDIS_CLIENTS,
    "requests by proxy": lambda url: requests.get(url, proxies={"http": url}),
    "asyncpg": lambda url: asyncpg.connect(url.replace("http", "postgresql")),
    "psycopg": lambda url: psycopg.connect(url.replace("http", "postgresql")),
    "SQLAlchemy, asyncpg": by_sqlalchemy("asyncpg"),
    "SQLAlchemy, psycopg": by_sqlalchemy("psycopg"),
}


def each_of(clients):
    return pytest.mark.parametrize("client", clients.values(), ids=clients)


async def error_of(client, url):
    try:
        if asyncio.iscoroutine(call := client(url)):
            await call
    except Exception as exc:
        return exc
    pytest.fail("the call succeeded")


@pytest.fixture(autouse=True)
def no_proxy_or_aws_metadata_service(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def closed_port():
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        yield never_listens.getsockname()[1]


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@each_of(CLIENTS)
async def test_refused_connection_is_unreachable_and_not_overload(client, closed_port):
    error = await error_of(client, f"http://127.0.0.1:{closed_port}")
    assert (is_unreachable(error), outcome_of_exception(error)) == (True, "failure")


@each_of(CLIENTS)
async def test_host_whose_every_address_refuses_is_unreachable(client, closed_port, monkeypatch):
    addresses = [("127.0.0.1", closed_port), ("127.0.0.2", closed_port)]
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address) for address in addresses]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
    with socket.socket() as never_listens:
        with suppress(OSError):  # macOS has only the one loopback address
            never_listens.bind(addresses[1])
        assert is_unreachable(await error_of(client, f"http://two.invalid:{closed_port}"))


@each_of(CLIENTS)
async def test_unknown_host_is_unreachable_and_not_overload(client, closed_port, monkeypatch):
    unknown = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    monkeypatch.setattr(socket, "getaddrinfo", raising(unknown))
    error = await error_of(client, f"http://unknown.invalid:{closed_port}")
    assert (is_unreachable(error), outcome_of_exception(error)) == (True, "failure")


# libpq connects in C, out of a mock's reach.
@each_of({name: client for name, client in CLIENTS.items() if "psycopg" not in name})
@pytest.mark.parametrize(("number", "down"), [(errno.EHOSTUNREACH, True), (errno.EMFILE, False)])
async def test_no_route_is_unreachable_but_our_own_lack_of_descriptors_is_not(
    client, closed_port, monkeypatch, number, down
):
    monkeypatch.setattr(socket.socket, "connect", raising(OSError(number, os.strerror(number))))
    assert is_unreachable(await error_of(client, f"http://127.0.0.1:{closed_port}")) == down


@pytest.fixture(scope="module")
def untrusted_port():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    stopping = threading.Event()

    def serve():
        while not stopping.is_set():
            with suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(60)
                context.wrap_socket(connection, server_side=True).close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.02)
        (thread := threading.Thread(target=serve)).start()
        yield listener.getsockname()[1]
        stopping.set()
        thread.join()


@each_of(HTTP_CLIENTS | REDIS_CLIENTS)
async def test_server_with_a_bad_certificate_is_not_down(client, untrusted_port):
    assert not is_unreachable(await error_of(client, f"https://127.0.0.1:{untrusted_port}"))


@each_of(HTTP_CLIENTS)
async def test_bad_url_is_the_items_own_fault(client):
    assert not is_unreachable(await error_of(client, "nonsense://"))


async def test_grpc_tells_a_closed_port_from_a_bad_certificate(closed_port, untrusted_port):
    for port, down in [(closed_port, True), (untrusted_port, False)]:
        target, credentials = f"127.0.0.1:{port}", grpc.ssl_channel_credentials()
        async with grpc.aio.secure_channel(target, credentials) as channel:
            with pytest.raises(grpc.RpcError) as raised:
                await channel.unary_unary("/t/m")(b"")
        assert is_unreachable(raised.value) == down


def raised_from(exc, cause):
    exc.__cause__ = cause
    return exc


def unavailable(details):
    empty = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, empty, empty, details)


class Unprintable(ConnectionRefusedError):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "down"),
    [
        (ConnectionError(), True),
        (httpx.ConnectError(""), True),
        (raised_from(ValueError(), ConnectionRefusedError()), True),
        (ExceptionGroup("", [KeyError(), ConnectionRefusedError()]), True),
        (unavailable("DNS resolution failed for a.invalid"), True),
        (unavailable("errors resolving a.invalid:1"), True),
        (unavailable("busy"), False),
        (ConnectionResetError(), False),
        (BrokenPipeError(), False),
        (FileNotFoundError(), False),
        (ValueError("connection refused"), False),
        (httpx.ConnectTimeout(""), False),
        (aiohttp.ConnectionTimeoutError(), False),
        (urllib3.exceptions.ConnectTimeoutError(), False),
        (redis.TimeoutError("Timeout connecting to server"), False),
        (redis.ConnectionError("max number of clients reached"), False),
        (redis.exceptions.MaxConnectionsError("Too many connections"), False),
        (psycopg.errors.SqlclientUnableToEstablishSqlconnection("Is the server running"), False),
        (psycopg.OperationalError("Is the server running\nFATAL:  too many clients"), False),
        (sqlalchemy.exc.OperationalError("SELECT 'is the server running'", {}, OSError()), False),
        (raised_from(ConnectionError(), BulkheadFull("other", 1)), False),
        (Unprintable(), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_failure_to_connect_is_unreachable(error, down):
    assert is_unreachable(error) == down
