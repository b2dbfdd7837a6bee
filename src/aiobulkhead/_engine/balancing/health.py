"""How one endpoint has been doing, from the outcomes of its calls alone, whatever its policy.

It is *up*, or it is *down* and gets only probes, as in a proxy's outlier detection. The first
success brings it back up, with a slow start.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto
from itertools import takewhile
from typing import Protocol
from weakref import proxy

from ..._policies.pacing import Backoff
from ..._types import Outcome
from ..constraint import Constraint
from ..governor import Governor
from ..ticket import Ticket
from .averages import Averages
from .options import BalancedTicket

# Failures in a row that take it down. With fewer, stray errors do; each one more is a lost request.
FAILURES_IN_A_ROW = 3
# Seconds between probes, at first and at most. Each risks a request that could have gone elsewhere.
FIRST_PROBE_GAP, LONGEST_PROBE_GAP = 1.0, 16.0
# A probe also waits until this many requests for each second of its gap have gone elsewhere. With
# fewer, much of light traffic is lost in probes; with more, it is slow to return.
REQUESTS_PER_GAP_SECOND = 3
# A request that no other endpoint can take has less to lose, and waits out this part of the gap,
# and as much again for each call that hangs there, since those hold their callers until a timeout.
URGENT_PART = 1 / 8

# A call is late once it has taken longer than the slowest recent one, and than these seconds.
LATE_SECONDS = 0.25
# An endpoint hangs if none of its newest calls is answered, and two or more of them are together
# late by this many times that long. Less takes slow calls for hung ones; more loses more calls.
HUNG_FACTOR = 4
# A call that has been answered, and has run well for these seconds since, counts as a success of a
# probe or a slow start. A stream may take minutes to end, but often fails just after it begins.
SETTLE_SECONDS = 1.0
FIRST_WINDOW = 2  # calls at once with which a slow start begins; more flood a cold server

# Seconds without a call after which its averages are out of date, and it gets one. Shorter sends
# more to a slow endpoint; longer is late to see that it has recovered.
STALE_SECONDS = 3.0

BAD_ACCOUNT = "rejects its key or its account"


class ErrorMeaning(Enum):
    """What a client error says of its endpoint, which its outcome does not show."""

    DECLINED = auto()  # perhaps the call's own fault, and no sign of speed
    UNUSABLE = auto()  # it will decline every call, as for a revoked key


class OutageLog(Protocol):
    def down(self, cause: str, now: float) -> None: ...

    def up(self, seconds: float) -> None: ...


class TrackRecord(Constraint):
    """As a constraint it holds nothing back, and only hears how each call ends."""

    def __init__(self, governor: Governor, log: OutageLog) -> None:
        self._governor, self._running, self._log = proxy(governor), governor.slots.running, log
        self._highest_limit = governor.slots.size
        self.averages = Averages()
        self.is_down = False
        self._backoff = Backoff(FIRST_PROBE_GAP, LONGEST_PROBE_GAP)
        self._cause, self._down_since = "", 0.0
        self._probing_since = math.inf
        self._passed_over = 0  # calls that have gone elsewhere since it last had one
        self._window = math.inf  # the most calls in flight, during a slow start
        self._is_unproven = False  # it has never had a success, and another has had several
        self._failures = 0  # in a row
        self._late_after = math.inf  # seconds
        self._last_active = self._last_success = -math.inf
        self._newest_success = -math.inf  # when that call was sent
        self._written_off: set[Ticket] = set()  # still in flight, from before it recovered
        self._settled: set[Ticket] = set()  # still in flight, and counted as successes

    @property
    def load(self) -> int:
        return len(self._running) - len(self._written_off)

    @property
    def is_warming_up(self) -> bool:
        """Whether its slow start allows no more calls."""
        return self.load >= (FIRST_WINDOW if self._is_unproven else self._window)

    @property
    def probe_gap(self) -> float:
        return self._backoff.gap

    def may_pass_limit(self) -> bool:
        """Whether hung calls alone fill a limit that the policy has cut because of them.

        They would keep out every probe until they timed out, which may take minutes.
        """
        governor = self._governor
        limit = governor.slots.size
        self._highest_limit = min(max(self._highest_limit, limit), governor.max_limit)
        if governor.pinned is not None or len(self._running) >= self._highest_limit:
            return False
        return self.is_down or self.load < limit

    def urgent_probe_wait(self, now: float) -> float:
        """Seconds until it may have a request that no other endpoint can take."""
        allowed = max(LATE_SECONDS, self._late_after)
        hung = sum(call.latency is None and now - call.began > allowed for call in self._running)
        # A bad key or an empty account is slow to be mended, and its errors are seldom retried.
        part = 1 if self._cause == BAD_ACCOUNT else min(1, URGENT_PART * (1 + hung))
        return max(0.0, self._backoff.wait(now) - self._backoff.gap * (1 - part))

    def needs_a_call(self, now: float) -> bool:
        """Whether it should have the next call, to see whether it has got better."""
        if self.is_down:
            is_affordable = self._passed_over >= REQUESTS_PER_GAP_SECOND * self._backoff.gap
            return is_affordable and not self._backoff.wait(now)
        return now - self._last_active > STALE_SECONDS + (self._late_after if self.load else 0)

    def review(self, others_slowest: float, any_is_proven: bool, now: float) -> None:
        """Learn from the calls that are still in flight."""
        # One that hangs from the start shows no quota or limit, and would take every caller.
        self._is_unproven = any_is_proven and self._last_success == -math.inf
        if self.is_down or self.is_warming_up:
            self._count_settled(now)
        self._look_for_hang(others_slowest, now)

    def _count_settled(self, now: float) -> None:
        for call in self._counted():
            if call.latency is None or call.outcome is not Outcome.SUCCESS or _verdict(call):
                continue
            is_news = call not in self._settled and call.began >= self._down_since
            if is_news and call.elapsed(now) - call.latency >= SETTLE_SECONDS:
                self._settled.add(call)
                self._succeeded(call, now)

    def _look_for_hang(self, others_slowest: float, now: float) -> None:
        """A hung call fails only at its timeout, which may be minutes away."""
        slowest = self.averages.slowest
        if not self.averages.knows_latency:
            slowest = max(slowest, others_slowest) if others_slowest else math.inf
        self._late_after = slowest
        allowed = max(LATE_SECONDS, slowest)
        if self.is_down or now - self._last_success < allowed or self.load < 2:
            return
        unanswered = takewhile(self._is_newest_unanswered, reversed(self._running))
        delays = [delay for call in unanswered if (delay := now - call.began - allowed) > 0]
        if len(delays) >= 2 and sum(delays) > HUNG_FACTOR * allowed:
            self._go_down("does not answer", now)

    def passed_over(self) -> None:
        self._passed_over += 1

    def sent(self, now: float, is_probe: bool) -> None:
        self._last_active, self._passed_over = now, 0
        if is_probe:
            if self._probing_since < now:  # an earlier probe has not brought it back
                self._report_outage(now)
            self._probing_since = min(self._probing_since, now)
            self._backoff.failed(now, now)  # until it succeeds, so that a probe may also hang
        elif self.is_down:  # all are, and it takes its full share, so it needs no slow start
            self._probing_since = math.inf

    def released(self, ticket: Ticket, now: float) -> None:
        was_counted = ticket in self._settled
        self._settled.discard(ticket)
        if ticket in self._written_off:
            self._written_off.remove(ticket)
            return
        outcome, verdict, latency = ticket.outcome, _verdict(ticket), ticket.final_latency(now)
        # A call that was given up when it was far too late has failed, whatever the policy hears.
        if outcome is None or (outcome is Outcome.IGNORE and latency <= 2 * self._late_after):
            return
        self._last_active = now
        answered = outcome is Outcome.SUCCESS and verdict is not ErrorMeaning.UNUSABLE
        self.averages.add(latency if answered and verdict is None else None, ticket.began, now)
        if answered:
            if not was_counted:
                self._succeeded(ticket, now)
        elif self.is_down:
            self._backoff.widen(latency)  # a probe is likely to hold its caller for as long
            self._report_outage(now)
        elif ticket.began >= self._newest_success:  # or else there is later and better news
            self._failed(ticket, verdict, now)

    def forked(self) -> None:
        self._written_off, self._settled = set(), set()

    def _counted(self) -> Iterator[Ticket]:
        """The calls whose end it will hear of: not those that only a dry run let past."""
        return (call for call, counts in self._running.items() if counts)

    def _is_newest_unanswered(self, call: Ticket) -> bool:
        return call.latency is None and call.began > self._newest_success

    def _succeeded(self, ticket: Ticket, now: float) -> None:
        self._failures, self._last_success, self._is_unproven = 0, now, False
        self._newest_success = max(self._newest_success, ticket.began)
        self._backoff.succeeded()
        self._window += 1  # which doubles it with each round of calls, as in TCP
        if self.is_down:
            self._come_up(ticket, now)
        elif not self._backoff.gap:
            self._governor.remember_limit()

    def _come_up(self, ticket: Ticket, now: float) -> None:
        self.is_down = False
        self._written_off = {
            c for c in self._counted() if c.latency is None and c.began < ticket.began
        }
        self._window = self.load + FIRST_WINDOW if ticket.began >= self._probing_since else math.inf
        self._log.up(now - self._down_since)
        # It has failed even a lone probe, so load was not the cause, and the policy's cuts would
        # only keep it from its share. The slow start protects it in their place.
        if ticket.began - self._probing_since >= FIRST_PROBE_GAP:
            self._governor.restore_limit("the endpoint is back: restoring its limit")

    def _failed(self, ticket: Ticket, verdict: ErrorMeaning | None, now: float) -> None:
        self._failures += 1
        if ticket.unreachable:
            self._go_down("cannot be reached", now)
        elif self._failures >= FAILURES_IN_A_ROW or self._backoff.gap:  # or it has only just healed
            by_account = verdict is not None and ticket.outcome is not Outcome.OVERLOAD
            self._go_down(BAD_ACCOUNT if by_account else "fails", now)

    def _go_down(self, cause: str, now: float) -> None:
        self.is_down, self._cause, self._down_since = True, cause, now
        self._probing_since = math.inf
        self._backoff.failed(now, now)

    def _report_outage(self, now: float) -> None:
        """Not at once: a burst of errors is often followed by the slower successes around it."""
        if now - self._down_since >= FIRST_PROBE_GAP:
            self._log.down(self._cause, now)


def _verdict(ticket: Ticket) -> ErrorMeaning | None:
    return ticket.verdict if isinstance(ticket, BalancedTicket) else None
