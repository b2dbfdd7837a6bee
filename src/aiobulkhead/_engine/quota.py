"""Quotas that the user states, and the costs that calls pay them."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass

from .. import _checks
from .._permit import Cost


@dataclass(frozen=True, slots=True)
class Quota:
    """A rate, enforced by a token bucket that starts full. Many bulkheads can share the settings.

    Args:
        limit: How much may be spent in `per` seconds.
        per: The period, in seconds. The bucket refills evenly over it.
        unit: What `cost=` counts, such as "tokens". With None, the quota counts calls.
        burst: The most that may be spent at once. By default, `limit`.
    """

    limit: float
    _: KW_ONLY
    per: float
    unit: str | None = None
    burst: float | None = None

    def __post_init__(self) -> None:
        _checks.number("limit", self.limit, positive=True)
        _checks.number("per", self.per, positive=True)
        _checks.number("limit / per", self.limit / self.per, positive=True)
        if not isinstance(self.unit, str | None):
            raise TypeError(f"unit must be a str or None, not {self.unit!r}")
        if self.burst is None:
            object.__setattr__(self, "burst", self.limit)
        if _checks.number("burst", self.burst, positive=True) < 1 and self.unit is None:
            raise ValueError(f"burst (by default limit) must allow one call, not {self.burst!r}")

    def __str__(self) -> str:
        return f"{self.limit:.12g} {self.unit or 'calls'} per {self.per:.12g} s"


def checked_quotas(quotas: object) -> tuple[Quota, ...]:
    if not isinstance(quotas, Collection) or not all(isinstance(item, Quota) for item in quotas):
        raise TypeError(f"quotas must be a list of Quota, not {quotas!r}")
    return tuple(quotas)


def by_unit(cost: Cost, units: Collection[str]) -> dict[str, float]:
    """A checked cost. A number counts in every unit."""
    if isinstance(cost, (int, float)) or not isinstance(cost, Mapping):  # the first is quicker
        return dict.fromkeys(units, _checks.number("cost", cost))
    for unit in cost:
        if unit not in units:
            raise ValueError(f"cost names the unit {unit!r}, but the quotas have {sorted(units)}")
    return {unit: _checks.number("cost", amount) for unit, amount in cost.items()}
