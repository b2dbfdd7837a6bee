"""What `Auto` loses in random incidents when each of its mechanisms is switched off in turn."""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest import mock

from tqdm import tqdm

from tests.support.incidents.incident import Incident, draw
from tests.support.incidents.score import Score, score

from .incidents import FIRST_SEED
from .report import table

NOTHING = "nothing"
# The constants of `_policies/auto` to replace, and with what.
SWITCHES: dict[str, dict[str, object]] = {
    NOTHING: {},
    "the alarm for a surge": {"estimates.SURGE": 1e9},
    "the alarm for a stall": {"alarm.STALLED": 1e9},
    "the alarm for a relapse": {"alarm.RELAPSE": math.inf},
    "the alarm at the start": {"watch.YOUTH": 0},
    "searching from the usual concurrency": {"search.USUAL_MARGIN": 1e9},
    "a deep search with no baseline": {"search.UNTRUSTED": 0.5, "search.MOST_UNTRUSTED": 1e9},
    "throughput as a bound on the knee": {"search.MOST_KNEE": 1e9},
    "a third measurement of slow calls": {"search.FEWEST_MEASUREMENTS": 0},
    "scheduled dips": {"peers.dip_began": lambda *_: None},
    "a retest when latency jumps": {"backlog.JUMP_EVIDENCE": math.inf},
    "climbing while calm": {"steady.CALM": -1e9},
    "parked calls": {"timing.PARKED": math.inf, "timing.PARKED_IN_BACKLOG": math.inf},
    "trying one more call in a hang": {"law.SILENCE": math.inf},
    "the ceiling": {"ceiling.ALARM_ERRORS": math.inf},
    "the test for a background": {"ceiling.TEST_ERRORS": math.inf},
    "excusing the usual errors": {"ceiling.MOST_USUAL": 0},
    "the rebound after an outage": {"ceiling.REBOUND": 1e-9},
}


def play(incident: Incident) -> list[Score]:
    scores = []
    for switch in SWITCHES.values():
        with ExitStack() as stack:
            for name, value in switch.items():
                stack.enter_context(mock.patch(f"aiobulkhead._policies.auto.{name}", value))
            scores.append(score(incident))
    return scores


def cost(result: Score) -> float:
    """A tenth of the calls weighs as much as half as much delay again."""
    return 4 * (result.waste - result.served) + math.log(result.delay)


def row(
    switch: str, incidents: list[Incident], whole: list[Score], without: list[Score]
) -> tuple[object, ...]:
    counts = switch, sum(each.met for each in without), sum(each.bad for each in without)
    if switch == NOTHING:
        return *counts, "", "", ""
    worst = max(range(len(whole)), key=lambda index: cost(without[index]) - cost(whole[index]))
    incident = incidents[worst]
    name = f"{incident.event}: {incident.processes} x {incident.callers}, {incident.server} server"
    return *counts, name, figures(whole[worst]), figures(without[worst])


def figures(result: Score) -> str:
    waste = f", {result.waste:.0%} waste" if result.waste >= 0.005 else ""
    return f"{result.served:.0%}, {result.delay:.2f}x{waste}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="of incidents")
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().count)
    incidents = [draw(seed) for seed in seeds]
    with ProcessPoolExecutor() as pool:
        by_incident = list(tqdm(pool.map(play, incidents), total=len(incidents)))
    scores = dict(zip(SWITCHES, map(list, zip(*by_incident, strict=True)), strict=True))
    header = "switched off", f"met, of {len(incidents)}", "bad", "hurts most", "with it", "without"
    rows = [row(switch, incidents, scores[NOTHING], scores[switch]) for switch in SWITCHES]
    table("ablation", header, rows)


if __name__ == "__main__":
    main()
