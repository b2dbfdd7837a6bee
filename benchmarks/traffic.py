"""`Auto` on traffic in the shapes of real services and jobs, beside no limit, on virtual time."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from aiobulkhead import Fixed
from tests.support.limiters import UNLIMITED
from tests.support.replay import Result, play
from tests.support.traffic import CASES, Case, trace_cases

from .report import table

SEEDS = 1, 2, 3


def worst(results: Sequence[Result]) -> str:
    text = f"{min(r.served for r in results):.1%}, {max(r.delay for r in results):.2f}x"
    waste = max(result.waste for result in results)
    text += f", {waste:.0%} waste" if waste >= 0.005 else ""
    return f"**{text}**" if all(result.met for result in results) else text


def compare(name: str, cases: Sequence[Case], seeds: Sequence[int]) -> None:
    rows = []
    for case in tqdm(cases):
        unlimited = play(case, Fixed(), initial_limit=UNLIMITED, max_limit=UNLIMITED)
        results = [play(case, seed=seed) for seed in seeds]
        others = [s for r in results for route, s in r.routes.items() if route not in case.workers]
        beside = f"{min(others):.1%}" if case.workers and others else ""
        rows.append((case.name, worst([unlimited]), worst(results), beside))
    columns = 4 if any(row[-1] for row in rows) else 3
    header = "case", "no limit", "Auto", "healthy routes served"
    table(name, header[:columns], [row[:columns] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    parser.add_argument(
        "trace",
        nargs="?",
        type=Path,
        default=os.environ.get("TRACE") or None,
        help="also replay this CSV file of timestamp, tokens in, tokens out (default: $TRACE)",
    )
    if trace := parser.parse_args().trace:
        try:
            cases = trace_cases(trace)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        compare("trace", cases, SEEDS[:1])
    compare("traffic", CASES, SEEDS)


if __name__ == "__main__":
    main()
