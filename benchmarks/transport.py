"""Requests a second through the transport, as a share of a plain client's.

A healthy server in its own process answers at once, so the client's CPU is the bottleneck and
all of the transport's cost shows. A fixed number of tasks each send one request after another.
The two clients take short turns, in alternating order, so that both meet the same noise; each
figure is the median over the pairs of turns. The transport has its default settings.
"""

import asyncio
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from tests.support.http_server import http_server
from tests.support.servers import free_port

from .report import table

CASES = [
    (library, client, tasks)
    for library in ("httpx", "httpx2")
    for client, tasks in (
        ("AsyncClient", 1),
        ("AsyncClient", 10),
        ("AsyncClient", 100),
        ("Client", 1),
    )
]
SECONDS = 10  # for each case
TURN = 20  # requests, or two from each task if that is more

# Sends one turn's requests, and returns their number.
Send = Callable[[], int]


class Turn(NamedTuple):
    """Seconds a request."""

    elapsed: float
    cpu: float


@contextmanager
def from_tasks(client, url: str, tasks: int) -> Iterator[Send]:
    each = max(2, TURN // tasks)

    async def task() -> None:
        for _ in range(each):
            (await client.get(url)).raise_for_status()

    async def send() -> int:
        await asyncio.gather(*(task() for _ in range(tasks)))
        return tasks * each

    async def keep_open() -> None:
        async with client:
            await asyncio.Event().wait()

    with asyncio.Runner() as runner:
        keeper = runner.get_loop().create_task(keep_open())  # the runner cancels it at the end
        yield lambda: runner.run(send())
        assert not keeper.done()


@contextmanager
def from_this_thread(client, url: str) -> Iterator[Send]:
    def send() -> int:
        for _ in range(TURN):
            client.get(url).raise_for_status()
        return TURN

    with client:
        yield send


def take_turn(send: Send) -> Turn:
    began, cpu = time.perf_counter(), time.process_time()
    requests = send()
    return Turn((time.perf_counter() - began) / requests, (time.process_time() - cpu) / requests)


def compare(url: str, library: str, client: str, tasks: int) -> list[object]:
    make = partial(getattr(importlib.import_module(library), client), trust_env=False)
    transport = importlib.import_module(f"aiobulkhead.{library}").BulkheadTransport(trust_env=False)
    sender = from_this_thread if client == "Client" else partial(from_tasks, tasks=tasks)
    with sender(make(), url) as plain, sender(make(transport=transport), url) as limited:
        turns, until = {plain: [], limited: []}, time.monotonic() + SECONDS
        while time.monotonic() < until:
            for send in (plain, limited, limited, plain):
                turns[send].append(take_turn(send))
    pairs = list(zip(turns[plain], turns[limited], strict=True))[1:]  # the first turn warms up
    return [
        f"`{library}.{client}`",
        tasks,
        f"{statistics.median(1 / theirs.elapsed for theirs, _ in pairs):,.0f}",
        f"{statistics.median(theirs.elapsed / ours.elapsed for theirs, ours in pairs):.0%}",
        f"{statistics.median(theirs.cpu / ours.cpu for theirs, ours in pairs):.0%}",
        f"{statistics.median(ours.cpu - theirs.cpu for theirs, ours in pairs) * 1e6:+.0f}",
    ]


def main() -> None:
    port = free_port()
    with http_server(port):
        rows = [compare(f"http://127.0.0.1:{port}", *case) for case in tqdm(CASES)]
    header = "client", "at once", "plain, a second", "share", "share, by CPU time", "µs added"
    table("transport", header, rows)


if __name__ == "__main__":
    main()
