"""Additive increase, multiplicative decrease, on thresholds that the user knows."""

import math
from dataclasses import dataclass
from typing import Self

from .. import _checks
from .._types import Outcome
from .._window import Window, quantile
from .protocol import Controller, Decision, Load

LARGEST_WINDOW = 1_000_000  # calls: 9 MB for each bulkhead, and sorted at each tick


@dataclass(frozen=True, kw_only=True)
class AIMD:
    """Cut the limit when calls are slow or fail; raise it while they are quick and succeed.

    Args:
        window: How many of the latest calls it judges, up to a million.
        min_samples: How many it needs before it judges.
        cooldown: Seconds between changes.
        slow_latency: A p95 over this many seconds cuts the limit.
        fast_latency: The limit grows only with a p95 under this many seconds.
        high_error_rate: An error rate over this, from 0 to 1, cuts the limit.
        low_error_rate: The limit grows only with an error rate under this.
        backoff: The part of the limit that a cut leaves.
        increase: The slots that each step of growth adds.
    """

    window: int = 100
    min_samples: int = 10
    cooldown: float = 5.0
    slow_latency: float = 0.5
    fast_latency: float = 0.2
    high_error_rate: float = 0.05
    low_error_rate: float = 0.01
    backoff: float = 0.8
    increase: int = 1

    def __post_init__(self) -> None:
        if _checks.whole("window", self.window) > LARGEST_WINDOW:
            raise ValueError(f"window must be at most {LARGEST_WINDOW}, not {self.window!r}")
        _checks.whole("min_samples", self.min_samples)
        _checks.whole("increase", self.increase)
        _checks.number("cooldown", self.cooldown)
        _checks.number("slow_latency", self.slow_latency, positive=True)
        _checks.number("fast_latency", self.fast_latency, positive=True)
        _checks.number("high_error_rate", self.high_error_rate, most=1)
        _checks.number("low_error_rate", self.low_error_rate, most=1)
        if _checks.number("backoff", self.backoff, positive=True) >= 1:
            raise ValueError(f"backoff must be below 1, not {self.backoff!r}")
        for low, high in (
            ("min_samples", "window"),
            ("fast_latency", "slow_latency"),
            ("low_error_rate", "high_error_rate"),
        ):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} must not be over {high} ({getattr(self, high)})")

    @classmethod
    def database(cls) -> Self:
        """Cautious: cuts deeper, on fewer errors, and waits longer between changes."""
        return cls(min_samples=20, cooldown=10.0, high_error_rate=0.02, backoff=0.7)

    @classmethod
    def cache(cls) -> Self:
        """Quick: expects replies in milliseconds, and moves every second."""
        return cls(cooldown=1.0, slow_latency=0.05, fast_latency=0.01, increase=5)

    def start(self) -> Controller:
        return _AIMDController(self)


class _AIMDController:
    def __init__(self, settings: AIMD) -> None:
        self.state = "waiting for samples"
        self.interval = min(0.1, settings.cooldown)
        self._settings = settings
        self._window = Window(settings.window)
        self._changed_at = -math.inf
        self._judged_until = -math.inf  # calls begun before this were judged while running
        self._peak = 0

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        if not (began < self._judged_until and began + latency > self._changed_at):
            self._window.record(latency, outcome is not Outcome.SUCCESS)

    def tick(self, load: Load) -> Decision | None:
        settings = self._settings
        self._peak = max(self._peak, load.peak)
        if load.now - self._changed_at < settings.cooldown:
            return None
        slow_since = load.now - settings.slow_latency
        overdue = [
            load.now - began
            for began, latency in load.running()
            if latency is None and self._judged_until <= began < slow_since
        ]
        latencies = sorted(self._window.latencies() + overdue)
        if len(latencies) < settings.min_samples:
            return None
        decision = self._judge(quantile(latencies, 0.95), self._window.error_rate, load)
        if decision is not None:
            self._window.clear()
            self._changed_at, self._judged_until, self._peak = load.now, slow_since, 0
        return decision

    def _judge(self, p95: float, errors: float, load: Load) -> Decision | None:
        settings, limit = self._settings, load.limit
        cut = math.floor(round(limit * settings.backoff, 9))
        if errors > settings.high_error_rate:
            self.state = "backing off"
            return Decision(cut, f"error rate {errors:.0%} is over {settings.high_error_rate:.0%}")
        if p95 > settings.slow_latency:
            self.state = "backing off"
            return Decision(cut, f"p95 {p95:.3g} s is over {settings.slow_latency:.3g} s")
        # At the maximum, asking for more would only start a cooldown that delays the next cut.
        may_grow = limit <= self._peak * 2 and limit < load.max_limit
        if p95 < settings.fast_latency and errors < settings.low_error_rate and may_grow:
            self.state = "growing"
            return Decision(limit + settings.increase, "calls are quick and succeed", routine=True)
        self.state = "holding"
        return None
