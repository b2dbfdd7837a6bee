"""One bulkhead's share of a fleet's quota: a part of the token bucket, which it spends alone."""

from math import ceil, exp, inf

from .._engine.constraint import Slots
from .._engine.quota import Quota
from .._engine.quota_constraint import QuotaConstraint
from .._engine.ticket import Ticket
from .._engine.token_bucket import ROUNDING
from .holder import Holder, Lease
from .ledger import Ask, Grant, Terms

WHOLE = 1_000_000  # parts of a quota, as in quota.lua
# Asked for, over the recent rate. Less refuses a light process's bursts while others are busy.
HEADROOM = 1.5
MEMORY = 4  # beats, of costs and of the rate; fewer makes the shares jump about
TURN = 2  # beats; a shorter turn loses more of the quota to hand-overs
# Of its room. Having spent this much it reports at once, since a crash would hide the spending.
LARGE_SPEND = 0.25


class Appetite:
    """What the recent calls have cost."""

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

    def any(self, now: float) -> bool:
        return now - self._last_call < self._memory


class QuotaLease(QuotaConstraint, Lease):
    """A token bucket whose size and rate are leased from the fleet's."""

    def __init__(self, holder: Holder, key: str, terms: Terms, quota: Quota) -> None:
        super().__init__(quota)
        self.key, self._holder, self._terms = key, holder, terms
        self._stated = {"rate": quota.limit / quota.per, "burst": quota.burst}
        self._fleet_rate, self._fleet_burst = quota.limit / quota.per, quota.burst or quota.limit
        self.forked()

    def forked(self) -> None:
        super().forked()
        self._share = self._cut = 0  # parts in use, and parts given up since the last report
        self._tokens = self._tokens_at = self._reported_tokens = 0.0
        self._balance = self._reported_balance = 0.0  # drawn from the pool, less returned to it
        self._contended = False  # someone in the fleet is waiting for tokens
        self._elsewhere = self._fleet_burst  # the most tokens that the rest of the fleet has
        self._good_until, self._short_at = -inf, -inf
        self._awaited = 0.0  # the cost of the call that is next, if that has had to wait
        self._appetite = Appetite(MEMORY * self._terms.beat, usual=self.amount_of({}))
        self._reported_want = self._reported_need = self._turn = 0
        self._turn_ends = inf

    # Calls.

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        amount = self.amount_of(ticket.cost)
        if seconds := self._delay(amount, now):
            # Nothing else tells which waiter is next, or that it is this quota that holds it.
            self._awaited, self._short_at = amount, now
            self._appetite.note(now, amount, 0)
            outgrown = self._reported_want < WHOLE or self._parts(amount) > self._reported_need
            self._holder.note_call(now, urgent=outgrown)
        return seconds

    def admitted(self, ticket: Ticket, now: float) -> None:
        super().admitted(ticket, now)
        self._awaited = 0.0
        self._turn_ends = min(self._turn_ends, now + TURN * self._terms.beat)

    def pending(self, now: float) -> bool:
        return False  # the ledger remembers

    def _delay(self, amount: float, now: float) -> float:
        lapsed = now >= self._good_until
        # While Redis is away a share cannot grow, so a larger cost goes on credit.
        fits = not self._terms.strict if lapsed else self._parts(amount) <= self._share
        self._refill(now)
        shortfall = min(amount, self._room(self._share)) - self._tokens
        if fits and shortfall <= ROUNDING * self._fleet_burst and (self._share or not lapsed):
            return 0.0
        if fits and self._share:
            return shortfall / self._fleet_rate * WHOLE / self._share
        return self._terms.timeout  # about the time that a share takes to come

    def time_to(self, amount: float, now: float) -> float:
        """For `least_wait`: as if all the fleet's tokens came here."""
        self._refill(now)
        shortfall = amount - min(self.size, self._tokens + self._elsewhere)
        return shortfall / self._fleet_rate if shortfall > ROUNDING * self.size else 0.0

    def spend(self, amount: float, now: float) -> None:
        self._refill(now)
        self._tokens -= amount
        self._appetite.note(now, max(0, amount), amount)
        fall = self._reported_tokens - self._tokens
        self._holder.note_call(now, urgent=fall > LARGE_SPEND * self._room(self._share))

    def refund(self, amount: float, spent_at: float, now: float) -> None:
        self.spend(-amount, now)

    # The lease.

    def in_demand(self, now: float) -> bool:
        return self._appetite.any(now)

    def starved(self, now: float) -> bool:
        self._refill(now)
        in_debt = self._tokens < -ROUNDING * self._fleet_burst
        return in_debt or now - self._short_at < self._terms.beat or self._tokens < self._next()

    def ask(self, now: float, starved: bool) -> Ask:
        if self._terms.strict and now >= self._good_until:
            self.revoke(now)
        if self.starved(now):
            want = WHOLE
        elif starved or self.in_demand(now):
            part = HEADROOM * self._appetite.rate(now) / self._fleet_rate
            want = max(1, ceil(min(part * WHOLE, WHOLE - 1)))
        else:
            want = 0
        # The holder's quotas all count the same turns, so that it comes first in all or in none.
        if now >= self._turn_ends:
            self._turn, self._turn_ends = self._turn + 1, inf
        # A debt counts as a cost, so that the others make room for it and their tokens pay it.
        need = self._parts(max(self._appetite.largest, self._next(), -self._tokens))
        self._cut, self._reported_want, self._reported_need = 0, want, need
        self._reported_tokens, self._reported_balance = self._tokens, self._balance
        return self._stated | {
            "share": self._share,
            "want": want,
            "need": need,
            "turn": self._turn,
            "tokens": self._tokens,
            "balance": self._balance,
        }

    def accept(self, grant: Grant, sent: float, now: float) -> None:
        self._refill(now)
        drawn = grant["balance"] - self._reported_balance
        self._tokens, self._balance = self._tokens + drawn, self._balance + drawn
        self._fleet_rate, self._fleet_burst = grant["rate"], grant["burst"]
        self._contended = grant["contended"]
        self._elsewhere = grant["elsewhere"] + (now - sent) * self._fleet_rate
        self._good_until = sent + self._terms.quota_lease - self._terms.timeout * self._terms.strict
        self._resize(grant["share"])
        self._reported_tokens = min(self._reported_tokens + drawn, self._room(self._share))

    def revoke(self, now: float) -> None:
        self._refill(now)
        self._resize(0)
        self._return(self._tokens)  # a debt too
        self._good_until = -inf

    # The bucket.

    def _next(self) -> float:
        limiter = self._holder.limiter()
        return min(self._awaited, self._fleet_burst) if limiter and limiter.waiting else -inf

    def _parts(self, amount: float) -> int:
        """The least share that has room for `amount`. Rounded down, so that thirds add up."""
        return max(int(amount > 0), int(min(1, amount / self._fleet_burst) * WHOLE))

    def _room(self, parts: int) -> float:
        return parts / WHOLE * self._fleet_burst

    def _resize(self, share: int) -> None:
        self._cut, self._share = self._cut + max(0, self._share - share), share
        self._return(max(0, self._tokens - self._room(share)))

    def _return(self, tokens: float) -> None:
        self._tokens, self._balance = self._tokens - tokens, self._balance - tokens
        self._elsewhere += tokens

    def _refill(self, now: float) -> None:
        if now > self._tokens_at:
            each_part = (now - self._tokens_at) * self._fleet_rate / WHOLE
            self._tokens += each_part * self._share
            self._balance -= each_part * self._cut  # the ledger has yet to hear that they are free
            self._elsewhere += each_part * (WHOLE - self._share)
            self._tokens_at = now
        if (overflow := self._tokens - self._room(self._share)) > 0:
            # With nobody waiting the whole bucket may be full, and then these tokens do not exist.
            self._balance -= overflow * self._contended
            self._tokens -= overflow
