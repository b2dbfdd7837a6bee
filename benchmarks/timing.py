"""Compare CPU times on a machine that may be busy."""

import gc
import time
from collections.abc import Awaitable, Callable
from typing import Any

# Does some work, and returns the CPU seconds that one unit of it took.
Round = Callable[[], Awaitable[float]]
CALLS = 1000  # few enough that some rounds fit between two interruptions


async def quickest(*sides: Round, rounds: int) -> list[float]:
    """The best round of each side. They take turns, so that all of them meet the same noise."""
    gc.collect()
    gc.freeze()  # so that collections cost what the rounds allocate, whatever has been imported
    times = []
    for _ in range(rounds):
        gc.collect()
        times.append([await side() for side in sides])
    return list(map(min, zip(*times, strict=True)))


async def compare(ours: Round, peer: Round, rounds: int) -> tuple[str, str, str]:
    """Cells for a table: our microseconds, the peer's, and the ratio."""
    our_time, peer_time = await quickest(ours, peer, rounds=rounds)
    return f"{our_time * 1e6:.2f}", f"{peer_time * 1e6:.2f}", f"{our_time / peer_time:.2f}x"


async def empty_blocks(limiter: Any, calls: int = CALLS) -> float:
    began = time.process_time()
    for _ in range(calls):
        async with limiter:
            pass
    return (time.process_time() - began) / calls
