"""Requests through the HTTP adapters, each shared by its callers, to a server that misbehaves.

The server resets connections, hangs, trickles bodies, cuts them short, asks for pauses, and is
killed and restarted. Callers are cancelled at random, stop reading, and drop responses unclosed.
"""

import asyncio
import random
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack
from itertools import product

import anyio
import httpx
import httpx2
import requests

import aiobulkhead.httpx
import aiobulkhead.httpx2
from aiobulkhead import Bulkhead, BulkheadFull, Priority
from aiobulkhead.requests import BulkheadAdapter

from ..http_server import address, http_server
from ..servers import free_port
from .findings import Findings
from .threads import on_a_new_thread

HOSTS, TASKS, THREADS, MAX_TOTAL = 3, 40, 4, 24
TIMEOUT, PATIENCE = 0.5, 30  # seconds for a request under load, and for one at rest
PATHS = {
    "/?seconds=0.005": 60,
    "/trickle?seconds=0.1": 20,
    "/cut?seconds=0.02": 5,
    "/reset": 5,
    "/?seconds=5": 3,
    "/busy": 0.5,
}
TIMEOUTS = httpx.TimeoutException, httpx2.TimeoutException, requests.Timeout
BREAKS = httpx.TransportError, httpx2.TransportError, requests.RequestException
ERRORS = TimeoutError, BulkheadFull, *BREAKS


def ending_of(error: Exception) -> str:
    if isinstance(error, BulkheadFull):
        return "refused"
    if isinstance(error, TIMEOUTS):
        return "timed out"
    return "broken" if isinstance(error, BREAKS) else "cancelled"


class HttpTraffic:
    must_happen = (
        *product(["HTTP tasks", "HTTP threads"], ["answered", "dropped", "left early", "broken"]),
        *product(["HTTP tasks"], ["cancelled", "refused", "timed out"]),
    )

    def __init__(self, pick: random.Random, findings: Findings, servers: ExitStack) -> None:
        self.pick, self.findings, self.servers, self.port = pick, findings, servers, free_port()
        self.restarting, self.tasks = threading.Lock(), TASKS
        options = {
            "max_total": MAX_TOTAL,
            "respect_retry_after": True,
            "tenant": lambda request: request.headers.get("tenant"),
        }
        self.adapters = [BulkheadAdapter(**options)]
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.mount("http://", self.adapters[0])
        self.async_clients, self.blocking_clients = [], []
        for library, module in (httpx, aiobulkhead.httpx), (httpx2, aiobulkhead.httpx2):
            self.adapters.append(transport := module.BulkheadTransport(trust_env=False, **options))
            self.async_clients.append(library.AsyncClient(transport=transport, timeout=TIMEOUT))
            self.blocking_clients.append(library.Client(transport=transport, timeout=TIMEOUT))

    async def open(self, stack: AsyncExitStack) -> None:
        for client in self.session, *self.blocking_clients:
            stack.enter_context(client)
        for client in self.async_clients:
            await stack.enter_async_context(client)

    def bulkheads(self) -> list[Bulkhead]:
        return [each for adapter in self.adapters for each in adapter.group.values()]

    def restart_server(self) -> None:
        with self.restarting:
            self.servers.close()
            self.servers.enter_context(http_server(self.port, MAX_TOTAL))

    def stop_server_for_good(self) -> None:
        """From any thread. A server that was still starting would be left running."""
        self.restarting.acquire()
        self.servers.close()

    def url(self, host: int, path: str = "/") -> str:
        return f"http://{address(host)}:{self.port}{path}"

    def next_request(self) -> tuple[str, dict[str, str]]:
        [path] = self.pick.choices(list(PATHS), list(PATHS.values()))
        tenant = self.pick.choice(["large", "large", str(self.pick.random())])
        return self.url(self.pick.randrange(HOSTS), path), {"tenant": tenant}

    def build(self, client):
        url, headers = self.next_request()
        extensions = {"bulkhead_priority": self.pick.choice(list(Priority))}
        return client.build_request("GET", url, headers=headers, extensions=extensions)

    async def send_from_a_task(self) -> str:
        client, roll = self.pick.choice(self.async_clients), self.pick.random()
        response = await client.send(request := self.build(client), stream=roll < 0.2)
        if roll < 0.02:
            return "dropped"
        if roll < 0.2:
            try:
                await anext(response.aiter_raw(), None)
                if roll < 0.1:
                    await client.get(request.url)  # on the slot of the open response
            finally:
                await response.aclose()
            return "left early"
        return "answered"

    def send_from_a_thread(self) -> str:
        client, roll = self.pick.choice([self.session, *self.blocking_clients]), self.pick.random()
        if client is self.session:
            url, headers = self.next_request()
            response = client.get(url, headers=headers, stream=roll < 0.4, timeout=TIMEOUT)
        else:
            response = client.send(self.build(client), stream=roll < 0.4)
        if roll < 0.15:
            return "dropped"
        response.close()
        return "left early" if roll < 0.4 else "answered"

    async def task(self, until: float) -> None:
        while time.monotonic() < until:
            patience, roll = self.pick.expovariate(30), self.pick.random()
            try:
                with anyio.fail_after(patience if roll < 0.1 else None):
                    async with asyncio.timeout(patience if roll > 0.85 else None):
                        ending = await self.send_from_a_task()
            except ERRORS as error:
                ending = ending_of(error)
            self.findings.count("HTTP tasks", ending)
            await asyncio.sleep(0.05 if ending == "broken" else 0)

    def thread(self, until: float) -> None:
        while time.monotonic() < until:
            try:
                ending = self.send_from_a_thread()
            except ERRORS as error:
                ending = ending_of(error)
            self.findings.count("HTTP threads", ending)
            time.sleep(0.05 if ending == "broken" else 0)

    async def crash_server(self, until: float) -> None:
        await asyncio.sleep((until - time.monotonic()) * self.pick.uniform(0.5, 0.9))
        await on_a_new_thread(self.restart_server)

    def allow_for_a_slow_machine(self) -> None:
        """There a turn of the event loop takes so long that every task's request times out."""
        self.tasks //= 2
        for client in self.async_clients:
            client.timeout = 3 * client.timeout.read

    def work(self, until: float) -> Iterator[Coroutine]:
        yield self.crash_server(until)
        yield from (self.task(until) for _ in range(self.tasks))
        yield from (on_a_new_thread(self.thread, until) for _ in range(THREADS))

    async def check_at_rest(self) -> None:
        # A pool notices that its idle connections are dead when it is next used.
        await on_a_new_thread(self.restart_server)
        once = {"headers": {"Connection": "close"}, "timeout": PATIENCE}
        for url in map(self.url, range(HOSTS)):
            for client in self.async_clients:
                await client.get(url, **once)
            for client in self.session, *self.blocking_clients:
                await on_a_new_thread(lambda client=client, url=url: client.get(url, **once))
        for client in self.async_clients:
            await self.take_the_whole_total(client)

    async def take_the_whole_total(self, client) -> None:
        """One open response from each of `max_total` hosts. A lost slot makes this time out."""
        everyone = asyncio.Barrier(MAX_TOTAL)

        async def hold(host: int) -> None:
            async with client.stream(
                "GET", self.url(host, "/trickle?seconds=600"), timeout=PATIENCE
            ):
                await everyone.wait()

        async with asyncio.TaskGroup() as tasks:
            for host in range(MAX_TOTAL):
                tasks.create_task(hold(host))
