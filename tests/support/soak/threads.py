"""Threads that end with their work, unlike those of `asyncio.to_thread`."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


async def on_a_new_thread(function: Callable[..., object], *args: object) -> None:
    executor = ThreadPoolExecutor(1)
    try:
        await asyncio.get_running_loop().run_in_executor(executor, function, *args)
    finally:
        executor.shutdown(wait=False)
