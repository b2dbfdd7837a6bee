"""Every HTTP client behind one interface, each on threads or a loop of its own.

A scenario is an async function, which `run` gives a task or a thread to itself. The methods of a
blocking client never suspend, so the same scenario serves them all.
"""

import asyncio
import importlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
import anyio
import anyio.from_thread
import requests

from aiobulkhead import Fixed
from aiobulkhead.aiohttp import BulkheadMiddleware
from aiobulkhead.requests import BulkheadAdapter

CLIENTS = [
    *(f"{library}-{way}" for library in ("httpx", "httpx2") for way in ("asyncio", "trio", "sync")),
    "aiohttp-asyncio",
    "requests-sync",
]
PATIENCE = 60


class Client:
    async def get(self, url, **options):
        response = await self.open(url, **options)
        try:
            return await self.read(response)
        finally:
            await self.close(response)

    def fetch(self, url, **options):
        """The body, got by a caller of its own."""
        return self.run(lambda: self.get(url, **options))

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            await self.sleep(0.002)


class Blocking(Client):
    def start(self, way):
        self._threads = []  # one for each caller, or it could borrow an earlier caller's slot

    def stop(self):
        for thread in self._threads:
            thread.shutdown()

    def run(self, scenario):
        def to_the_end():
            try:
                scenario().send(None)
            except StopIteration as end:
                return end.value
            raise AssertionError("the scenario suspended")

        self._threads.append(thread := ThreadPoolExecutor(1))
        return asyncio.wrap_future(thread.submit(to_the_end))

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def close(self, response):
        response.close()

    async def shut(self):
        self.native.close()


class Looping(Client):
    def start(self, way):
        self._running = anyio.from_thread.start_blocking_portal(way)
        self._portal = self._running.__enter__()

    def stop(self):
        self._running.__exit__(None, None, None)

    def run(self, scenario):
        return asyncio.wrap_future(self._portal.start_task_soon(scenario))

    async def sleep(self, seconds):
        await anyio.sleep(seconds)


class Httpx:
    async def build(self, library, **options):
        self._library = importlib.import_module(library)
        self.Timeout, self.Error = self._library.PoolTimeout, self._library.TransportError
        adapter = importlib.import_module(f"aiobulkhead.{library}")
        transport = adapter.BulkheadTransport(verify=False, **options)
        self.native = getattr(self._library, self.CLASS)(transport=transport)
        self.group = transport.group

    def _send(self, url, body=None, wait=PATIENCE, read=PATIENCE):
        timeout = self._library.Timeout(PATIENCE, pool=wait, read=read)
        method = "GET" if body is None else "POST"
        request = self.native.build_request(method, url, content=body, timeout=timeout)
        return self.native.send(request, stream=True)


class AsyncHttpx(Httpx, Looping):
    CLASS = "AsyncClient"

    async def open(self, url, **options):
        return await self._send(url, **options)

    async def read(self, response):
        return await response.aread()

    async def close(self, response):
        await response.aclose()

    async def shut(self):
        await self.native.aclose()


class SyncHttpx(Httpx, Blocking):
    CLASS = "Client"

    async def open(self, url, **options):
        return self._send(url, **options)

    async def read(self, response):
        return response.read()


class Aiohttp(Looping):
    Timeout, Error = aiohttp.ConnectionTimeoutError, aiohttp.ClientError

    async def build(self, library, **options):
        self._middleware, self._sessions = BulkheadMiddleware(**options), {}
        self.group = self._middleware.group

    async def open(self, url, body=None, wait=PATIENCE, read=PATIENCE):
        if (wait, read) not in self._sessions:  # a middleware sees only the session's timeouts
            self._sessions[wait, read] = aiohttp.ClientSession(
                middlewares=[self._middleware],
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(connect=wait, sock_read=read),
            )
        method = "GET" if body is None else "POST"
        return await self._sessions[wait, read].request(method, url, data=body)

    async def read(self, response):
        async with response:  # `response.read()` too lets go of a connection that has failed
            return await response.content.read()

    async def close(self, response):
        response.release()

    async def shut(self):
        for session in self._sessions.values():
            await session.close()


class Requests(Blocking):
    Timeout, Error = requests.ConnectTimeout, requests.RequestException

    async def build(self, library, **options):
        self.native, adapter = requests.Session(), BulkheadAdapter(**options)
        self.native.mount("http://", adapter)
        self.group = adapter.group

    async def open(self, url, body=None, wait=PATIENCE, read=PATIENCE):
        method = "GET" if body is None else "POST"
        return self.native.request(method, url, data=body, timeout=(wait, read), stream=True)

    async def read(self, response):
        return response.content


@asynccontextmanager
async def connected(name, limit=None, **options):
    """One of `CLIENTS`, with our adapter and by default a fixed limit."""
    library, way = name.split("-")
    either = SyncHttpx if way == "sync" else AsyncHttpx
    client = {"aiohttp": Aiohttp, "requests": Requests}.get(library, either)()
    client.name = name
    if limit is not None:
        options["initial_limit"] = limit
    if "group" not in options:
        options.setdefault("policy", Fixed())
    client.start(way)
    try:
        await client.run(lambda: client.build(library, **options))
        try:
            yield client
        finally:
            await client.run(client.shut)
    finally:
        await asyncio.to_thread(client.stop)
