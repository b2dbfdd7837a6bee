"""Random histories of a bulkhead against a simple model: a list of holders and a queue."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from aiobulkhead import BulkheadFull
from tests.support.core_helpers import assert_whole, fixed, settle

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


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.runner = 0.0, asyncio.Runner()
        self.bulkhead = fixed(2, max_wait=3, max_waiting=MAX_WAITING, classify=broken_classify)
        self.limit, self.pinned = 2, None
        self.holders, self.queue, self.callers, self.refused = [], [], [], []

    def step(self, action):
        """Act inside the loop, let everything run, and serve the model's queue."""

        async def run():
            action()
            await settle()

        with mock.patch.object(time, "monotonic", lambda: self.now):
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
            self.callers.append(caller := Caller(self.now + (max_wait or 1e9)))
            full = len(self.holders) >= self.capacity
            refused = full and (max_wait == 0 or len(self.queue) >= MAX_WAITING)
            (self.refused if refused else self.queue).append(caller)

            def start(caller=caller):
                caller.task = asyncio.create_task(way(self.bulkhead, max_wait, caller.body))

            self.step(start)

    @precondition(lambda self: self.holders)
    @rule(index=INDEX, fails=st.booleans())
    def finish(self, index, fails):
        caller = self.holders.pop(index % len(self.holders))
        caller.fails = fails
        self.step(caller.finish.set)

    @precondition(lambda self: self.holders or self.queue)
    @rule(index=INDEX)
    def cancel(self, index):
        present = self.holders + self.queue
        caller = present[index % len(present)]
        (self.holders if caller in self.holders else self.queue).remove(caller)
        self.step(caller.task.cancel)

    @precondition(lambda self: self.queue and self.pinned is None)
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
        stats = self.bulkhead.stats()
        assert (stats.limit, stats.rejected) == (self.capacity, len(self.refused))
        assert (stats.in_flight, stats.waiting) == (len(self.holders), len(self.queue))
        assert {caller for caller in self.callers if caller.inside} == set(self.holders)
        assert all(isinstance(caller.task.exception(), BulkheadFull) for caller in self.refused)

    def teardown(self):
        async def drain():
            for caller in self.callers:
                caller.task.cancel()
            await asyncio.gather(*(caller.task for caller in self.callers), return_exceptions=True)
            self.bulkhead.unpin()
            await assert_whole(self.bulkhead)

        with self.runner:
            self.runner.run(drain())


TestNoSlotIsLostOrFreedTwice = Machine.TestCase
TestNoSlotIsLostOrFreedTwice.settings = settings(max_examples=100, stateful_step_count=40)
