"""Run a coroutine on a clock that jumps to the next timer, so an hour takes a moment."""

import asyncio
import functools
import inspect
import selectors
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

EPOCH = 1_800_000_000.0
# How far the wall clock of the simulated process that runs this task is off, in seconds.
wall_clock_error: ContextVar[float] = ContextVar("wall_clock_error", default=0.0)


class _Clock(selectors.SelectSelector):
    """Stands in for the loop's selector: where that would sleep, this moves the time on."""

    def __init__(self, start: float, step: float) -> None:
        super().__init__()
        self.seconds, self._step = start, step

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("nothing is left that could wake the program")
        self.seconds += max(timeout, self._step)
        return []

    def monotonic(self) -> float:
        return self.seconds

    def wall(self) -> float:
        return EPOCH + self.seconds + wall_clock_error.get()


def run(main: Coroutine[Any, Any, T], start: float = 100.0, step: float = 0.0) -> T:
    """Like `asyncio.run`, with `time.monotonic` and `time.time` on virtual time. No real I/O.

    Each turn of the loop takes at least `step`. Without one, code that sleeps for a remainder too
    small to move the clock never ends.
    """
    clock = _Clock(start, step)
    with (
        mock.patch.multiple("time", monotonic=clock.monotonic, time=clock.wall),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        return runner.run(main)


def on_virtual_time(test):
    """Run an async test on a clock that skips every wait."""
    assert inspect.iscoroutinefunction(test)

    @functools.wraps(test)
    def run_test(*args, **kwargs):
        run(test(*args, **kwargs))

    return run_test
