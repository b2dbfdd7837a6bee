"""A limiter's result, beside that of the best fixed limit, which is chosen with hindsight."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from aiobulkhead._policies.auto import Auto

from .incident import Incident
from .process import Process
from .world import Result, World

RIVALS = (0.5, 0.75, 1, 1.3, 1.7, 2.3, 3.2, 5, 10, 30)  # fixed limits, in multiples of the workers
MOST_WASTE = 0.05


class Score(NamedTuple):
    served: float  # over the best fixed limit's
    delay: float  # likewise
    waste: float  # less the best fixed limit's
    met: bool
    bad: bool


def with_auto() -> Process:
    return Process(Auto().start())


@cache
def best_fixed_limit(incident: Incident) -> tuple[int, Result]:
    """The least limit that serves within 2% of the most, or within 0.2% in a harmless event."""
    runs: dict[int, Result] = {}
    share = incident.workers / incident.processes
    for limit in sorted({math.ceil(multiple * share) for multiple in RIVALS}):
        run, earlier = World(incident, partial(Process, None, limit)).play(), list(runs.values())
        if runs and (run.served <= earlier[-1].served or run.waste > earlier[0].waste + MOST_WASTE):
            break
        runs[limit] = run
    enough = max(run.served for run in runs.values()) * (0.998 if incident.harmless else 0.98)
    return next((limit, run) for limit, run in runs.items() if run.served >= enough)


def compare(incident: Incident, ours: Result, best: Result) -> Score:
    served, delay = ours.served / max(1, best.served), ours.delay / best.delay
    waste = ours.waste - best.waste
    enough, least = (0.99, 0.95) if incident.harmless else (0.9, 0.75)
    met = served >= enough and delay <= 1.5 and waste <= MOST_WASTE and ours.starved <= best.starved
    return Score(served, delay, waste, met, bad=served < least or delay > 3)


def score(incident: Incident, new_process: Callable[[], Process] = with_auto) -> Score:
    return compare(incident, World(incident, new_process).play(), best_fixed_limit(incident)[1])
