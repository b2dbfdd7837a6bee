"""Enforcing a stated quota: what a call costs, when it pays, and what it gets back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping

from .._types import Reason
from .constraint import Constraint, Slots
from .quota import Quota
from .refunds import RefundLimit
from .semaphore import Semaphore
from .ticket import Ticket
from .token_bucket import TokenBucket


class QuotaConstraint(Constraint, ABC):
    """A subclass keeps the tokens."""

    reason = Reason.QUOTA

    def __init__(self, quota: Quota) -> None:
        self.quota, self.label, self.size = quota, str(quota), quota.burst or quota.limit
        self.units = {} if quota.unit is None else {quota.unit: self.size}
        # Only a waiter of the same priority, tenant and kind is sure to be served first.
        self._queued: dict[Hashable, tuple[int, float]] = {}  # how many, and their cost

    @abstractmethod
    def time_to(self, amount: float, now: float) -> float:
        """Seconds until that many tokens will have come."""

    @abstractmethod
    def spend(self, amount: float, now: float) -> None: ...

    @abstractmethod
    def refund(self, amount: float, spent_at: float, now: float) -> None: ...

    def amount_of(self, cost: Mapping[str, float]) -> float:
        return 1.0 if self.quota.unit is None else cost.get(self.quota.unit, 0.0)

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        return self.time_to(self._needed_by(ticket), now)

    def least_wait(self, ticket: Ticket, now: float) -> float:
        _, ahead = self._queued.get((ticket.priority, ticket.tenant, ticket.kind), (0, 0.0))
        return self.time_to(ahead + self._needed_by(ticket), now)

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
        self.refund(self.amount_of(ticket.cost), ticket.began, now)

    def charged(self, ticket: Ticket, previous: Mapping[str, float], now: float) -> None:
        if (extra := self.amount_of(ticket.cost) - self.amount_of(previous)) >= 0:
            self.spend(extra, now)
        else:
            self.refund(-extra, ticket.began, now)

    def forked(self) -> None:
        self._queued = {}

    def _needed_by(self, ticket: Ticket) -> float:
        """A cost fitted when it was checked, but the quota may have been lowered since."""
        return min(self.amount_of(ticket.cost), self.size)


class LocalQuota(QuotaConstraint):
    """A quota that one bulkhead has to itself."""

    def __init__(self, quota: Quota) -> None:
        super().__init__(quota)
        self._bucket = TokenBucket(self.size, quota.limit / quota.per)
        self._refunds = RefundLimit()

    def time_to(self, amount: float, now: float) -> float:
        return self._bucket.time_to(amount, now)

    def spend(self, amount: float, now: float) -> None:
        self._refunds.note(self.spent(now), now)
        self._bucket.take(amount, now)

    def refund(self, amount: float, spent_at: float, now: float) -> None:
        self._bucket.take(-self._refunds.grant(amount, spent_at, self.spent(now)), now)

    def spent(self, now: float) -> float:
        """The tokens that the refill has yet to replace."""
        return self.size - self._bucket.available(now)

    def enforced(self, now: float) -> None:
        # An hour's dry run at twice the rate must not be paid for with an hour's wait.
        self._bucket.take(min(0.0, self._bucket.available(now)), now)

    def pending(self, now: float) -> bool:
        return self.time_to(self.size, now) > 0


def local_quotas(slots: Semaphore) -> list[LocalQuota]:
    return [constraint for constraint in slots.constraints if isinstance(constraint, LocalQuota)]


def set_quotas(slots: Semaphore, quotas: Collection[Quota], now: float) -> None:
    """Put these in place of the bulkhead's own quotas. What was spent stays spent."""
    old = local_quotas(slots)
    unchanged = {constraint.quota: constraint for constraint in old}
    new = [unchanged.get(quota) or _successor(old, quota, now) for quota in dict.fromkeys(quotas)]
    for constraint in new:
        if constraint not in old:
            for ticket in slots.queue:
                constraint.queued(ticket, +1)
    slots.drop(*old)
    for constraint in new:
        slots.add(constraint)


def _successor(old: list[LocalQuota], quota: Quota, now: float) -> LocalQuota:
    """It takes over from the old quota of its unit whose period is nearest to its own."""
    successor = LocalQuota(quota)
    if alike := [constraint for constraint in old if constraint.quota.unit == quota.unit]:
        nearest = min(alike, key=lambda each: abs(math.log(each.quota.per) - math.log(quota.per)))
        spent = nearest.spent(now)
        # A smaller bucket starts empty, and is in debt only for calls that overdrew the old one.
        successor.spend(min(spent, successor.size + max(0.0, spent - nearest.size)), now)
    return successor
