"""A limit that no header states, known only from refusals."""

import math
from typing import NamedTuple

from ..._policies.pacing import Pacer
from ..._types import Reason
from .hold import Hold
from .request import Request

# After a pause one request goes out, and the number doubles at this interval in seconds.
# Shorter, and a server that is still refusing cannot say so before the crowd arrives.
RAMP_STEP = 0.2
RAMP_STEPS = 10  # after which the ramp is past any likely limit
# Seconds for which a refusal with no Retry-After shows that the server is refusing now.
REFUSING_FOR = 30.0
# A Retry-After of this many seconds is a sign of a rate limit. A cap on concurrency asks for less,
# since a slot is soon free.
RATE_LIMIT_PAUSE = 10.0


class ScopePause(Hold):
    """No request until the time that a Retry-After gave, and then a ramp."""

    reason = Reason.PAUSED

    def __init__(self) -> None:
        super().__init__("")
        self._until = -math.inf
        self._sent = 0  # since then
        self._served = 0  # since the last long pause
        self._was_long = False
        self._allowance = 0  # served between the last two long pauses

    def extend(self, until: float, now: float) -> None:
        self._until, self._sent, self._allowance = max(self._until, until), 0, 0
        self._was_long |= until - now >= RATE_LIMIT_PAUSE

    def served(self) -> None:
        self._served += 1

    def wait(self, request: Request, now: float, patient: bool) -> float:
        step = min(RAMP_STEPS, (self._sent + 1).bit_length() - 1)
        return max(0, self._until + step * RAMP_STEP - now)

    def spend(self, request: Request, now: float) -> None:
        if self._was_long:
            self._allowance, self._served, self._was_long = self._served, 0, False
        self._sent += 1
        # A window is likely to run out where it did before, so the ramp starts again there.
        if self._sent == self._allowance:
            self._until, self._sent, self._allowance = now, 0, 0


class UnexplainedRefusal(NamedTuple):
    scope: tuple[str, ...]
    at: float
    asked: float | None

    @property
    def until(self) -> float:
        return self.at + (self.asked or 0)

    def covers(self, sent: float) -> bool:
        """Whether a request under the same limit would have been refused. The wait is rounded."""
        return self.at <= sent < self.until - 1


class Throttle(Hold):
    """The pace and the pause of the scopes that are refused together."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.pacer, self.pause = Pacer(), ScopePause()
        self.waves = 0  # of refusals, with successes or a pause between them
        self.is_shared = False  # by several scopes
        self.last_refusal = UnexplainedRefusal((), -math.inf, None)
        self.lone_refusals = 0  # in a row of one scope, each after another scope's success
        self._others_served = False  # since the last refusal
        self._served = False  # any request that was sent since the last refusal

    def is_refusing(self, now: float) -> bool:
        last = self.last_refusal
        return now < last.until + (1 if last.asked else REFUSING_FOR)

    def wait(self, request: Request, now: float, patient: bool) -> float:
        paused, paced = self.pause.wait(request, now, patient), self.pacer.wait(now)
        self.reason = Reason.PAUSED if paused > 0 and not self.pacer.gap else Reason.QUOTA
        return max(paused, paced)

    def spend(self, request: Request, now: float) -> None:
        self.pacer.sent(now)
        self.pause.spend(request, now)

    def accepted(self, request: Request, scope: tuple[str, ...], now: float) -> None:
        self.pacer.accepted(request.sent, now)
        self.pause.served()
        if request.sent >= self.last_refusal.at:
            self._served = True
            self._others_served |= scope != self.last_refusal.scope

    def refused(self, request: Request, refusal: UnexplainedRefusal) -> None:
        last, asked = self.last_refusal, refusal.asked
        self.waves += self._served or refusal.at > last.until + 1
        same_scope = refusal.scope == last.scope
        # A Retry-After holds the other scopes only once a second one has been refused too.
        if self.is_shared and (same_scope or self._served or not self.is_refusing(refusal.at)):
            asked = None
        if asked:
            self.pause.extend(refusal.until, refusal.at)
        if asked or not refusal.asked or self.pacer.gap:  # or else the scope's own pause will do
            self.pacer.refused(request.sent, asked, refusal.at)
        self.lone_refusals = self.lone_refusals + self._others_served if same_scope else 0
        self.last_refusal, self._served, self._others_served = refusal, False, False
