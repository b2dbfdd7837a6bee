"""The upper bound that errors set on the limit, if load is what causes them.

Successes raise it a little and errors cut it, so that errors settle near the accepted rate. A run
of errors is an outage: the ceiling plunges, and a slow start brings it back.
"""

from __future__ import annotations

import math

from ..._types import Outcome
from ..detail import AdmittedCall
from ..protocol import Load
from .attribution import FEWEST, MEMORY, Attribution, Sample

# The shares of quick overloads, and of timeouts or failures, that raise no alarm. More leaves a
# real limit to the slower test; less refuses calls until a background has been recognised.
USUAL_REFUSALS, USUAL_FAILURES = 0.05, 0.22
# A share of errors among the last few calls above DENSE is an outage, and each new error then takes
# PLUNGE times that share of the ceiling. Less DENSE plunges by chance; less PLUNGE wastes calls.
DENSE, PLUNGE = 0.45, 0.75
# Any other error takes CUT of the ceiling, and much less below SMALL slots, which evens out a
# fleet. More CUT idles the dependency; more SMALL wastes calls.
CUT, MOST_CUT, SMALL = 0.14, 3, 7
# An error within this many holds of filling a new slot only takes that slot back. More
# starves the smallest of a fleet; less idles a dependency that has one client.
NEW_SLOT = 0.25
# Slots come back twice as fast after this many times the usual run of successes plus a round.
# Fewer overshoots a quota; more is slow to use capacity that has returned.
PATIENCE = 3
# Holds by which nearly every success has come back. An overload slower than that timed out.
SLOW = 3

REFUSALS = "the dependency is answering 429 or timing out"
TIMEOUTS = "calls are timing out"
FAILURES = "calls fail more often when more are in flight"


class Ceiling:
    """Fed each outcome, and read after each tick. `limit` is infinite until errors call for one."""

    __slots__ = (
        *("_before", "_began", "_busy", "_cut_at", "_errors", "_filled", "_held", "_in_flight"),
        *("_kept", "_plunged_at", "_plunging", "_rate", "_rebound", "_recent", "_room_at", "_run"),
        *("_sorts", "_step", "_streak", "_successes", "hold", "interval", "limit", "reason"),
        *("routine", "watching"),
    )

    def __init__(self, rate: float) -> None:
        self._rate, self.interval, self._in_flight, self._filled = rate, math.inf, 0, 0
        self._sorts: dict[str, Attribution] = {}
        self.watching = False  # whether it needs to hear of successes, which costs time
        # Since the last tick: the errors, the successes, their time, and when the last one began.
        self._errors: list[tuple[str, float, int]] = []
        self._successes, self._held, self._began = Sample(), 0.0, 0.0
        self.hold = self._recent = 0.0  # a success's mean time; errors' share of the last calls
        self._run = self._busy = 0.0  # successes since a cut; their time since a plunge
        self._before = self._step = 0.0  # the limit before the ceiling; slots a success rebounds
        self._streak = 0  # errors since a success
        self._kept = 0.0  # calls that were in flight at a plunge, and succeeded
        self._cut_at = self._room_at = -math.inf
        self.limit, self.reason, self.routine = math.inf, "", False
        self._rebound, self._plunging = 0.0, False  # the level that a slow start returns to
        self._plunged_at: float | None = None

    @property
    def outage(self) -> bool:
        return self.limit < self._rebound

    @property
    def level(self) -> float:
        """The ceiling, or where it is coming back to."""
        return max(self.limit, self._rebound)

    def succeeded(self, call: AdmittedCall, held: float) -> None:
        successes, concurrency = self._successes, call.concurrency
        successes.calls += 1
        successes.total += concurrency
        successes.squares += concurrency * concurrency
        self._held += held
        self._began = call.began

    def failed(self, call: AdmittedCall, held: float, outcome: Outcome) -> None:
        slow = held > SLOW * self.hold > 0
        sort = FAILURES if outcome is Outcome.FAILURE else TIMEOUTS if slow else REFUSALS
        if sort not in self._sorts:
            usual = USUAL_REFUSALS if sort == REFUSALS else USUAL_FAILURES
            self._sorts[sort] = Attribution(usual, wary=sort == FAILURES)
        if len(self._errors) < MEMORY:  # there is no tick while the limit is pinned
            self._errors.append((sort, call.began, call.concurrency))
        self.interval, self.watching = 0.0, True

    def reset(self) -> None:
        self._errors.clear()
        self._lift("going on from the limit that was set")

    def tick(self, load: Load, target: float) -> None:
        """`target` is the limit that latency allows. A ceiling idle above it is lifted."""
        calls = int(self._successes.calls)
        admitted = max(0, calls + len(self._errors) + load.in_flight - self._in_flight)
        self._in_flight, self.interval = load.in_flight, math.inf
        self._recent *= (1 - 1 / FEWEST) ** admitted
        for cause in self._sorts.values():
            cause.note(self._successes, self._began, admitted, load.in_flight)
        if calls:
            self.hold += (self._held - calls * self.hold) / (calls + MEMORY * (self.hold > 0))
            self._busy += self._held
            self._successes, self._held, self._streak = Sample(), 0.0, 0
            if self.limit < math.inf:
                self._give_back(calls, target)
        if self._filled + 1 <= self.limit < math.inf:  # no call has tried the newest slot yet
            self._filled, self._room_at = max(self._filled, load.peak), load.now
        for sort, began, concurrency in self._errors:
            # A slow error from far above the limit in force has been answered already.
            if concurrency <= 2 * load.limit or not load.now - began > self.hold > 0:
                self._judge(sort, began, concurrency, load)
        self._errors.clear()
        self.watching = self.limit < math.inf or any(s.active for s in self._sorts.values())
        if self.limit == math.inf and not (self.watching and load.waiting):
            self._plunged_at = None  # only a backlog shows what the time since then could sustain

    def _give_back(self, calls: int, target: float) -> None:
        self.reason, self.routine = "calls succeed: giving slots back", True
        self._run += calls
        # Older calls prove nothing: they go on succeeding after a quota has run out.
        if self._plunging:
            if self._began < self._cut_at:
                self._kept += calls
                return
            self._plunging, self._recent = False, 0.0
            if self._kept > 0:  # it was no outage, but a burst beyond what the dependency takes
                self._rebound, self._before = min(self._rebound, self._kept), 0
        if self.outage:
            self.limit = min(self._rebound, self.limit + calls * self._step)
            if self.limit >= self._before > 0:
                self._lift("the dependency has recovered")
            return
        haste = 1 + (self._run / (PATIENCE * (1 / self._rate + self.limit))) ** 2
        raised = self.limit + calls * min(1, self._rate / (1 - self._rate) * haste)
        if raised <= target + FEWEST:
            self.limit = raised
        elif haste > FEWEST:
            self._lift("the errors have stopped")

    def _judge(self, sort: str, began: float, concurrency: int, load: Load) -> None:
        cause = self._sorts[sort]
        cause.failed(began, concurrency, load.now)
        self._recent, self._streak = min(1, self._recent + 1 / FEWEST), self._streak + 1
        first = self.limit == math.inf
        if not cause.blamed:
            if not cause.convict(load):
                return
            self._before, self._cut_at = load.limit * first, load.now
            self.limit = min(self.limit, max(cause.highest, load.in_flight))
        elif cause.acquit(self.limit, load.now - SLOW * self.hold, load):
            if not any(other.blamed for other in self._sorts.values()):
                self._lift(f"{cause.share:.0%} of calls fail at any limit: ignoring them")
            return
        elif self._recent < DENSE and (cause.excuse() or (self.outage and cause.background)):
            return
        run = self._recent > DENSE or self.outage
        if load.limit == load.min_limit:  # errors that outlast this may be a background after all
            run = sort != FAILURES and self._streak >= FEWEST / 2
        if run:
            cause.restart(load.now)
        self.reason, self.routine, self._run = sort, not first, 0
        self.limit = min(self.limit, load.limit + 1)
        # A call that began before the last cut only gives up its own slot, if that is not gone.
        own = max(0.0, self.limit - load.in_flight) if self._plunging else 1
        cut = self._cut(began, concurrency, load.now) if began >= self._cut_at else own
        if concurrency <= load.min_limit:  # a true outage
            self._kept = -math.inf
        self.limit = max(load.min_limit, self.limit - cut)
        self._filled = int(self.limit)
        self._step = max(1, self._rebound / FEWEST) if self.limit == load.min_limit else 1

    def _cut(self, began: float, concurrency: int, now: float) -> float:
        """The slots that an error takes."""
        self._cut_at = now
        if self._recent > DENSE:
            if not self._plunging:
                self._plunge(now)
            return max(1, PLUNGE * self._recent * self.limit)
        if not self._plunging:
            self._rebound = self._before = 0.0
        if concurrency + 1 > self.limit and began - self._room_at <= NEW_SLOT * self.hold:
            return 1
        return min(MOST_CUT, CUT * self.limit, (self.limit / SMALL) ** 3)

    def _plunge(self, now: float) -> None:
        if self._plunged_at is None or self._plunged_at == now:
            self._rebound = self._before or self.limit
        else:
            # Little's law: what successes kept busy between two plunges is what a quota sustains.
            self._rebound, self._before = min(self.limit, self._busy / (now - self._plunged_at)), 0
        self._plunging, self._plunged_at, self._busy, self._kept = True, now, 0.0, 0.0

    def _lift(self, reason: str) -> None:
        self.limit, self.reason, self.routine = math.inf, reason, False
        self._rebound, self._plunging = 0.0, False
        for cause in self._sorts.values():
            cause.clear()
