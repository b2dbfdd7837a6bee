"""Runs examples/flask_shop under gunicorn, with its payments service and its customers."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web

from .servers import ROOT, STARTUP_SECONDS, free_port

EXAMPLE = ROOT / "examples" / "flask_shop"
PRODUCTS_A_SECOND = 10
# Seconds after which a customer gives up. A charge has time for the slowest payment.
PATIENCE = {"/products": 1, "/charge": 4}


class Payments:
    """Takes `seconds` for each call, however many there are at once."""

    def __init__(self) -> None:
        self.seconds = 0.1
        self.answering = asyncio.Event()  # calls hang while it is clear
        self.answering.set()
        self.in_flight = self.peak = 0

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await asyncio.sleep(self.seconds)
            await self.answering.wait()
        finally:
            self.in_flight -= 1
        return web.json_response({"paid": True})


@dataclass
class Tally:
    sent: int = 0
    served: int = 0
    refused: int = 0


class Shop:
    def __init__(self, customers: aiohttp.ClientSession, payments: Payments, log: Path) -> None:
        self._customers, self.payments, self.log = customers, payments, log

    async def status_of(self, path: str, patience: float | None = None) -> int | None:
        """None if no reply comes in time."""
        method = "POST" if path == "/charge" else "GET"
        timeout = aiohttp.ClientTimeout(patience or PATIENCE[path])
        with suppress(TimeoutError, aiohttp.ClientConnectionError):
            async with self._customers.request(method, path, timeout=timeout) as reply:
                return reply.status
        return None

    async def traffic(self, seconds: float, charges_a_second: float) -> tuple[Tally, Tally]:
        """Random arrivals that never wait for each other. Tallies /products and /charge."""
        return await asyncio.gather(
            self._arrivals("/products", PRODUCTS_A_SECOND, seconds),
            self._arrivals("/charge", charges_a_second, seconds),
        )

    async def _arrivals(self, path: str, rate: float, seconds: float) -> Tally:
        async def visit(delay: float) -> int | None:
            await asyncio.sleep(delay)
            return await self.status_of(path)

        seeded = random.Random(path)
        delays = [seeded.uniform(0, seconds) for _ in range(round(rate * seconds))]
        statuses = await asyncio.gather(*map(visit, delays))
        return Tally(len(statuses), statuses.count(200), statuses.count(503))


@asynccontextmanager
async def flask_shop(*arguments: str, **environment: str):
    """`arguments` are gunicorn's."""
    payments, port = Payments(), free_port()
    runner = web.ServerRunner(web.Server(payments), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    environment["PAYMENTS_URL"] = f"http://127.0.0.1:{runner.addresses[0][1]}"
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as client:
            with _gunicorn(port, arguments, environment) as (server, log):
                shop, deadline = Shop(client, payments, log), time.monotonic() + STARTUP_SECONDS
                while await shop.status_of("/products") is None:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"gunicorn did not start:\n{log.read_text()}")
                    await asyncio.sleep(0.05)
                yield shop
    finally:
        await runner.cleanup()


@contextmanager
def _gunicorn(port: int, arguments: tuple[str, ...], environment: dict[str, str]):
    command = [sys.executable, "-m", "gunicorn", f"--bind=127.0.0.1:{port}", "--no-control-socket"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, *arguments],
            cwd=EXAMPLE,
            env=os.environ | environment,
            stderr=log,
            start_new_session=True,  # so that one signal ends the workers too
        ) as server,
    ):
        try:
            yield server, Path(log.name)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
