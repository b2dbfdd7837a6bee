"""`Auto` in fleets whose processes join one by one, and whose clocks disagree."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product, repeat
from statistics import mean

from tqdm import tqdm

from tests.support.limiters import LIMITERS
from tests.support.scenarios import NAMED, Scenario
from tests.support.simulation import Score, simulate

from .report import table

# Processes, milliseconds a call, and skew in seconds.
FLEETS = ((2, 300, 0.1), (16, 300, 0.1), *product([8], (300, 50), (0.0, 0.1, 1.0)))
# Processes, and what the dependency counts before it answers 429.
REFUSED_FLEETS = tuple(product((2, 8, 16), ("calls at once", "calls a second")))
FLEET_SEEDS = range(1, 5)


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
    fleets, refused = [], []
    with ProcessPoolExecutor() as pool:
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
    header = "processes", "call, ms", "skew, s", "goodput", "latency", "worst", "fairness"
    table("fleets", header, fleets)
    header = "processes", "429 beyond so many", "goodput", "waste", "fairness", "worst"
    table("refused_fleets", header, refused)


if __name__ == "__main__":
    main()
