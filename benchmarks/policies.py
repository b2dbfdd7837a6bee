"""Every limiter in every named scenario, on virtual time: a table, and a plot for each scenario."""

import re
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from tqdm import tqdm

from tests.support.limiters import LIMITERS
from tests.support.scenarios import NAMED, Scenario
from tests.support.simulation import LEAST_FAIRNESS, MOST_WASTE, Score, simulate

from .plots import plot
from .report import output, table


def play(case: tuple[Scenario, str]) -> Score:
    return simulate(case[0], LIMITERS[case[1]])


def cell(score: Score, scenario: Scenario) -> str:
    text = f"{score.goodput:.0%}, {score.latency:.2f}x"
    text += f", {score.waste:.0%} waste" if score.waste > MOST_WASTE else ""
    text += ", unfair" if scenario.processes > 1 and score.fairness < LEAST_FAIRNESS else ""
    return f"**{text}**" if score.meets(scenario) else text


def main() -> None:
    cases = list(product(NAMED, LIMITERS))
    with ProcessPoolExecutor() as pool:
        scores = dict(zip(cases, tqdm(pool.map(play, cases), total=len(cases)), strict=True))
    rows = [[s.name, *(cell(scores[s, name], s) for name in LIMITERS)] for s in NAMED]
    met = [sum(scores[s, name].meets(s) for s in NAMED) for name in LIMITERS]
    table("policies", ["scenario", *LIMITERS], [*rows, [f"met, of {len(NAMED)}", *met]])
    for scenario in NAMED:
        timelines = {name: scores[scenario, name].timeline for name in LIMITERS}
        plot(scenario.name, timelines, output(re.sub(r"\W+", "-", scenario.name) + ".png"))


if __name__ == "__main__":
    main()
