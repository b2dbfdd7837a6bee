"""What a request takes from the quotas that have a unit."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import _checks
from .._bulkhead import runtime_of
from .._group import BulkheadGroup
from .._permit import Cost
from .._runtime.runtime import Runtime
from .._warnings import NO_QUOTA_HAS_A_UNIT
from .rate_limits import estimated_tokens

TOKENS = "tokens"  # the one unit that an adapter can estimate by itself

CostOf = Callable[[Any], Cost | None]


class Costs:
    def __init__(self, cost_of: CostOf | None, group: BulkheadGroup) -> None:
        _checks.optional_function("cost", cost_of)
        self._cost_of, self._group = cost_of, group
        self._may_be_unused = cost_of is not None

    def of(self, request: object, body: bytes | None, runtime: Runtime) -> Cost | None:
        """None if no quota of the request's bulkhead has a unit."""
        if self._may_be_unused:
            self._check_is_used()
        if not (units := runtime.limiter.slots.units):
            return None
        if self._cost_of is not None and (cost := self._cost_of(request)) is not None:
            return cost
        if self._cost_of is None and (unknown := [u for u in units if u.lower() != TOKENS]):
            runtime.warnings.once(
                "no cost",
                "bulkhead %r: requests pass its quota of %r for free; give the adapter a cost=",
                *(runtime.limiter.name, unknown[0]),
            )
        return _estimate(body, units)

    def _check_is_used(self) -> None:
        """At the first request, since a host may be given its quotas after the adapter is made."""
        group = self._group
        in_members = (runtime_of(member).limiter.slots.units for member in group.values())
        if not (any(quota.unit is not None for quota in group.quotas) or any(in_members)):
            raise ValueError(f"cost= would be ignored, since {NO_QUOTA_HAS_A_UNIT}")
        self._may_be_unused = False


def _estimate(body: bytes | None, bursts: Mapping[str, float]) -> dict[str, float]:
    """It is only a guess, so one that could never fit takes the whole burst and is not refused."""
    tokens = estimated_tokens(body) if body else 0.0
    return {unit: min(tokens, burst) for unit, burst in bursts.items() if unit.lower() == TOKENS}
