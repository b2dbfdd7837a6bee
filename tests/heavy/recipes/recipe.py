"""Running a recipe, and telling whether a call passes through its bulkhead."""

import ast
import asyncio
import inspect
from types import SimpleNamespace

import pytest

from aiobulkhead import is_refusal
from tests.support.docs import code_of, sections_of
from tests.support.servers import ROOT

SECTIONS = sections_of((ROOT / "docs" / "recipes.md").read_text())


async def run_recipe(heading, replacements):
    """Returns the names that its code defines."""
    code = code_of(SECTIONS[heading], replacements)
    names = {"__name__": "recipe"}
    if coroutine := eval(compile(code, heading, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        await coroutine
    return SimpleNamespace(**names)


async def finish(call):
    """`call` is a function that blocks or returns an awaitable."""
    if inspect.isawaitable(result := await asyncio.to_thread(call)):
        await result


class Witness:
    """Compares what the provider receives with what the bulkhead holds."""

    def __init__(self, provider, bulkhead):
        self._provider, self._bulkhead = provider, bulkhead
        provider.count_slots = lambda: bulkhead.in_flight

    async def assert_limited(self, call):
        assert await self.slots_held_by(call) == [1]
        assert self._bulkhead.in_flight == 0

    async def assert_bypasses(self, call):
        self._close()
        assert await self.slots_held_by(call) == [0]

    async def assert_refused_when_closed(self, call):
        assert is_refusal(await self.error_when_closed(call))

    async def error_when_closed(self, call):
        self._close()
        with pytest.raises(Exception) as raised:
            await self.slots_held_by(call)
        assert self._provider.slots_held == []
        assert self._bulkhead.stats().rejected
        return raised.value

    async def slots_held_by(self, call):
        """For each request that the call sends, how many slots were taken when it arrived."""
        self._provider.slots_held.clear()
        await finish(call)
        return self._provider.slots_held

    def _close(self):
        self._bulkhead.max_wait = 0
        self._bulkhead.pin(0)
