"""No built-in policy raises, whatever the calls and the operator do."""

import asyncio
import logging
import random

import pytest

from aiobulkhead import AIMD, PID, Auto, Bulkhead, Outcome
from tests.support import virtual_time
from tests.support.core_helpers import end

SEEDS = range(70)


async def chaos(bulkhead, pick):
    """Short spells, so that each change catches the policy in the middle of something."""
    callers, work, workers, outcomes = 0, 0.1, 1, [Outcome.SUCCESS]

    async def caller(number):
        while True:
            if number < callers:
                async with bulkhead as permit:
                    queue = max(1, bulkhead.in_flight / workers)
                    await asyncio.sleep(work * queue * pick.uniform(0.7, 1.3))
                    permit.report(pick.choice(outcomes))
            await asyncio.sleep(0.02 if number < callers else 0.3)

    tasks = [asyncio.create_task(caller(number)) for number in range(40)]
    for _ in range(60):
        callers = pick.choice((0, 1, 5, 40, 40, 40))
        work, workers = pick.choice((0, 0.01, 0.1, 0.1, 0.3, 3)), pick.choice((1, 5, 100))
        outcomes = pick.choice(
            (*[[Outcome.SUCCESS]] * 6, list(Outcome), *([outcome] for outcome in Outcome))
        )
        if (roll := pick.random()) < 0.1:
            bulkhead.resize(pick.randint(1, 50))
        elif roll < 0.13:
            bulkhead.pin(pick.randrange(3))
        else:
            bulkhead.unpin()
        await asyncio.sleep(pick.expovariate(1.5))
    await end(*tasks)


@pytest.mark.parametrize(
    ("policy", "seed"),
    [*((Auto(), seed) for seed in SEEDS), (AIMD(), 0), (PID(target_latency=0.1), 0)],
)
def test_no_policy_raises(policy, seed, caplog):
    pick = random.Random(seed)
    bulkhead = Bulkhead("dep", policy=policy, max_wait=None, max_step=pick.choice((None, None, 2)))
    virtual_time.run(chaos(bulkhead, pick))
    assert bulkhead.adjustments
    assert not [record.exc_text for record in caplog.records if record.levelno >= logging.ERROR]
