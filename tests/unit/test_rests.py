"""Rests between calls, as tables: the latencies that a client saw, and after which it rested."""

from random import Random

import pytest

from aiobulkhead._policies.pacing import LONGEST_PAUSE
from aiobulkhead._policies.rests import FIRST_QUIET, LEAD, RUN, UNCHANGED_CALLS, Rests

USUAL = [1] * 100
ALARM = RUN + LEAD  # slow calls before the first rest


def rests_after(latencies, idle=0):
    rests = Rests()
    return [rests.after(latency, idle) for latency in latencies]


@pytest.mark.parametrize(
    ("latencies", "rested"),
    [
        pytest.param([5] * 100, 0, id="slow from the start"),
        pytest.param([0] * 100, 0, id="too quick for the clock"),
        pytest.param(USUAL + [1.8] * 100, 0, id="a small step"),
        pytest.param(USUAL + ([9] * (ALARM - 1) + [1]) * 10, 0, id="short runs of slow calls"),
        pytest.param(USUAL + [4] * 1000, UNCHANGED_CALLS, id="a step that rests do not mend"),
        pytest.param(USUAL + [4] * ALARM + [1] * 100, 24, id="a queue that goes away"),
        pytest.param(USUAL + [4] * ALARM + [1.3, 1.7] * 100, 201, id="a queue that rests shorten"),
        pytest.param(USUAL + [9] * ALARM + [2] * 500, 60, id="a step that mends only in part"),
        pytest.param([4] * 100 + USUAL + [4] * ALARM, 1, id="a step up from a new low"),
    ],
)
def test_calls_followed_by_a_rest(latencies, rested):
    assert sum(rest > 0 for rest in rests_after(latencies)) == rested


@pytest.mark.parametrize(("latency", "rest"), [(4, 6), (1000, LONGEST_PAUSE)])
def test_first_rest_is_twice_the_time_spent_queueing_within_the_bound(latency, rest):
    assert rests_after(USUAL + [latency] * ALARM)[-1] == pytest.approx(rest)


def test_client_that_is_often_idle_never_rests():
    assert not any(rests_after(USUAL + [4] * 100, idle=2))


def test_false_alarms_come_ever_more_seldom():
    rests = rests_after(USUAL + ([8] * 30 + [1] * 30) * 100)
    begins = [n for n in range(1, len(rests)) if rests[n] and not rests[n - 1]]
    assert len(begins) == 4
    assert begins[1] - begins[0] > FIRST_QUIET


@pytest.mark.parametrize("seed", [1, 8])  # the second starts with ten unusually quick calls
@pytest.mark.parametrize("sigma", [0.3, 1, 1.5])
def test_noise_costs_next_to_nothing(sigma, seed):
    rng = Random(seed)
    latencies = [rng.lognormvariate(0, sigma) for _ in range(10_000)]
    assert sum(rests_after(latencies)) <= 0.01 * sum(latencies)
