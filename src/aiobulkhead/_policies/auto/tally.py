"""Summaries of successful calls.

Times are averaged as logarithms. A queue then stands out even among slow outliers and cache hits,
where a plain mean would need many times as many calls to show it.
"""

from __future__ import annotations

import math
from math import log

from ..protocol import Load

# Seconds added to every time. Less reads the jitter of calls that do no I/O as a queue.
RESOLUTION = 2e-5
# A call still running when its cohort is judged counts as this many times its age. Less makes a
# long tail look quick; more lets a hung call look like a queue.
STRAGGLER = 1.5
# Mean calls for which a closed cohort waits for its last. More lets a hung call hold things up.
PATIENCE = 1.5


class Tally:
    __slots__ = ("calls", "log_latencies", "logs", "seconds", "squares")

    def __init__(self) -> None:
        self.calls = self.seconds = self.logs = self.squares = self.log_latencies = 0.0

    def add(self, latency: float, held: float) -> None:
        logarithm = log(held + RESOLUTION)
        self.calls += 1.0
        self.seconds += held
        self.logs += logarithm
        self.squares += logarithm * logarithm
        self.log_latencies += logarithm if latency == held else log(latency + RESOLUTION)

    def merged(self, newer: Tally, memory: float = math.inf) -> Tally:
        """Both together, with this one weighing no more than `memory` calls."""
        weight, both = memory / self.calls if self.calls > memory else 1.0, Tally()
        both.calls = self.calls * weight + newer.calls
        both.seconds = self.seconds * weight + newer.seconds
        both.logs = self.logs * weight + newer.logs
        both.squares = self.squares * weight + newer.squares
        both.log_latencies = self.log_latencies * weight + newer.log_latencies
        return both

    @property
    def hold(self) -> float:
        """Mean seconds for which a call held its slot."""
        return self.seconds / max(1.0, self.calls) + RESOLUTION

    @property
    def variance(self) -> float:
        """Of the logarithm of one call's time."""
        return max(0.0, self.squares - self.logs**2 / self.calls) / max(1.0, self.calls - 1)

    def over(self, other: Tally) -> float:
        """How much slower these calls were, as the logarithm of a ratio.

        A queue adds to both latency and hold time. Longer streams move only the hold time, and a
        wait that is nothing beside a stream moves only the latency, so the lesser change counts.
        """
        held = self.logs / self.calls - other.logs / other.calls
        latency = self.log_latencies / self.calls - other.log_latencies / other.calls
        return min(held, latency, key=abs)

    def error(self, other: Tally, variance: float = 0.0) -> float:
        """The standard error of `over`, if no call varies by less than `variance`."""
        return math.sqrt(sum(max(variance, each.variance) / each.calls for each in (self, other)))


class Cohort:
    """The calls that begin in a span of time. The slow ones count too, however late they end."""

    __slots__ = ("ended", "since", "until")

    def __init__(self, since: float, until: float = math.inf) -> None:
        self.since, self.until, self.ended = since, until, Tally()

    def so_far(self, load: Load) -> Tally:
        running = Tally()
        for began, latency in load.running():
            if self.since <= began < self.until:
                held = (load.now - began) * STRAGGLER
                running.add(held if latency is None else latency, held)
        return self.ended.merged(running)

    def close_at(self, calls: float, load: Load) -> bool:
        """Take in no more calls once it has this many. Returns whether it is closed."""
        if self.until == math.inf and load.now > self.since and self.so_far(load).calls >= calls:
            self.until = load.now
        return self.until < math.inf

    def result(self, load: Load, patience: float = PATIENCE) -> Tally | None:
        """None until its calls have ended, or it has been closed for `patience` mean calls."""
        if load.now < self.until:
            return None
        tally = self.so_far(load)
        over = tally.calls == self.ended.calls or load.now - self.until >= patience * tally.hold
        return tally if over else None
