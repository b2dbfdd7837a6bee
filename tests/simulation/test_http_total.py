"""The total over all hosts, under any order of arrivals, departures and cancellations."""

import asyncio
from collections import Counter
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from aiobulkhead import BulkheadFull, Priority
from aiobulkhead._http.total import Total
from tests.support import virtual_time

STEPS = st.tuples(
    st.sampled_from(["arrive", "arrive", "leave", "cancel", "run"]), st.integers(0, 99)
)


@given(size=st.integers(1, 12), steps=st.lists(STEPS, min_size=30, max_size=100))
def test_total_is_never_passed_and_nobody_waits_for_a_slot_that_they_may_take(size, steps):
    total, held, waiting = Total(size), [], {}
    reserve = {1: 0, 11: 2, 12: 2}.get(size, 1)

    async def arrive(host):
        with suppress(BulkheadFull):
            await total.runtime.acquire(ticket := total.ticket(host, Priority.NORMAL, 2.5))
            held.append(ticket)

    async def run():
        await asyncio.sleep(1)
        for task in [task for task in waiting if task.done()]:
            assert task.cancelled() or task.exception() is None
            del waiting[task]
        free, hosts = size - len(held), Counter(ticket.tenant for ticket in held)
        assert free >= 0
        assert sum(count - 1 for count in hosts.values()) <= max(0, size - reserve - 1)
        assert all(free <= (reserve if host in hosts else 0) for host in waiting.values())

    async def main():
        for step, n in steps:
            if step == "arrive":
                waiting[asyncio.create_task(arrive(str(n % 4)))] = str(n % 4)
            elif step == "leave" and held:
                total.runtime.release(held.pop(n % len(held)))
            elif step == "cancel" and waiting:
                list(waiting)[n % len(waiting)].cancel()
            elif step == "run":
                await run()
        while held or waiting:
            while held:
                total.runtime.release(held.pop())
            await run()
        assert not (total.runtime.limiter.in_flight or total.runtime.limiter.waiting or total._held)

    virtual_time.run(main())
