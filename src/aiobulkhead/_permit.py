"""One call, as its caller holds it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ._types import Outcome

Cost = float | Mapping[str, float]


class Permit(ABC):
    """What `async with bulkhead as permit` and `with bulkhead as permit` give."""

    __slots__ = ()

    @abstractmethod
    def report(self, outcome: Outcome) -> None:
        """Say how the call went. The first `outcome` reported also stops the latency clock."""

    @abstractmethod
    def charge(self, cost: Cost) -> None:
        """Replace the call's `cost` with the true one: a number, or a mapping by unit.

        The quotas get back what was overestimated, and later calls wait for what was not.
        """
