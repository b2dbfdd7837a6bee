"""One bulkhead under threads, trio and several event loops."""

import asyncio
import gc
import logging
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import httpx
import pytest
import trio

from aiobulkhead import (
    Bulkhead,
    BulkheadFull,
    BulkheadGroup,
    BulkheadTransport,
    Decision,
    Outcome,
    Quota,
    Reason,
)
from aiobulkhead._engine.lock import lock
from aiobulkhead._runtime.waiters import current_task
from tests.support.core_helpers import Spy, assert_whole, fixed, hold, wait_until


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads


def blocking_call(entry):
    with entry:
        pass


async def async_call(entry):
    async with entry:
        pass


def is_whole(bulkhead):
    asyncio.run(assert_whole(bulkhead))
    return True


WAYS = {
    "thread": blocking_call,
    "asyncio": lambda entry: asyncio.run(async_call(entry)),
    "trio": lambda entry: trio.run(async_call, entry),
}
EVERY_WAY = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def test_with_takes_a_slot_records_the_outcome_and_refuses_when_full():
    bulkhead = Bulkhead("dep", initial_limit=2, policy=(spy := Spy()))
    with pytest.raises(TimeoutError), bulkhead, bulkhead.acquire() as permit:
        permit.report(Outcome.FAILURE)
        with pytest.raises(BulkheadFull, match="every slot"):
            blocking_call(bulkhead)
        raise TimeoutError
    assert spy.outcomes == ["failure", "overload"]
    assert is_whole(bulkhead)


@EVERY_WAY
def test_wait_ends_at_max_wait(way):
    with (bulkhead := fixed(1, max_wait=0.01)), pytest.raises(BulkheadFull) as raised:
        way(bulkhead)
    assert raised.value.reason is Reason.TIMEOUT
    assert is_whole(bulkhead)


@EVERY_WAY
def test_quota_wakes_its_waiters_with_no_call_ending(way, pool):
    bulkhead, began = fixed(9, max_wait=None, quotas=[Quota(200, per=1, burst=1)]), time.monotonic()
    list(pool.map(way, [bulkhead] * 9))
    assert time.monotonic() - began >= 8 / 200


def test_threads_and_loops_stand_in_one_queue(pool):
    bulkhead, order, results = fixed(1, max_wait=None), [], []

    class Entry:
        def __init__(self, number):
            self.number = number

        def __enter__(self):
            bulkhead.__enter__()
            order.append(self.number)

        def __exit__(self, *exc_info):
            bulkhead.__exit__(*exc_info)

        async def __aenter__(self):
            await bulkhead.__aenter__()
            order.append(self.number)

        async def __aexit__(self, *exc_info):
            await bulkhead.__aexit__(*exc_info)

    with bulkhead:
        for number, way in enumerate([*WAYS.values()] * 2):
            results.append(pool.submit(way, Entry(number)))
            wait_until(lambda: bulkhead.waiting == len(results))
    assert [result.result() for result in results] == [None] * 6
    assert (order, bulkhead.stats().samples) == ([0, 1, 2, 3, 4, 5], 7)


def test_limit_holds_under_threads_and_loops_that_race_and_give_up(pool):
    bulkhead, inside, most, served = fixed(3, max_wait=None), set(), [], []

    def enter():
        inside.add(token := object())
        most.append(len(inside))
        served.append(1)
        return token

    def thread():
        for turn in range(150):
            entry = bulkhead if turn % 2 else bulkhead.acquire(max_wait=1e-4)
            with suppress(BulkheadFull), entry:
                token = enter()
                time.sleep(0)
                inside.remove(token)

    async def task():
        for turn in range(50):
            with anyio.move_on_after(1e-4 if turn % 2 else 60):
                async with bulkhead:
                    token = enter()
                    try:
                        await anyio.sleep(0)
                    finally:
                        inside.remove(token)

    async def tasks():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(task)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        results = [pool.submit(thread) for _ in range(4)]
        results += [pool.submit(anyio.run, tasks, backend=name) for name in ("asyncio", "trio") * 2]
        assert [result.result() for result in results] == [None] * 8
    finally:
        sys.setswitchinterval(interval)
    assert (max(most), bulkhead.stats().admitted) == (3, len(served))
    assert is_whole(bulkhead)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_plain_with_that_would_block_a_running_loop_is_an_error(backend):
    bulkhead = fixed(1, max_wait=5)

    async def main():
        with bulkhead:
            with pytest.raises(RuntimeError, match="async with"):
                blocking_call(bulkhead)
            with pytest.raises(BulkheadFull):
                blocking_call(bulkhead.acquire(max_wait=0))

    anyio.run(main, backend=backend)
    assert is_whole(bulkhead)


def test_waiting_thread_ticks_the_policy_while_calls_hang(pool):
    policy = Spy(lambda load: Decision(2, "up") if load.waiting else None, interval=0.01)
    with (bulkhead := Bulkhead("dep", initial_limit=1, max_wait=30, policy=policy)):
        pool.submit(blocking_call, bulkhead).result()
    assert bulkhead.limit == 2


def test_ctrl_c_in_a_waiting_thread_leaves_the_queue(pool):
    bulkhead, main = fixed(1, max_wait=None), threading.get_ident()

    def interrupt():
        wait_until(lambda: bulkhead.waiting)
        signal.pthread_kill(main, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with bulkhead, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            blocking_call(bulkhead)
    finally:
        signal.signal(signal.SIGINT, before)
    assert pool.submit(is_whole, bulkhead).result()


def abandon(bulkhead, calls):
    """A loop, not yet closed, whose tasks hold slots or wait for them."""
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *args: None)
    return loop, [loop.run_until_complete(hold(bulkhead)) for _ in range(calls)]


@EVERY_WAY
def test_slot_passes_over_the_waiters_of_a_loop_that_has_closed(way, pool):
    with (bulkhead := fixed(1, max_wait=None)):
        loop, _tasks = abandon(bulkhead, 2)
        behind = pool.submit(way, bulkhead)
        wait_until(lambda: bulkhead.waiting == 3)
        loop.close()
    behind.result()
    assert is_whole(bulkhead)


@EVERY_WAY
def test_waiter_gets_the_slot_of_a_loop_that_closes_though_nothing_else_happens(way, pool):
    bulkhead = fixed(1, max_wait=None)
    loop, _tasks = abandon(bulkhead, 2)
    behind = pool.submit(way, bulkhead)
    wait_until(lambda: bulkhead.waiting == 2)
    loop.close()
    behind.result()
    assert is_whole(bulkhead)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_loop_that_nobody_closed_is_not_kept_alive():
    bulkhead, loops = fixed(1), []
    for _ in range(3):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(async_call(bulkhead))
        loops.append(weakref.ref(loop))
    gc.collect()
    assert [alive() for alive in loops] == [None, None, loop]
    loop.close()


def suspended_in(entry):
    def generate():
        with entry:
            yield

    next(generator := generate())
    return generator


@pytest.mark.parametrize("way", [lambda b: b, Bulkhead.acquire], ids=["bare", "acquire"])
def test_permit_collected_on_another_thread_frees_its_slot(way, pool):
    bulkhead = fixed(1)
    generators = [suspended_in(way(bulkhead))]
    pool.submit(generators.clear).result()
    gc.collect()
    assert is_whole(bulkhead)


def test_finalizers_and_controls_may_run_in_the_middle_of_a_decision():
    def decide(load):
        if garbage:
            garbage.clear()
            bulkhead.resize(3)
            blocking_call(bulkhead)
            seen.append(bulkhead.stats().in_flight)

    garbage, seen = [], []
    bulkhead = Bulkhead("dep", policy=Spy(decide, interval=0))
    garbage.append(suspended_in(bulkhead))
    blocking_call(bulkhead)
    assert (seen, bulkhead.limit) == ([1], 3)
    assert is_whole(bulkhead)


def test_log_is_written_outside_the_lock(pool, caplog):
    class NeedsAnotherThread(logging.Handler):
        def emit(self, record):
            results.append(pool.submit(blocking_call, bulkhead).result(timeout=30))

    bulkhead, results, logger = fixed(1), [], logging.getLogger("aiobulkhead")
    caplog.set_level(logging.INFO, "aiobulkhead")
    logger.addHandler(handler := NeedsAnotherThread())
    try:
        bulkhead.resize(2)
    finally:
        logger.removeHandler(handler)
    assert results == [None]


def test_threads_that_ask_a_group_for_one_name_get_one_bulkhead(pool):
    group, barrier = BulkheadGroup(), threading.Barrier(8)

    def ask(_):
        barrier.wait()
        return tuple(group.bulkhead(str(number)) for number in range(30))

    assert len(set(pool.map(ask, range(8)))) == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_groups_adjuster_wakes_for_a_call_that_hangs_in_another_thread(backend, pool):
    spy, done = Spy(interval=0.01), threading.Event()

    async def main():
        async with BulkheadGroup(policy=spy) as group:
            await anyio.wait_all_tasks_blocked()
            hanging = pool.submit(lambda: group.bulkhead("dep")(done.wait)())
            while not any(load.in_flight for load in spy.loads):
                await anyio.sleep(0.01)
            done.set()
            assert hanging.result()
            raise KeyError

    with pytest.raises(KeyError):
        anyio.run(main, backend=backend)


def test_trios_deadline_outside_the_block_counts_as_overload_like_asyncios():
    bulkhead = Bulkhead("dep", policy=(spy := Spy()))

    async def main():
        for _ in range(5):
            await async_call(bulkhead)
        with trio.move_on_after(0.03 + 4 * bulkhead.stats().p99):
            async with bulkhead:
                await trio.sleep_forever()

    trio.run(main)
    assert spy.outcomes[-1] == "overload"


async def test_quick_look_up_of_the_current_task_agrees_with_asyncios():
    assert current_task(asyncio.get_running_loop()) is asyncio.current_task() is not None


def test_loops_can_come_and_go_while_a_blocking_request_holds_its_share_of_the_total():
    async def fetch():
        request = httpx.Request("GET", "http://inner.test")
        return await (await transport.handle_async_request(request)).aread()

    def answer(request):
        if request.url.host == "inner.test":
            return httpx.Response(200, content=b"ok")
        return httpx.Response(200, content=asyncio.run(fetch()) + asyncio.run(fetch()))

    transport = BulkheadTransport(httpx.MockTransport(answer))
    assert httpx.Client(transport=transport).get("http://outer.test").content == b"okok"


def test_trios_lock_is_never_taken_under_the_engines(monkeypatch):
    # A thread that holds trio's may run a finalizer, which needs the engine's.
    submit, under_lock = trio.lowlevel.TrioToken.run_sync_soon, []

    def spy(*args, **options):
        under_lock.append(lock.is_deciding())
        return submit(*args, **options)

    async def call(bulkhead):
        async with bulkhead:
            await trio.sleep(0.01)

    async def main():
        bulkhead = Bulkhead("dep", max_limit=1, max_wait=None)
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call, bulkhead)
        lock.run(lambda *_: bulkhead.in_flight, None, 0)  # as a signal handler might

    monkeypatch.setattr(trio.lowlevel.TrioToken, "run_sync_soon", spy)
    trio.run(main)
    assert set(under_lock) == {False}
