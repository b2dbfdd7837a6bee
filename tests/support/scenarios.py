"""A few named situations that a limiter meets. `incidents` draws others at random."""

from __future__ import annotations

import math
from dataclasses import dataclass

BATCH = math.inf  # as a rate: an endless backlog of callers, who wait their turn


@dataclass(frozen=True)
class Stage:
    seconds: float
    workers: int  # calls served at once; with none, calls hang
    work: float  # mean seconds for which a call needs a worker
    rate: float  # callers a second
    transit: float = 0.0  # seconds added to each call, whatever the load


@dataclass(frozen=True)
class Scenario:
    name: str
    stages: tuple[Stage, ...]
    timeout: float
    spread: float = 0.3  # sigma of the log-normal work
    hits: float = 0.0  # share of calls that a cache serves with a hundredth of the work
    burst: int = 1  # callers who arrive together
    headers_at: float = 0.0  # share of a streamed reply's work that is done before its headers
    time_shared: bool = False  # no queue: calls slow each other down
    thrash: float = 0.0  # extra work for each workers' worth of calls in the queue
    queue: float = math.inf  # calls queued before the dependency answers 429
    quota: float = 0.0  # calls a second before it answers 429
    stray_errors: float = 0.0  # shares of calls that, whatever the load, fail at once,
    stray_429s: float = 0.0  # get a 429 at once,
    stray_hangs: float = 0.0  # or hang until they time out
    processes: int = 1  # they join one by one, over the first third
    skew: float = 0.1  # seconds between the earliest and the latest of their wall clocks
    initial_limit: int = 20
    min_goodput: float = 0.90

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)


NAMED = (
    Scenario("healthy", (Stage(40, 300, 0.08, 500),), 5, spread=0.8, min_goodput=0.98),
    Scenario("stray 429s", (Stage(40, 300, 0.08, 500),), 5, stray_429s=0.06, min_goodput=0.98),
    Scenario("overload", (Stage(80, 24, 0.1, 500),), 5),
    Scenario(
        "slow, then well",
        (Stage(30, 50, 0.06, 300), Stage(60, 12, 0.12, 300), Stage(30, 50, 0.06, 300)),
        5,
    ),
    Scenario("batch of slow calls", (Stage(2400, 80, 12, BATCH),), 300, spread=0.6),
    Scenario("batch on a quota", (Stage(150, 900, 0.3, BATCH),), 10, quota=120),
    Scenario("eight processes", (Stage(200, 64, 0.3, 420),), 20, processes=8),
)
