"""An httpx response's stream, which ends its call when it is closed, breaks or is collected."""

import _thread
import warnings
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import anyio

from .._runtime.loops import EventLoop
from .call import NEVER_CLOSED, HttpCall
from .pools import LoopPools, Pool

# Seconds that closing waits for a refusal's unread body, which nearly always came with the headers.
LAST_LOOK = 0.05


class Body:
    def __init__(self, stream: Any, call: HttpCall) -> None:
        self._stream, self._call, self._open = stream, call, True

    def __iter__(self) -> Iterator[bytes]:
        if (reply := self._call.reply) is not None:
            reply.awaited()
        try:
            for chunk in self._stream:
                if reply is not None:
                    self._call.saw(chunk)
                yield chunk
        except BaseException as exc:
            self._end(exc)  # the connection is lost, whether or not the caller closes it
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        except BaseException as exc:
            self._end(exc)
            raise
        self._end(None)

    def _end(self, exc: BaseException | None) -> None:
        self._open = False
        self._call.end(exc)

    def __del__(self) -> None:
        if self._open:
            self._call.abandon()
            # The collector may have interrupted this thread inside the pool's lock, or threading's.
            with suppress(RuntimeError):  # the interpreter is ending
                _thread.start_new_thread(self._stream.close, ())
            warnings.warn(NEVER_CLOSED, ResourceWarning, stacklevel=1)


class AsyncBody:
    def __init__(
        self, stream: Any, call: HttpCall, loop: EventLoop, pools: LoopPools, pool: Pool
    ) -> None:
        self._stream, self._call, self._loop = stream, call, loop
        self._open: tuple[LoopPools, Pool] | None = pools, pool  # where its connection is from

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if (reply := self._call.reply) is not None:
            reply.awaited()
        try:
            async for chunk in self._stream:
                if reply is not None:
                    self._call.saw(chunk)
                yield chunk
        except BaseException as exc:
            self._end(exc)
            raise

    async def aclose(self) -> None:
        try:
            try:
                if (reply := self._call.reply) is not None and reply.wants_body:
                    await self._last_look()
            finally:
                await self._stream.aclose()
        except BaseException as exc:
            self._end(exc)
            raise
        self._end(None)

    async def _last_look(self) -> None:
        """The SDKs close a 429 unread when they mean to retry it."""
        with anyio.move_on_after(LAST_LOOK), suppress(Exception):
            async for chunk in self._stream:
                self._call.saw(chunk)
                if not (self._call.reply and self._call.reply.undecided):
                    break

    def _end(self, exc: BaseException | None) -> None:
        if self._open is not None:
            (pools, pool), self._open = self._open, None
            self._call.end(exc)
            pools.give_back(pool, self._loop, exc)

    def __del__(self) -> None:
        if self._open is not None:
            # The collector runs on any thread, and in the middle of anything.
            self._call.abandon()
            self._loop.clean_up_soon(self.aclose)
            warnings.warn(NEVER_CLOSED, ResourceWarning, stacklevel=1)
