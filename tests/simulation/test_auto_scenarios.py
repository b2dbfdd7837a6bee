"""A quick, seeded part of the benchmarks: the whole law against the simulated dependency."""

import pytest

from tests.support.limiters import LIMITERS
from tests.support.scenarios import BATCH, NAMED, Scenario, Stage
from tests.support.simulation import simulate

CALM = Stage(30, 200, 0.1, 300)
HARMLESS = [
    Scenario("noisy", (CALM,), 10, spread=1.2),
    Scenario("cached", (CALM,), 10, hits=0.8),
    Scenario("bursts", (Stage(60, 200, 0.1, 100),), 10, burst=25),
    Scenario("stray 429s", (CALM,), 10, stray_429s=0.05),
    Scenario("stray timeouts", (CALM,), 3, stray_hangs=0.01),
    Scenario("quick errors", (CALM,), 10, stray_errors=0.3),
    Scenario("streams", (Stage(1500, 200, 10, 4),), 300, headers_at=0.03),
]
HARD = [
    *(scenario for scenario in NAMED if scenario.name in ("slow, then well", "eight processes")),
    Scenario("overload", (Stage(30, 20, 0.1, 400),), 5),
    Scenario("from 100", (Stage(30, 20, 0.1, 400),), 5, initial_limit=100),
    Scenario("thrashing", (Stage(40, 20, 0.1, 400),), 5, thrash=0.3),
    Scenario("streams", (Stage(3000, 30, 10, 6),), 300, headers_at=0.03),
    Scenario("outage", (Stage(10, 60, 0.1, 200), Stage(10, 0, 0.1, 200), CALM), 2),
    Scenario("batch on 429s", (Stage(40, 25, 0.1, BATCH),), 5, queue=0),
    Scenario("batch on a quota", (Stage(90, 900, 0.3, BATCH),), 10, quota=100),
]


@pytest.mark.parametrize("scenario", HARMLESS, ids=lambda scenario: scenario.name)
def test_a_healthy_dependency_loses_no_call_once_the_limit_has_grown(scenario):
    assert simulate(scenario, LIMITERS["Auto"]).refused_late == 0


@pytest.mark.parametrize("share", [0.15, 0.3, 0.5])
def test_many_429s_that_load_does_not_cause_leave_the_limit_open(share):
    scenario = Scenario("stray 429s", (CALM,), 10, stray_429s=share)
    assert simulate(scenario, LIMITERS["Auto"]).goodput > 0.9


def test_stray_429s_do_not_hold_the_limit_down_after_an_overload():
    stages = Stage(20, 20, 0.1, 300), Stage(60, 200, 0.1, 300)
    scenario = Scenario("after", stages, 10, queue=0, stray_429s=0.1)
    assert simulate(scenario, LIMITERS["Auto"], seed=2).goodput > 0.8


@pytest.mark.parametrize("scenario", HARD, ids=lambda scenario: scenario.name)
def test_goodput_latency_waste_and_fairness_are_met(scenario):
    score = simulate(scenario, LIMITERS["Auto"])
    assert score.meets(scenario), (score.goodput, score.latency, score.waste, score.fairness)


def test_a_process_that_holds_all_the_capacity_makes_room_for_a_second():
    scenario = Scenario("two", (Stage(120, 40, 0.2, 400),), 20, processes=2)
    assert all(simulate(scenario, LIMITERS["Auto"], seed).meets(scenario) for seed in (1, 2))


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("at once", (Stage(100, 60, 0.3, 440),), 20, queue=0, processes=4),
        Scenario("quota", (Stage(100, 900, 0.3, 440),), 20, quota=200, processes=4),
    ],
    ids=lambda scenario: scenario.name,
)
def test_processes_do_not_take_each_others_429s_for_a_background(scenario):
    score = simulate(scenario, LIMITERS["Auto"])
    assert score.goodput > 0.9
    assert score.waste < 0.05
    assert score.fairness > 0.8


@pytest.mark.parametrize("limiter", ["no limit", "fixed at 100"])
def test_the_score_fails_a_limiter_that_lets_a_queue_build(limiter):
    scenario = Scenario("overload", (Stage(10, 20, 0.1, 400),), 5)
    assert not simulate(scenario, LIMITERS[limiter]).meets(scenario)


def test_a_stall_at_a_low_rate_is_met_before_calls_time_out():
    scenario = Scenario("stall", (Stage(10, 3, 0.02, 15), Stage(40, 3, 0.6, 15)), 10)
    assert simulate(scenario, LIMITERS["Auto"]).waste == 0
