"""Each part of Auto by itself, with no bulkhead and no clock."""

import math
from dataclasses import replace

import pytest

from aiobulkhead import Outcome
from aiobulkhead._policies.auto import backlog
from aiobulkhead._policies.auto.alarm import pile_up
from aiobulkhead._policies.auto.ceiling import Ceiling
from aiobulkhead._policies.auto.climb import Climb, Retest
from aiobulkhead._policies.auto.demand import Demand
from aiobulkhead._policies.auto.dip import Dip, depth
from aiobulkhead._policies.auto.estimates import Cohort, Effect, Estimate, Level, Throughput, Usual
from aiobulkhead._policies.auto.knowledge import Knowledge
from aiobulkhead._policies.auto.lane import Lane
from aiobulkhead._policies.auto.peers import dip_began, period
from aiobulkhead._policies.auto.search import Search, Verdict
from aiobulkhead._policies.auto.steady import Move, Steady
from aiobulkhead._policies.auto.timing import Sample, Timeline
from aiobulkhead._policies.auto.watch import Headroom, Open

NOW = 1000.0
DEMAND = Demand(NOW, NOW, 20, 1, 1000, in_flight=20, peak=20, blocked=True, waiting=False)
BACKLOG = replace(DEMAND, waiting=True)


def cohort(latency, calls=16):
    """One call a second."""
    return Cohort([latency] * calls, latency, 0, calls)


def varied(times=1.0, plus=0.0):
    latencies = [times * work + plus for work in (0.5, 0.8, 1.2, 1.5) * 8]
    return Cohort(latencies, times + plus)


def knowing(latency=1.0):
    return Knowledge(0.25, Timeline(), cohort(latency), Usual(cohort(latency)))


def holding(slots, demand=DEMAND):
    known = knowing()
    steady = Steady.begin(slots, "", known, demand)
    steady.note_demand(known, demand)
    return known, steady


def dip_to(low, steady):
    return Dip(low, "", steady, round(steady.slots), low, timed_until=NOW + 2)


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


@pytest.mark.parametrize(("later", "shifted"), [(varied(plus=2), True), (varied(times=3), False)])
def test_a_queue_or_a_longer_route_narrows_the_spread_and_a_slower_server_does_not(later, shifted):
    assert later.is_shifted_from(varied()) is shifted


@pytest.mark.parametrize(("rate", "surge"), [(1, False), (1.3, False), (2.5, True)])
def test_a_mild_surge_shows_over_many_cohorts(rate, surge):
    usual, now = Usual(Cohort([1] * 200, 1, 0, 200)), 200
    for _ in range(6):
        began, now = now, now + 16 / rate
        usual.add(Cohort([1] * 16, 1, began, now))
    assert bool(usual.busy_spell and usual.busy_spell.is_surge(now)) is surge


@pytest.mark.parametrize(("latency", "gain"), [(1, 2), (1.25, 1.6), (2, 1), (4, 0.5)])
def test_twice_the_slots_add_the_throughput_that_latency_does_not_take(latency, gain):
    effect = Effect.between(Level(20, cohort(latency)), Level(10, cohort(1)))
    assert math.exp(effect.throughput) == pytest.approx(gain)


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


@pytest.mark.parametrize(
    ("overtaken_by", "backlog_time", "parked"), [(5, 0, 0), (15, 0, 1), (1, 1, 0), (5, 1, 1)]
)
def test_a_call_that_later_ones_have_overtaken_is_parked(overtaken_by, backlog_time, parked):
    timeline = Timeline()
    timeline.backlog_time = backlog_time
    timeline.read([Sample(overtaken_by, 1, 1)], [Sample.in_flight(0, None, None, 20)])
    assert timeline.parked == parked


@pytest.mark.parametrize(
    ("latency", "rate", "young", "proven", "sign"),
    [
        (1, 10, False, math.inf, None),  # more traffic, and room for it
        (1, 10, False, 1, None),
        (5, 1, False, math.inf, None),  # a longer route
        (5, 1, False, 1, "queue before"),
        (3, 10, False, math.inf, "the usual traffic"),
        (math.inf, 1, False, math.inf, "far longer than normal"),
        (10, 1, True, math.inf, "since the first calls"),
        (3, 1, True, math.inf, None),  # too few in flight to be a pile-up
    ],
)
def test_a_pile_up_takes_a_second_sign_beside_latency(latency, rate, young, proven, sign):
    known, starts = knowing(), [NOW - n / rate for n in range(1, 20 * rate)]
    known.proven_slots = proven
    ended = [Sample(at, latency, latency) for at in starts if at + latency <= NOW]
    running = [Sample.in_flight(at, None, None, NOW) for at in starts if at + latency > NOW]
    known.timeline.read(ended, running)
    found = pile_up(known, NOW, len(running), young)
    assert found is None if sign is None else sign in found


@pytest.mark.parametrize(
    ("times", "slots", "searches"), [(1.1, 40, False), (1.4, 20, False), (2.5, 20, True)]
)
def test_an_open_limit_grows_for_a_backlog_only_while_latency_holds(times, slots, searches):
    known, state = replace(knowing(), baseline=varied()), Open(Headroom(20, backlog_at=NOW))
    latencies = varied(times=times).latencies[:16]
    known.timeline.read([Sample(NOW + n / 100, each, each) for n, each in enumerate(latencies)], [])
    state.step(known, replace(BACKLOG, now=NOW + 5, peak=20))
    assert (state.headroom.slots, bool(state.suspicion)) == (slots, searches)


def test_calls_that_began_before_the_limit_opened_are_no_surge():
    known = knowing()
    known.usual.resume(NOW + 20)
    known.usual.add(Cohort([1] * 4, 1, NOW - 20, NOW - 16))
    known.timeline.read([Sample(NOW - n, 3, 3) for n in range(3, 15)], [])
    known.timeline.cursor = NOW
    assert pile_up(known, NOW, 0, young=False) is None


@pytest.mark.parametrize(
    ("before", "latencies", "verdict", "slots"),
    [
        (4, [1], Verdict.NORMAL, 16),
        (8, [4, 2, 1], Verdict.NORMAL, 4),  # latency halves with the limit
        (3, [3, 3], None, 16),  # a fleet's queue may be slow to drain
        (3, [3, 3, 3], Verdict.SLOWER, 16),
        (4, [3.9, 3.9, 3.9], Verdict.SLOWER, 16),
        (4, [3.9, 3.9, 1], Verdict.NORMAL, 16),
        (0.6, [0.6], Verdict.FASTER, 16),
        (3, [6], None, 16),  # still rising, so it measures again
    ],
)
def test_a_search_goes_down_until_calls_stop_queueing(before, latencies, verdict, slots):
    known, search = knowing(), Search(16, "", NOW, 32)
    search.levels.append(Level(32, cohort(before)))
    for step, latency in enumerate(latencies):
        feed(known, latency)
        found = search.measure(known, replace(DEMAND, now=NOW + 10 * (step + 1)))
    assert (found, search.slots) == (verdict, slots)


def test_calls_that_time_out_never_become_the_baseline():
    known, search = knowing(), Search(1, "", NOW, 32)
    for _ in range(3):
        feed(known, 30, outcome=Outcome.OVERLOAD)
        assert search.measure(known, replace(DEMAND, now=known.timeline.cursor + 5)) is None
    assert len(search.levels) == 4


@pytest.mark.parametrize(
    ("search", "before", "during", "demand", "reason", "is_baseline"),
    [
        ({}, varied(plus=2), varied(plus=2), DEMAND, "load is not its cause", True),
        ({}, varied(plus=9), varied(plus=9), DEMAND, "load is not its cause", True),
        ({}, varied(times=10), varied(times=10), DEMAND, "load is not its cause", True),
        ({}, varied(times=10), varied(times=10), BACKLOG, "unloaded", True),
        ({}, varied(times=9), varied(times=3), DEMAND, "unloaded", True),
        ({"trusts_baseline": False}, varied(times=3), varied(times=3), BACKLOG, "unloaded", False),
        ({"trusts_baseline": False}, varied(times=3), varied(times=3), DEMAND, "its cause", True),
    ],
)
def test_slower_calls_are_the_new_baseline_unless_others_may_keep_up_a_queue(
    search, before, during, demand, reason, is_baseline
):
    known = replace(knowing(), baseline=varied())
    search = replace(Search(3, "", NOW, 20, levels=[Level(20, before), Level(3, during)]), **search)
    assert reason in search.conclude(Verdict.SLOWER, known, demand).reason
    assert (known.baseline is during) is is_baseline


def test_the_knee_is_where_the_most_got_done():
    levels = [Level(100, cohort(10)), Level(24, cohort(2)), Level(6, cohort(1))]
    assert Search(6, "", NOW, 100, levels=levels).knee(cohort(1)) == pytest.approx(12)


@pytest.mark.parametrize(
    ("latency", "steps", "move", "least", "most"),
    [
        (1.16, 5, None, 19.5, 20.5),
        (1.8, 9, None, 13, 13.5),  # no further before a dip
        (1.0, 1, None, 20.5, 22),
        (1.0, 4, Move.CLIMB, 22, 27),
    ],
)
def test_the_steady_limit_follows_the_delay(latency, steps, move, least, most):
    known, steady = holding(20)
    for _ in range(steps):
        feed(known, latency, calls=round(steady.slots))
        demand = replace(DEMAND, now=NOW + 100, limit=round(steady.slots))
        steady.note_demand(known, demand)
        found = steady.step(known, demand)
    assert found is move
    assert least <= steady.slots <= most


def test_a_backlog_keeps_its_limit_while_latency_drifts():
    known, steady = holding(20, BACKLOG)
    for latency in 1.2, 1.3, 1.4, 1.5:
        feed(known, latency, calls=20)
        steady.note_demand(known, BACKLOG)
        assert steady.step(known, BACKLOG) is None
    assert steady.slots == 20


@pytest.mark.parametrize(
    ("latency", "demand", "state", "slots"),
    [
        (1.0, DEMAND, Climb, 42),
        (1.1, DEMAND, Steady, 29),
        (1.45, DEMAND, Steady, 22.7),
        (3, DEMAND, Steady, 20),
    ],
)
def test_a_climb_goes_on_until_calls_queue(latency, demand, state, slots):
    known, steady = holding(20, demand)
    climb = Climb.begin(steady, known, demand)
    feed(known, latency, calls=32)
    after = climb.step(known, replace(demand, limit=29))
    assert (type(after), after.slots) == (state, pytest.approx(slots, abs=0.2))


@pytest.mark.parametrize(
    ("latencies", "state", "slots"),
    [
        ([1.1], Steady, 20),  # chance
        ([4, 4, 4], Steady, 80),  # a longer route
        ([4, 8], Search, 10),  # lost workers
        ([4, 4, 8], Steady, 40),
    ],
)
def test_a_retest_keeps_the_steps_that_cost_no_latency(latencies, state, slots):
    known, steady = holding(20, BACKLOG)
    retest = Retest.begin(steady, cohort(1))
    for latency in latencies:
        feed(known, latency, calls=80)
        now = known.timeline.calls[-1].began
        after = retest.step(known, replace(BACKLOG, now=now, limit=80))
    assert (type(after), after.slots) == (state, pytest.approx(slots))


@pytest.mark.parametrize(
    ("latencies", "jump"), [([1.15] * 20, False), ([1.5] * 2, True), ([3], True)]
)
def test_a_jump_is_a_large_rise_or_a_lasting_one(latencies, jump):
    detector = backlog.JumpDetector(cohort(1))
    assert any([detector.sees_jump(cohort(latency)) for latency in latencies]) is jump


@pytest.mark.parametrize(
    ("share", "error", "least", "most"),
    [
        (0, 0, 1.27, 1.27),  # no call queued
        (0.5, 0, 1.1, 1.2),  # a batching server
        (0.5, 0.4, 1.01, 1.05),
        (0.76, 0, 0.99, 1.01),
        (1, 0, 0.85, 0.9),  # the last slots only queued
        (2, 0, 0.75, 0.75),  # and slowed the others down
    ],
)
def test_a_backlog_moves_by_what_its_last_slots_added(share, error, least, most):
    miss = backlog.miss(Effect(0.4, Estimate(0.4 * share, error)), aim=0.4)
    assert least <= backlog.correction(miss) <= most


@pytest.mark.parametrize(
    ("slots", "demand", "baseline", "latency", "part"),
    [
        (30, BACKLOG, cohort(1), 1.1, 0.82),
        (30, BACKLOG, varied(), 1.1, 0.7),
        (30, BACKLOG, cohort(1), 4, 0.5),
        (30, DEMAND, cohort(1), 1.1, 0.62),
    ],
)
def test_a_dip_is_deeper_when_calls_vary_or_queue_or_fail_fast(
    slots, demand, baseline, latency, part
):
    known, steady = holding(slots, demand)
    known.baseline, steady.recent = baseline, cohort(latency)
    assert depth(steady, known) == pytest.approx(part, abs=0.03)


@pytest.mark.parametrize(
    ("slots", "before", "during", "queued"),
    [(20, 4, 2, True), (20, 2, 1, False), (20, 4, 4, False), (4, 4, 2, False)],
)
def test_calls_still_queue_if_a_dip_is_slow_and_yet_quicker_in_proportion(
    slots, before, during, queued
):
    known, steady = holding(slots, BACKLOG)
    steady.recent = cohort(before)
    assert dip_to(slots // 2, steady).still_queued(cohort(during), known.baseline) is queued


@pytest.mark.parametrize(("before", "move"), [(1.0, Move.CLIMB), (1.25, None)])
def test_a_backlog_climbs_straight_after_a_dip_that_showed_no_queue(before, move):
    known, steady = holding(20, BACKLOG)
    steady.recent = cohort(before)
    dip_to(15, steady).conclude(cohort(1), known, BACKLOG)
    feed(known, 1, calls=32)
    demand = replace(BACKLOG, now=NOW + 5, limit=round(steady.slots))
    steady.note_demand(known, demand)
    assert steady.step(known, demand) is move


@pytest.mark.parametrize(("during", "moves"), [(1, True), (3, False)])
def test_a_dip_in_which_latency_rose_says_nothing_of_the_limit(during, moves):
    known, steady = holding(20, BACKLOG)
    steady.recent = varied()
    dip_to(15, steady).conclude(varied(times=during), known, BACKLOG)
    assert (steady.slots > 20) is moves


def test_a_dip_ends_on_time_and_is_judged_when_its_calls_have_ended():
    known, steady = holding(20)
    dip = dip_to(12, steady)
    for now, slots in (NOW + 2.2, 12), (NOW + 2.9, 20):
        calls = [Sample.in_flight(NOW + 0.1 + n, None, None, now) for n in range(3)]
        known.timeline.read([], calls)
        assert (dip.step(known, replace(DEMAND, now=now)), dip.slots) == (None, slots)
    feed(known, 1)
    assert dip.step(known, replace(DEMAND, now=NOW + 4)) is steady


@pytest.mark.parametrize(
    ("before", "during", "dips", "restored"),
    [
        (varied(times=2), varied(times=2), 1, True),  # larger requests
        (varied(plus=1), varied(plus=1), 1, False),  # others' queue, or a longer route
        (varied(plus=1), varied(plus=1), 2, True),
        (None, varied(times=9), 1, False),  # nothing to compare with
        (None, varied(times=9), 2, True),
        (varied(times=4), varied(times=2), 3, False),  # its own queue
    ],
)
def test_cuts_that_did_not_lower_latency_are_undone(before, during, dips, restored):
    known, steady = holding(14)
    known.baseline, known.good_slots = varied(), 20
    for _ in range(dips):
        steady.recent = before
        dip_to(7, steady).conclude(during, known, DEMAND)
    is_baseline = known.baseline.latency == pytest.approx(during.latency)
    assert (steady.slots == 20) is is_baseline is restored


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
        ceiling.failed(call, "", demand, 20) if mark == "x" else ceiling.succeeded(call)
        ceiling.tick(demand)
    assert least <= ceiling.limit <= most


def lane_after(marks, limit=20):
    """A lane that has had successes (.) and overloads (x), one a second and each at its limit."""
    lane = Lane(0.25, 0.02, limit)
    for step, mark in enumerate(marks):
        demand = replace(DEMAND, now=NOW + step, limit=lane.limit, in_flight=lane.limit)
        outcome = Outcome.SUCCESS if mark == "." else Outcome.OVERLOAD
        lane.add(Sample(NOW + step, 0.01, 0.01, None, outcome, lane.limit), demand)
    return lane


@pytest.mark.parametrize(("then", "recovers"), [("..x.x", True), ("..xxx", False)])
def test_stray_errors_do_not_stop_the_recovery_from_an_outage(then, recovers):
    assert (lane_after("x" * 50 + then + "." * 8).limit >= 17) is recovers


@pytest.mark.parametrize(("before", "recovers"), [("." * 32 + "x", True), ("." * 33, False)])
def test_only_errors_that_were_usual_before_are_excused_at_the_lowest_limit(before, recovers):
    burst, strays = "xxx." * 40, ("." * 32 + "x") * 18
    assert (lane_after(before * 45 + burst + strays).limit >= 17) is recovers


@pytest.mark.parametrize(
    ("marks", "change", "reason"),
    [("x" * 9 + ".", -1, "overload"), ("x" * 9 + ".x", 1, "giving slots back")],
)
def test_the_reason_for_a_ceilings_move_fits_its_direction(marks, change, reason):
    lane = lane_after(marks)
    lane.decide(20)
    assert reason in lane.decide(lane.limit - change).reason


def test_the_calls_that_a_crash_broke_off_do_not_hold_the_limit_down_afterwards():
    lane = Lane(0.25, 0.02, 20)
    for step, mark in enumerate("b" * 20 + "u" * 50 + "." * 8):
        demand = replace(DEMAND, now=NOW + step, limit=lane.limit, in_flight=lane.limit)
        outcome = Outcome.SUCCESS if mark == "." else Outcome.FAILURE
        lane.add(Sample(NOW + step, 1, 1, None, outcome, lane.limit, mark == "u"), demand)
    assert lane.limit >= 17
