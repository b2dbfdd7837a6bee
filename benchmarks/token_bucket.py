"""A stated `Quota` beside aiolimiter: what a call costs, and how closely each keeps to the quota.

Accuracy is on virtual time. 200 callers send one call after another, at most 50 at once, for 20
minutes. The provider keeps a token bucket of its own and counts the calls that it would refuse.
aiolimiter stands inside an `asyncio.Semaphore`: in the other order, calls that have paid can pile
up for a slot and then leave in a burst.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from aiolimiter import AsyncLimiter

from aiobulkhead import Bulkhead, Fixed, Quota
from tests.support import virtual_time

from .report import table
from .timing import CALLS, compare, empty_blocks

CALLERS, SLOTS, SECONDS, MINUTE = 200, 50, 1200, 60
TOKENS = 200_000  # a minute
ENDLESS = 10**12  # a quota that the measurement of cost never exhausts

# Admits a call by its estimated cost, and gives a function to tell the true one.
Admit = Callable[[float], AbstractAsyncContextManager[Callable[[float], None]]]


@dataclass
class Case:
    name: str
    cost: Callable[[random.Random], float] = lambda rng: rng.uniform(200, 600)
    estimate: float = 1  # over the true cost


CASES = (
    Case("calls of 200 to 600 tokens"),
    Case("one in 100 costs 20,000", lambda rng: 20_000 if rng.random() < 0.01 else 400),
    Case("estimates are twice the true cost", estimate=2),
    Case("estimates are half the true cost", estimate=0.5),
)


class Provider:
    def __init__(self) -> None:
        self._level, self._at = float(TOKENS), time.monotonic()
        self.calls = self.refused = 0
        self.tokens = 0.0

    def receive(self, cost: float) -> None:
        now = time.monotonic()
        self._level = min(TOKENS, self._level + (now - self._at) * TOKENS / MINUTE)
        self._at = now
        self.calls += 1
        if cost > self._level + 0.01:  # rounding is not an excess
            self.refused += 1
        else:
            self._level -= cost
            self.tokens += cost


def bulkhead() -> Admit:
    quotas = [Quota(TOKENS, per=MINUTE, unit="tokens")]
    limiter = Bulkhead("llm", policy=Fixed(), initial_limit=SLOTS, max_wait=None, quotas=quotas)

    @asynccontextmanager
    async def admit(estimate: float) -> AsyncIterator[Callable[[float], None]]:
        async with limiter.acquire(cost=estimate) as permit:
            yield permit.charge

    return admit


def aiolimiter() -> Admit:
    rate, slots = AsyncLimiter(TOKENS, MINUTE), asyncio.Semaphore(SLOTS)

    @asynccontextmanager
    async def admit(estimate: float) -> AsyncIterator[Callable[[float], None]]:
        async with slots:
            await rate.acquire(estimate)
            yield lambda cost: None  # it has no way to correct an estimate

    return admit


async def follow(case: Case, make: Callable[[], Admit]) -> tuple[str, ...]:
    rng, provider, admit = random.Random(0), Provider(), make()
    longest_wait = 0.0

    async def caller() -> None:
        nonlocal longest_wait
        while True:
            cost, arrived, admitted = case.cost(rng), time.monotonic(), None
            try:
                async with admit(cost * case.estimate) as charge:
                    admitted = time.monotonic()
                    provider.receive(cost)
                    await asyncio.sleep(rng.uniform(1, 3))
                    charge(cost)
            finally:  # a call that is still waiting at the end counts too
                longest_wait = max(longest_wait, (admitted or time.monotonic()) - arrived)

    with suppress(TimeoutError):
        async with asyncio.timeout(SECONDS), asyncio.TaskGroup() as tasks:
            for _ in range(CALLERS):
                tasks.create_task(caller())
    used = provider.tokens / (TOKENS + TOKENS * SECONDS / MINUTE)
    return f"{used:.1%}", f"{provider.refused / provider.calls:.1%}", f"{longest_wait:,.0f} s"


async def stacked(rate: AsyncLimiter, slots: asyncio.Semaphore) -> float:
    began = time.process_time()
    for _ in range(CALLS):
        async with slots:
            await rate.acquire(400)
    return (time.process_time() - began) / CALLS


async def with_cost(limiter: Bulkhead) -> float:
    began = time.process_time()
    for _ in range(CALLS):
        async with limiter.acquire(cost=400):
            pass
    return (time.process_time() - began) / CALLS


async def costs() -> list[tuple[str, ...]]:
    calls = Bulkhead("calls", quotas=[Quota(ENDLESS, per=MINUTE)])
    tokens = Bulkhead("tokens", quotas=[Quota(ENDLESS, per=MINUTE, unit="tokens")])
    rate, slots = AsyncLimiter(ENDLESS, MINUTE), asyncio.Semaphore(SLOTS)
    cases = {
        "of calls, beside aiolimiter alone": (
            partial(empty_blocks, calls),
            partial(empty_blocks, rate),
        ),
        "of tokens, beside aiolimiter and a semaphore": (
            partial(with_cost, tokens),
            partial(stacked, rate, slots),
        ),
    }
    return [(case, *await compare(*sides, rounds=400)) for case, sides in cases.items()]


def main() -> None:
    logging.disable(logging.WARNING)
    table("quota_cost", ("a quota", "µs a call", "the peer's", "ratio"), asyncio.run(costs()))
    rows = [
        (case.name, name, *virtual_time.run(follow(case, make), step=1e-6))
        for case in CASES
        for name, make in (("`Quota`", bulkhead), ("aiolimiter", aiolimiter))
    ]
    header = "case", "limiter", "quota used", "calls over the quota", "longest wait"
    table("quota_accuracy", header, rows)


if __name__ == "__main__":
    main()
