"""`Auto` in random incidents, beside no limit and a fixed one, on simulated time.

Each is scored against the best fixed limit for that incident, which is chosen with hindsight.
"""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tqdm import tqdm

from tests.support.incidents.incident import FAULTS, HARMLESS, OVERLOADS, SERVERS, Incident, draw
from tests.support.incidents.process import Process
from tests.support.incidents.score import Score, score, with_auto

from .report import table

FIRST_SEED = 100_001  # the law's constants were chosen on other situations
LIMITERS = {
    "Auto": with_auto,
    "no limit": partial(Process, None, 10**6),
    "fixed at 20": partial(Process, None, 20),
}
GROUPS: dict[str, Callable[[Incident], bool]] = {
    "all": lambda incident: True,
    "one process": lambda incident: incident.processes == 1,
    "3 to 32 processes": lambda incident: incident.processes > 1,
    "services, in a harmless event": lambda incident: incident.harmless,
    "services, overloaded": lambda incident: incident.event in OVERLOADS,
    "services, in a fault": lambda i: i.callers != "job" and i.event in FAULTS,
    "jobs, in a harmless event": lambda i: i.callers == "job" and i.event in HARMLESS,
    "jobs, in a fault": lambda i: i.callers == "job" and i.event in FAULTS,
    **{f"{sort} servers": lambda i, sort=sort: i.server == sort for sort in SERVERS},
}


def play(incident: Incident) -> list[Score]:
    return [score(incident, limiter) for limiter in LIMITERS.values()]


def cell(scores: Sequence[Score]) -> str:
    met, bad = sum(each.met for each in scores), sum(each.bad for each in scores)
    return f"{met / len(scores):.0%} met, {bad / len(scores):.0%} bad"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.incidents", description=__doc__)
    parser.add_argument("--first", type=int, default=FIRST_SEED, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--misses", action="store_true", help="list each that Auto misses")
    args = parser.parse_args()
    incidents = [draw(seed) for seed in range(args.first, args.first + args.count)]
    with ProcessPoolExecutor() as pool:
        results = list(zip(tqdm(incidents), pool.map(play, incidents), strict=True))
    for incident, (auto, *_) in results:
        if args.misses and not auto.met:
            print(f"{incident}\n    {auto}")
    rows = []
    for name, belongs in GROUPS.items():
        if scores := [each for incident, each in results if belongs(incident)]:
            rows.append((name, len(scores), *map(cell, zip(*scores, strict=True))))
    table("incidents", ("incidents", "count", *LIMITERS), rows)


if __name__ == "__main__":
    main()
