"""A caller's hold on a slot, and the search for one whose block ends in an unexpected place."""

from __future__ import annotations

import asyncio
import dis
import time
from types import FrameType

from ._outcome import Outcome


class Permit:
    """What `async with bulkhead as permit` gives."""

    # The bulkhead fills these in: a call to __init__ would be a tenth of a call's overhead.
    __slots__ = ("_began", "_latency", "_outcome", "_outer", "_task")
    _began: float
    _latency: float | None  # None until the first report
    _outcome: Outcome | None
    _task: object  # bare blocks only: the task that entered, or UNSURE
    _outer: Permit | None  # bare blocks only: the enclosing block of the same function

    def report(self, outcome: Outcome) -> None:
        """Say how the call went. The first report also stops the latency clock."""
        if not isinstance(outcome, Outcome):
            raise TypeError(f"outcome must be an Outcome, not {outcome!r}")
        if self._latency is None:
            self._latency = time.monotonic() - self._began
        self._outcome = outcome

    def _restart_clock(self) -> None:
        """For an adapter that had something else to wait for: waiting is never latency."""
        self._began = time.monotonic()


# A bare block's permit is filed under the frame that entered it; any other, under itself.
OpenPermits = dict[FrameType | Permit, Permit]
UNSURE = object()


def find_entering_frame(permits: OpenPermits, closing: bool) -> FrameType | None:
    """Pick the bare block that is ending, when it was entered from another frame.

    AsyncExitStack and hand-written wrappers do that. If several blocks could be meant, all are
    marked UNSURE, so that none of them records another's sample.
    """
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    bare = {key: permit._task for key, permit in permits.items() if isinstance(key, FrameType)}
    frames = (
        [frame for frame, owner in bare.items() if owner is task and _has_returned(frame)]
        # Before any other task's, or one doubt would spread to every later call.
        or [frame for frame, owner in bare.items() if owner is UNSURE and _has_returned(frame)]
        or [frame for frame in bare if _has_returned(frame)]
        # A coroutine collected after its loop closed has no slot left to free.
        or [frame for frame, owner in bare.items() if owner is UNSURE or not closing]
    )
    if not frames:
        return None
    if len(frames) > 1:
        for frame in frames:
            permits[frame]._task = UNSURE
    if permits[frames[-1]]._task is UNSURE:
        permits[frames[-1]]._outcome = Outcome.IGNORE
    return frames[-1]


def _has_returned(frame: FrameType) -> bool:
    """If so, no `async with` statement of its own is going to end the block."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
