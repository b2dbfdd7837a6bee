"""Requests a second through the transport, as a share of a plain client's. Target: 95%.

A healthy server in its own process answers at once, so the client's CPU is the bottleneck and
all of the transport's cost shows. A fixed number of tasks each send one request after another.
The two clients take short turns, in alternating order, so that both meet the same noise; the
share is the median over the pairs of turns. The transport has its default settings.
"""

import asyncio
import importlib
import statistics
import time

from tqdm import tqdm

from tests.support.http_server import http_server
from tests.support.servers import free_port

from .report import table

CASES = [(library, tasks) for library in ("httpx", "httpx2") for tasks in (1, 10, 100)]
SECONDS = 12  # for each case
TURN = 30  # requests, or two from each task if that is more


async def rate(client, url: str, tasks: int) -> float:
    each = max(2, TURN // tasks)

    async def send() -> None:
        for _ in range(each):
            (await client.get(url)).raise_for_status()

    began = time.perf_counter()
    await asyncio.gather(*(send() for _ in range(tasks)))
    return tasks * each / (time.perf_counter() - began)


async def compare(library: str, url: str, tasks: int) -> list[object]:
    make = importlib.import_module(library).AsyncClient
    transport = importlib.import_module(f"aiobulkhead.{library}").BulkheadTransport(trust_env=False)
    async with make(trust_env=False) as plain, make(transport=transport) as limited:
        rates, until = {plain: [], limited: []}, time.monotonic() + SECONDS
        while time.monotonic() < until:
            for client in (plain, limited, limited, plain):
                rates[client].append(await rate(client, url, tasks))
    theirs, ours = rates[plain][1:], rates[limited][1:]  # the first turn warms up
    share = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    medians = (f"{statistics.median(each):.0f}" for each in (theirs, ours))
    return [library, tasks, *medians, f"{share:.0%}"]


def main() -> None:
    port = free_port()
    with http_server(port):
        url = f"http://127.0.0.1:{port}"
        rows = [asyncio.run(compare(library, url, tasks)) for library, tasks in tqdm(CASES)]
    table("transport", ["client", "tasks", "plain, a second", "transport, a second", "share"], rows)


if __name__ == "__main__":
    main()
