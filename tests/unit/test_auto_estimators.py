"""The parts of Auto that measure and decide, each by itself."""

import math
import random

import pytest
from pytest import approx

from aiobulkhead import Load
from aiobulkhead._policies.auto import schedule
from aiobulkhead._policies.auto.background import Background, Count, Trial
from aiobulkhead._policies.auto.baseline import Baseline
from aiobulkhead._policies.auto.gauges import Gauges, Round
from aiobulkhead._policies.auto.lookout import YOUTH, Lookout, Newcomer
from aiobulkhead._policies.auto.pushback import Pushback
from aiobulkhead._policies.auto.steering import Steering
from aiobulkhead._policies.auto.tally import Cohort, Tally


def tally_of(times, latency=None):
    tally = Tally()
    for held in times:
        tally.add(held if latency is None else latency, held)
    return tally


def even(seconds, calls=50):
    return tally_of([seconds] * calls)


def noisy(seed, calls=200, sigma=0.5, wait=0.0):
    """Calls of 1 s on average, after a wait."""
    rng = random.Random(seed)
    return tally_of(wait + rng.lognormvariate(-(sigma**2) / 2, sigma) for _ in range(calls))


def load_at(now, wall=0.0, in_flight=0, running=(), limit=20):
    return Load(now, wall, limit, 1, 1000, in_flight, in_flight, 0, 0, False, lambda: list(running))


def full_at(now, limit):
    return load_at(now, in_flight=limit, limit=limit)


def gauges_at(target, baseline=1.0):
    gauges = Gauges(tolerance=0.25)
    gauges.baseline, gauges.recent, gauges.target = Baseline(even(baseline)), even(baseline), target
    return gauges


def full_round(seconds, peak):
    return Round(even(seconds), peak, round(peak), blocked=True)


class TestTally:
    def test_twice_as_slow(self):
        assert even(2).over(even(1)) == approx(math.log(2), abs=1e-4)

    def test_one_outlier_barely_moves_it(self):
        assert tally_of([1] * 99 + [100]).over(even(1)) < 0.05

    def test_longer_streams_are_no_queue(self):
        assert tally_of([30] * 9, latency=0.3).over(tally_of([10] * 9, latency=0.3)) == approx(0)

    def test_a_wait_that_is_nothing_beside_the_stream_is_no_queue(self):
        assert tally_of([10.1] * 9, latency=0.2).over(tally_of([10] * 9, latency=0.1)) < 0.01

    def test_memory_bounds_the_weight_of_the_past(self):
        both = even(1, calls=1000).merged(even(3, calls=10), memory=10)
        assert (both.calls, both.hold) == approx((20, 2), abs=1e-3)


class TestCohort:
    def test_closes_on_calls_begun_whether_or_not_they_have_ended(self):
        cohort = Cohort(since=10)
        assert not cohort.close_at(2, load_at(11, running=[(9, None), (10.5, None)]))
        assert cohort.close_at(2, load_at(12, running=[(10.5, None), (11.5, None)]))

    def test_waits_for_a_slow_call_but_not_for_ever(self):
        cohort = Cohort(since=0, until=1)
        cohort.ended = even(1, calls=19)
        assert cohort.result(load_at(1.5, running=[(0.5, None)])) is None
        assert cohort.result(load_at(5, running=[(0.5, None)])).calls == 20


class TestBaseline:
    @pytest.mark.parametrize("sigma", [0.05, 0.5, 1.0])
    @pytest.mark.parametrize("wait", [0.0, 0.25, 1.0])
    def test_excess_is_the_rise_in_mean_latency_at_any_spread(self, sigma, wait):
        baseline = Baseline(noisy(1, 5000, sigma))
        assert math.exp(baseline.excess(noisy(2, 5000, sigma, wait))) == approx(1 + wait, rel=0.12)

    def test_traffic_lowers_it_and_never_raises_it(self):
        baseline = Baseline(even(1))
        for _ in range(100):
            baseline.observe(even(1.3))
        assert baseline.tally.hold == approx(1, abs=1e-3)
        baseline.observe(even(0.5))
        assert baseline.tally.hold == approx(0.5, abs=1e-3)

    @pytest.mark.parametrize(
        ("second", "shared", "expected"), [(2, True, 2), (2, False, 1), (3, True, 1)]
    )
    def test_a_rise_needs_a_second_and_shared_dip_that_agrees(self, second, shared, expected):
        baseline = Baseline(even(1))
        assert not baseline.measure(even(2), may_rise=True)
        assert baseline.tally.hold == approx(1, abs=1e-3)
        baseline.measure(even(second), may_rise=shared)
        assert baseline.tally.hold == approx(expected, abs=1e-3)

    def test_noise_bears_it_out(self):
        baseline = Baseline(noisy(0))
        assert all(baseline.measure(noisy(seed, 30), may_rise=True) for seed in range(1, 20))


class TestSchedule:
    def dips(self, hold, pace, monotonic_offset=0.0):
        walls = [step / 100 for step in range(100_000, 120_000)]
        loads = (load_at(wall + monotonic_offset, wall) for wall in walls)
        return {
            round(load.wall, 1)
            for load in loads
            if schedule.due(load.wall - 0.01 - 1e-9, load, hold, pace)
        }

    def test_processes_dip_together_whatever_their_monotonic_clocks(self):
        dips = self.dips(0.1, schedule.USUAL)
        assert len(dips) > 10
        assert dips == self.dips(0.11, schedule.USUAL, monotonic_offset=1234.567)

    def test_one_that_dips_less_often_still_dips_with_the_others(self):
        assert set() < self.dips(0.3, schedule.RELAXED) < self.dips(0.1, schedule.HURRIED)

    def test_only_calls_clear_of_the_skew_are_timed(self):
        cohort = schedule.due(1023.99, load_at(50, 1024), 0.1, schedule.USUAL)
        assert 50.1 < cohort.since < cohort.until <= 50 + schedule.dip_length(0.1) - 0.1

    def test_a_dip_that_is_half_over_is_not_joined(self):
        assert schedule.due(1023, load_at(50, 1024.3), 0.1, schedule.USUAL) is None


class TestGauges:
    def test_a_round_needs_both_calls_and_time(self):
        gauges = gauges_at(20)
        gauges.restart(0)
        gauges.tally = even(1, calls=5)
        assert gauges.take_round(load_at(9)) is None
        gauges.tally = even(1, calls=50)
        assert gauges.take_round(load_at(0.5)) is None
        assert gauges.take_round(load_at(1.1)).tally.calls == 50
        assert gauges.tally.calls == 0

    @pytest.mark.parametrize(("busy_ticks", "standing"), [(1, False), (9, True)])
    def test_bursts_are_not_standing_load(self, busy_ticks, standing):
        gauges = gauges_at(20)
        gauges.restart(0)
        for tick in range(11):
            gauges.note(load_at(tick, in_flight=20 if 0 < tick <= busy_ticks else 0))
        gauges.tally = even(1)
        gauges.take_round(load_at(10))
        assert gauges.standing is standing

    def test_a_small_limit_is_allowed_more_latency(self):
        gauges = gauges_at(20)
        assert gauges.allowance(3) > gauges.allowance(30) > gauges.allowance(300) > 0


class TestSteering:
    def steer(self, gauges, latency, rounds):
        steering = Steering(gauges.target)
        for _ in range(rounds):
            last = full_round(latency(gauges.target), gauges.target)
            gauges.target = steering.steer(gauges, last)
        return steering

    @pytest.mark.parametrize("start", [5, 40, 55])
    def test_settles_just_above_the_knee(self, start):
        gauges = gauges_at(start)
        self.steer(gauges, lambda limit: max(1, limit / 40), rounds=40)
        assert gauges.target == approx(40 * math.exp(gauges.allowance(gauges.target)), rel=0.01)

    def test_does_not_give_way_to_a_queue_that_is_not_its_own(self):
        gauges = gauges_at(40)
        assert self.steer(gauges, lambda limit: 1.4, rounds=40).lost
        assert gauges.target == approx(28)

    def test_cuts_less_on_the_word_of_a_few_noisy_calls(self):
        few, many = gauges_at(40), gauges_at(40)
        few.baseline = Baseline(tally_of([0.5, 2] * 5))
        many.baseline = Baseline(tally_of([0.5, 2] * 500))
        last = Round(tally_of([1, 2.5] * 50), 40, 40, blocked=True)
        assert Steering(40).steer(many, last) + 0.5 < Steering(40).steer(few, last) < 40

    def test_an_unused_limit_does_not_grow(self):
        assert Steering(40).steer(gauges_at(40), full_round(1, peak=10)) == 40


class TestLookout:
    def test_a_newcomer_notices_a_rise_only_while_it_is_new(self):
        gauges, new, old = gauges_at(20), Newcomer(even(1)), Newcomer(even(1))
        assert not any(old.sees_rise(gauges, full_round(1, 20), False) for _ in range(YOUTH))
        gauges.recent = even(1.3)
        assert new.sees_rise(gauges, full_round(1.3, 20), False)
        assert not old.sees_rise(gauges, full_round(1.3, 20), False)

    def test_a_clear_dip_convinces_at_once_and_faint_ones_in_time(self):
        assert Lookout().convinced_by(fall=0.3, rise=0.3, error=0.03)
        lookout = Lookout()
        verdicts = [lookout.convinced_by(fall=0.1, rise=0.1, error=0.05) for _ in range(6)]
        assert not verdicts[0] and any(verdicts)

    def test_a_fall_that_lasts_is_no_dip(self):
        lookout = Lookout()
        assert not any(lookout.convinced_by(fall=0.3, rise=0, error=0.03) for _ in range(20))

    def test_chance_does_not_convince(self):
        lookout, rng = Lookout(), random.Random(0)
        for _ in range(500):
            before, during, after = (rng.gauss(0, 0.05) for _ in range(3))
            assert not lookout.convinced_by(before - during, after - during, 0.07)


class TestBackground:
    def changes_after(self, share, calls=20_000, seed=0):
        """The call at which a background of 5% is found to have changed, if it ever is."""
        background, rng = Background(400, 20), random.Random(seed)
        for call in range(calls):
            if rng.random() < share:
                background.overloaded()
            else:
                background.succeeded(1)
            if background.changed:
                return call
        return None

    @pytest.mark.parametrize("seed", range(5))
    def test_a_share_that_holds_still_is_kept(self, seed):
        assert self.changes_after(0.05, seed=seed) is None

    @pytest.mark.parametrize(("share", "within"), [(0, 400), (0.25, 150), (1, 15)])
    def test_a_share_that_moves_is_soon_dropped(self, share, within):
        assert self.changes_after(share) < within

    def test_a_trial_with_no_overload_ends_early_and_blames_load(self):
        trial = Trial(0, before=Count(100, 10), restore=20, level=20)
        trial.succeeded(49)
        assert not trial.over
        trial.succeeded(1)
        assert trial.over
        assert trial.verdict() is None

    def test_overloads_prolong_a_trial_and_then_show_a_background(self):
        trial = Trial(0, before=Count(100, 10), restore=20, level=20)
        trial.overloaded()
        trial.succeeded(55)
        assert not trial.over
        for _ in range(3):
            trial.overloaded()
        assert trial.over
        assert trial.verdict().share == approx(14 / 159)


class TestPushback:
    def play(self, pushback, overloads, calls=20_000, limit=100, start=0):
        """`overloads` says whether a call at that concurrency is one. Returns every ceiling."""
        ceilings, refused = [], 0
        for now in range(start, start + calls):
            level = int(min(limit, pushback.ceiling))
            if overloads(level):
                pushback.overloaded(now, False, full_at(now, level))
                refused += 1
            else:
                pushback.succeeded(1, now, limit)
            ceilings.append(min(limit, pushback.ceiling))
        return ceilings, refused / calls

    def test_settles_on_a_real_limit_with_little_waste(self):
        ceilings, waste = self.play(Pushback(0.02), lambda level: level > 30)
        assert sum(ceilings[-5000:]) / 5000 == approx(30, abs=1.5)
        assert waste < 0.03

    @pytest.mark.parametrize("share", [0.01, 0.05, 0.2])
    def test_learns_to_ignore_a_background(self, share):
        rng = random.Random(0)
        ceilings, _ = self.play(Pushback(0.02), lambda level: rng.random() < share)
        assert sum(ceilings[-5000:]) / 5000 > 97

    @pytest.mark.parametrize("seed", range(5))
    def test_follows_a_background_that_changes_now_and_then(self, seed):
        pushback, rng = Pushback(0.02), random.Random(seed)
        for turn, share in enumerate([0.04, 0.2, 0.04, 0.2, 0, 0.1]):
            stray = lambda level, share=share: rng.random() < share  # noqa: E731
            ceilings, _ = self.play(pushback, stray, calls=8000, start=8000 * turn)
            assert sum(ceilings) / 8000 > 85

    def test_a_real_limit_that_follows_a_background_is_found(self):
        pushback, rng = Pushback(0.02), random.Random(0)
        self.play(pushback, lambda level: rng.random() < 0.1)
        ceilings, waste = self.play(pushback, lambda level: level > 30, start=20_000)
        assert sum(ceilings[-5000:]) / 5000 == approx(30, abs=1.5)
        assert waste < 0.03

    def test_a_few_timeouts_are_left_to_latency(self):
        pushback = Pushback(0.02)
        for now in range(100):
            pushback.overloaded(now, True, full_at(now, 50))
            pushback.succeeded(9, now, 100)
        assert pushback.ceiling == math.inf

    def test_an_outage_takes_every_slot_and_most_come_straight_back(self):
        pushback = Pushback(0.02)
        assert self.play(pushback, lambda level: True, calls=120)[0][-1] == 1
        assert self.play(pushback, lambda level: False, calls=10, start=120)[0][-1] >= 70

    def test_a_refused_burst_rebounds_only_to_the_calls_that_were_kept(self):
        pushback = Pushback(0.02)
        for in_flight in range(99, 49, -1):
            pushback.overloaded(0, False, load_at(1, in_flight=in_flight, limit=100))
        assert pushback.ceiling < 40
        pushback.succeeded(10, began=2, limit=100)
        assert pushback.ceiling == 50

    def test_a_real_limit_outlasts_a_brief_spell_at_a_lower_one_but_not_a_long_spell(self):
        pushback = Pushback(0.02)
        self.play(pushback, lambda level: level > 50, calls=5000)
        found = pushback.ceiling
        pushback.succeeded(700, began=5000, limit=25)
        assert pushback.ceiling == found == approx(50, abs=2)
        pushback.succeeded(2000, began=5001, limit=25)
        assert pushback.ceiling == math.inf

    def test_older_calls_that_succeed_do_not_hide_an_outage(self):
        pushback = Pushback(0.02)
        for now in range(1, 151):
            pushback.overloaded(now, False, full_at(now, int(min(100, pushback.ceiling))))
            pushback.succeeded(1, began=0, limit=100)
        assert pushback.ceiling < 5
        pushback.succeeded(10, began=151, limit=100)
        assert pushback.ceiling == approx(70)

    @pytest.mark.parametrize("seed", range(5))
    def test_a_background_that_follows_a_long_time_at_a_real_limit_is_soon_ignored(self, seed):
        pushback, rng = Pushback(0.02), random.Random(seed)
        self.play(pushback, lambda level: level > 30, calls=50_000)
        ceilings, _ = self.play(pushback, lambda level: rng.random() < 0.15, 2000, start=50_000)
        assert sum(ceilings[-1000:]) / 1000 > 80
