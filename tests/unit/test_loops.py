"""Event loops that end or are blocked, and calls made from the bulkhead's own log."""

import asyncio
import logging
import threading
import time
from contextlib import contextmanager

import anyio
import httpx
import pytest
import trio
import trio.testing

from aiobulkhead import BulkheadTransport, Permit, Priority, Quota
from tests.support.core_helpers import assert_whole, call, end, fixed, hold, wait_until

BACKENDS = pytest.mark.parametrize("backend", ["asyncio", "trio"])
pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore::ResourceWarning")]


def blocking_call(entry):
    with entry:
        pass


def on_a_thread(function):
    """Its result, once the thread has ended."""
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]


def quiet_loop():
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *args: None)
    return loop


@pytest.mark.parametrize("way", [blocking_call, lambda entry: asyncio.run(call(entry))])
def test_thread_that_ends_without_closing_its_loop_keeps_no_slot(way):
    bulkhead, loop = fixed(1), quiet_loop()
    entries = bulkhead, bulkhead.acquire(max_wait=None)
    _tasks = on_a_thread(lambda: [loop.run_until_complete(hold(entry)) for entry in entries])
    way(bulkhead)
    asyncio.run(assert_whole(bulkhead))
    loop.close()


def test_stopped_loop_keeps_its_slots_while_its_thread_lives():
    bulkhead, loop = fixed(1), quiet_loop()
    task = loop.run_until_complete(hold(bulkhead))
    assert on_a_thread(lambda: bulkhead.in_flight) == 1
    loop.run_until_complete(end(task))
    loop.close()


def test_waiter_whose_loop_is_resumed_by_another_thread_is_still_served():
    bulkhead, loop = fixed(1, max_wait=None), quiet_loop()
    with bulkhead:
        waiter = loop.create_task(call(bulkhead))
        on_a_thread(lambda: loop.run_until_complete(asyncio.sleep(0.01)))
        assert bulkhead.waiting == 0
    loop.run_until_complete(waiter)
    assert bulkhead.stats().admitted == 2
    loop.close()


@BACKENDS
def test_task_that_waited_alone_gets_the_slot_of_a_later_loop_that_closes(backend):
    bulkhead, tasks = fixed(1, max_wait=None), []

    def take_the_slot_and_close():
        wait_until(lambda: bulkhead.waiting)
        loop = quiet_loop()
        tasks.append(loop.run_until_complete(hold(bulkhead.acquire(priority=Priority.HIGH))))
        bulkhead.unpin()
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()

    async def main():
        async with bulkhead:
            assert len(tasks) == 1

    bulkhead.pin(0)
    (thread := threading.Thread(target=take_the_slot_and_close)).start()
    anyio.run(main, backend=backend)
    thread.join()
    asyncio.run(assert_whole(bulkhead))


@pytest.mark.parametrize("way", [lambda b: b, lambda b: b.acquire()], ids=["bare", "acquire"])
def test_entering_is_a_checkpoint_on_trio(way):
    bulkhead = fixed(1)

    async def main():
        with trio.testing.assert_checkpoints():
            async with way(bulkhead):
                pass
        with trio.CancelScope() as scope:
            scope.cancel()
            async with way(bulkhead):
                pytest.fail("a cancelled task got in")

    trio.run(main)
    assert (bulkhead.in_flight, bulkhead.stats().admitted) == (0, 1)


def test_permit_shows_its_two_methods_and_nothing_else():
    with fixed(1) as permit:
        assert isinstance(permit, Permit)
        assert [name for name in dir(permit) if not name.startswith("_")] == ["charge", "report"]


# A blocking call on a loop's thread, as in a notebook


@BACKENDS
def test_blocking_call_on_a_loops_thread_waits_for_a_quota(backend):
    bulkhead = fixed(5, max_wait=None, quotas=[Quota(50, per=1, burst=1)])

    async def main():
        async with bulkhead:  # a task's slot is no matter while others are free
            began = time.monotonic()
            for _ in range(3):
                blocking_call(bulkhead)
            return time.monotonic() - began

    assert anyio.run(main, backend=backend) >= 2 / 50


async def test_blocking_call_on_a_loops_thread_waits_for_another_threads_slot():
    bulkhead = fixed(1, max_wait=None)
    holder = threading.Thread(target=bulkhead(wait_until), args=[lambda: bulkhead.waiting])
    holder.start()
    wait_until(lambda: bulkhead.in_flight)
    blocking_call(bulkhead)
    holder.join()
    assert bulkhead.stats().admitted == 2


async def test_blocking_call_gives_up_once_the_slot_has_gone_to_a_task_of_its_loop():
    bulkhead = fixed(1, max_wait=None)
    holder = threading.Thread(target=bulkhead(wait_until), args=[lambda: bulkhead.waiting == 2])
    holder.start()
    wait_until(lambda: bulkhead.in_flight)
    ahead = await hold(bulkhead)
    with pytest.raises(RuntimeError, match="a task of that loop holds the slot"):
        blocking_call(bulkhead)
    holder.join()
    await end(ahead)
    await assert_whole(bulkhead)


async def test_blocking_request_gives_up_if_a_task_of_its_loop_holds_the_total():
    inner = httpx.MockTransport(lambda _: httpx.Response(200, stream=httpx.ByteStream(b"ok")))
    transport = BulkheadTransport(inner, max_total=1, max_wait=None)
    async with httpx.AsyncClient(transport=transport).stream("GET", "http://a.test"):
        with pytest.raises(RuntimeError, match="event loop"):
            httpx.Client(transport=transport).get("http://b.test")
    assert transport.group["b.test"].waiting == 0


# A log handler that uses the bulkhead


@contextmanager
def handled_through(bulkhead, caplog):
    class Handler(logging.Handler):
        def emit(self, record):
            with bulkhead:
                lines.append(record.getMessage())

    lines, logger = [], logging.getLogger("aiobulkhead")
    caplog.set_level(logging.INFO, "aiobulkhead")
    logger.addHandler(handler := Handler())
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


@pytest.mark.parametrize("way", [blocking_call, lambda entry: asyncio.run(call(entry))])
def test_log_handler_does_not_wait_behind_the_caller_whose_line_it_handles(way, caplog):
    bulkhead = fixed(1, max_wait=None, quotas=[Quota(5, per=1, burst=1)])
    blocking_call(bulkhead)
    with handled_through(bulkhead, caplog) as lines:
        way(bulkhead)
    assert "is holding calls" in lines[0]
    assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)


def test_log_handler_does_not_wait_for_its_callers_slot_or_pin(caplog):
    bulkhead = fixed(2, max_wait=None)
    with handled_through(bulkhead, caplog) as lines, bulkhead:
        bulkhead.resize(1)
        bulkhead.pin(0)
    assert sum(": limit " in line for line in lines) == 2
    assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)
