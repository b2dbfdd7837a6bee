"""What `Auto` loses when each of its mechanisms is switched off in turn, on virtual time."""

import logging
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import NamedTuple
from unittest import mock

from tqdm import tqdm

from tests.support.limiters import LIMITERS
from tests.support.replay import play
from tests.support.scenarios import BATCH, NAMED, Scenario, Stage
from tests.support.simulation import simulate
from tests.support.traffic import CASES, Case

from .report import table

NOTHING = "nothing"


def never(*_: object) -> None:
    pass


# What to replace in `_policies/auto`, and with what.
SWITCHES: dict[str, dict[str, object]] = {
    NOTHING: {},
    "two steps before a search": {"steps.MOST_STEPS": 1},
    "one step while young": {"law.YOUTH": 0},
    "one step in a stall": {"law.STALL_HOLDS": math.inf},
    "the soft minimum": {"timing.SOFTNESS": 1e3},
    "parked calls": {"timing.PARKED": math.inf},
    "kinds": {"kinds.SIGHTINGS": math.inf},
    "baseline probes": {"law.period": lambda *_: 2.0**40},
    "rarer probes with trust": {"peers.PACES": (3,)},
    "longer probes at a small limit": {"law.PROBE_CALLS": 0},
    "a second probe before the baseline rises": {"law.DOUBT": math.inf},
    "a floor between probes": {"law.DRIFT": 1e-3},
    "quicker steps while calm": {"law.HASTE": 1},
    "a longer wait for a small limit": {"law.STEEP": 0, "law.FLAT": 0.6},
    "the peer detector": {"peers.PeerDetector.sees_probe": never},
    "the ceiling": {"ceiling.Ceiling.failed": never},
    "the plunge in an outage": {"ceiling.DENSE": 2},
    "gentler cuts for a small ceiling": {"ceiling.SMALL": 1e-3},
    "quicker returns after many successes": {"ceiling.PATIENCE": math.inf},
    "an alarm before load is blamed": {"attribution.ALARM": -math.inf},
    "clearing load of blame": {"attribution.Attribution.acquit": never},
}

SCENARIOS = (
    *NAMED,
    Scenario("overloaded from the start", (Stage(40, 20, 0.1, 400),), 5, thrash=0.3),
    Scenario("overloaded, with cache hits", (Stage(60, 20, 0.1, 400),), 5, hits=0.8),
    Scenario(
        "four workers slow down", (Stage(20, 4, 0.1, BATCH), Stage(300, 4, 0.5, BATCH)), timeout=30
    ),
    Scenario(
        "calls take five times as long", (Stage(20, 40, 0.1, 600), Stage(40, 40, 0.5, 600)), 30
    ),
    Scenario("a stall at a low rate", (Stage(10, 3, 0.02, 15), Stage(40, 3, 0.6, 15)), 10),
    Scenario("capacity grows", (Stage(20, 5, 0.2, 300), Stage(30, 50, 0.2, 300)), 10),
    Scenario(
        "outage", (Stage(10, 60, 0.1, 200), Stage(10, 0, 0.1, 200), Stage(20, 60, 0.1, 200)), 2
    ),
    Scenario("30% of stray 429s", (Stage(30, 200, 0.1, 200),), 10, stray_429s=0.3),
    Scenario("429s end", (Stage(20, 10, 0.1, 400), Stage(40, 200, 0.1, 400)), 5, queue=0),
    Scenario("eight processes on 429s", (Stage(150, 64, 0.5, 250),), 20, queue=0, processes=8),
)
[STREAMS] = (case for case in CASES if case.name == "long streams beside short calls")
EVERY_CASE = (*CASES, replace(STREAMS, name="long streams, with no kinds", kinds=False), *SCENARIOS)


class Figures(NamedTuple):
    met: bool
    goodput: float
    latency: float
    waste: float
    fairness: float = 1

    @property
    def cost(self) -> float:
        """A tenth of the goodput weighs as much as half as much latency again."""
        return 4 * (self.waste - self.goodput) + math.log(self.latency) - 2 * self.fairness

    def __str__(self) -> str:
        text = f"{self.goodput:.1%}, {self.latency:.2f}x"
        text += f", {self.waste:.0%} waste" if self.waste >= 0.005 else ""
        return text + (f", fairness {self.fairness:.2f}" if self.fairness < 0.995 else "")


def score(job: tuple[str, int]) -> Figures:
    switch, case = job[0], EVERY_CASE[job[1]]
    logging.disable(logging.WARNING)
    with ExitStack() as stack:
        for name, value in SWITCHES[switch].items():
            stack.enter_context(mock.patch(f"aiobulkhead._policies.auto.{name}", value))
        if isinstance(case, Case):
            result = play(case)
            return Figures(result.met, result.served, result.delay, result.waste)
        run = simulate(case, LIMITERS["Auto"])
        return Figures(run.meets(case), run.goodput, run.latency, run.waste, run.fairness)


def row(switch: str, whole: list[Figures], without: list[Figures]) -> tuple[object, ...]:
    met = sum(figures.met for figures in without)
    if switch == NOTHING:
        return switch, met, "", "", ""
    worst = max(range(len(whole)), key=lambda index: without[index].cost - whole[index].cost)
    return switch, met, EVERY_CASE[worst].name, whole[worst], without[worst]


def main() -> None:
    jobs = list(product(SWITCHES, range(len(EVERY_CASE))))
    scores: dict[str, list[Figures]] = {switch: [] for switch in SWITCHES}
    with ProcessPoolExecutor() as pool:
        for (switch, _), figures in zip(tqdm(jobs), pool.map(score, jobs), strict=True):
            scores[switch].append(figures)
    header = "switched off", f"met, of {len(EVERY_CASE)}", "hurts most", "with it", "without"
    table("ablation", header, [row(switch, scores[NOTHING], scores[switch]) for switch in SWITCHES])


if __name__ == "__main__":
    main()
