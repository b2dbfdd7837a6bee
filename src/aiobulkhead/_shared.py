"""What a bulkhead knows of `aiobulkhead.redis.SharedLimit`, which it cannot import."""

from abc import ABC, abstractmethod

from ._runtime.runtime import Runtime


class Shared(ABC):
    """Limits that several processes share."""

    @abstractmethod
    def _attach(self, runtime: Runtime, key: str | None) -> None:
        """Put constraints on a bulkhead. Each `key` has limits of its own."""


def check(shared: object) -> None:
    if shared is not None and not hasattr(shared, "_attach"):
        raise TypeError(f"shared must be a SharedLimit, not {shared!r}")


def attach(shared: Shared, runtime: Runtime, key: str | None) -> None:
    """This module's door for the bulkheads and the groups. Users have no need of it."""
    shared._attach(runtime, key)  # noqa: SLF001
