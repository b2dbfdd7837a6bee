"""The default policy behind `BulkheadTransport`, on traffic in the shapes of real services."""

import pytest

from aiobulkhead import Fixed
from tests.support.replay import play
from tests.support.traffic import CASES, read_trace, trace_cases

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_work_is_served_with_little_delay_and_waste(name):
    result = play(BY_NAME[name])
    assert result.met, (result.routes, result.delay, result.waste)


@pytest.mark.slow
def test_a_route_that_slows_costs_the_others_under_2_percent():
    routes = play(BY_NAME["one route slows"]).routes
    assert min(routes["/accounts/{}"], routes["/baskets/{}"]) > 0.98


@pytest.mark.parametrize(("limit", "met"), [(6, False), (12, True), (100, False)])
def test_the_score_passes_only_a_limit_near_the_knee(limit, met):
    assert play(BY_NAME["a small job at a knee"], Fixed(), initial_limit=limit).met is met


def test_a_trace_is_replayed_healthy_and_overloaded(tmp_path):
    rows = [f"2024-01-01 00:{n // 60:02}:{n % 60:02}.1234567,500,396" for n in range(200)]
    (path := tmp_path / "trace.csv").write_text("\n".join(["at,in,out", *reversed(rows), "", ""]))
    assert [(r.at, r.seconds) for r in read_trace(path, speed=2)[:2]] == [(0, 10), (0.5, 10)]
    delays = [play(case, Fixed()).delay for case in trace_cases(path)]
    assert delays[:2] == pytest.approx([1, 1])
    assert min(delays[2:]) > 5


@pytest.mark.parametrize("rows", ["", "noon,1,2", "2024-01-01,1", "2024-01-01,1,2"])
def test_a_file_that_is_no_trace_is_refused_by_name(tmp_path, rows):
    (path := tmp_path / "odd.csv").write_text(f"at,in,out\n{rows}")
    with pytest.raises(ValueError, match=r"odd\.csv"):
        read_trace(path)
