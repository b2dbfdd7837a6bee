"""The private seams through which adapters reach into a bulkhead."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ._errors import Reason
from ._outcome import Outcome

if TYPE_CHECKING:
    from ._bulkhead import Bulkhead


class Ceiling(Protocol):
    """A bound from outside the policy. Its owner calls `Bulkhead._refresh` when it rises."""

    @property
    def reason(self) -> Reason:
        """What a caller is told when this bound is the one in the way."""

    def slots(self, now: float) -> int | None:
        """The most calls in flight, or None once it is lifted for good.

        Asked before every admission, and from any thread for `stats()`, so it changes nothing.
        """

    def notice(self, found_slot: bool) -> None:
        """A caller has arrived."""


class Observer(Protocol):
    """A metrics back end."""

    def admitted(self, waited: float) -> None: ...

    def refused(self, reason: Reason, enforced: bool) -> None: ...

    def ended(self, outcome: Outcome, latency: float) -> None: ...


class Shared(Protocol):
    """A cap that several processes share: `aiobulkhead.redis.SharedLimit`."""

    def _attach(self, bulkhead: Bulkhead, key: str | None) -> None:
        """Put a ceiling on `bulkhead`. Each `key` has a cap of its own."""
