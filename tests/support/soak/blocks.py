"""One bulkhead with quotas, entered at once by threads, by two asyncio loops and by trio.

Calls have priorities, kinds, costs, and tenants that are mostly new. They fail, are refused and are
cancelled at random. The callers keep their own count of the slots and tokens that they were given.
"""

import asyncio
import random
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from itertools import product

import anyio

from aiobulkhead import Bulkhead, BulkheadFull, Permit, Priority, Quota, Reason

from .findings import Findings
from .threads import on_a_new_thread

SLOTS, THREADS, TASKS = 8, 6, 6  # the tasks are on each loop
# Low enough that callers run into it, and with bursts that run into the limit on slots.
TOKENS = Quota(1200, per=1, unit="tokens", burst=400)
CALLS = Quota(30_000, per=60, burst=100)
LOOPS = "asyncio", "trio"
TASK_CALLERS = [f"{loop} tasks" for loop in LOOPS]


class Blocks:
    must_happen = (
        *product(["threads", *TASK_CALLERS], ["answered", "broken", "refused", "over the quota"]),
        *product(TASK_CALLERS, ["cancelled"]),
    )

    def __init__(self, pick: random.Random, findings: Findings) -> None:
        self.pick, self.findings = pick, findings
        self.bulkhead = Bulkhead("blocks", max_limit=SLOTS, quotas=[TOKENS, CALLS])
        self.lock, self.usual_cost = threading.Lock(), 20
        self.inside, self.most_inside, self.tokens, self.since = 0, 0, 0.0, time.monotonic()

    def bulkheads(self) -> list[Bulkhead]:
        return [self.bulkhead]

    def acquire(self, cost: int):
        return self.bulkhead.acquire(
            max_wait=self.pick.choice([0, 0.02, 0.5, None]),
            priority=self.pick.choice(list(Priority)),
            kind=self.pick.choice(["read", "read", "write", str(self.pick.random())]),
            tenant=self.pick.choice(["large", self.pick.random()]),
            cost=cost,
        )

    def next_cost(self) -> int:
        return 300 if self.pick.random() < 0.01 else self.pick.randrange(self.usual_cost)

    @contextmanager
    def working(self, permit: Permit, estimate: int) -> Iterator[float]:
        """Gives the seconds that the call takes."""
        cost = self.pick.randint(0, estimate)
        with self.lock:
            self.inside += 1
            self.most_inside = max(self.most_inside, self.inside)
            self.tokens += cost
        try:
            yield self.pick.expovariate(200)
            permit.charge(cost)
            if self.pick.random() < 0.05:
                raise ConnectionError
        finally:
            with self.lock:
                self.inside -= 1

    @contextmanager
    def counted(self, caller: str) -> Iterator[None]:
        try:
            yield
        except BulkheadFull as refusal:
            ending = "over the quota" if refusal.reason is Reason.QUOTA else "refused"
        except TimeoutError:
            ending = "cancelled"
        except ConnectionError:
            ending = "broken"
        else:
            ending = "answered"
        self.findings.count(caller, ending)

    def thread(self, until: float) -> None:
        while time.monotonic() < until:
            cost = self.next_cost()
            with (
                self.counted("threads"),
                self.acquire(cost) as permit,
                self.working(permit, cost) as seconds,
            ):
                time.sleep(seconds)
            time.sleep(0.005)

    async def task(self, loop: str, until: float) -> None:
        while time.monotonic() < until:
            cost, patience = self.next_cost(), self.pick.choice([None, self.pick.expovariate(100)])
            with self.counted(f"{loop} tasks"), anyio.fail_after(patience):
                async with self.acquire(cost) as permit:
                    with self.working(permit, cost) as seconds:
                        await anyio.sleep(seconds)
            await anyio.sleep(0.005)

    async def tasks(self, loop: str, until: float) -> None:
        async with anyio.create_task_group() as tasks:
            for _ in range(TASKS):
                tasks.start_soon(self.task, loop, until)

    def allow_for_a_slow_machine(self) -> None:
        self.usual_cost = min(2 * self.usual_cost, TOKENS.burst)  # or the quota is never reached

    def work(self, until: float) -> Iterator[Coroutine]:
        self.tokens, self.since = 0, time.monotonic()
        yield self.tasks("asyncio", until)
        for loop in LOOPS:
            yield on_a_new_thread(
                lambda loop=loop: anyio.run(self.tasks, loop, until, backend=loop)
            )
        yield from (on_a_new_thread(self.thread, until) for _ in range(THREADS))

    async def check_at_rest(self) -> None:
        allowed = TOKENS.burst + TOKENS.limit / TOKENS.per * (time.monotonic() - self.since)
        if self.tokens > allowed:
            self.findings.faults.append(f"{self.tokens} tokens were spent, of {allowed:.0f}")
        if self.most_inside > SLOTS:
            self.findings.faults.append(f"{self.most_inside} calls ran at once, in {SLOTS} slots")
        # A lost slot, or tokens kept for a waiter who has left, would make this time out.
        self.bulkhead.pin(SLOTS)
        async with asyncio.timeout(10), AsyncExitStack() as stack:
            for name in map(str, range(SLOTS)):  # all different, so that no reserve applies
                call = self.bulkhead.acquire(
                    max_wait=None,
                    priority=Priority.CRITICAL,
                    kind=name,
                    tenant=name,
                    cost=TOKENS.burst / SLOTS,
                )
                await stack.enter_async_context(call)
        self.bulkhead.unpin()
