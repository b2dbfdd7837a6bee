"""The arguments of `map`, checked."""

from collections.abc import AsyncIterable, Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._permit import Cost
from .._types import Priority

ExceptionTypes = type[Exception] | Collection[type[Exception]]


@dataclass(slots=True, kw_only=True)
class Options:
    fn: Callable[[Any], Any]
    items: Iterable[Any] | AsyncIterable[Any]
    ordered: bool
    retries: int
    return_exceptions: bool
    priority: Priority
    retry_on: ExceptionTypes
    cost: Cost | Callable[[Any], Cost | None] | None
    with_items: bool
    kind: str | Callable[[Any], str | None] | None
    tenant: Hashable | Callable[[Any], Hashable]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function, not {self.fn!r}")
        if not isinstance(self.items, Iterable | AsyncIterable):
            raise TypeError(f"items must be an iterable or an async iterable, not {self.items!r}")
        _checks.whole("retries", self.retries, minimum=0)
        for name in ("ordered", "return_exceptions", "with_items"):
            _checks.flag(name, getattr(self, name))
        for name in ("kind", "tenant", "cost"):
            if callable(value := getattr(self, name)):
                _checks.optional_function(name, value)

    def terms(self, item: object) -> list[Any]:
        """The item's kind, tenant and cost."""
        return [t(item) if callable(t) else t for t in (self.kind, self.tenant, self.cost)]

    def constant_terms(self) -> list[Any]:
        """Those of the three that are the same for every item, and None for the others."""
        return [None if callable(t) else t for t in (self.kind, self.tenant, self.cost)]
