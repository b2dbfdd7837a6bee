"""The rounds of a soak, the checks between them, and its deadline."""

import argparse
import asyncio
import faulthandler
import gc
import logging
import os
import random
import stat
import sys
import threading
import time
import warnings
from contextlib import AsyncExitStack, ExitStack, suppress

from tqdm import tqdm

from .blocks import Blocks
from .findings import Findings
from .http import HOSTS, THREADS, HttpTraffic

ROUND_SECONDS, FEWEST_ROUNDS = 30, 3
SPARE_ROUNDS = 4  # on a busy machine, a short run may need them to meet its rarest events
# Histories and caches take up to about 7,000 to fill, which is slow for the hosts that are called
# only between rounds. A leak of one block in ten calls exceeds this within a full run.
ALLOWED_BLOCKS = 10_000
# A few cancellations in a hundred strand a connection in httpcore, until the transport replaces
# that pool. Were it never replaced, they would fill it within a minute.
STRANDED = 16
# urllib3 drops a dead idle connection only on taking it, and the check takes one for each host.
SPARE_SOCKETS = STRANDED + HOSTS * (THREADS - 1)


class Soak:
    def __init__(self, seed: int, findings: Findings, servers: ExitStack) -> None:
        self.pick, self.findings = random.Random(seed), findings
        self.http = HttpTraffic(self.pick, findings, servers)
        self.loads = self.http, Blocks(self.pick, findings)

    def bulkheads(self):
        return [bulkhead for load in self.loads for bulkhead in load.bulkheads()]

    async def operate(self, until: float) -> None:
        while time.monotonic() < until:
            await asyncio.sleep(0.3)
            gc.collect()  # dropped responses would otherwise come to hold every slot
            for bulkhead in self.bulkheads():
                bulkhead.unpin()
                if self.pick.random() < 0.03:
                    bulkhead.pin(self.pick.randrange(2))
                elif self.pick.random() < 0.3:
                    bulkhead.resize(self.pick.randint(1, min(30, bulkhead.max_limit)))
        for bulkhead in self.bulkheads():
            bulkhead.unpin()

    async def round(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.operate(until))
            for load in self.loads:
                for work in load.work(until):
                    tasks.create_task(work)

    async def check_at_rest(self, tasks: int, threads: int, sockets: int) -> None:
        expect = self.findings.expect
        await expect("calls in flight", 0, lambda: sum(b.in_flight for b in self.bulkheads()))
        await expect("calls waiting", 0, lambda: sum(b.waiting for b in self.bulkheads()))
        for load in self.loads:
            await load.check_at_rest()
        await expect("tasks", tasks, lambda: len(asyncio.all_tasks()))
        await expect("threads", threads, threading.active_count)
        await expect("sockets left", 0, lambda: max(0, open_sockets() - sockets - SPARE_SOCKETS))

    async def run(self, seconds: float) -> None:
        rounds, memory = max(FEWEST_ROUNDS, round(seconds / ROUND_SECONDS)), self.findings.memory
        progress = tqdm(total=rounds, unit="round")  # starts a thread
        self.http.restart_server()
        threads, sockets = threading.active_count(), open_sockets()
        async with AsyncExitStack() as stack:
            await self.http.open(stack)
            await asyncio.sleep(0.1)  # for the adjusters to start
            tasks = len(asyncio.all_tasks())
            while len(memory) < rounds + (SPARE_ROUNDS if self.untested() else 0):
                for load in self.loads if len(memory) >= rounds else ():
                    load.allow_for_a_slow_machine()
                await self.round(seconds / rounds)
                await self.check_at_rest(tasks, threads, sockets)
                memory.append(sys.getallocatedblocks())
                progress.update()
        progress.close()
        await self.findings.expect("tasks after closing", 1, lambda: len(asyncio.all_tasks()))
        await self.findings.expect("sockets after closing", sockets, open_sockets)
        if (growth := memory[-1] - memory[0]) > ALLOWED_BLOCKS:
            self.findings.faults.append(f"memory grew by {growth} blocks")
        self.findings.faults += [f"no call from {who} was {what}" for who, what in self.untested()]

    def untested(self) -> list[tuple[str, str]]:
        wanted = (each for load in self.loads for each in load.must_happen)
        return [each for each in wanted if not self.findings.endings[each]]


def open_sockets() -> int:
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # the one that listed the directory
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def give_up(soak: Soak, loop: asyncio.AbstractEventLoop) -> None:
    """Show who is stuck where, and exit without waiting for them."""
    try:
        print("the soak passed its deadline", *soak.findings.faults, sep="\n", file=sys.stderr)
        faulthandler.dump_traceback()
        for task in asyncio.all_tasks(loop):
            task.print_stack(file=sys.stderr)
        soak.http.stop_server_for_good()
    finally:
        os._exit(1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of traffic")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--deadline", type=float, help="by default 1.5 times --seconds, plus 120")
    return parser.parse_args()


def soak(seconds: float, seed: int, deadline: float | None) -> Findings:
    print(f"seed {seed}", flush=True)
    warnings.simplefilter("ignore", ResourceWarning)
    gc.collect()
    gc.freeze()  # so that the many collections need not go over every imported module
    findings = Findings()
    logging.getLogger("aiobulkhead").addHandler(findings)
    sys.unraisablehook = lambda error: findings.faults.append(f"unraisable: {error.exc_value!r}")
    with ExitStack() as servers, asyncio.Runner() as runner:
        run = Soak(seed, findings, servers)
        # A thread, since the hang may be the event loop's own.
        watchdog = threading.Timer(
            deadline or 1.5 * seconds + 120, give_up, (run, runner.get_loop())
        )
        watchdog.daemon = True
        watchdog.start()
        runner.run(run.run(seconds))
    watchdog.cancel()
    return findings
