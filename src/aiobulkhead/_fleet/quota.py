"""One bulkhead's share of a fleet's quota: a part of the token bucket, which it spends alone."""

from math import ceil, exp, inf

from .._engine.constraint import Slots
from .._engine.quota import Quota
from .._engine.quota_constraint import QuotaConstraint
from .._engine.refunds import RefundLimit
from .._engine.ticket import Ticket
from .._engine.token_bucket import ROUNDING, TokenBucket
from .holder import Lease, LeaseHolder
from .ledger import Ask, Grant, Terms

WHOLE = 1_000_000  # a share is counted in this many parts of the quota, as in quota.lua
# A lease asks for this multiple of its recent rate. With less, a lightly loaded process has its
# bursts refused while others are busy.
HEADROOM = 1.5
MEMORY = 4  # renewal intervals for which costs are remembered; fewer makes the shares jump about
TURN = 2  # renewal intervals that a turn lasts; a shorter one loses more quota to hand-overs
# Spending this part of its bucket makes a lease report at once, since a crash would hide it.
LARGE_SPEND = 0.25


class CostEstimate:
    """The rate at which recent calls have spent tokens, and the largest cost among them."""

    def __init__(self, memory: float, usual: float) -> None:
        self._memory, self._spent, self._last_call = memory, 0.0, -inf
        self.largest, self._largest_at = usual, -inf

    def note(self, now: float, cost: float, spent: float) -> None:
        self._spent = self.rate(now) * self._memory + spent
        self._last_call = max(self._last_call, now)
        if cost >= self.largest or (cost and now - self._largest_at > self._memory):
            self.largest, self._largest_at = cost, now

    def rate(self, now: float) -> float:
        return self._spent / self._memory * exp(min(0, self._last_call - now) / self._memory)

    def has_recent_calls(self, now: float) -> bool:
        return now - self._last_call < self._memory


class QuotaLease(QuotaConstraint, Lease):
    """A token bucket whose size and rate are leased from the fleet's."""

    def __init__(self, holder: LeaseHolder, key: str, terms: Terms, quota: Quota) -> None:
        super().__init__(quota)
        self.key, self.holder, self._terms = key, holder, terms
        self._stated = {"rate": quota.limit / quota.per, "burst": quota.burst}
        self._fleet_rate, self._fleet_burst = quota.limit / quota.per, quota.burst or quota.limit
        self.forked()

    def forked(self) -> None:
        super().forked()
        self._share = 0  # in parts of WHOLE
        self._given_up = 0  # parts that it has stopped using since its last report
        self._good_until = -inf
        self._bucket = TokenBucket(size=0.0, rate=0.0)
        self._bucket.refill(0.0)
        self._balance = 0.0  # tokens drawn from the ledger's pool, less those returned to it

        # The rest of the fleet, as of the last renewal.
        self._contended = False  # someone is waiting for tokens
        self._tokens_elsewhere = self._fleet_burst  # at the most

        # For refunds. `_if_alone` is the fleet's bucket as it would be if nobody else spent.
        self._refunds = RefundLimit()
        self._if_alone = TokenBucket(self._fleet_burst, self._fleet_rate)

        # Its demand.
        self._costs = CostEstimate(MEMORY * self._terms.renew_interval, usual=self.amount_of({}))
        self._delayed_at, self._delayed_cost = -inf, 0.0  # the last call that it held back
        self._turn, self._turn_ends = 0, inf

        # Its last report.
        self._reported_want = self._reported_need = 0
        self._reported_tokens = self._reported_balance = 0.0

    # Calls.

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        amount = self.amount_of(ticket.cost)
        if seconds := self._delay(amount, now):
            # Demand is noted here, since only this call shows which waiter the quota is holding.
            self._delayed_cost, self._delayed_at = amount, now
            self._costs.note(now, amount, 0)
            outgrown = self._reported_want < WHOLE or self._parts(amount) > self._reported_need
            self.holder.note_call(now, urgent=outgrown)
        return seconds

    def admitted(self, ticket: Ticket, now: float) -> None:
        super().admitted(ticket, now)
        self._delayed_cost = 0.0
        self._turn_ends = min(self._turn_ends, now + TURN * self._terms.renew_interval)

    def _delay(self, amount: float, now: float) -> float:
        lapsed = now >= self._good_until
        # While Redis is away a share cannot grow, so a cost too large for it leaves a debt.
        fits = not self._terms.strict if lapsed else self._parts(amount) <= self._share
        self._refill(now)
        if fits and self._share:
            return self._bucket.time_to(min(amount, self._bucket.size), now)
        if fits and not lapsed and not self._is_in_debt():  # a call that is free needs no share
            return 0.0
        return self._terms.timeout  # about the time that a share takes to come

    def time_to(self, amount: float, now: float) -> float:
        """For `least_wait`: as if all the fleet's tokens came here."""
        self._refill(now)
        shortfall = amount - min(self.size, self._bucket.level + self._tokens_elsewhere)
        return shortfall / self._fleet_rate if shortfall > ROUNDING * self.size else 0.0

    def spend(self, amount: float, now: float) -> None:
        self._refunds.note(self._unreplaced(now), now)
        self._bucket.take(amount, now)
        self._if_alone.take(amount, now)
        self._costs.note(now, amount, amount)
        unreported = self._reported_tokens - self._bucket.level
        self.holder.note_call(now, urgent=unreported > LARGE_SPEND * self._bucket.size)

    def refund(self, amount: float, spent_at: float, now: float) -> None:
        amount = self._refunds.grant(amount, spent_at, self._unreplaced(now))
        self._bucket.level += amount
        self._return_excess()  # its share may have shrunk since the call paid
        self._if_alone.take(-amount, now)
        self._costs.note(now, 0, -amount)
        self.holder.note_call(now)

    def _unreplaced(self, now: float) -> float:
        """The tokens that the fleet's bucket is sure to be short of full."""
        self._refill(now)
        bucket = self._bucket
        shortfall = bucket.size - bucket.level
        # While others wait, a full bucket here overflows to them, so the fleet's is not full.
        if self._contended:
            shortfall += max(0.0, self._fleet_burst - bucket.size - self._tokens_elsewhere)
        return max(shortfall, self._if_alone.size - self._if_alone.available(now))

    # The lease.

    def in_demand(self, now: float) -> bool:
        return self._costs.has_recent_calls(now)

    def waits_for_hand_over(self, now: float) -> bool:
        tokens = self._bucket.level
        return tokens < self._awaited_cost() <= tokens + self._tokens_elsewhere

    def starved(self, now: float) -> bool:
        self._refill(now)
        delayed_lately = now - self._delayed_at < self._terms.renew_interval
        return self._is_in_debt() or delayed_lately or self._bucket.level < self._awaited_cost()

    def ask(self, now: float, starved: bool) -> Ask:
        if self._terms.strict and now >= self._good_until:
            self.revoke(now)
        if self.starved(now):
            want = WHOLE
        elif starved or self.in_demand(now):
            part = HEADROOM * self._costs.rate(now) / self._fleet_rate
            want = max(1, ceil(min(part * WHOLE, WHOLE - 1)))
        else:
            want = 0
        # All of a holder's quotas end their turns together, so that it is first in all or in none.
        if now >= self._turn_ends:
            self._turn, self._turn_ends = self._turn + 1, inf
        tokens = self._bucket.level
        # A debt counts as a cost, so that the others make room for it and their tokens pay it.
        need = self._parts(max(self._costs.largest, self._awaited_cost(), -tokens))
        self._given_up, self._reported_want, self._reported_need = 0, want, need
        self._reported_tokens, self._reported_balance = tokens, self._balance
        return self._stated | {
            "share": self._share,
            "want": want,
            "need": need,
            "turn": self._turn,
            "tokens": tokens,
            "balance": self._balance,
        }

    def accept(self, grant: Grant, sent: float, now: float) -> None:
        self._refunds.note(self._unreplaced(now), now)  # before the share changes
        terms, drawn = self._terms, grant["balance"] - self._reported_balance
        self._bucket.level += drawn
        self._balance += drawn
        self._fleet_rate = self._if_alone.rate = grant["rate"]
        self._fleet_burst = self._if_alone.size = grant["burst"]
        self._contended = grant["contended"]
        self._tokens_elsewhere = grant["elsewhere"] + (now - sent) * self._fleet_rate
        self._good_until = sent + terms.quota_lease - (terms.timeout if terms.strict else 0)
        self._resize(grant["share"])
        self._reported_tokens = min(self._reported_tokens + drawn, self._bucket.size)

    def revoke(self, now: float) -> None:
        self._refill(now)
        self._resize(0)
        self._return_to_pool(self._bucket.level)  # a debt too
        self._good_until = -inf

    # The bucket.

    def _is_in_debt(self) -> bool:
        return self._bucket.level < -ROUNDING * self._fleet_burst

    def _awaited_cost(self) -> float:
        """What the first waiter needs, or -inf if nobody waits."""
        limiter = self.holder.limiter()
        return min(self._delayed_cost, self._fleet_burst) if limiter and limiter.wanted_by else -inf

    def _parts(self, amount: float) -> int:
        """The least share that has room for `amount`. Rounded down, so that thirds add up."""
        return max(int(amount > 0), int(min(1, amount / self._fleet_burst) * WHOLE))

    def _resize(self, share: int) -> None:
        self._given_up += max(0, self._share - share)
        self._share = share
        self._bucket.size = share / WHOLE * self._fleet_burst
        self._bucket.rate = share / WHOLE * self._fleet_rate
        self._return_excess()

    def _return_excess(self) -> None:
        self._return_to_pool(max(0.0, self._bucket.level - self._bucket.size))

    def _return_to_pool(self, tokens: float) -> None:
        self._bucket.level -= tokens
        self._balance -= tokens
        self._tokens_elsewhere += tokens

    def _refill(self, now: float) -> None:
        """Refill the bucket, and account for what the other parts of the quota have gained."""
        each_part = max(0.0, now - self._bucket.level_at) * self._fleet_rate / WHOLE
        self._tokens_elsewhere += each_part * (WHOLE - self._share)
        # The ledger refills the parts given up only once it has heard that they are free.
        self._balance -= each_part * self._given_up
        overflow = self._bucket.refill(now)
        # With nobody waiting, the fleet's whole bucket may be full, and then the overflow is lost.
        if self._contended:
            self._balance -= overflow
