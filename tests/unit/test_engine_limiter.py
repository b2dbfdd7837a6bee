"""The limiter by itself, with no event loop and a clock that the test moves."""

from collections import Counter
from math import inf
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiobulkhead import Priority, Quota, Reason
from aiobulkhead._engine.constraint import Constraint
from aiobulkhead._engine.ticket import ENDED, HANDED, RUNNING, WAITING, Ticket
from aiobulkhead._engine.total import Total
from tests.support.core_helpers import Spy
from tests.support.engine import Bench


class Key(Constraint):
    """A quota of a call's own, which is spent until a time."""

    reason = Reason.QUOTA

    def __init__(self, until=0.0, watches=True):
        self.until, self.asked, self._watches = until, 0, watches

    def delay(self, ticket, slots, now):
        self.asked += 1
        return max(0.0, self.until - now)

    def watch(self, wake):
        self.wake = wake
        return self._watches


def result(ticket):
    return ticket.refusal.reason if ticket.refusal else ticket.state


@pytest.mark.parametrize(
    ("options", "max_waits", "results"),
    [
        ({"limit": 2}, [0, 0, 0], [RUNNING, RUNNING, Reason.FULL]),
        ({"limit": 1}, [0, 5, None], [RUNNING, WAITING, WAITING]),
        ({"limit": 1, "max_waiting": 1}, [0, 5, 5], [RUNNING, WAITING, Reason.QUEUE_FULL]),
        (
            {"quotas": [Quota(1, per=10)]},
            [0, 9, 11, 11],
            [RUNNING, Reason.QUOTA, WAITING, Reason.QUOTA],
        ),
    ],
)
def test_what_becomes_of_each_arrival(options, max_waits, results):
    bench = Bench()
    limiter = bench.limiter(**options)
    assert [result(bench.arrive(limiter, max_wait)) for max_wait in max_waits] == results


def test_slot_is_handed_over_before_its_waiter_wakes_and_passed_on_if_that_leaves():
    bench = Bench()
    limiter = bench.limiter(1)
    first, second, third = (bench.arrive(limiter) for _ in range(3))
    bench.end(first)
    assert (second.state, bench.woken) == (HANDED, [second])
    assert result(bench.arrive(limiter, 0)) is Reason.FULL
    bench.cancel(second)
    bench.wake()
    assert [each.state for each in (first, second, third)] == [ENDED, ENDED, RUNNING]


@pytest.mark.parametrize(
    ("steps", "latency"),
    [
        ([], 10),
        ([(1, "stop_clock"), (2, "stop_clock")], 1),
        ([(1, "stop_clock"), (1, "start_stream")], 1),
        ([(1, "stop_clock"), (1, "start_stream"), (1, "await_first_chunk")], 1),
        ([(1, "stop_clock"), (1, "start_stream"), (4, "first_chunk"), (5, "first_chunk")], 4),
        ([(3, "waited_on_caller"), (5, "stop_clock")], 2),
    ],
)
def test_latency_of_a_call_that_ends_after_ten_seconds(steps, latency):
    ticket = Ticket(None)
    for seconds, step in steps:
        getattr(ticket, step)(*([] if step in ("start_stream", "await_first_chunk") else [seconds]))
    assert ticket.final_latency(10) == latency


# Constraints of a call's own


@pytest.mark.parametrize("watches", [True, False])
def test_spent_key_holds_up_no_other_and_goes_at_its_time(watches):
    bench = Bench()
    limiter = bench.limiter()
    held = [bench.arrive(limiter, constraint=key) for key in [Key(7, watches)] * 2]
    assert bench.arrive(limiter, constraint=Key()).state is RUNNING
    bench.run(until=60)
    assert [ticket.began for ticket in held] == [7, 7]


def test_parked_lines_are_not_asked_again_and_are_no_demand_for_slots():
    bench = Bench()
    limiter, keys = bench.limiter(1), [Key(inf) for _ in range(1000)]
    held = [bench.arrive(limiter, constraint=key) for key in keys]
    asked = sum(key.asked for key in keys)
    for _ in range(10):
        first, second = bench.arrive(limiter), bench.arrive(limiter)
        assert limiter.admission.demand(bench.now) == 1
        bench.end(first)
        bench.wake()
        bench.end(second)
    assert sum(key.asked for key in keys) == asked
    keys[500].until = 0
    limiter.update(keys[500].wake)
    assert [ticket for ticket in held if ticket.state is HANDED] == [held[500]]


def test_waiter_that_is_held_alone_moves_out_of_its_line():
    class Route(Key):
        def delay(self, ticket, slots, now):
            return 5.0 if ticket is blocked.get("ticket") else 0.0

        def narrower(self):
            return Key(5)

    bench, blocked, route = Bench(), {}, Route()
    limiter = bench.limiter(1)
    running = bench.arrive(limiter)
    blocked["ticket"], behind = (bench.arrive(limiter, constraint=route) for _ in range(2))
    bench.end(running)
    assert (blocked["ticket"].state, behind.state) == (WAITING, HANDED)


def test_parked_waiters_go_when_enforcement_is_switched_off():
    bench = Bench()
    limiter = bench.limiter()
    held = bench.arrive(limiter, constraint=Key(inf))
    limiter.operate(limiter.admission.set_enforce, False, bench.now)
    assert held.state is HANDED


# The total


def test_call_pays_its_quota_only_once_it_has_its_share_of_the_total():
    bench, total = Bench(), Total(40)
    others = [bench.arrive(bench.limiter(), total=total) for _ in range(40)]
    limiter = bench.limiter(100, quotas=[Quota(10, per=1, burst=1)])
    held = [bench.arrive(limiter, total=total) for _ in range(30)]
    bench.run(until=60)
    assert (limiter.in_flight, limiter.admission.demand(bench.now)) == (0, 0)
    for ticket in others:
        bench.end(ticket)
    bench.run(until=120)
    assert [ticket.began for ticket in held] == pytest.approx([60 + n / 10 for n in range(30)])


@pytest.mark.parametrize(
    ("running", "waiting", "served"),
    [("aab", "ab", "b"), ("abb", "ab", "a"), ("abc", "ba", "b"), ("aab", "bA", "A")],
)
def test_freed_share_goes_to_the_highest_priority_and_then_to_the_fewest(running, waiting, served):
    bench, total = Bench(), Total(5)  # of which one is kept for hosts with nothing in flight
    hosts = {name: bench.limiter() for name in "abcz"}
    *_, last = (bench.arrive(hosts[name], total=total) for name in running + "z")
    tickets = {
        name: bench.arrive(hosts[name.lower()], None, Priority(1 + name.isupper()), total=total)
        for name in waiting
    }
    bench.end(last)
    assert [name for name, ticket in tickets.items() if ticket.state is HANDED] == [served]


STEPS = st.tuples(
    st.sampled_from(["arrive", "arrive", "leave", "cancel", "run"]), st.integers(0, 99)
)


@given(size=st.integers(1, 12), steps=st.lists(STEPS, min_size=30, max_size=100))
def test_total_is_never_passed_and_nobody_waits_for_a_slot_that_they_may_take(size, steps):
    bench, total, tickets = Bench(), Total(size), []
    hosts, reserve = [bench.limiter(100) for _ in range(4)], {1: 0, 11: 2, 12: 2}.get(size, 1)

    def those(*states):
        return [ticket for ticket in tickets if ticket.state in states]

    for step, n in steps:
        if step == "arrive":
            tickets.append(bench.arrive(hosts[n % 4], 2.5, total=total))
        elif step == "leave" and (running := those(RUNNING)):
            bench.end(running[n % len(running)])
        elif step == "cancel" and (waiting := those(WAITING, HANDED)):
            bench.cancel(waiting[n % len(waiting)])
        elif step == "run":
            bench.run(until=bench.now + 1)
        held = Counter(bench.limiters[ticket] for ticket in those(RUNNING, HANDED))
        free = size - held.total()
        assert free >= 0
        assert sum(count - 1 for count in held.values()) <= max(0, size - reserve - 1)
        for ticket in those(WAITING):
            assert free <= (reserve if bench.limiters[ticket] in held else 0)
    while those(RUNNING, HANDED, WAITING):
        for ticket in those(RUNNING):
            bench.end(ticket)
        bench.run(until=bench.now + 1)
    assert not (total.running or any(host.in_flight or host.waiting for host in hosts))


# Loans


@pytest.mark.parametrize("first_to_end", ["lender", "borrower"])
def test_lent_slot_stays_taken_until_both_calls_have_ended(first_to_end):
    bench, total = Bench(), Total(1)
    limiter = bench.limiter(1)
    lender, waiter = bench.arrive(limiter, total=total), bench.arrive(limiter, total=total)
    borrower = bench.arrive(limiter, 0, total=total, lender=lender)
    assert (borrower.state, limiter.in_flight) == (RUNNING, 1)
    calls = {"lender": lender, "borrower": borrower}
    bench.end(calls.pop(first_to_end))
    assert waiter.state is WAITING
    bench.end(*calls.values())
    assert (waiter.state, len(limiter.governor.window)) == (HANDED, 1)


@pytest.mark.parametrize("lends", ["lender", "borrower"])
def test_slot_is_lent_once_at_a_time_and_never_onwards(lends):
    bench = Bench()
    limiter = bench.limiter(1)
    calls = SimpleNamespace(lender=bench.arrive(limiter))
    calls.borrower = bench.arrive(limiter, 0, lender=calls.lender)
    assert result(bench.arrive(limiter, 0, lender=getattr(calls, lends))) is Reason.FULL


def test_borrower_is_woken_by_the_change_that_lets_it_go_and_pays_its_quota():
    bench = Bench()
    limiter = bench.limiter(1, quotas=[Quota(1, per=10)])
    lender = bench.arrive(limiter)
    limiter.operate(limiter.governor.pin, 0)
    borrower = bench.arrive(limiter, lender=lender)
    bench.run(until=30)
    assert (borrower.state, limiter.waiting) == (WAITING, 1)
    limiter.operate(limiter.governor.pin, None)
    bench.wake()
    bench.end(borrower)
    again = bench.arrive(limiter, lender=lender)
    bench.run(until=60)
    assert (borrower.began, again.began) == (30, pytest.approx(40))


@pytest.mark.parametrize("leaves", ["is cancelled", "times out", "is abandoned"])
def test_borrower_that_never_runs_frees_the_slot_of_a_lender_that_has_ended(leaves):
    bench = Bench()
    limiter = bench.limiter(1)
    lender = bench.arrive(limiter)
    borrower = bench.arrive(limiter, 5, constraint=Key(inf), lender=lender)
    bench.end(lender)
    assert limiter.in_flight == 1
    if leaves == "is cancelled":
        bench.cancel(borrower)
    elif leaves == "times out":
        bench.run(until=6)
    else:
        limiter.abandon(lambda ticket: True)
    assert (limiter.in_flight, limiter.waiting) == (0, 0)


def test_policy_sees_no_call_begin_after_a_tick_that_had_to_wait_for_the_lock():
    bench, policy = Bench(), Spy(interval=0)
    limiter = bench.limiter(policy=policy)
    bench.now = 5.0
    bench.arrive(limiter)
    limiter.tick_at_next_call()
    limiter.tick(4.0)  # as read by a thread that the call overtook
    load = policy.loads[-1]
    assert (load.now, load.running()) == (5.0, [(5.0, None)])


def test_latency_is_not_negative_when_waits_on_the_caller_overlap():
    bench, policy = Bench(), Spy()
    ticket = bench.arrive(bench.limiter(policy=policy))
    for _ in range(2):
        ticket.waited_on_caller(0.8)
    bench.now = 1.0
    bench.end(ticket)
    assert policy.samples == [(0.0, 1.0, "success")]
