"""One call on the server: the application's handler, wrapped so that it runs in a slot.

grpc inspects a handler to decide whether to run it as a coroutine, as an async generator or on a
thread, so the wrapper has to be the same kind of function as the handler.
"""

import asyncio
import inspect
import math
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

import grpc
from grpc import aio

from .._journal import logger
from .._serving.refusals import DependencyRefusals, only_refusals, refusal_in
from .._types import BulkheadFull, Outcome
from .rpc import PUSHBACK, Rpc

REFUSAL = "The service is overloaded. Try again later."
# The trailer is a signed 32-bit integer. A client that cannot parse it never retries.
LONGEST_PUSHBACK_MS = 2**31 - 1

Trailers = tuple[tuple[str, str], ...]

_SHAPES: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class WatchedContext:
    """Stands in for the servicer's context, to see the status and the messages that pass."""

    def __init__(self, context: Any, rpc: Rpc | None) -> None:
        self._context, self._rpc = context, rpc
        self.status_code = grpc.StatusCode.OK
        self.status_details = ""
        # A dependency's refusal that the handler caught, and answered with a status of its own.
        self.refusal: BulkheadFull | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def abort(self, code: grpc.StatusCode, details: str = "", *args: Any, **kwargs: Any) -> Any:
        self._note_status(code, details)
        return self._context.abort(code, details, *args, **kwargs)

    def abort_with_status(self, status: grpc.Status) -> Any:
        self._note_status(status.code, status.details)
        return self._context.abort_with_status(status)

    def set_code(self, code: grpc.StatusCode) -> None:
        self._note_status(code, "")
        self._context.set_code(code)

    def set_details(self, details: str) -> None:
        self.status_details = details
        self._context.set_details(details)

    async def read(self) -> Any:
        request = await self._context.read()
        if self._rpc is not None:
            self._rpc.saw_request()
        return request

    async def write(self, message: Any) -> None:
        if self._rpc is not None:
            self._rpc.saw_response()
        await self._context.write(message)

    def _note_status(self, code: grpc.StatusCode, details: str) -> None:
        self.status_code, self.status_details = code, details or self.status_details
        self.refusal = refusal_in(sys.exception())


class ServerCall:
    def __init__(
        self,
        handler: Any,
        method: str,
        rpc: Rpc | None,
        retry_after: float | None,
        log: DependencyRefusals,
    ) -> None:
        """`rpc` is None for a call that bypasses the limit."""
        self._handler, self._method, self._rpc = handler, method, rpc
        self._retry_after, self._log = retry_after, log
        shape = bool(handler.request_streaming), bool(handler.response_streaming)
        attribute, self._new_handler = _SHAPES[shape]
        self._behavior = getattr(handler, attribute)
        self._on_thread = self._is_over = False
        if rpc is not None:
            rpc.streams_responses = bool(handler.response_streaming)

    async def limited(self) -> Any:
        """The handler to run in place of the application's."""
        behavior: Callable[..., Any]
        if inspect.iscoroutinefunction(self._behavior):
            behavior = self._coroutine
        elif inspect.isasyncgenfunction(self._behavior):
            behavior = self._async_generator
        else:
            behavior = await self._admit_for_thread()
        if (task := asyncio.current_task()) is not None:
            task.add_done_callback(self._after_task)
        handler = self._handler
        return self._new_handler(
            behavior, handler.request_deserializer, handler.response_serializer
        )

    def _after_task(self, _: object) -> None:
        """Free the slot of a generator that grpc dropped, or of a handler that never ran."""
        self._is_over = True
        if self._rpc is not None and not self._on_thread:
            self._rpc.end(asyncio.CancelledError())

    # On the event loop.

    async def _coroutine(self, request: Any, context: Any) -> Any:
        request, watched = await self._enter(request, context)
        try:
            response = await self._behavior(request, watched)
        except BaseException as exc:
            if self._end(watched, exc):
                await context.abort(*self._refusal())
            raise
        self._end(watched, None)
        return response

    async def _async_generator(self, request: Any, context: Any) -> AsyncIterator[Any]:
        request, watched = await self._enter(request, context)
        try:
            async with aclosing(self._behavior(request, watched)) as responses:
                async for response in responses:
                    if self._rpc is not None:
                        self._rpc.saw_response()
                    yield response
        except BaseException as exc:
            if self._end(watched, exc):
                await context.abort(*self._refusal())
            raise
        self._end(watched, None)

    async def _enter(self, request: Any, context: Any) -> tuple[Any, WatchedContext]:
        if (rpc := self._rpc) is not None:
            try:
                await rpc.admit(context.time_remaining())
            except BulkheadFull as full:
                try:
                    await context.abort(*self._refusal(full.retry_after))
                except aio.InternalError:  # the deadline has passed; older grpc would log this
                    raise asyncio.CancelledError from None
            if self._handler.request_streaming:
                request = rpc.timed_async(request)
        return request, WatchedContext(context, rpc)

    # On a thread.

    async def _admit_for_thread(self) -> Callable[..., Any]:
        """Wait for a slot on the event loop, using no thread. grpc cancels this at the deadline."""
        try:
            if self._rpc is not None:
                await self._rpc.admit(None)
        except BulkheadFull as full:
            status = self._refusal(full.retry_after)

            async def refuse(request: Any, context: Any) -> None:
                await context.abort(*status)

            async def refuse_stream(request: Any, context: Any) -> AsyncIterator[Any]:
                yield await context.abort(*status)

            return refuse_stream if self._handler.response_streaming else refuse
        return self._generator if self._handler.response_streaming else self._function

    def _function(self, request: Any, context: Any) -> Any:
        request, watched = self._enter_thread(request, context)
        try:
            response = self._behavior(request, watched)
        except BaseException as exc:
            if self._end(watched, exc):
                return self._refuse_from_thread(context)
            raise
        self._end(watched, None)
        return response

    def _generator(self, request: Any, context: Any) -> Iterator[Any]:
        request, watched = self._enter_thread(request, context)
        try:
            for response in self._behavior(request, watched):
                if self._rpc is not None:
                    self._rpc.saw_response()
                self._on_thread = False  # grpc never comes back for more after a cancellation
                if self._is_over:
                    break
                yield response
                self._on_thread = True
        except BaseException as exc:
            if not self._end(watched, exc):
                raise
            self._refuse_from_thread(context)
        else:
            self._end(watched, None)

    def _enter_thread(self, request: Any, context: Any) -> tuple[Any, WatchedContext]:
        self._on_thread = True  # a thread cannot be cancelled, so it keeps its slot until it ends
        if self._rpc is not None and self._handler.request_streaming:
            request = self._rpc.timed(request)
        return request, WatchedContext(context, self._rpc)

    def _refuse_from_thread(self, context: Any) -> None:
        """Set the status by hand: `abort` can hang while the last message is being sent."""
        code, details, trailers = self._refusal()
        context.set_code(code)
        context.set_details(details)
        context.set_trailing_metadata(trailers)

    # On the event loop or a thread.

    def _end(self, context: WatchedContext, exc: BaseException | None) -> bool:
        """Free the slot. Returns True if the handler raised a dependency's refusal."""
        rpc, raised = self._rpc, None if isinstance(exc, aio.AbortError) else refusal_in(exc)
        if refusal := raised or context.refusal:
            self._log.note(rpc.bulkhead if rpc else None, self._method, refusal)
        if raised and exc is not None and not only_refusals(exc):
            logger.error("%r raised an error beside a refusal", self._method, exc_info=exc)
        if rpc is not None:
            if refusal:
                rpc.end(outcome=Outcome.IGNORE)
            elif context.status_code is not grpc.StatusCode.OK:
                code, details = context.status_code, context.status_details
                rpc.end(aio.AioRpcError(code, aio.Metadata(), aio.Metadata(), details))
            elif isinstance(exc, aio.InternalError):  # a write to a client that has left
                rpc.end(asyncio.CancelledError())
            else:
                rpc.end(exc)
        return raised is not None

    def _refusal(self, known_wait: float | None = None) -> tuple[grpc.StatusCode, str, Trailers]:
        """The arguments for `abort`.

        A pushback replaces the client's own back-off, so none is sent on a guess.
        """
        seconds = known_wait if known_wait and known_wait < math.inf else self._retry_after
        trailers: Trailers = ()
        if seconds is not None:
            trailers = ((PUSHBACK, str(math.ceil(min(seconds * 1000, LONGEST_PUSHBACK_MS)))),)
        return grpc.StatusCode.RESOURCE_EXHAUSTED, REFUSAL, trailers
