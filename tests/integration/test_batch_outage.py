"""`map` against a real port that refuses connections until its server starts."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import httpx2
import openai
import pytest

import aiobulkhead.httpx
import aiobulkhead.httpx2
from aiobulkhead import Bulkhead
from aiobulkhead._batch import circuit

ITEMS, OUTAGE = 60, 1.0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"id": self.path}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


@pytest.fixture(autouse=True)
def _short_gaps(monkeypatch):
    monkeypatch.setattr(circuit, "LONGEST_GAP", 0.2)


@contextmanager
def late_server():
    """A port that is bound, so that nobody else takes it, and does not listen yet."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.request_queue_size = socket.SOMAXCONN
    server.server_bind()

    def serve():
        server.server_activate()
        server.serve_forever(0.01)

    (timer := threading.Timer(OUTAGE, serve)).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        timer.join()
        server.server_close()


def assert_rode_it_out(results, replies):
    assert len(replies) == ITEMS
    assert 0 < results.stats().retried <= 30


@pytest.mark.parametrize(
    "transport", [httpx.AsyncHTTPTransport, aiobulkhead.httpx.BulkheadTransport]
)
async def test_httpx_loses_no_item(transport):
    async with httpx.AsyncClient(transport=transport()) as client:
        with late_server() as url:
            urls = [f"{url}/{number}" for number in range(ITEMS)]
            async with Bulkhead("api", max_limit=10).map(client.get, urls, retries=2) as results:
                assert_rode_it_out(results, [reply async for reply in results])


def test_sdk_that_wraps_the_error_loses_no_item_on_threads():
    http = httpx2.Client(transport=aiobulkhead.httpx2.BulkheadTransport())
    with late_server() as url:
        client = openai.OpenAI(base_url=url, api_key="dummy", max_retries=0, http_client=http)
        names, bulkhead = map(str, range(ITEMS)), Bulkhead("llm", max_limit=10)
        with client, bulkhead.map(client.models.retrieve, names, retries=2) as results:
            assert_rode_it_out(results, list(results))
