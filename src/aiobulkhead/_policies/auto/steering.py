"""The feedback that holds latency at its allowance between dips."""

from __future__ import annotations

import math

from .gauges import Gauges, Round

# The part of the error that one round corrects. More overshoots; less is slow to make room.
GAIN = 0.4
# Standard errors of the baseline that are added to the allowance. Fewer starves the dependency
# after a few lucky calls; more lets it queue after a few unlucky ones.
DOUBT = 0.5
# The least part of its anchor that the limit sinks to. Lower hands the dependency to any newcomer,
# and idles it while a baseline is out of date.
FLOOR = 0.7
# Rounds on that floor that call for a probe. Fewer probes on noise.
SUNK_ROUNDS = 4
# The excess beyond the allowance, and the rounds of it, that call for a probe. Less probes at every
# pause of the event loop; more leaves a long queue to be steered away.
ALARM, ALARM_ROUNDS = 0.35, 2
# A round is calm below this part of the allowance. After a few, each step is this many times the
# last, up to doubling. More overshoots by chance; less is slow to use capacity that has returned.
CALM_SHARE, CALM_ROUNDS, HASTE = 0.4, 2, 1.8
# The limit grows only while it is within this many times the peak. More grows an unused limit.
IN_USE = 1.3


class Steering:
    __slots__ = ("_alarms", "_calm", "_sunk", "anchor")

    def __init__(self, anchor: float) -> None:
        self.anchor = anchor  # the limit after the last experiment
        self._alarms = self._calm = self._sunk = 0

    @property
    def lost(self) -> bool:
        """Small steps are not mending the latency."""
        return self._alarms >= ALARM_ROUNDS or self._sunk >= SUNK_ROUNDS

    def steer(self, gauges: Gauges, last: Round) -> float:
        """The limit for the next round."""
        baseline, target, floor = gauges.baseline, gauges.target, FLOOR * self.anchor
        excess, allowed = baseline.excess(last.tally), gauges.allowance(target)
        allowed += DOUBT * baseline.uncertainty
        alarming = baseline.excess(last.tally, -1.5) > allowed + ALARM
        self._alarms = self._alarms + 1 if alarming else 0
        self._sunk = self._sunk + 1 if excess > allowed and target <= floor else 0
        self._calm = self._calm + 1 if excess < CALM_SHARE * allowed else 0
        step = GAIN * (allowed - max(excess, -allowed))
        if step < 0:
            return min(target, max(floor, min(target, last.peak + 1) * math.exp(step)))
        if target > IN_USE * last.peak + 1:
            return target
        return target * min(2, math.exp(step * HASTE ** min(8, max(0, self._calm - CALM_ROUNDS))))
