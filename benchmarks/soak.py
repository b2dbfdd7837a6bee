"""Real traffic through both transports while everything goes wrong. Exits 1 if anything leaks.

The server resets connections, hangs, trickles bodies, cuts them short, asks for pauses, and is
killed and restarted. Callers are cancelled at random, stop reading, and drop responses unclosed,
while an operator resizes and pins the bulkheads. The run is split into rounds. After each, with
the clients still open, nothing may be in flight or waiting, no task may be left, sockets must
not have piled up, and every host must answer. Memory is the count of Python's allocated blocks
at those moments. Once the clients are closed, no task or socket at all may be left. Nor may the
library log an error.
"""

import argparse
import asyncio
import gc
import logging
import os
import random
import stat
import sys
import time
import warnings
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress

import anyio
import httpx
import httpx2
from tqdm import tqdm

import aiobulkhead.httpx
import aiobulkhead.httpx2
from aiobulkhead import BulkheadFull, Priority
from tests.support.http_server import address, http_server
from tests.support.servers import free_port

from .report import table

HOSTS, CALLERS, MAX_TOTAL = 3, 40, 24
ROUND_SECONDS, FEWEST_ROUNDS = 30, 3
# Histories and caches fill up to their bounds; a leak of one block in ten requests exceeds this
# within a full run.
ALLOWED_BLOCKS = 5000
# A few cancellations in a thousand strand a connection in httpcore, until the transport
# replaces that pool. Were it never replaced, a full run would strand many times this.
STRANDED = 8
PATHS = {
    "/?seconds=0.005": 60,
    "/trickle?seconds=0.1": 20,
    "/cut?seconds=0.02": 5,
    "/reset": 5,
    "/?seconds=5": 3,
    "/busy": 0.5,
}
MUST_HAPPEN = ("answered", "cancelled", "dropped", "left early", "refused", "timed out", "broken")


class ErrorLog(logging.Handler):
    """An exception that is only logged, as a policy's is, would otherwise pass."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(logging.ERROR)
        self._faults = faults

    def emit(self, record: logging.LogRecord) -> None:
        self._faults.append(self.format(record))


class Soak:
    def __init__(self, seed: int, servers: ExitStack) -> None:
        self.random, self.servers, self.port = random.Random(seed), servers, free_port()
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        options = {"max_total": MAX_TOTAL, "respect_retry_after": True, "trust_env": False}
        self.transports = {
            httpx: aiobulkhead.httpx.BulkheadTransport(**options),
            httpx2: aiobulkhead.httpx2.BulkheadTransport(**options),
        }
        self.clients = [
            library.AsyncClient(transport=transport, timeout=0.5)
            for library, transport in self.transports.items()
        ]

    def bulkheads(self):
        return [each for transport in self.transports.values() for each in transport.group.values()]

    def restart(self) -> None:
        self.servers.close()
        self.servers.enter_context(http_server(self.port, HOSTS))

    async def request(self) -> str:
        pick, client = self.random, self.random.choice(self.clients)
        [path] = pick.choices(list(PATHS), list(PATHS.values()))
        url = f"http://{address(pick.randrange(HOSTS))}:{self.port}{path}"
        extensions = {"bulkhead_priority": pick.choice(list(Priority))}
        request, roll = client.build_request("GET", url, extensions=extensions), pick.random()
        response = await client.send(request, stream=roll < 0.2)
        if roll < 0.02:
            return "dropped"
        if roll < 0.2:
            try:
                await anext(response.aiter_raw(), None)
                if roll < 0.1:
                    await client.get(url)  # on the slot of the open response
            finally:
                await response.aclose()
            return "left early"
        return "answered"

    async def call(self) -> str:
        patience, roll = self.random.expovariate(30), self.random.random()
        try:
            with anyio.fail_after(patience if roll < 0.1 else None):
                async with asyncio.timeout(patience if roll > 0.85 else None):
                    return await self.request()
        except TimeoutError:
            return "cancelled"
        except BulkheadFull:
            return "refused"
        except (httpx.TimeoutException, httpx2.TimeoutException):
            return "timed out"
        except (httpx.TransportError, httpx2.TransportError):
            await asyncio.sleep(0.05)
            return "broken"

    async def caller(self, until: float) -> None:
        while time.monotonic() < until:
            ending = await self.call()
            self.counts[ending] += 1

    async def operator(self, until: float) -> None:
        while time.monotonic() < until:
            await asyncio.sleep(0.3)
            gc.collect()  # dropped responses would otherwise come to hold every slot
            for bulkhead in self.bulkheads():
                bulkhead.unpin()
                if self.random.random() < 0.03:
                    bulkhead.pin(self.random.randrange(2))
                elif self.random.random() < 0.3:
                    bulkhead.resize(self.random.randint(1, 30))
        for bulkhead in self.bulkheads():
            bulkhead.unpin()

    async def round(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.operator(until))
            for _ in range(CALLERS):
                tasks.create_task(self.caller(until))
            await asyncio.sleep(seconds * self.random.uniform(0.5, 0.9))
            await asyncio.to_thread(self.restart)

    async def check_at_rest(self, tasks: int, sockets: int) -> None:
        await self.expect("requests in flight", 0, lambda: self.total("in_flight"))
        await self.expect("requests waiting", 0, lambda: self.total("waiting"))
        for transport in self.transports.values():
            total = transport._gate._total
            await self.expect("free slots of the total", MAX_TOTAL, lambda t=total: t._free)
        # A pool notices that its idle connections are dead when it is next used.
        await asyncio.to_thread(self.restart)
        for client in self.clients:
            for host in range(HOSTS):
                url = f"http://{address(host)}:{self.port}"
                await client.get(url, headers={"Connection": "close"}, timeout=30)
        await self.expect("tasks", tasks, lambda: len(asyncio.all_tasks()))
        await self.expect("sockets left", 0, lambda: max(0, open_sockets() - sockets - STRANDED))

    def total(self, figure: str) -> int:
        return sum(getattr(bulkhead, figure) for bulkhead in self.bulkheads())

    async def expect(self, what: str, expected: int, measure) -> None:
        for _ in range(30):
            gc.collect()
            if (found := measure()) == expected:
                return
            await asyncio.sleep(0.1)
        self.faults.append(f"{what}: {found}, not {expected}")

    async def run(self, seconds: float) -> list[int]:
        """Returns the memory in use after each round."""
        rounds, memory = max(FEWEST_ROUNDS, round(seconds / ROUND_SECONDS)), []
        self.restart()
        sockets = open_sockets()
        async with AsyncExitStack() as stack:
            for client in self.clients:
                await stack.enter_async_context(client)
            await asyncio.sleep(0.1)  # for the adjusters to start
            tasks = len(asyncio.all_tasks())
            for _ in tqdm(range(rounds), unit="round"):
                await self.round(seconds / rounds)
                await self.check_at_rest(tasks, sockets)
                memory.append(sys.getallocatedblocks())
        await self.expect("tasks after closing", 1, lambda: len(asyncio.all_tasks()))
        await self.expect("sockets after closing", sockets, open_sockets)
        if (growth := memory[-1] - memory[0]) > ALLOWED_BLOCKS:
            self.faults.append(f"memory grew by {growth} blocks")
        self.faults += [f"no request was {each}" for each in MUST_HAPPEN if not self.counts[each]]
        return memory


def open_sockets() -> int:
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # the one that listed the directory
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}")
    warnings.simplefilter("ignore", ResourceWarning)
    gc.collect()
    gc.freeze()  # so that the many collections need not go over every imported module
    with ExitStack() as servers:
        soak = Soak(arguments.seed, servers)
        logging.getLogger("aiobulkhead").addHandler(ErrorLog(soak.faults))
        memory = asyncio.run(soak.run(arguments.seconds))
    rows = [
        *((f"requests {ending}", count) for ending, count in soak.counts.most_common()),
        ("memory after the first round, in blocks", memory[0]),
        ("memory after the last round, in blocks", memory[-1]),
        ("failed checks", len(soak.faults)),
    ]
    table(f"soak_{arguments.seconds:g}s", [f"seed {arguments.seed}", "count"], rows)
    sys.exit("\n".join(soak.faults) or None)


if __name__ == "__main__":
    main()
