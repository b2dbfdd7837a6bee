"""`min_limit=0`: gaps between calls, while one call at a time is too many."""

import math

from .._policies.pacing import Turns
from .._policies.rests import Rests
from .._types import Outcome, Reason
from .constraint import Constraint, Slots
from .ticket import Ticket

# Calls after fewer were last wanted, for which errors open gaps. The policy raises its limit
# as soon as a few calls succeed, so fewer would forget the gaps that made them succeed. More is
# slow to stop once the policy has found that load is not the cause of the errors.
GRACE = 300
# Overloads in a row, of calls that ran alone, that open a gap whatever the policy says. A policy
# learns by lowering its limit, which tells it nothing then. Fewer opens gaps for stray errors.
OVERLOADS = 3
# So many begin a grace too. Fewer lets stray errors do that; more forgets gaps that work.
SURE_OVERLOADS = 5


class Gaps(Constraint):
    """`Turns` set the gaps while calls fail, and `Rests` while calls that run alone queue."""

    reason = Reason.PAUSED

    def __init__(self) -> None:
        self._turns, self._rests = Turns(), Rests()
        self._wanted = False  # the policy wants fewer calls than one at a time
        self._grace = 0
        self._overloads = 0
        self._rest_until = -math.inf

    @property
    def holding(self) -> bool:
        return self._turns.holding or self._rests.resting

    def steer(self, wants_fewer: bool) -> None:
        """Take the policy's word after a tick."""
        self._wanted = wants_fewer
        if wants_fewer:
            self._grace = GRACE

    def record(self, ticket: Ticket, latency: float, held: float, outcome: Outcome) -> None:
        sent, now, alone = ticket.began, ticket.began + held, ticket.concurrency == 1
        self._overloads = self._overloads + 1 if alone and outcome is Outcome.OVERLOAD else 0
        wanted = self._wanted or self._overloads >= OVERLOADS
        renews = self._overloads >= SURE_OVERLOADS or (wanted and self._grace)
        self._grace = GRACE if renews else max(0, self._grace - 1)
        if outcome is Outcome.SUCCESS:
            self._turns.succeeded(sent, now)
            if alone:
                self._rest_until = now + self._rests.after(latency, max(0, sent - self._rest_until))
            elif not self._wanted:  # there was room for two
                self.close()
        elif wanted or (self._grace and (outcome is Outcome.OVERLOAD or ticket.unreachable)):
            overload = outcome is Outcome.OVERLOAD and not ticket.unreachable
            self._turns.failed(sent, now, overload)
        elif self._turns.holding:  # an error of the call's own, from a server that answers
            self._turns.succeeded(sent, now)
        if not (wanted or self._grace):
            self._turns.reset()

    def close(self) -> None:
        """Leave no more gaps until calls fail or queue again."""
        self._wanted, self._grace, self._overloads = False, 0, 0
        self._turns.reset()
        self._rests.stop()
        self._rest_until = -math.inf

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        return self._wait(now)

    def least_wait(self, ticket: Ticket, now: float) -> float:
        return self._wait(now)

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._turns.sent(now)

    def enforced(self, now: float) -> None:
        self.close()  # the gaps of a dry run had no effect, and so grew for nothing

    def pending(self, now: float) -> bool:
        return self._wait(now) > 0

    def _wait(self, now: float) -> float:
        rest = self._rest_until - now if self._rests.resting else 0.0
        return max(rest, self._turns.wait(now))
