"""Random histories of a bulkhead under tasks and threads, against a list of holders and a queue."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from aiobulkhead import BulkheadFull
from tests.support.core_helpers import assert_whole, fixed, settle, wait_until

MAX_WAITING = 4
INDEX = st.integers(0, 20)


async def bare(bulkhead, max_wait, body):
    async with bulkhead:
        await body()


async def acquired(bulkhead, max_wait, body):
    async with bulkhead.acquire(max_wait=max_wait):
        await body()


async def decorated(bulkhead, max_wait, body):
    await bulkhead(body)()


async def stacked(bulkhead, max_wait, body):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(bulkhead)
        await body()


async def generated(bulkhead, max_wait, body):
    async def generate():
        async with bulkhead:
            yield

    await anext(generator := generate())
    try:
        await body()
    finally:
        await asyncio.ensure_future(generator.aclose())


def in_a_thread(bulkhead, max_wait, body):
    with bulkhead.acquire(max_wait=max_wait):
        body()


def stacked_in_a_thread(bulkhead, max_wait, body):
    with ExitStack() as stack:
        stack.enter_context(bulkhead)
        body()


def in_another_loop(bulkhead, max_wait, body):
    async def run():
        body()

    asyncio.run(acquired(bulkhead, max_wait, run))


def broken_classify(exc):
    raise ZeroDivisionError


@dataclass(eq=False)
class Caller:
    deadline: float
    task: asyncio.Task = None
    inside: bool = False
    finish: asyncio.Event = field(default_factory=asyncio.Event)
    fails: bool = False

    async def body(self):
        self.inside = True
        try:
            await self.finish.wait()
            if self.fails:
                raise KeyError
        finally:
            self.inside = False


class ThreadCaller(threading.Thread):
    """It never times out, since its sleep is not on the machine's clock."""

    deadline, inside, fails, error = 1e9, False, False, None

    def __init__(self, enter):
        super().__init__(daemon=True)
        self.enter, self.finish = enter, threading.Event()

    def run(self):
        try:
            self.enter(self.body)
        except (BulkheadFull, KeyError) as error:
            self.error = error

    def body(self):
        self.inside = True
        self.finish.wait()
        self.inside = False
        if self.fails:
            raise KeyError


def tasks_among(callers):
    return [caller for caller in callers if isinstance(caller, Caller)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.runner = 0.0, asyncio.Runner()
        self.clock = mock.patch.object(time, "monotonic", lambda: self.now)
        self.clock.start()
        self.bulkhead = fixed(2, max_wait=3, max_waiting=MAX_WAITING, classify=broken_classify)
        self.limit, self.pinned = 2, None
        self.holders, self.queue, self.callers, self.refused = [], [], [], []

    def step(self, action):
        """Act inside the loop, let everything run, and serve the model's queue."""

        async def run():
            action()
            await settle()

        self.runner.get_loop().run_until_complete(run())
        self.serve()

    def serve(self):
        while self.queue and len(self.holders) < self.capacity:
            self.holders.append(self.queue.pop(0))

    @property
    def capacity(self):
        return self.limit if self.pinned is None else self.pinned

    @rule(
        way=st.sampled_from([bare, acquired, acquired, decorated, stacked, generated]),
        max_wait=st.sampled_from([0, 1, 2, None]),
        times=st.integers(1, 3),
    )
    def arrive(self, way, max_wait, times):
        max_wait = max_wait if way is acquired else 3
        for _ in range(times):
            self.expect(caller := Caller(self.now + (max_wait or 1e9)), max_wait)

            def start(caller=caller):
                caller.task = asyncio.create_task(way(self.bulkhead, max_wait, caller.body))

            self.step(start)

    @rule(
        way=st.sampled_from([in_a_thread, stacked_in_a_thread, in_another_loop]),
        max_wait=st.sampled_from([0, None, None]),
    )
    def arrive_in_a_thread(self, way, max_wait):
        bulkhead = self.bulkhead
        self.expect(caller := ThreadCaller(lambda body: way(bulkhead, max_wait, body)), max_wait)
        bulkhead.max_wait, waiting = max_wait, bulkhead.waiting
        caller.start()
        wait_until(lambda: caller.inside or caller.error or bulkhead.waiting > waiting)
        bulkhead.max_wait = 3
        self.serve()

    def expect(self, caller, max_wait):
        self.callers.append(caller)
        full = len(self.holders) >= self.capacity
        refused = full and (max_wait == 0 or len(self.queue) >= MAX_WAITING)
        (self.refused if refused else self.queue).append(caller)

    @precondition(lambda self: self.holders)
    @rule(index=INDEX, fails=st.booleans())
    def finish(self, index, fails):
        caller = self.holders.pop(index % len(self.holders))
        caller.fails = fails
        if isinstance(caller, ThreadCaller):
            caller.finish.set()
            caller.join()
        self.step(caller.finish.set)

    @precondition(lambda self: tasks_among(self.holders + self.queue))
    @rule(index=INDEX)
    def cancel(self, index):
        present = tasks_among(self.holders + self.queue)
        caller = present[index % len(present)]
        (self.holders if caller in self.holders else self.queue).remove(caller)
        self.step(caller.task.cancel)

    @precondition(lambda self: tasks_among(self.queue[:1]) and self.pinned is None)
    @rule(cancel_first=st.booleans())
    def cancel_a_waiter_as_it_is_woken(self, cancel_first):
        caller, self.limit = self.queue.pop(0), len(self.holders) + 1
        actions = [lambda: self.bulkhead.resize(self.limit), caller.task.cancel]
        self.step(lambda: [action() for action in actions[:: -1 if cancel_first else 1]])

    @rule(limit=st.integers(1, 5))
    def resize(self, limit):
        self.limit = limit
        self.step(lambda: self.bulkhead.resize(limit))

    @rule(limit=st.sampled_from([None, None, 0, 1, 6]))
    def pin(self, limit):
        self.pinned = limit
        self.step(self.bulkhead.unpin if limit is None else lambda: self.bulkhead.pin(limit))

    @rule(grow=st.booleans())
    def pass_a_second(self, grow):
        """Growing frees a slot in the very turn in which waits run out."""
        self.now += 1
        self.limit += grow
        self.serve()
        self.refused += [caller for caller in self.queue if caller.deadline <= self.now]
        self.queue = [caller for caller in self.queue if caller.deadline > self.now]
        self.step(lambda: self.bulkhead.resize(self.limit))

    @invariant()
    def agrees_with_the_model(self):
        wait_until(lambda: all(caller.inside for caller in self.holders))
        stats = self.bulkhead.stats()
        assert (stats.limit, stats.rejected) == (self.capacity, len(self.refused))
        assert (stats.in_flight, stats.waiting) == (len(self.holders), len(self.queue))
        assert {caller for caller in self.callers if caller.inside} == set(self.holders)
        for caller in self.refused:
            error = caller.task.exception() if isinstance(caller, Caller) else caller.error
            assert isinstance(error, BulkheadFull)

    def teardown(self):
        async def drain():
            tasks = [caller.task for caller in tasks_among(self.callers)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self.bulkhead.unpin()
            threads = [caller for caller in self.callers if isinstance(caller, ThreadCaller)]
            for thread in threads:
                thread.finish.set()
            for thread in threads:
                thread.join()
            await assert_whole(self.bulkhead)

        try:
            with self.runner:
                self.runner.run(drain())
        finally:
            self.clock.stop()


TestNoSlotIsLostOrFreedTwice = Machine.TestCase
TestNoSlotIsLostOrFreedTwice.settings = settings(max_examples=100, stateful_step_count=40)
