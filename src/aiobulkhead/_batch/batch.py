"""What `map` returns."""

import inspect
import time
from collections.abc import Iterable
from typing import Any, Final, Generic, Self, TypeVar

from .._runtime.loops import current_loop
from .._runtime.runtime import Runtime
from .options import Options
from .progress import BatchStats
from .run import END, IDLE, BatchRun
from .tasks import TaskRunner
from .threads import ThreadRunner

T_co = TypeVar("T_co", covariant=True)


class Batch(Generic[T_co]):
    """What `Bulkhead.map` returns: the calls, and an iterator over their results.

    Enter it once. `async with` awaits the function in tasks, and is read with `async for`. Plain
    `with` calls it on threads, and is read with `for`. Nothing is called before it is entered.
    Leaving the block drops the unfinished items, and waits until no call is in flight.

    `Batch[T]` yields `T`. Only `map` makes one, from its `bulkhead`, that bulkhead's `runtime` and
    its own `options`.

    Attributes:
        IDLE: An iterable of items yields this when it has none for now, as a queue's consumer does
            after a poll that timed out. The batch then hands over the results that are ready.
    """

    IDLE: Final[Any] = IDLE

    def __init__(self, bulkhead: object, runtime: Runtime, options: Options) -> None:
        self._bulkhead = bulkhead  # so that its group does not forget it
        self._run = BatchRun(runtime, options)
        self._tasks: TaskRunner | None = None
        self._threads: ThreadRunner | None = None

    def stop(self) -> None:
        """Start nothing more, retries included. Calls in flight end, and are still yielded.

        It returns at once, and is safe in a signal handler or from another thread. An item that
        was waiting for a retry is yielded as its last error with `return_exceptions=True`, and
        is otherwise left out, like those that were never called.
        """
        self._run.stop()

    def stats(self) -> BatchStats:
        """`done`, `failed`, `retried`, `in_flight` and `rate`. Safe wherever `stop` is."""
        return self._run.progress.stats(time.monotonic())

    async def __aenter__(self) -> Self:
        self._check_unused()
        if (loop := current_loop()) is None:
            raise RuntimeError("`async with bulkhead.map(...)` needs asyncio or trio")
        self._tasks = TaskRunner(self._run, loop, self)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._tasks is not None:
            await self._tasks.leave()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if self._tasks is None:
            raise RuntimeError("use `async with bulkhead.map(...) as results`, then `async for`")
        result: T_co = await self._tasks.next()
        if result is END:
            raise StopAsyncIteration
        return result

    def __enter__(self) -> Self:
        self._check_unused()
        options = self._run.options
        if inspect.iscoroutinefunction(options.fn):
            raise TypeError("fn is async, so use `async with bulkhead.map(...)`")
        if not isinstance(options.items, Iterable):
            raise TypeError("items is an async iterable, so use `async with bulkhead.map(...)`")
        self._threads = ThreadRunner(self._run, iter(options.items), self)
        self._threads.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._threads is not None:
            self._threads.leave(kind is GeneratorExit)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if self._threads is None:
            raise RuntimeError("use `with bulkhead.map(...) as results`, then `for`")
        result: T_co = self._threads.next()
        if result is END:
            raise StopIteration
        return result

    def _check_unused(self) -> None:
        if self._tasks is not None or self._threads is not None:
            raise RuntimeError("call map() anew for each `with` or `async with`")
