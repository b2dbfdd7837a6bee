"""`min_limit=0`: gaps between calls, while the policy finds one call at a time too many."""

from .._policies.pacing import Turns
from .._types import Outcome, Reason
from .constraint import Constraint, Slots
from .ticket import Ticket

# Calls after the policy last wanted fewer, for which gaps go on. The policy raises its limit as
# soon as a few calls succeed, so fewer would forget the gaps that made them succeed. More is slow
# to stop once the policy has found that load is not the cause of the errors.
GRACE = 300
SLOW = 1.2  # latency beyond this many times the baseline is queueing; less takes noise for it


class Gaps(Constraint):
    """The policy says whether there may be gaps, and how calls end says how long they are."""

    reason = Reason.PAUSED

    def __init__(self) -> None:
        self._turns = Turns()
        self._wanted = False  # the policy wants fewer calls than one at a time
        self._baseline: float | None = None
        self._grace = 0

    @property
    def holding(self) -> bool:
        return self._turns.holding

    def steer(self, wanted: bool, baseline: float | None) -> None:
        """Take the policy's word after a tick. `baseline` is the unloaded latency."""
        self._wanted, self._baseline = wanted, baseline
        if wanted:
            self._grace = GRACE

    def record(self, ticket: Ticket, latency: float, held: float, outcome: Outcome) -> None:
        turns, sent, now = self._turns, ticket.began, ticket.began + held
        overload = outcome is Outcome.OVERLOAD
        if outcome is Outcome.SUCCESS:
            baseline = self._baseline if self._wanted else None
            turns.succeeded(sent, now, latency - SLOW * baseline if baseline else 0.0)
        elif self._wanted or (self._grace and (overload or ticket.unreachable)):
            turns.failed(sent, now, overload=overload and not ticket.unreachable)
        elif turns.holding:  # an error of the call's own, from a server that answers
            turns.succeeded(sent, now, 0.0)
        self._grace = max(0, self._grace - 1)
        had_company = outcome is Outcome.SUCCESS and ticket.concurrency > 1
        if not self._wanted and (had_company or not self._grace):
            self.close()

    def close(self) -> None:
        self._wanted, self._grace = False, 0
        self._turns.reset()

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        return self._turns.wait(now)

    def least_wait(self, ticket: Ticket, now: float) -> float:
        return self._turns.wait(now)

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._turns.sent(now)

    def enforced(self, now: float) -> None:
        self.close()  # the gaps of a dry run had no effect, and so grew for nothing

    def pending(self, now: float) -> bool:
        return self._turns.wait(now) > 0
