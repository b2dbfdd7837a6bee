"""`Bulkhead.map`: many calls, as fast as the dependency allows, in the memory of a few.

`jobs` decides when an item is pulled and yielded, `scheduler` when it starts, and `retries` whether
it is repeated. `run` joins them to a bulkhead. `tasks` and `threads` only wait and call.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from .._permit import Cost
from .._runtime.runtime import Runtime
from .._types import Priority
from .batch import Batch
from .options import ExceptionTypes, Options

Item = TypeVar("Item")
T = TypeVar("T")


class _MapOptions(TypedDict, Generic[Item, T], total=False):
    ordered: bool
    retries: int
    priority: Priority
    retry_on: ExceptionTypes
    cost: Cost | Callable[[Item], Cost | None] | None
    kind: str | Callable[[Item], str | None] | None
    tenant: Hashable | Callable[[Item], Hashable]
    charge: Callable[[T], Cost | None] | None
    lookahead: int


class Maps:
    """The `map` method of `Bulkhead`, kept apart because of its overloads."""

    __slots__ = ()

    _runtime: Runtime

    # For an async `fn`, and then the same four for a plain one.

    @overload
    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        return_exceptions: Literal[False] = ...,
        with_items: Literal[False] = ...,
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[T]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        return_exceptions: bool,
        with_items: Literal[False] = ...,
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[T | Exception]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        return_exceptions: Literal[False] = ...,
        with_items: Literal[True],
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[tuple[Item, T]]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        return_exceptions: bool,
        with_items: Literal[True],
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[tuple[Item, T | Exception]]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item],
        *,
        return_exceptions: Literal[False] = ...,
        with_items: Literal[False] = ...,
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[T]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item],
        *,
        return_exceptions: bool,
        with_items: Literal[False] = ...,
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[T | Exception]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item],
        *,
        return_exceptions: Literal[False] = ...,
        with_items: Literal[True],
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[tuple[Item, T]]: ...

    @overload
    def map(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item],
        *,
        return_exceptions: bool,
        with_items: Literal[True],
        **options: Unpack[_MapOptions[Item, T]],
    ) -> Batch[tuple[Item, T | Exception]]: ...

    def map(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        retries: int = 0,
        return_exceptions: bool = False,
        priority: Priority = Priority.NORMAL,
        retry_on: ExceptionTypes = (),
        cost: Cost | Callable[[Any], Cost | None] | None = None,
        with_items: bool = False,
        kind: str | Callable[[Any], str | None] | None = None,
        tenant: Hashable | Callable[[Any], Hashable] = None,
        charge: Callable[[Any], Cost | None] | None = None,
        lookahead: int = 0,
    ) -> Batch[Any]:
        """Call `fn(item)` for each item, each in a slot. Enter what this returns, and iterate.

        `async with` awaits `fn`, on asyncio or trio; plain `with` calls it on threads. Items are
        pulled lazily and always wait for their slot. Leaving the block drops what is unfinished:
        to keep it, call `stop()` on the results and read them to their end.

        While no call can connect, items are held back and tried one at a time, for up to 5 minutes.

        Args:
            fn: Called with one item. It must not enter this bulkhead itself.
            items: An iterable, which may be endless. `async with` also takes an async one.
            ordered: Yield in the order of the items, or else as calls end.
            retries: Further attempts at an item that ends in `OVERLOAD`, that another bulkhead
                refuses, that cannot connect in an outage, or that raises one of `retry_on`. A
                permanent error, such as an empty account, is never retried.
            return_exceptions: Yield an item's exception, in place of raising it and ending.
            priority: `LOW` lets the bulkhead's other callers go first.
            retry_on: More exception types to retry. They do not count as overload.
            cost: What each attempt takes from the bulkhead's quotas, as in `acquire`, or a
                function of the item that returns it.
            with_items: Yield `(item, result)`.
            kind: The calls' kind, as in `acquire`, or a function of the item that returns it.
            tenant: The calls' tenant, as in `acquire`, or a function of the item that returns it.
            charge: A function of a call's result that returns its true cost, as for
                `permit.charge`, or None to leave `cost` as it is.
            lookahead: How many items may be pulled early, to find work for the tenants or kinds
                that have room. It needs `tenant` or `kind` to be a function.
        """
        options = Options(
            fn=fn,
            items=items,
            ordered=ordered,
            retries=retries,
            return_exceptions=return_exceptions,
            priority=priority,
            retry_on=retry_on,
            cost=cost,
            with_items=with_items,
            kind=kind,
            tenant=tenant,
            charge=charge,
            lookahead=lookahead,
        )
        return Batch(self, self._runtime, options)
