"""Each part of Auto by itself, with no bulkhead and no clock."""

import math
from dataclasses import replace

import pytest

from aiobulkhead import Outcome
from aiobulkhead._policies.auto.alarm import CreepDetector, pile_up
from aiobulkhead._policies.auto.ceiling import Ceiling
from aiobulkhead._policies.auto.demand import Demand
from aiobulkhead._policies.auto.estimates import Cohort, Estimate, Throughput, Usual
from aiobulkhead._policies.auto.experiment import Experiment, Level, Verdict
from aiobulkhead._policies.auto.knowledge import Knowledge
from aiobulkhead._policies.auto.peers import dip_began, period
from aiobulkhead._policies.auto.steady import Climb, Move, Steady
from aiobulkhead._policies.auto.timing import Sample, Timeline

NOW = 1000.0
DEMAND = Demand(NOW, NOW, 20, 1, 1000, in_flight=20, peak=20, blocked=True, waiting=False)


def cohort(latency, calls=16):
    """One call a second."""
    return Cohort([latency] * calls, latency, 0, calls)


def knowing(latency=1.0):
    return Knowledge(0.25, Timeline(), cohort(latency), Usual(cohort(latency)))


def feed(known, latency, calls=8, outcome=Outcome.SUCCESS):
    """Calls that began after the cursor, and have ended."""
    start = max(known.timeline.cursor, NOW) + 1
    ended = [Sample(start + n / 100, latency, latency, None, outcome) for n in range(calls)]
    known.timeline.read(ended, [])


@pytest.mark.parametrize(
    ("latencies", "delay"),
    [
        ([1.0] * 16, 0),
        ([1.5] * 16, 0.5),
        ([0.5] * 16, -0.5),
        ([1.0] * 12 + [20.0] * 4, 0),  # a slow replica
        ([20.0] * 16, 19),
    ],
)
def test_delay_is_what_most_calls_have_in_common(latencies, delay):
    assert Cohort(latencies, 1).delay_over(cohort(1)).value == pytest.approx(delay)


def test_a_wait_of_cache_hits_is_measured_against_the_mean_call():
    hits, waited = Cohort([0.01] * 16, 1), Cohort([0.11] * 16, 1)
    assert 0.1 < waited.delay_over(hits).value < 0.2


def test_the_error_of_a_delay_shrinks_with_more_calls():
    few, many = (Cohort([0.7, 1.3] * n, 1) for n in (4, 64))
    assert few.delay_over(many).error > 2 * many.delay_over(many).error > 0


def test_throughput_counts_from_when_the_first_call_began():
    throughput = Throughput()
    throughput.add(20, first_began=5, last_ended=7)
    assert throughput.estimate.value == 10


@pytest.mark.parametrize(
    ("ages", "settled"),
    [([], True), ([1.5], False), ([2.5], True), ([2.5] * 4, False), ([5] * 4, True)],
)
def test_a_cohort_settles_when_its_unanswered_calls_are_stragglers(ages, settled):
    timeline = Timeline()
    ended = [Sample(n, 1, 1) for n in range(16 - len(ages))]
    timeline.read(ended, [Sample.in_flight(NOW - age, None, None, NOW) for age in ages])
    assert timeline.next(16, unloaded=1).settled is settled


@pytest.mark.parametrize(("overtaken_by", "parked"), [(5, 0), (15, 1)])
def test_a_call_that_later_ones_have_overtaken_is_parked(overtaken_by, parked):
    timeline = Timeline()
    timeline.read([Sample(overtaken_by, 1, 1)], [Sample.in_flight(0, None, None, 20)])
    assert timeline.parked == parked


@pytest.mark.parametrize(
    ("latency", "rate", "young", "sign"),
    [
        (1, 10, False, None),  # more traffic, and room for it
        (5, 1, False, None),  # a longer route
        (3, 10, False, "the usual traffic"),
        (math.inf, 1, False, "far longer than normal"),
        (3, 1, True, "since the first calls"),
    ],
)
def test_a_pile_up_takes_a_second_sign_beside_latency(latency, rate, young, sign):
    known, starts = knowing(), [NOW - n / rate for n in range(1, 20 * rate)]
    ended = [Sample(at, latency, latency) for at in starts if at + latency <= NOW]
    running = [Sample.in_flight(at, None, None, NOW) for at in starts if at + latency > NOW]
    known.timeline.read(ended, running)
    found = pile_up(known, NOW, len(running), young)
    assert found is None if sign is None else sign in found


@pytest.mark.parametrize(
    ("ratios", "queue"),
    [
        ([1, 1.4, 1.9, 2.5, 3.2, 4.2], True),
        ([1, 3, 6, 6, 6, 6], False),  # a step
        ([1, 1.4, 2, 2.8, 1.8, 2.5, 3.2, 4.2], False),  # it came down by itself once
        ([1, 3, 3, 4, 5, 6.5], True),  # a queue on top of a step
    ],
)
def test_only_latency_that_keeps_rising_is_creeping(ratios, queue):
    detector = CreepDetector()
    assert any([detector.sees_queue(Estimate(ratio - 1, 0.05)) for ratio in ratios]) is queue


@pytest.mark.parametrize(
    ("before", "latencies", "verdict", "slots"),
    [
        (4, [1], Verdict.NORMAL, 16),
        (8, [4, 2, 1], Verdict.NORMAL, 4),  # latency halves with the limit
        (3, [3], Verdict.SLOWER, 16),
        (4, [3.9], Verdict.SLOWER, 16),
        (0.6, [0.6], Verdict.FASTER, 16),
        (3, [6], None, 16),  # still rising, so it measures again
    ],
)
def test_an_experiment_goes_down_until_calls_stop_queueing(before, latencies, verdict, slots):
    known, experiment = knowing(), Experiment(16, "", NOW, 32)
    experiment.levels.append(Level(32, cohort(before)))
    for step, latency in enumerate(latencies):
        feed(known, latency)
        found = experiment.step(known, replace(DEMAND, now=NOW + 10 * (step + 1)))
    assert (found, experiment.slots) == (verdict, slots)


def test_calls_that_time_out_never_become_the_baseline():
    known, experiment = knowing(), Experiment(1, "", NOW, 32)
    for _ in range(3):
        feed(known, 30, outcome=Outcome.OVERLOAD)
        assert experiment.step(known, replace(DEMAND, now=known.timeline.cursor + 5)) is None
    assert len(experiment.levels) == 4


def test_the_knee_is_where_the_most_got_done():
    levels = [Level(100, cohort(10)), Level(24, cohort(2)), Level(6, cohort(1))]
    assert Experiment(6, "", NOW, 100, levels=levels).knee(cohort(1)) == pytest.approx(12)


@pytest.mark.parametrize(
    ("latency", "steps", "move", "least", "most"),
    [
        (1.16, 5, None, 19.5, 20.5),
        (1.8, 9, None, 15, 15),  # no further before a dip
        (1.0, 1, None, 20.5, 22),
        (1.0, 4, Move.CLIMB, 22, 27),
    ],
)
def test_the_steady_limit_follows_the_delay(latency, steps, move, least, most):
    known, steady = knowing(), Steady.begin(20, "", DEMAND)
    for _ in range(steps):
        feed(known, latency, calls=round(steady.slots))
        demand = replace(DEMAND, now=NOW + 100, limit=round(steady.slots))
        found = steady.step(known, demand)
    assert found is move
    assert least <= steady.slots <= most


@pytest.mark.parametrize(
    ("latency", "is_trial", "goes_on"),
    [(1.0, False, True), (1.5, False, False), (1.5, True, True), (1.8, True, False)],
)
def test_a_climb_goes_on_while_it_adds_throughput(latency, is_trial, goes_on):
    known = knowing()
    climb = Climb(Steady.begin(20, "", DEMAND), cohort(1.2), is_trial)
    climb.step_up(known, DEMAND)
    feed(known, latency, calls=32)
    assert (climb.step(known, replace(DEMAND, limit=30)) is None) is goes_on
    assert (climb.steady.slots == 30) is goes_on


@pytest.mark.parametrize(("since", "wall", "due"), [(63, 64.5, True), (64.2, 64.5, False)])
def test_a_dip_is_due_once_in_each_period_of_the_wall_clock(since, wall, due):
    assert 64 % period(1) == 0
    assert (dip_began(replace(DEMAND, wall=wall), since, 1, trust=0) is not None) is due


@pytest.mark.parametrize(
    ("pattern", "of_load", "least", "most"),
    [
        ("x........." * 30, True, math.inf, math.inf),  # too few for the alarm
        ("x" * 12, True, 1, 15),
        ("x" * 500, True, 1, 1),  # never ignored
        ("x" * 500, False, math.inf, math.inf),  # items that fail for their own reasons
        ("x." * 200, True, math.inf, math.inf),  # a background
        ("x" * 100 + "." * 8, True, 17, 19),  # an outage ends
    ],
)
def test_the_ceiling_answers_only_to_errors_that_load_may_cause(pattern, of_load, least, most):
    ceiling = Ceiling(0.02, of_load)
    for step, mark in enumerate(pattern):
        limit = int(min(20, ceiling.limit))
        demand = replace(DEMAND, now=NOW + step, limit=limit, in_flight=limit)
        call = Sample(NOW + step, 1, 1, concurrency=limit)
        ceiling.failed(call, "", demand) if mark == "x" else ceiling.succeeded(call)
        ceiling.tick(demand)
    assert least <= ceiling.limit <= most
