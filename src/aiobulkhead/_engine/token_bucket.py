"""The arithmetic of a token bucket, for every quota that refills evenly."""

from math import inf

ROUNDING = 1e-9  # of a bucket's size: a shortfall this small is an artefact of floating point


class TokenBucket:
    """Gains `rate` tokens a second, up to `size`. It starts full, and may be overdrawn."""

    __slots__ = ("level", "level_at", "rate", "size")

    def __init__(self, size: float, rate: float) -> None:
        self.size, self.rate = size, rate
        self.level, self.level_at = size, -inf  # the tokens that it held, and when

    def available(self, now: float) -> float:
        return min(self.size, self._without_overflow(now))

    def time_to(self, amount: float, now: float) -> float:
        """Seconds until `amount` could be taken. For more than `size`, if taken in parts."""
        shortfall = amount - self.available(now)
        if shortfall <= ROUNDING * self.size:
            return 0.0
        return shortfall / self.rate if self.rate else inf

    def take(self, amount: float, now: float) -> None:
        """A negative amount gives tokens back."""
        self.level = min(self.size, self.available(now) - amount)
        self.level_at = max(self.level_at, now)

    def refill(self, now: float) -> float:
        """Bring `level` up to date. Returns the tokens that did not fit."""
        overflow = max(0.0, self._without_overflow(now) - self.size)
        self.take(0.0, now)
        return overflow

    def _without_overflow(self, now: float) -> float:
        # Threads read the clock before they take the lock, so it may seem to step back.
        if now <= self.level_at or not self.rate:
            return self.level
        return self.level + (now - self.level_at) * self.rate
