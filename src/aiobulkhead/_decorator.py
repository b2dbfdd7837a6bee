"""`@bulkhead`: a wrapper of the same sort as the function, which holds a slot while that runs."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import FunctionType, MethodType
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


def keep_picklable(
    limited: Function, bulkhead: Callable[[Function], Function], function: Function
) -> Function:
    """`limited`, which is `function` decorated by `bulkhead`, in a form that pickle can send.

    pickle sends a function as its name. After `@bulkhead` the name leads to the wrapper, so all is
    well. After `bulkhead(ask)` it still leads to `ask`, and a `functools.partial` has no name.
    """
    if type(function) is FunctionType and not _is_found_by_name(function):
        return limited
    return _PicklableFunction(limited, bulkhead, function)


class _PicklableFunction:
    """Passes for the wrapper function in every way, but pickles as `bulkhead(function)`."""

    __slots__ = ("__dict__", "__weakref__", "_bulkhead", "_function", "_limited")

    def __init__(
        self, limited: Function, bulkhead: Callable[[Function], Function], function: Function
    ) -> None:
        self._limited, self._bulkhead, self._function = limited, bulkhead, function
        functools.update_wrapper(self, limited)
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._limited(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if _is_found_by_name(self):  # as after `ask = bulkhead(ask)`
            return str(self.__qualname__)
        return self._bulkhead, (self._function,)

    # The rest is what makes it a function to `inspect`, on which frameworks such as Starlette rely.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._limited, name)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._limited)

    def __copy__(self) -> Function:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Function:
        return self


def _is_found_by_name(function: Any) -> bool:
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function
