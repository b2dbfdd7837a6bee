"""The arguments of `map`, checked."""

from collections.abc import AsyncIterable, Callable, Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .. import _checks
from .._permit import Cost
from .._runtime.runtime import Runtime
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
    charge: Callable[[Any], Cost | None] | None
    lookahead: int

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
        _checks.optional_function("charge", self.charge)
        if _checks.whole("lookahead", self.lookahead, minimum=0) and not self.has_labels:
            raise ValueError(
                "lookahead looks for the items of other tenants or kinds,"
                " so it needs tenant= or kind= to be a function of the item"
            )

    @property
    def has_labels(self) -> bool:
        """Whether items can differ in their kind or their tenant."""
        return callable(self.kind) or callable(self.tenant)

    def labels_of(self, item: object) -> tuple[Any, Hashable, Hashable]:
        """The item's kind, its tenant, and its destination, which is None if nothing tells it."""
        kind = self.kind(item) if callable(self.kind) else self.kind
        tenant = self.tenant(item) if callable(self.tenant) else self.tenant
        if not self.has_labels:
            return kind, tenant, _host_of(item)
        _checks.hashable("kind", kind)
        _checks.hashable("tenant", tenant)
        return kind, tenant, (kind, tenant)

    def cost_of(self, item: object) -> Cost | None:
        return self.cost(item) if callable(self.cost) else self.cost

    def constants(self) -> list[Any]:
        """The kind, the tenant and the cost, with None for each that depends on the item."""
        return [None if callable(each) else each for each in (self.kind, self.tenant, self.cost)]

    def check_effect(self, runtime: Runtime) -> None:
        """Raise or warn if an option could have no effect. The runtime does so for `cost`."""
        name = runtime.limiter.name
        if self.charge is not None and not runtime.limiter.slots.units:
            raise ValueError(f"charge needs a quota with a unit, and bulkhead {name!r} has none")
        if self.retry_on and not self.retries:
            runtime.warnings.once(
                "retry_on", "bulkhead %r: map's retry_on= has no effect without retries=", name
            )


def _host_of(item: object) -> str | None:
    """If the item is a URL, so that a crawl which names no tenants can still tell hosts apart."""
    if isinstance(item, str) and item[:8].lower().startswith(("http://", "https://")):
        with suppress(ValueError):  # the function will report it
            return urlsplit(item).netloc.lower()
    return None
