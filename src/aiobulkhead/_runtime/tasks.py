"""Ending our own tasks, so that none outlives the block that started it."""

import asyncio
from collections.abc import Iterable
from typing import Any

import anyio


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Return once all have ended. A cancellation meanwhile is passed to them, and raised after."""
    pending, cancellation = set(tasks), None
    with anyio.CancelScope(shield=True):  # anyio would cancel again at every turn of the loop
        while pending := {task for task in pending if task.cancel()}:
            try:
                await asyncio.wait(pending)
            except asyncio.CancelledError as exc:
                cancellation = exc
    if cancellation is not None:
        raise cancellation
