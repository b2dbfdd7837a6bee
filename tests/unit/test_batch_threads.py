"""The blocking form of `map`."""

import asyncio
import contextvars
import itertools
import logging
import random
import signal
import sqlite3
import threading
import time
import weakref

import pytest

from aiobulkhead._batch import progress, retries, threads
from tests.support.batch_helpers import EITHER_ORDER, Endless, nap, slowly, throttled
from tests.support.core_helpers import fixed

PATIENCE = 30  # seconds, for what should happen at once


def collect(bulkhead, fn, items, **options):
    with bulkhead.map(fn, items, **options) as results:
        return list(results)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def batch_threads():
    return [thread for thread in threading.enumerate() if thread.name == threads.THREAD_NAME]


@pytest.fixture(autouse=True)
def _no_thread_outlives_its_batch():
    yield
    assert not batch_threads()


@pytest.fixture
def ctrl_c():
    """Interrupts the main thread once a condition holds."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    usual, timers = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def press(condition):
        def wait_and_press():
            until(condition)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        timers.append(threading.Thread(target=wait_and_press))
        timers[-1].start()

    yield press
    for timer in timers:
        timer.join()
    signal.signal(signal.SIGINT, usual)


@EITHER_ORDER
def test_calls_fill_the_limit_on_a_bounded_number_of_threads(ordered):
    bulkhead, together, used, loads = fixed(4), threading.Barrier(4), set(), set()

    def fn(item):
        used.add(threading.current_thread())
        if item < 4:
            together.wait(PATIENCE)
        loads.add(bulkhead.in_flight)
        return item

    results = collect(bulkhead, fn, range(300), ordered=ordered)
    assert (results if ordered else sorted(results)) == [*range(300)]
    assert max(loads) == 4
    assert len(used) <= 8
    assert threading.current_thread() not in used
    assert bulkhead.in_flight == 0


def test_calls_start_in_the_order_of_the_items():
    started = []
    collect(fixed(1), started.append, range(300), ordered=False)
    assert started == [*range(300)]


def test_number_of_threads_has_a_ceiling_whatever_the_limit(monkeypatch):
    monkeypatch.setattr(threads, "MOST_THREADS", 3)
    used = collect(fixed(50), lambda _: time.sleep(0.001) or threading.get_ident(), range(60))
    assert len(set(used)) <= 3


def test_batch_goes_on_with_the_threads_that_the_system_gives(monkeypatch):
    start = threading.Thread.start

    def start_few(thread):
        if len(batch_threads()) >= 3:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_few)
    assert collect(fixed(9), lambda n: time.sleep(0.001) or n, range(50)) == [*range(50)]


def test_each_call_has_its_own_copy_of_the_callers_context():
    request = contextvars.ContextVar("request")

    def fn(item):
        request.set(request.get() + item)
        return request.get()

    request.set("#")
    assert collect(fixed(1), fn, "abcdef") == ["#" + letter for letter in "abcdef"]


def test_items_are_pulled_on_the_callers_thread():
    database = sqlite3.connect(":memory:")
    assert collect(fixed(1), sum, database.execute("values (1), (2), (3), (4)")) == [1, 2, 3, 4]
    database.close()


@EITHER_ORDER
def test_slow_consumer_keeps_calls_going_in_bounded_memory(ordered):
    class Thing:
        pass

    alive = weakref.WeakSet()
    things = (alive.add(thing := Thing()) or thing for _ in itertools.count())
    with fixed(2).map(lambda thing: thing, things, ordered=ordered) as results:
        for taken in range(40):
            until(lambda: results.stats().done > taken)  # noqa: B023
            next(results)
            assert len(alive) <= 8 * 2 + 4  # and one in the hands of each thread


def test_overloads_and_retry_on_are_retried(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_BACKOFF", 0.001)
    errors, times = [KeyError(), throttled({"retry-after-ms": "50"})], []

    def fn(item):
        times.append(time.monotonic())
        if errors:
            raise errors.pop()
        return item.upper()

    options = {"retries": 2, "retry_on": KeyError, "with_items": True}
    assert collect(fixed(1), fn, "a", **options) == [("a", "A")]
    assert times[1] - times[0] >= 0.05


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_error_in_order_follows_every_earlier_result(error):
    for seed in range(15):
        bulkhead, bad, seen = fixed(4), random.Random(seed).randrange(40), []

        def fn(item, bad=bad):
            if item == bad:
                raise error
            time.sleep(0)
            return item

        with pytest.raises(error), bulkhead.map(fn, range(999)) as results:
            for result in results:
                seen.append(result)
        assert (seen, bulkhead.in_flight, bulkhead.waiting) == ([*range(bad)], 0, 0)


def test_stop_iteration_from_fn_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        collect(fixed(1), next, [iter(())])


def test_error_from_the_items_follows_the_results_before_it():
    with fixed(5).map(str, (2 // n for n in (2, 1, 0))) as results:
        assert [next(results), next(results)] == ["1", "2"]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_stop_from_a_call_yields_every_call_that_was_made_with_no_gap():
    for _ in range(15):
        called = []

        def fn(item):
            called.append(item)  # noqa: B023
            if item == 20:
                batch.stop()
            return item

        with (batch := fixed(4).map(fn, itertools.count())) as results:
            assert list(results) == sorted(called) == [*range(len(called))]


@pytest.mark.parametrize("stop", [True, False])
def test_stopping_or_leaving_ends_the_waits_for_a_slot_and_for_a_retry(stop):
    bulkhead, calls = fixed(1), []

    def fn(item):
        calls.append(item)
        bulkhead.pin(0)
        raise throttled({"Retry-After": "300"})

    began = time.monotonic()
    with bulkhead.map(fn, Endless(), retries=9) as results:
        until(lambda: calls and not bulkhead.in_flight)
        if stop:
            results.stop()
            assert list(results) == []
    assert time.monotonic() - began < PATIENCE
    assert (len(calls), bulkhead.waiting, bulkhead.stats().rejected) == (1, 0, 0)


def test_stop_from_a_signal_handler_drains(ctrl_c):
    go = threading.Event()
    with fixed(3).map(go.wait, itertools.repeat(PATIENCE), ordered=False) as results:
        signal.signal(signal.SIGINT, lambda *_: (results.stop(), results.stats(), go.set()))
        ctrl_c(lambda: results.stats().in_flight == 3)
        assert list(results) == [True] * 3


def test_stop_from_a_signal_handler_wakes_a_sleeping_event_loop(ctrl_c):
    async def main():
        (bulkhead := fixed(1)).pin(0)
        async with asyncio.timeout(PATIENCE / 2), bulkhead.map(nap, Endless()) as results:
            signal.signal(signal.SIGINT, lambda *_: results.stop())
            ctrl_c(lambda: bulkhead.waiting == 2)
            return [result async for result in results]

    assert asyncio.run(main()) == []


def test_after_a_keyboard_interrupt_the_batch_can_still_be_drained(ctrl_c):
    go = threading.Event()
    with fixed(3).map(go.wait, itertools.repeat(PATIENCE), ordered=False) as results:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c(lambda: results.stats().in_flight == 3)
            next(results)
        results.stop()
        go.set()
        assert list(results) == [True] * 3


def test_keyboard_interrupt_while_leaving_abandons_the_calls_and_loses_no_slot(ctrl_c):
    bulkhead, go = fixed(3), threading.Event()
    with pytest.raises(KeyboardInterrupt), bulkhead.map(go.wait, [PATIENCE] * 99) as results:
        until(lambda: (results.stats().in_flight, bulkhead.waiting) == (3, 3))
        ctrl_c(lambda: bulkhead.waiting == 0)
    assert bulkhead.in_flight == 3
    go.set()
    until(lambda: not batch_threads())
    assert (bulkhead.in_flight, results.stats().done) == (0, 3)


def test_stall_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(progress, "STALL_SECONDS", 0.05)
    go = threading.Event()
    with fixed(1).map(go.wait, [PATIENCE]):
        until(lambda: caplog.records)
        go.set()
    [record] = caplog.records
    assert (record.levelno, "no success" in record.message) == (logging.WARNING, True)


@pytest.mark.parametrize(
    ("fn", "items"), [(nap, [0]), (lambda seconds: nap(seconds), [0]), (str, slowly([0]))]
)
def test_anything_async_is_refused_with_advice(fn, items):
    with pytest.raises(TypeError, match="async with"):
        collect(fixed(1), fn, items)


async def test_wrong_form_for_the_function_is_refused_with_advice():
    with pytest.raises(TypeError, match="plain `with`"):
        async with fixed(1).map(str, [0]) as results:
            await anext(results)
