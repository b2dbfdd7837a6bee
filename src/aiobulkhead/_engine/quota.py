"""Quotas that the user states: the settings, and the token bucket that enforces them."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass

from .. import _checks
from .._permit import Cost
from .._types import Reason
from .constraint import Constraint, Slots
from .ticket import Ticket

ROUNDING = 1e-9  # of a bucket's size: a shortfall this small is an artefact of floating point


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


class Bucket(Constraint):
    reason = Reason.QUOTA

    def __init__(self, quota: Quota) -> None:
        self.label = str(quota)
        self.units = () if quota.unit is None else (quota.unit,)
        self._unit, self._rate = quota.unit, quota.limit / quota.per
        self.size = self._level = quota.burst or quota.limit
        self._level_at = 0.0
        # Only a waiter of the same priority, tenant and kind is sure to be served first.
        self._queued: dict[Hashable, tuple[int, float]] = {}

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        return self.time_to(self.amount_of(ticket.cost), now)

    def least_wait(self, ticket: Ticket, now: float) -> float:
        _, ahead = self._queued.get((ticket.priority, ticket.tenant, ticket.kind), (0, 0.0))
        return self.time_to(ahead + self.amount_of(ticket.cost), now)

    def check(self, cost: Mapping[str, float]) -> None:
        if (amount := self.amount_of(cost)) > self.size:
            raise ValueError(
                f"a cost of {amount:.12g} could never fit the quota of {self.label},"
                f" whose burst is {self.size:.12g}"
            )

    def admitted(self, ticket: Ticket, now: float) -> None:
        self.spend(self.amount_of(ticket.cost), now)

    def queued(self, ticket: Ticket, change: int) -> None:
        lane = ticket.priority, ticket.tenant, ticket.kind
        count, amount = self._queued.pop(lane, (0, 0.0))
        if count + change:
            self._queued[lane] = count + change, amount + change * self.amount_of(ticket.cost)

    def cancelled(self, ticket: Ticket, now: float) -> None:
        self.spend(-self.amount_of(ticket.cost), now)

    def charged(self, ticket: Ticket, previous: Mapping[str, float], now: float) -> None:
        self.spend(self.amount_of(ticket.cost) - self.amount_of(previous), now)

    def enforced(self, now: float) -> None:
        # An hour's dry run at twice the rate must not be paid for with an hour's wait.
        self.spend(min(0.0, self._available(now)), now)

    def forked(self) -> None:
        self._queued = {}

    def pending(self, now: float) -> bool:
        return self.time_to(self.size, now) > 0

    def amount_of(self, cost: Mapping[str, float]) -> float:
        return 1.0 if self._unit is None else cost.get(self._unit, 0.0)

    def _available(self, now: float) -> float:
        # Threads read the clock before they take the lock, so it may seem to step back.
        refill = (now - self._level_at) * self._rate if now > self._level_at else 0.0
        return min(self.size, self._level + refill)

    def time_to(self, amount: float, now: float) -> float:
        shortfall = amount - self._available(now)
        return shortfall / self._rate if shortfall > ROUNDING * self.size else 0.0

    def spend(self, amount: float, now: float) -> None:
        self._level = min(self.size, self._available(now) - amount)
        self._level_at = max(self._level_at, now)
