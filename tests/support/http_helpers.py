"""For the HTTP adapters' tests: clients, and a real server that a test can hold up."""

import asyncio
import importlib
import socket
from contextlib import asynccontextmanager
from types import MappingProxyType, SimpleNamespace

from aiohttp import web

from aiobulkhead import Fixed
from aiobulkhead._bulkhead import runtime_of


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def answered(bulkhead):
    """Whether every call in flight has had its headers."""
    return all(ticket.latency is not None for ticket in runtime_of(bulkhead).limiter.running)


class Library:
    """httpx or httpx2, with our transport for it."""

    def __init__(self, name):
        self._module = importlib.import_module(name)
        self.Transport = importlib.import_module(f"aiobulkhead.{name}").BulkheadTransport

    def __getattr__(self, name):
        return getattr(self._module, name)

    def client(self, inner=None, *, limit=None, timeout=60, auth=None, **options):
        """Returns the client and its group."""
        if limit is not None:
            options["initial_limit"] = limit
        if "group" not in options:
            options.setdefault("policy", Fixed())
        transport = self.Transport(inner, **options)
        return self.AsyncClient(transport=transport, timeout=timeout, auth=auth), transport.group

    def slow(self):
        """An inner transport that takes ?seconds= to answer, with the query as its headers."""

        async def answer(request):
            headers = dict(request.url.params)
            await asyncio.sleep(float(headers.pop("seconds", 0)))
            return self.Response(int(headers.pop("status", 200)), headers=headers)

        return self.MockTransport(answer)


class Outcomes(list):
    """A policy that keeps the limit, and lists what it is told."""

    state, interval = "listening", 0.1

    def __init__(self):
        self.latencies, self.running = [], []

    def start(self):
        return self

    def record(self, began, latency, held, outcome):
        self.append(outcome)
        self.latencies.append(latency)

    def tick(self, load):
        self.running.append(len(load.running()))


class Calls(Outcomes):
    """The same, told what the built-in policies are told."""

    baseline = None
    kind_limits = MappingProxyType({})

    def observe(self, call, latency, held, outcome):
        self.append(SimpleNamespace(latency=latency, outcome=outcome, kind=call.kind))


class Server:
    """/hang waits for `go` before its headers, /late after them, /stream and /cut after a chunk.

    The query gives the status and the headers. /echo and /late answer with the request's body.
    """

    def __init__(self, port, scheme):
        self.host = f"127.0.0.1:{port}"
        self.url = f"{scheme}://{self.host}"
        self.go, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self.seen, self.ports = [], []  # of each request: the path, and where it came from
        self.open = self.peak = 0

    def release(self):
        """Set `go`, from any thread."""
        self._loop.call_soon_threadsafe(self.go.set)

    async def handle(self, request):
        self.seen.append(request.raw_path)
        self.ports.append(request.transport.get_extra_info("peername")[1])
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            return await self._answer(request)
        finally:
            self.open -= 1

    async def _answer(self, request):
        headers = dict(request.query)
        status = int(headers.pop("status", 200))
        if request.path == "/private" and request.headers.get("Authorization") != "ok":
            status = 401
        elif request.path == "/hang":
            await self.go.wait()
        elif request.path == "/reset":
            request.transport.abort()
        elif request.path == "/echo":
            return web.Response(body=await request.read(), status=status, headers=headers)
        elif request.path == "/late":
            body, response = (
                await request.read(),
                web.StreamResponse(status=status, headers=headers),
            )
            await response.prepare(request)
            await self.go.wait()
            await response.write(body)
            return response
        elif request.path == "/socket":
            await (websocket := web.WebSocketResponse()).prepare(request)
            await websocket.receive()
            return websocket
        if request.path not in ("/stream", "/cut") and status != 401:
            return web.Response(text="ok", status=status, headers=headers)
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(request)
        await response.write(b"first")
        if status != 401:
            await self.go.wait()
        if request.path == "/cut":
            request.transport.abort()
        else:
            await response.write(b"last")
        return response


@asynccontextmanager
async def running(handler, listener, tls=None):
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def serve(tls=None):
    listener = socket.create_server(("127.0.0.1", 0))
    server = Server(listener.getsockname()[1], "https" if tls else "http")
    async with running(server.handle, listener, tls):
        yield server
        server.go.set()
