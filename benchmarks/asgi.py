"""A FastAPI service under uvicorn at three times its capacity, with and without the middleware.

The I/O-bound handler holds one of 10 connections for 100 ms. The CPU-bound one computes for 10 ms
and never awaits. Each has a fresh server process, whose capacity is first measured without the
middleware, by clients that keep it just busy. This process then sends Poisson arrivals at three
times that rate whatever the replies (an open loop), over connections that it keeps alive or opens
for each request, and gives up on a request after 2 s. The middleware has its default settings.

Latency runs at the client, from when a request was due to its reply. Goodput is the 200s that
came in time, over the capacity. Both leave out the first third of the run, in which the limit is
being found. Limits are those that the server held during the rest.
"""

import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import uvloop

from aiobulkhead import BulkheadGroup
from aiobulkhead._window import quantile
from aiobulkhead.asgi import BulkheadMiddleware
from tests.support.servers import free_port, serving

from .report import table

OVERLOAD, SECONDS, WARM_UP, PATIENCE = 3, 9.0, 3.0, 2.0
POOL, IO_SECONDS, CPU_SECONDS = 10, 0.1, 0.01
CASES = (  # handler, the server's event loop, whether connections are kept alive
    ("io", "asyncio", True),
    ("cpu", "asyncio", True),
    ("cpu", "uvloop", False),
)


def serve(port: int, loop: str, protected: bool) -> None:
    import uvicorn
    from fastapi import FastAPI

    app, pool, group = FastAPI(), asyncio.Semaphore(POOL), BulkheadGroup()
    if protected:
        app.add_middleware(BulkheadMiddleware, group=group)

    @app.get("/io")
    async def io():
        async with pool:
            await asyncio.sleep(IO_SECONDS)

    @app.get("/cpu")
    async def cpu():
        done = time.thread_time() + CPU_SECONDS
        while time.thread_time() < done:
            pass

    @app.get("/adjustments")
    async def adjustments():
        return group["asgi"].adjustments

    uvicorn.run(app, port=port, loop=loop, log_level="error")


@contextmanager
def server(loop: str, protected: bool):
    port = free_port()
    code = f"from benchmarks.asgi import serve; serve({port}, {loop!r}, {protected})"
    with serving([sys.executable, "-c", code], port):
        yield port


class Client:
    """Just enough HTTP for this server: a real client would be the bottleneck."""

    def __init__(self, port: int, handler: str, keep_alive: bool) -> None:
        self.port, self.handler, self.keep_alive, self.idle = port, handler, keep_alive, []

    async def get(self, path: str = "") -> int:
        while self.idle and self.idle[-1][0].at_eof():
            self.idle.pop()[1].close()
        connection = self.idle.pop() if self.idle else None
        reader, writer = connection or await asyncio.open_connection("127.0.0.1", self.port)
        reusable = False
        try:
            writer.write(f"GET /{self.handler}{path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            reusable = self.keep_alive
            return int(head.split()[1])
        finally:
            self.idle.append((reader, writer)) if reusable else writer.close()


async def capacity(client: Client, callers: int, seconds: float = 2.0) -> float:
    """Replies a second, to callers who each wait for one reply before the next request."""
    await client.get()
    began = time.monotonic()

    async def caller() -> int:
        replies = 0
        while time.monotonic() < began + seconds:
            replies += await client.get() == 200
        return replies

    replies = await asyncio.gather(*(caller() for _ in range(callers)))
    return sum(replies) / (time.monotonic() - began)


async def offer(client: Client, rate: float) -> list[tuple[int | None, float]]:
    """The status, or None if there was none in time, and the latency of each judged request."""

    async def request(due: float) -> tuple[int | None, float]:
        status = None
        with suppress(OSError, asyncio.IncompleteReadError):  # a timeout is an OSError
            async with asyncio.timeout(PATIENCE):
                status = await client.get()
        return status, time.monotonic() - due

    arrivals, requests = random.Random(1), []
    due = began = time.monotonic()
    while (due := due + arrivals.expovariate(rate)) < began + SECONDS:
        await asyncio.sleep(due - time.monotonic())
        requests.append((due - began, asyncio.create_task(request(due))))
    return [result for at, task in requests if (result := await task) and at >= WARM_UP]


def measure(handler: str, loop: str, keep_alive: bool):
    case = f"{handler}, {loop}, {'kept alive' if keep_alive else 'new connections'}"
    for protected in (False, True):
        with server(loop, protected) as port:
            if not protected:
                callers = 2 * (POOL if handler == "io" else 1)
                most = uvloop.run(capacity(Client(port, handler, keep_alive), callers))
            judged_from = time.time() + WARM_UP
            results = uvloop.run(offer(Client(port, handler, keep_alive), OVERLOAD * most))
            limits = limits_since(port, judged_from) if protected else ""
        statuses = Counter(status for status, _ in results)
        served = sorted(latency for status, latency in results if status == 200)
        refused = sorted(latency for status, latency in results if status == 503)
        yield (
            case,
            "with" if protected else "without",
            f"{statuses[200] / (SECONDS - WARM_UP) / most:.0%}",
            *(milliseconds(*figure) for figure in ((served, 0.5), (served, 0.99), (refused, 0.5))),
            f"{statuses[None] / len(results):.0%}",
            limits,
        )


def limits_since(port: int, since: float) -> str:
    changes = httpx.get(f"http://127.0.0.1:{port}/adjustments", trust_env=False).json()
    limits = [c[side] for c in changes if c["time"] >= since for side in ("old", "new")]
    limits += [change["new"] for change in changes[-1:]]
    return f"{min(limits)} to {max(limits)}" if limits else "unchanged"


def milliseconds(latencies: list[float], q: float) -> str:
    return f"{quantile(latencies, q) * 1000:.0f} ms" if latencies else "-"


if __name__ == "__main__":
    header = "case", "middleware", "goodput", "p50", "p99", "p50 of 503s", "no reply", "limit"
    table("asgi", header, [row for case in CASES for row in measure(*case)])
