"""`Auto` in generated scenarios that it was not tuned on, and in fleets whose clocks disagree.

A scenario that `Auto` misses is left out if no fixed limit for each stage meets it either.
"""

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product, repeat
from statistics import mean

from tqdm import tqdm

from tests.support.limiters import LIMITERS
from tests.support.scenarios import KINDS, NAMED, Scenario, generate
from tests.support.simulation import Score, simulate, some_fixed_limit_meets

from .report import table

FIRST_SEED = 1000 * len(KINDS)  # the law's constants were chosen on lower seeds
SEEDS = range(FIRST_SEED, FIRST_SEED + 8 * len(KINDS))
# Processes, milliseconds a call, and skew in seconds.
FLEETS = ((2, 300, 0.1), (16, 300, 0.1), *product([8], (300, 50), (0.0, 0.1, 1.0)))
# Processes, and what the dependency counts before it answers 429.
REFUSED_FLEETS = tuple(product((2, 8, 16), ("calls at once", "calls a second")))
FLEET_SEEDS = range(1, 5)


def play(seed: int) -> tuple[bool, bool, bool]:
    """Whether it counts, whether it was met, and whether that was at 95% and 1.3x."""
    scenario = generate(seed)
    score = simulate(scenario, LIMITERS["Auto"], seed % 100)
    met = score.meets(scenario)
    well = met and score.goodput >= 0.95 and score.latency <= 1.3
    return met or some_fixed_limit_meets(scenario), met, well


def fleet_of(processes: int, milliseconds: int, skew: float) -> Scenario:
    [eight] = (scenario for scenario in NAMED if scenario.processes > 1)
    [stage], work = eight.stages, milliseconds / 1000
    # Each process keeps the same share of the workers, and the same overload.
    rate = stage.rate * processes / 8 * stage.work / work
    stage = replace(stage, workers=stage.workers * processes // 8, work=work, rate=rate)
    return replace(eight, stages=(stage,), processes=processes, skew=skew)


def refused_fleet_of(processes: int, counted: str) -> Scenario:
    fleet = fleet_of(processes, 300, 0.1)
    [stage] = fleet.stages
    if counted == "calls at once":
        return replace(fleet, queue=0)
    return replace(
        fleet, stages=(replace(stage, workers=10_000),), quota=stage.workers / stage.work
    )


def play_fleet(pool: ProcessPoolExecutor, fleet: Scenario) -> list[Score]:
    return list(pool.map(play_seed, repeat(fleet), FLEET_SEEDS))


def play_seed(scenario: Scenario, seed: int) -> Score:
    return simulate(scenario, LIMITERS["Auto"], seed)


def main() -> None:
    by_kind, fleets, refused = defaultdict(list), [], []
    with ProcessPoolExecutor() as pool:
        for seed, result in zip(SEEDS, tqdm(pool.map(play, SEEDS), total=len(SEEDS)), strict=True):
            by_kind[KINDS[seed % len(KINDS)]].append(result)
        for fleet in tqdm(FLEETS):
            scores = play_fleet(pool, fleet_of(*fleet))
            latencies = [score.latency for score in scores]
            fleets.append(
                (
                    *fleet,
                    f"{mean(score.goodput for score in scores):.0%}",
                    f"{mean(latencies):.2f}x",
                    f"{max(latencies):.2f}x",
                    f"{mean(score.fairness for score in scores):.2f}",
                )
            )
        for fleet in tqdm(REFUSED_FLEETS):
            scores = play_fleet(pool, refused_fleet_of(*fleet))
            refused.append(
                (
                    *fleet,
                    f"{mean(score.goodput for score in scores):.0%}",
                    f"{mean(score.waste for score in scores):.1%}",
                    f"{mean(score.fairness for score in scores):.2f}",
                    f"{min(score.fairness for score in scores):.2f}",
                )
            )
    by_kind["all"] = [result for results in by_kind.values() for result in results]
    rows = [(kind, *map(sum, zip(*results, strict=True))) for kind, results in by_kind.items()]
    table("generated", ("kind", "scenarios", "met", "at 95% and 1.3x"), rows)
    header = "processes", "call, ms", "skew, s", "goodput", "latency", "worst", "fairness"
    table("fleets", header, fleets)
    header = "processes", "429 beyond so many", "goodput", "waste", "fairness", "worst"
    table("refused_fleets", header, refused)


if __name__ == "__main__":
    main()
