"""How every adapter finds a request's bulkhead, priority, kind and tenant."""

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from types import EllipsisType
from typing import Any, Generic, TypeVar

from . import _checks
from ._bulkhead import Bulkhead, runtime_of
from ._copies import OnePerProcess, Recipe, receive
from ._group import BulkheadGroup, GroupOptions, members_of
from ._permit import Cost
from ._runtime.call import Call
from ._runtime.loops import EventLoop
from ._types import Priority
from ._warnings import FixedSettings

Request = TypeVar("Request")

Defaults = Callable[[Mapping[str, Any]], Mapping[str, Any]]


# While an adapter is being unpickled, its group. That may have reached this process before it, so
# the constructor must not make another.
_received_group: ContextVar[BulkheadGroup | None] = ContextVar("received_group", default=None)

# The arguments that users commonly give and that hold sockets or locks, by their class's name.
_CANNOT_BE_PICKLED = {
    "SSLContext": "give verify= as the path of a CA bundle",
    "HTTPTransport": "leave it out, and give its options to the BulkheadTransport",
    "AsyncHTTPTransport": "leave it out, and give its options to the BulkheadTransport",
}


class Adapter(FixedSettings, OnePerProcess):
    """The base of those that users hold. Their settings are their group's, or fixed.

    One pickles as its constructor's arguments and its group.
    """

    _fixed_settings = frozenset(GroupOptions.__annotations__) | {
        *("key", "priority", "kind", "tenant", "cost", "classify_response", "max_total"),
        *("respect_retry_after", "respect_rate_limits", "exempt", "retry_after", "endpoints"),
    }
    _live_settings = "its group"

    group: Any  # its BulkheadGroup, which most subclasses give as a read-only property

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self._recipe()
        for argument in (*recipe.args, *recipe.kwargs.values()):
            if advice := _CANNOT_BE_PICKLED.get(kind := type(argument).__name__):
                raise TypeError(f"cannot pickle a {type(self).__name__} with an {kind}; {advice}")
        return _receive_adapter, (recipe, self.group)


def _receive_adapter(recipe: Recipe[Adapter], group: BulkheadGroup) -> Adapter:
    token = _received_group.set(group)
    try:
        return receive(recipe)
    finally:
        _received_group.reset(token)


def group_for(
    adapter: str,
    group: BulkheadGroup | None,
    options: Mapping[str, Any],
    new_group: Callable[..., BulkheadGroup] = BulkheadGroup,
) -> BulkheadGroup:
    """The group that the user gave to `adapter`, or one made from the other options."""
    _checks.known_options(adapter, options, GroupOptions.__annotations__)
    if (received := _received_group.get()) is not None:
        return received
    if group is None:
        return new_group(**options)
    if not isinstance(group, BulkheadGroup):
        raise TypeError(f"group must be a BulkheadGroup, not {group!r}")
    if options:
        raise TypeError(f"{', '.join(options)} would be ignored: set it on the group you gave")
    return group


class Router(Generic[Request]):
    """Asks the user's functions, and falls back on what the adapter has read from the request.

    `defaults` gives the settings of a new member, given those that the group has.
    """

    def __init__(
        self,
        group: BulkheadGroup,
        key: Callable[[Request], str | None] | None,
        priority: Callable[[Request], Priority] | None,
        kind: Callable[[Request], str | None] | None,
        tenant: Callable[[Request], Hashable] | None,
        defaults: Defaults = lambda chosen: {},
    ) -> None:
        functions = {"key": key, "priority": priority, "kind": kind, "tenant": tenant}
        for option, function in functions.items():
            _checks.optional_function(option, function)
        self.group, self._defaults = group, defaults
        self._key, self._priority, self._kind, self._tenant = key, priority, kind, tenant

    def bulkhead(self, request: Request, name: str) -> Bulkhead | None:
        """None if the request bypasses the limit."""
        if self._key is None:
            return self.member(name)
        return None if (chosen := self.key(request, name)) is None else self.member(chosen)

    def key(self, request: Request, default: str) -> str | None:
        chosen = default if self._key is None else self._key(request)
        if chosen is not None and not isinstance(chosen, str):
            raise TypeError(f"key must return a str or None, not {chosen!r}")
        return chosen

    def member(self, name: str) -> Bulkhead:
        """The one of that name, whatever `key` would say."""
        members = members_of(self.group)
        return members.use(name) or self.group.bulkhead(name, **self._defaults(members.defaults))

    def keep_ticking(self, loop: EventLoop) -> None:
        """Have the members ticked while their calls hang, though the group was never entered."""
        members_of(self.group).adjuster.keep_ticking(loop)

    def call(
        self,
        request: Request,
        bulkhead: Bulkhead,
        kind: str,
        priority: Priority | None = None,
        max_wait: float | EllipsisType | None = ...,
        cost: Cost | None = None,
    ) -> Call:
        """A `priority` that the request itself carries comes before the user's function."""
        if priority is None:
            priority = Priority.NORMAL if self._priority is None else self._priority(request)
        runtime = runtime_of(bulkhead)
        ticket = runtime.ticket(
            bulkhead.max_wait if max_wait is ... else max_wait,
            priority,
            kind if self._kind is None else self._kind(request),
            None if self._tenant is None else self._tenant(request),
            cost,
        )
        return Call(bulkhead, runtime, ticket)
