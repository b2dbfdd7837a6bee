"""`@bulkhead`: a wrapper of the same sort as the function, which holds a slot while that runs."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from ._runtime.call import Call
from ._types import Outcome

Function = Callable[..., Any]
Enter = Callable[[], Call]


def decorate(function: Function, enter: Enter) -> Function:
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    for is_of_sort, wrap in (
        (inspect.iscoroutinefunction, _coroutine),
        (inspect.isasyncgenfunction, _async_generator),
        (inspect.isgeneratorfunction, _generator),
    ):
        if is_of_sort(function) or is_of_sort(type(function).__call__):
            return functools.wraps(function)(wrap(function, enter))
    return functools.wraps(function)(_plain(function, enter))


def _coroutine(function: Function, enter: Enter) -> Function:
    async def limited(*args: Any, **kwargs: Any) -> Any:
        async with enter():
            return await function(*args, **kwargs)

    return limited


def _plain(function: Function, enter: Enter) -> Function:
    def limited(*args: Any, **kwargs: Any) -> Any:
        with enter() as call:
            result = function(*args, **kwargs)
            if inspect.isawaitable(result):
                call.answered(Outcome.IGNORE)
                if inspect.iscoroutine(result):
                    result.close()
                raise TypeError(
                    f"function {function!r} returned an awaitable, which would run outside its"
                    " slot; define it with async def"
                )
            return result

    return limited


def _generator(function: Function, enter: Enter) -> Function:
    def limited(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with enter() as call:
            generator = function(*args, **kwargs)
            resume, value = generator.send, None
            while True:
                try:
                    item = resume(value)
                except StopIteration as end:
                    return end.value
                call.answered()  # a slow consumer is not a slow dependency
                try:
                    resume, value = generator.send, (yield item)
                except GeneratorExit:
                    generator.close()
                    raise
                except BaseException as exc:
                    resume, value = generator.throw, exc

    return limited


def _async_generator(function: Function, enter: Enter) -> Function:
    async def limited(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        async with enter() as call:
            generator = function(*args, **kwargs)
            step = generator.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                call.answered()  # a slow consumer is not a slow dependency
                try:
                    sent = yield item
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as exc:
                    step = generator.athrow(exc)
                else:
                    step = generator.asend(sent)

    return limited
