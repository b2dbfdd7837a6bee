"""A PID controller that holds mean latency at a target."""

import math
from dataclasses import dataclass

from .. import _checks
from .._types import Outcome
from .protocol import Controller, Decision, Load

# A round lasts this many hold times. Shorter judges a change before it has taken effect.
ROUND_HOLDS = 2
# Calls in a round. Fewer makes the limit follow noise.
ROUND_CALLS = 10
# The error that a round of nothing but overloads counts as; also the largest error acted on.
WORST_ERROR = 1.0
# Calls hang if none ends in this many targets. Shorter takes a slow spell for an outage.
HUNG_TARGETS = 5


@dataclass(frozen=True, kw_only=True)
class PID:
    """Steer mean latency to `target_latency` seconds.

    The error is log(target / latency) and the output is log(limit), so one set of gains suits
    any latency and any limit.

    Args:
        target_latency: In seconds. One below the unloaded latency drives the limit to its minimum.
        kp: The proportional gain, which answers a change in the error.
        ki: The integral gain: the part of the error that each round corrects.
        kd: The derivative gain, which damps a swing.
    """

    target_latency: float
    kp: float = 0.1
    ki: float = 0.3
    kd: float = 0.02

    def __post_init__(self) -> None:
        _checks.number("target_latency", self.target_latency, positive=True)
        _checks.number("kp", self.kp)
        _checks.number("ki", self.ki, positive=True)
        _checks.number("kd", self.kd)

    def start(self) -> Controller:
        return _PIDController(self)


class _PIDController:
    def __init__(self, settings: PID) -> None:
        self.state = "waiting for samples"
        self.interval = settings.target_latency / 2
        self._settings = settings
        self._fraction = 0.0  # of a slot, carried over so that small steps add up
        self._errors: tuple[float, float] | None = None  # of the last two rounds, newest first
        self._heard_at = -math.inf  # when a call was last seen to end, or to hang
        self._start_round(-math.inf)

    def _start_round(self, now: float) -> None:
        self._opened = now
        self._successes = self._overloads = self._peak = 0
        self._latency = self._held = 0.0

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        self._heard_at = began + held
        if outcome is Outcome.SUCCESS:
            self._successes += 1
            self._latency += latency
            self._held += held
        elif outcome is Outcome.OVERLOAD:
            self._overloads += 1

    def tick(self, load: Load) -> Decision | None:
        self._peak = max(self._peak, load.peak)
        hung_since = load.now - HUNG_TARGETS * self._settings.target_latency
        if self._heard_at < hung_since:
            hung = sum(began < hung_since and latency is None for began, latency in load.running())
            if hung >= min(ROUND_CALLS, load.limit):
                self._overloads, self._heard_at = self._overloads + ROUND_CALLS, load.now
        calls, timed = self._successes + self._overloads, max(1, self._successes)
        if calls < ROUND_CALLS or load.now - self._opened < ROUND_HOLDS * self._held / timed:
            return None
        gains, latency, overloaded = self._settings, self._latency / timed, self._overloads / calls
        error = math.log(gains.target_latency / max(latency, 1e-9))
        error = max(-WORST_ERROR, min(WORST_ERROR, error))
        error += (-WORST_ERROR - error) * overloaded
        last, before = self._errors or (error, error)
        step = gains.kp * (error - last) + gains.ki * error + gains.kd * (error - 2 * last + before)
        # Anti-windup: each step starts from the limit in force, and an unused limit does not grow.
        if self._peak * 2 < load.limit:
            step = min(step, 0.0)
        wanted = (load.limit + self._fraction) * math.exp(step)
        self._fraction, self._errors = wanted - round(wanted), (error, last)
        self._start_round(load.now)
        self.state = f"steering latency to {gains.target_latency:.3g} s"
        reason = f"mean latency {latency:.3g} s, {overloaded:.0%} overloads; {self.state}"
        return Decision(round(wanted), reason, routine=abs(step) < 0.2)
