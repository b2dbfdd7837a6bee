import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiobulkhead._window import Window, quantile


@pytest.mark.parametrize(
    ("count", "q", "rank"),
    [(100, 0.95, 95), (100, 0.07, 7), (10, 0.95, 10), (10, 0.5, 5), (3, 0.5, 2), (5, 0, 1)],
)
def test_quantile_is_the_nearest_rank(count, q, rank):
    assert quantile(range(1, count + 1), q) == rank


def test_empty_window_reads_as_zero():
    window = Window(5)
    assert (len(window), quantile(window.latencies(), 0.95), window.error_rate) == (0, 0, 0)


@given(st.integers(1, 20), st.lists(st.tuples(st.floats(0, 1e6), st.booleans()), min_size=1))
def test_window_describes_only_the_latest_calls(size, calls):
    window = Window(size)
    for latency, failed in calls:
        window.record(latency, failed)
    latest = calls[-size:]
    latencies = sorted(latency for latency, _ in latest)
    assert window.latencies() == latencies
    assert window.successes() == sorted(latency for latency, failed in latest if not failed)
    assert window.error_rate == sum(failed for _, failed in latest) / len(latest)
    assert quantile(latencies, 0.95) == latencies[math.ceil(len(latest) * Fraction(95, 100)) - 1]


def test_cleared_window_forgets_its_errors():
    window = Window(3)
    for _ in range(3):
        window.record(9.0, True)
    window.clear()
    window.record(1.0, False)
    assert (window.latencies(), window.error_rate) == ([1.0], 0)


def test_window_shows_latencies_as_they_were_given():
    window = Window(3)
    for latency, failed in (0.1, False), (12.3, True), (0, True):
        window.record(latency, failed)
    assert window.figures(0, 0.5, 1) == [0, 0.1, 12.3]
    assert window.error_rate == 2 / 3
