"""A batch whose block is left from an awkward place, or that blocks an event loop's thread."""

import asyncio
import gc
import itertools
import subprocess
import sys
import threading
import time

import anyio
import pytest
import trio

from aiobulkhead import Quota
from aiobulkhead._batch import threads
from aiobulkhead._engine.lock import lock
from tests.support.batch_helpers import assert_nothing_left, nap
from tests.support.core_helpers import end, fixed, hold, wait_until
from tests.support.virtual_time import on_virtual_time

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def batch_threads():
    return [thread for thread in threading.enumerate() if thread.name == threads.THREAD_NAME]


@pytest.fixture(autouse=True)
def _collect_only_when_told():
    gc.disable()
    yield
    gc.enable()
    wait_until(lambda: not batch_threads())


def results_of(batch):
    with batch as results:
        yield from results


async def async_results_of(batch):
    async with batch as results:
        async for result in results:
            yield result


def drop_in_a_cycle(thing):
    cycle = [thing]
    cycle.append(cycle)


class Gate:
    """Lets item 0 through, and holds the others until it is opened. Each then calls `then`."""

    def __init__(self, then=lambda: None):
        self.opened, self.then = threading.Event(), then

    def __call__(self, item):
        if item:
            assert self.opened.wait(30)
            self.then()


def started(bulkhead, fn, keep=None):
    batch = bulkhead.map(fn, itertools.count())
    if keep is not None:
        keep.append(batch)
    next(generator := results_of(batch))
    wait_until(lambda: batch.stats().in_flight == 2)
    return generator


@pytest.mark.parametrize("keep", [None, []], ids=["batch is garbage", "batch is kept"])
def test_generator_collected_on_one_of_the_batchs_threads_closes_it(keep):
    bulkhead, gate = fixed(2), Gate(gc.collect)
    drop_in_a_cycle(started(bulkhead, gate, keep))
    gate.opened.set()
    wait_until(lambda: not batch_threads())
    assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)


def test_generator_collected_on_a_thread_that_the_other_workers_wait_for_closes_it():
    gate = Gate(gc.collect)  # in `cost`, which a worker calls while it holds the turnstile
    generator = results_of(fixed(2).map(str, itertools.count(), cost=gate))
    next(generator)
    drop_in_a_cycle(generator)
    del generator
    gate.opened.set()
    wait_until(lambda: not batch_threads())


@pytest.mark.parametrize(
    ("keep", "where"), [(None, "here"), (None, "engine"), ([], "engine"), ([], "another thread")]
)
def test_collector_never_waits_for_the_calls_in_flight(keep, where):
    bulkhead, gate = fixed(2), Gate()
    drop_in_a_cycle(started(bulkhead, gate, keep))
    if where == "another thread":
        (thread := threading.Thread(target=gc.collect)).start()
        thread.join()
    elif where == "engine":
        lock.run(lambda *_: gc.collect(), None, 0.0)
    else:
        gc.collect()
    wait_until(lambda: bulkhead.waiting == 0)
    assert bulkhead.in_flight == 2
    gate.opened.set()


def test_generator_that_is_closed_by_its_owner_waits_for_the_calls_in_flight():
    bulkhead, gate = fixed(2), Gate(lambda: time.sleep(0.05))
    generator = started(bulkhead, gate)
    gate.opened.set()
    generator.close()
    assert (bulkhead.in_flight, batch_threads()) == (0, [])


def test_call_may_leave_its_own_batch():
    gate = Gate(lambda: batch.__exit__(None, None, None))
    with (batch := fixed(2).map(gate, itertools.count())) as results:
        gate.opened.set()
        assert len(list(results)) <= 1


def test_batch_that_is_entered_and_dropped_ends_its_threads():
    fixed(2).map(str, itertools.count()).__enter__()
    wait_until(lambda: not batch_threads())


def test_program_exits_with_a_generator_left_open():
    code = """if True:
        import time, aiobulkhead
        batch = aiobulkhead.Bulkhead("dep").map(time.sleep, [0, 999])
        def results():
            with batch:
                yield from batch
        next(generator := results())
    """
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


# Tasks


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # trio's, about any dropped generator
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("on_another_thread", [False, True])
def test_async_generator_that_is_collected_closes_its_batch(backend, on_another_thread):
    bulkhead = fixed(2)

    async def main():
        generator = async_results_of(bulkhead.map(anyio.sleep, [0] + [999] * 9))
        await anext(generator)
        drop_in_a_cycle(generator)
        del generator
        await anyio.to_thread.run_sync(gc.collect) if on_another_thread else gc.collect()
        with anyio.fail_after(30):
            while bulkhead.in_flight or bulkhead.waiting:
                await anyio.sleep(0.001)

    asyncio.run(main()) if backend == "asyncio" else trio.run(main)


@on_virtual_time
async def test_async_call_may_leave_its_own_batch():
    async def fn(seconds):
        if await nap(seconds) == 2:
            await generator.aclose()

    bulkhead = fixed(3)
    await anext(generator := async_results_of(bulkhead.map(fn, [1, 2, 99, 99])))
    await nap(2)
    await assert_nothing_left(bulkhead)


def test_batch_on_a_loop_that_was_closed_under_it_is_collected_quietly():
    async def main():
        async with bulkhead.map(nap, [999] * 9) as results:
            await anext(results)

    bulkhead, loop = fixed(2), asyncio.new_event_loop()
    loop.run_until_complete(asyncio.wait([loop.create_task(main())], timeout=0.02))
    loop.close()
    assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)
    del loop
    gc.collect()


# A plain `with` on an event loop's thread, as in a notebook


def collect(bulkhead, fn, items):
    with bulkhead.map(fn, items) as results:
        return list(results)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_plain_with_on_a_loops_thread_waits_for_slots_and_quotas(backend):
    async def main():
        return collect(fixed(1, quotas=[Quota(1, per=0.25)]), str, range(3))

    assert anyio.run(main, backend=backend) == ["0", "1", "2"]


async def test_plain_with_goes_on_while_tasks_hold_only_some_of_the_slots():
    task = await hold(bulkhead := fixed(2))
    assert collect(bulkhead, time.sleep, [0.3, 0, 0]) == [None] * 3
    await end(task)


@pytest.mark.parametrize("cause", ["holds the slot", "pinned at 0"])
async def test_plain_with_raises_if_it_might_block_the_loop_for_ever(cause):
    task = await hold(bulkhead := fixed(1))
    if cause == "pinned at 0":
        bulkhead.pin(0)
    with pytest.raises(RuntimeError, match=f"event loop.*{cause}"):
        collect(bulkhead, str, range(9))
    assert (bulkhead.in_flight, bulkhead.waiting, batch_threads()) == (1, 0, [])
    await end(task)
