"""A client's streams, whose slot and latency must not depend on a slow or absent caller."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from grpc import aio

from .rpc import Rpc

# Seconds for which a stream waits on its caller before it gives its slot back. Shorter frees the
# slots of more slow readers; longer stalls a program that leaves its streams with `break`.
ABANDONED = 2.0

_END = object()


class Attendance:
    """Frees the slot of a stream that its caller has left, since grpc keeps a dropped call open."""

    def __init__(self, rpc: Rpc) -> None:
        self._rpc, self._seen_at = rpc, time.monotonic()
        self._reading = self._owes_request = False
        self._timer = asyncio.get_running_loop().call_later(ABANDONED, self._check)

    def reading(self, reading: bool) -> None:
        self._reading, self._seen_at = reading, time.monotonic()

    async def requests(self, source: AsyncIterable[Any]) -> AsyncIterator[Any]:
        self._owes_request = True
        async for request in source:
            self._owes_request = False
            yield request
            self._owes_request, self._seen_at = True, time.monotonic()
        self._owes_request = False

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        is_callers_turn = not self._reading and (self._rpc.answered or self._owes_request)
        left = ABANDONED - (time.monotonic() - self._seen_at if is_callers_turn else 0)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._rpc.abandon()


@aio.UnaryStreamCall.register
@aio.StreamStreamCall.register
class Responses:
    """Reads the first message ahead, so that its time is the server's and not the reader's.

    It stands in for the whole call. grpc would wrap a mere iterator in something that has no
    `read`, and that older versions fail on when they close the channel.
    """

    def __init__(self, call: aio.UnaryStreamCall[Any, Any], rpc: Rpc, caller: Attendance) -> None:
        self._call, self._rpc, self._caller, self._rest = call, rpc, caller, aiter(call)
        self._first = asyncio.create_task(self._read_first())
        # An error that nobody reads is no more logged than it would be without us.
        self._first.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._messages = self._read_all()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._messages

    async def read(self) -> Any:
        return await anext(self._messages, aio.EOF)

    async def _read_first(self) -> Any:
        first = await anext(self._rest, _END)
        if first is not _END and not self._call.done():
            self._rpc.saw_response()
        return first

    async def _read_all(self) -> AsyncIterator[Any]:
        self._caller.reading(True)
        try:
            message = await self._first
            if message is not _END and self._call.cancelled():
                message = await anext(self._rest, _END)  # raises, as a read after `cancel()` must
            while message is not _END:
                self._caller.reading(False)
                yield message
                self._caller.reading(True)
                message = await anext(self._rest, _END)
        except asyncio.CancelledError:
            self._call.cancel()
            raise
        except aio.AioRpcError:
            await asyncio.sleep(0)
            raise
        # Here and above, let the slot be freed first: the caller may call again at once.
        await asyncio.sleep(0)
