"""One bulkhead's share of a fleet's cap on concurrent calls, and its demand for more."""

from math import inf

from .._engine.ticket import Ticket
from .._types import Reason
from .holder import Lease, LeaseHolder
from .ledger import Ask, Grant, Terms


class PeakDemand:
    """The most slots that were wanted at once, over the last one or two periods."""

    def __init__(self, period: float) -> None:
        self._period, self._index = period, 0
        self._peak = self._previous_peak = self._missed = 0

    def note(self, now: float, in_flight: int, waiting: int, missed: bool) -> int:
        """Take in the present load, and return the demand."""
        index = int(now / self._period)
        if index > self._index:
            self._previous_peak = self._peak if index == self._index + 1 else 0
            self._index, self._peak, self._missed = index, 0, 0
        self._missed += missed
        # A call that was refused in this period counts too: with a slot it might still be running.
        self._peak = max(self._peak, in_flight + max(waiting + missed, self._missed))
        return max(self._peak, self._previous_peak)

    def has_recent_calls(self, now: float) -> bool:
        age = int(now / self._period) - self._index
        return bool((age <= 1 and self._peak) or (age <= 0 and self._previous_peak))


class SlotLease(Lease):
    reason = Reason.NO_SHARE

    def __init__(self, holder: LeaseHolder, key: str, terms: Terms, total: int) -> None:
        self.key, self.holder, self._terms, self._total = key, holder, terms, total
        self.forked()

    def forked(self) -> None:
        self._share, self._reported_want, self._good_until = 0, 0, inf
        self._demand = PeakDemand(self._terms.renew_interval)

    def cap(self, now: float) -> int:
        return self._share if now < self._good_until else 0

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._note_call(now, self._want(now))

    def blocked(self, ticket: Ticket, now: float) -> None:
        self._note_call(now, self._want(now, missed=True))

    def in_demand(self, now: float) -> bool:
        return self._demand.has_recent_calls(now)

    def starved(self, now: float) -> bool:
        return self._want(now) > self.cap(now) == 0

    def ask(self, now: float, starved: bool) -> Ask:
        limiter, self._reported_want = self.holder.limiter(), self._want(now)
        return {
            "total": self._total,
            "share": self.cap(now),
            "in_flight": limiter.in_flight if limiter else 0,
            "want": self._reported_want,
        }

    def accept(self, grant: Grant, sent: float, now: float) -> None:
        terms, self._share = self._terms, grant["share"]
        if terms.strict:  # stop short of the lease's end, so that the last calls are over by then
            self._good_until = sent + terms.lease - terms.timeout

    def revoke(self, now: float) -> None:
        self._share = 0

    def _note_call(self, now: float, want: int) -> None:
        self.holder.note_call(now, urgent=want > self._share >= self._reported_want)

    def _want(self, now: float, missed: bool = False) -> int:
        """Slots to ask for: never more than the bulkhead's own limit would let it use."""
        if (limiter := self.holder.limiter()) is None:
            return 0
        demand = self._demand.note(now, limiter.in_flight, limiter.wanted_by, missed)
        return min(demand, limiter.slots.size)
