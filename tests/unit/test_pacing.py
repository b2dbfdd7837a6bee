"""The gaps between calls, as tables: what happened, and how long the next call then waits."""

import pytest

from aiobulkhead._policies.pacing import (
    LONGEST_BACKOFF,
    LONGEST_PAUSE,
    LONGEST_TURN,
    OUTAGE,
    STALL,
    Backoff,
    Pacer,
    Turns,
)


def waits_of(backoff, calls):
    """Make instant calls one at a time ("x" fails, "." succeeds), and list each one's wait."""
    now, waits = 0.0, []
    for call in calls:
        waits.append(backoff.wait(now))
        now += waits[-1]
        backoff.sent(now)
        if call == "x":
            backoff.failed(now, now)
        else:
            backoff.succeeded()
    return waits


@pytest.mark.parametrize(
    ("growth", "calls", "waits"),
    [
        pytest.param(2, "....", [0, 0, 0, 0], id="successes never wait"),
        pytest.param(2, "xxxxxxx", [0, 1, 2, 4, 8, 10, 10], id="failures grow it to the bound"),
        pytest.param(1.5, "xxxx", [0, 1, 1.5, 2.25], id="at the given rate"),
        pytest.param(2, "xxxxx....", [0, 1, 2, 4, 8, 10, 0, 0, 0], id="one success ends waiting"),
        pytest.param(2, "xxxx.xx", [0, 1, 2, 4, 8, 0, 8], id="a lone success is no recovery"),
        pytest.param(2, "xxx.....xx", [0, 1, 2, 4, 0, 0, 0, 0, 0, 1], id="a recovery is forgotten"),
    ],
)
def test_backoff(growth, calls, waits):
    assert waits_of(Backoff(first=1, longest=10, growth=growth), calls) == waits


def test_wave_of_failures_grows_the_gap_once():
    backoff = Backoff(first=1, longest=10)
    for _ in range(50):
        backoff.sent(0)
    for n in range(50):
        backoff.failed(sent=0, now=0.1 + n / 1000)
    assert backoff.gap == 1


def test_gap_after_a_slow_failure_counts_from_the_failure():
    backoff = Backoff(first=1, longest=10)
    backoff.sent(0)
    backoff.failed(sent=0, now=30)
    assert backoff.wait(30) == 1


def test_probe_that_has_not_ended_holds_the_next_for_a_gap():
    backoff = Backoff(first=1, longest=10)
    backoff.failed(sent=0, now=0)
    backoff.sent(1)
    assert backoff.wait(1.25) == 0.75


def test_each_success_lets_two_calls_skip_the_gap():
    backoff = Backoff(first=1, longest=10)
    waits_of(backoff, "xxxx.")
    waits = []
    for _ in range(3):
        waits.append(backoff.wait(15))
        backoff.sent(15)
    assert waits == [0, 0, 4]


def test_reset_closes_the_gap():
    backoff = Backoff(first=1, longest=10)
    backoff.failed(sent=0, now=0)
    backoff.reset()
    assert (backoff.gap, backoff.wait(0)) == (0, 0)


def send(pacer, accepts, count, now=0.0, latency=0.01):
    """Send requests one at a time. Returns the time at the end, and how many were accepted."""
    accepted = 0
    for _ in range(count):
        sent = now + pacer.wait(now)
        pacer.sent(sent)
        now = sent + latency
        if accepts(sent):
            accepted += 1
            pacer.accepted(sent, now)
        else:
            pacer.refused(sent, None, now)
    return now, accepted


def one_every(seconds, burst=2):
    full_at = 0.0

    def accepts(now):
        nonlocal full_at
        if full_at - now > (burst - 1) * seconds:
            return False
        full_at = max(full_at, now) + seconds
        return True

    return accepts


@pytest.mark.parametrize(
    ("refusals", "wait"), [(STALL - 1, 0), (STALL, 0.1), (STALL + 2, 0.4), (50, LONGEST_BACKOFF)]
)
def test_pacer_backs_off_only_after_a_run_of_refusals(refusals, wait):
    pacer = Pacer()
    now, _ = send(pacer, lambda now: False, refusals)
    assert pacer.wait(now) == pytest.approx(wait)


@pytest.mark.parametrize("seconds", [0.2, 1, 5, 20])
def test_pacer_finds_the_rate_that_a_server_accepts(seconds):
    pacer = Pacer()
    took, accepted = send(pacer, one_every(seconds), 500)
    assert accepted >= 0.85 * 500
    assert accepted >= 0.9 * took / seconds


def test_pacer_stops_pacing_when_the_server_stops_refusing():
    pacer = Pacer()
    now, _ = send(pacer, one_every(1), 100)
    assert pacer.gap > 0.5
    send(pacer, lambda now: True, 200, now)
    assert pacer.gap == 0


def test_pacer_takes_one_outage_for_no_rate():
    pacer = Pacer()
    send(pacer, lambda now: not 1 < now < 60, 200)
    assert pacer.gap == 0


@pytest.fixture
def turns(monkeypatch):
    """Without jitter, and knowing that a call takes 1 s."""
    monkeypatch.setattr("random.uniform", lambda low, high: (low + high) / 2)
    turns = Turns()
    turns.succeeded(-1, 0)
    return turns


def play(turns, calls):
    """As `waits_of`: "." succeeds in 1 s, "x" is refused, "t" times out and "u" is unreachable."""
    now, waits = 0.0, []
    for call in calls:
        waits.append(turns.wait(now))
        turns.sent(sent := now + waits[-1])
        now = sent + {".": 1, "t": 4}.get(call, 0)
        if call == ".":
            turns.succeeded(sent, now)
        else:
            turns.failed(sent, now, overload=call != "u")
    return waits


@pytest.mark.parametrize(
    ("calls", "waits"),
    [
        pytest.param("....", [0, 0, 0, 0], id="successes never wait"),
        pytest.param("xxxx", [0, 1.5, 3, 4.5], id="each refusal adds a step"),
        pytest.param("ttt", [0, 5.5, 11], id="a timeout adds its own length too"),
        pytest.param("xx" + "." * 50, [0, 1.5, 3] + [0] * 49, id="one stall starts no turns"),
        pytest.param("uu..uu" + "." * 30, None, id="nor do two outages"),
        pytest.param("tt..tt" + "." * 30, None, id="nor two hangs"),
        pytest.param("x.x" + "x" * OUTAGE + "." * 30, None, id="nor a long run of refusals"),
    ],
)
def test_turns(turns, calls, waits):
    played = play(turns, calls)
    assert played == waits if waits else played[-29:] == [0] * 29


@pytest.mark.parametrize("call", "xtu")
def test_gap_between_probes_has_a_bound(turns, call):
    assert max(play(turns, call * 100)) == pytest.approx(LONGEST_PAUSE)


def test_client_that_is_refused_again_takes_turns(turns):
    waits = play(turns, "xxxx" + "." * 30 + "x" + "." * 3 * LONGEST_TURN)[35:]
    assert [n for n, wait in enumerate(waits) if wait] == [0, LONGEST_TURN, 2 * LONGEST_TURN]
    assert waits[0] > waits[LONGEST_TURN] > waits[2 * LONGEST_TURN] > 1


def test_turns_shrink_to_one_call_where_a_second_is_always_refused(turns):
    assert all(play(turns, "xxx" + ".x" * 15 + "...")[-3:])


def test_turns_end_once_nothing_is_refused(turns):
    assert not any(play(turns, "xxxx.x" + "." * 500)[-100:])
    assert not turns.holding


def test_pace_is_learnt_though_each_success_returns_after_the_next_pause_has_begun():
    pacer = Pacer()
    pacer.refused(sent=0.0, asked=2, now=0.01)
    for second in (2, 4):
        pacer.refused(sent=second + 0.2, asked=2, now=second + 0.21)
        pacer.accepted(sent=second, now=second + 0.5)
    assert 1.5 < pacer.gap <= 2
