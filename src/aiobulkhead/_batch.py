"""`Bulkhead.map`: many calls, as fast as the dependency allows, in the memory of a few."""

from __future__ import annotations

import asyncio
import random
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from . import _checks
from ._retry_after import retry_after_in
from ._runtime.runtime import Runtime
from ._runtime.tasks import cancel_and_wait
from ._types import Outcome, Priority

T = TypeVar("T")

# Items under way, in limits. Those beyond the limit queue, which shows the policy their demand.
# Items that are backing off count, so a dependency that refuses everything stops the batch.
UNDER_WAY = 2
# Items pulled and not yet yielded, in limits, while the next result is not ready. Fewer lets a
# slow call idle the dependency sooner; more holds more results in memory.
LOOK_AHEAD = 8
# Seconds before a first retry, doubling up to the longest, which outlasts a quota's minute.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 60.0

Call = asyncio.Task[tuple[T, None] | tuple[None, Exception]]


class Batch(Generic[T]):
    """A feeder task starts a task for each item, while there is room; the user takes results."""

    def __init__(
        self,
        bulkhead: Runtime,
        fn: Callable[[Any], Awaitable[T]],
        items: Iterable[Any] | AsyncIterable[Any],
        ordered: bool,
        retries: int,
        return_exceptions: bool,
        priority: Priority,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be an async function, not {fn!r}")
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"items must be an iterable or an async iterable, not {items!r}")
        self._bulkhead, self._fn, self._items, self._priority = bulkhead, fn, items, priority
        self._ordered = _checks.flag("ordered", ordered)
        self._retries = _checks.whole("retries", retries, minimum=0)
        self._return_exceptions = _checks.flag("return_exceptions", return_exceptions)
        self._feeder: asyncio.Task[None] | None = None
        self._under_way: set[Call[T]] = set()
        self._results: deque[Call[T]] = deque()  # in the order in which they are yielded
        self._room, self._progress = asyncio.Event(), asyncio.Event()
        self._items_error: Exception | None = None
        self._failed = self._closed = False

    async def __aenter__(self) -> Self:
        if self._feeder is not None:
            raise RuntimeError("call map() anew for each `async with`")
        self._feeder = asyncio.create_task(self._feed(), name="aiobulkhead batch")
        self._feeder.add_done_callback(lambda _: self._progress.set())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T | Exception:
        if self._feeder is None:
            raise RuntimeError("use `async with bulkhead.map(...) as results`, then iterate")
        while not self._closed:
            if self._results and self._results[0].done():
                self._room.set()
                result = self._results.popleft().result()
                if result[1] is None:
                    return result[0]
                if self._return_exceptions:
                    return result[1]
                await self._close()
                if isinstance(result[1], StopAsyncIteration):  # it would pass for the end
                    raise RuntimeError("fn raised StopAsyncIteration") from result[1]
                raise result[1]
            if self._feeder.done() and not self._results and not self._under_way:
                self._closed = True
                self._feeder.result()
                if self._items_error is not None:
                    raise self._items_error
            else:
                self._progress.clear()
                await self._progress.wait()
        raise StopAsyncIteration

    async def _close(self) -> None:
        assert self._feeder is not None
        self._closed = True
        self._results.clear()
        await cancel_and_wait([self._feeder, *self._under_way])

    async def _feed(self) -> None:
        items = self._items
        try:
            if isinstance(items, AsyncIterable):
                try:
                    async for item in items:
                        await self._start(item)
                finally:
                    if isinstance(items, AsyncGenerator):  # or the collector would, in a new task
                        await items.aclose()
            else:
                for item in items:
                    await self._start(item)
        except Exception as exc:
            self._items_error = exc  # raised after the results of the items before it

    async def _start(self, item: object) -> None:
        """Start the call, then wait until there is room to pull another item."""
        if self._closed:  # `items` swallowed the cancellation
            raise asyncio.CancelledError
        call = asyncio.create_task(self._call(item))
        call.add_done_callback(self._ended)
        self._under_way.add(call)
        if self._ordered:
            self._results.append(call)
        while not self._has_room():
            self._room.clear()
            await self._room.wait()

    def _has_room(self) -> bool:
        bulkhead, results, under_way = self._bulkhead, self._results, len(self._under_way)
        limit = max(1, bulkhead.limiter.limit)
        pulled = len(results) if self._ordered else len(results) + under_way
        consumer_is_behind = results and results[0].done()
        if self._failed or pulled >= limit * (UNDER_WAY if consumer_is_behind else LOOK_AHEAD):
            return False
        if not bulkhead.limiter.enforce and under_way >= limit:
            bulkhead.limiter.note_demand()  # nothing else would hold the batch to the limit
            return False
        return under_way < limit * UNDER_WAY

    def _ended(self, call: Call[T]) -> None:
        self._under_way.remove(call)
        if not (self._ordered or self._closed):
            self._results.append(call)
        self._room.set()
        self._progress.set()

    async def _call(self, item: object) -> tuple[T, None] | tuple[None, Exception]:
        bulkhead, retries, backoff = self._bulkhead, self._retries, FIRST_BACKOFF
        while True:
            permit = bulkhead.ticket(None, self._priority, None, None, None)
            permit.patient = True
            await bulkhead.acquire(permit)
            if self._failed and retries == self._retries:  # its result would never be yielded
                permit.report(Outcome.IGNORE)
                bulkhead.release(permit, None)
                raise asyncio.CancelledError
            self._room.set()  # the limit may have grown
            try:
                result = await self._fn(item)
            except BaseException as exc:
                bulkhead.release(permit, exc)
                if not isinstance(exc, Exception):
                    raise
                if self._closed or not retries or permit.outcome is not Outcome.OVERLOAD:
                    self._failed = not self._return_exceptions
                    return None, exc
                pause = (retry_after_in(exc) or 0) + backoff * random.uniform(0.5, 1)
            else:
                bulkhead.release(permit, None)
                return result, None
            await asyncio.sleep(pause)
            retries, backoff = retries - 1, min(2 * backoff, LONGEST_BACKOFF)


class Maps:
    _runtime: Runtime

    def map(
        self,
        fn: Callable[[Any], Awaitable[T]],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        retries: int = 0,
        return_exceptions: bool = False,
        priority: Priority = Priority.NORMAL,
    ) -> Batch[T]:
        """Await `fn(item)` for each item, each in a slot. `async with` this, and iterate."""
        self._runtime.ticket(None, priority, None, None, None)
        return Batch(self._runtime, fn, items, ordered, retries, return_exceptions, priority)
