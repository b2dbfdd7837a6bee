"""Situations that a limiter meets: a few named ones, and a seeded generator of others."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace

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

KINDS = (
    *("healthy", "bursts", "strays", "wander", "surge"),
    *("overload", "overload", "ramp", "slowdown", "shrink", "grow", "outage"),
    *("batch", "429", "quota", "fleet", "fleet", "fleet"),
)


def generate(seed: int) -> Scenario:
    """The kinds take turns; sizes, speeds and the rest are drawn from the seed."""
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]

    def between(low: float, high: float) -> float:
        return low * (high / low) ** rng.random()

    def sometimes(chance: float, value: float) -> float:
        return value if rng.random() < chance else 0.0

    processes = rng.choice((2, 3, 4, 6, 8, 12, 16)) if kind == "fleet" else 1
    workers = round(between(max(2, 3 * processes), 500))
    work = between(0.001 if processes == 1 else 0.01, 20)
    # Long enough for hundreds of calls in a row, and for some thousands in all.
    seconds = work * max(300 if processes == 1 else 600, min(4000, between(15e3, 40e3) / workers))
    if processes > 1:
        seconds = max(seconds, 20)  # processes can only meet on a scale that their clocks agree on
    capacity = workers / work
    heavy, light = capacity * between(1.3, 3), capacity * rng.uniform(0.1, 0.5)
    base = Scenario(
        name=f"{kind} {seed}",
        stages=(Stage(seconds, workers, work, heavy),),
        timeout=work * between(40, 150),
        spread=rng.choice((0.05, 0.25, 0.25, 0.5, 0.7, 1.0, 1.3)),
        hits=sometimes(0.12, rng.uniform(0.5, 0.9)),
        headers_at=sometimes(0.12, between(0.02, 0.2)),
        stray_errors=sometimes(0.15, between(0.02, 0.3)),
        processes=processes,
        initial_limit=rng.choice((20, 20, 20, 5, 100 if workers >= 8 * processes else 20)),
    )
    calm = Stage(seconds, workers, work, light)

    def staged(*stages: Stage, **changes: float) -> Scenario:
        parts = (replace(stage, seconds=seconds / len(stages)) for stage in stages)
        return replace(base, stages=tuple(parts), **changes)

    def unless_batch(chance: float) -> Stage:
        return replace(calm, rate=BATCH if rng.random() < chance else heavy)

    if kind == "healthy":
        return staged(calm, min_goodput=0.98)
    if kind == "bursts":
        burst = max(2, round(workers * rng.uniform(0.05, 0.25)))
        return staged(replace(calm, rate=light / 2), burst=burst, min_goodput=0.97)
    if kind == "strays":
        if rng.random() < 0.6:
            return staged(calm, stray_429s=between(0.01, 0.2), min_goodput=0.97)
        return staged(calm, stray_hangs=between(0.005, 0.05), min_goodput=0.97)
    if kind == "wander":
        level, stages = 0.0, []
        for _ in range(30):
            level = 0.8 * level + rng.gauss(0, 0.3)
            stages.append(replace(calm, transit=work * math.exp(level)))
        return staged(*stages, min_goodput=0.97)
    if kind == "surge":
        return staged(replace(calm, rate=light / between(3, 10)), calm, min_goodput=0.97)
    if kind == "overload":
        return staged(
            replace(calm, rate=heavy, transit=sometimes(0.2, work * between(0.2, 2))),
            time_shared=rng.random() < 0.2,
            thrash=sometimes(0.15, between(0.1, 0.5)),
            stray_429s=sometimes(0.15, between(0.01, 0.1)),
        )
    if kind == "ramp":
        return staged(*(replace(calm, rate=light + (heavy - light) * n / 19) for n in range(20)))
    if kind == "slowdown":
        slow = replace(calm, work=work * between(2.5, 8))
        return staged(calm, slow, slow, slow, calm, timeout=base.timeout * 3)
    if kind == "shrink":
        few = replace(calm, workers=max(2, round(workers * light / heavy)))
        return staged(calm, few, few, calm)
    if kind == "grow":
        full = unless_batch(0.4)
        return staged(replace(full, workers=max(2, round(workers / between(2, 6)))), full)
    if kind == "outage":
        return staged(calm, replace(calm, workers=0), calm, calm, timeout=work * 30)
    if kind == "429":
        return staged(unless_batch(0.6), queue=round(sometimes(0.4, workers * rng.random())))
    if kind == "quota":
        # The bucket holds a second's worth, so slower calls would make it a cap on bursts.
        work = between(0.03, 0.5)
        stage = Stage(max(40, 400 * work), 2000, work, BATCH)
        return replace(base, stages=(stage,), quota=between(60, 400), timeout=100 * work)
    if kind == "fleet" and rng.random() < 0.15:
        return staged(unless_batch(0.5), queue=0)
    return staged(unless_batch(1 if kind == "batch" else 0.2))
