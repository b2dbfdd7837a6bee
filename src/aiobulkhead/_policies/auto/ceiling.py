"""The upper bound that errors set on the limit, for as long as load seems to cause them.

Each error cuts the ceiling and each success raises it a little, so errors settle near the accepted
rate. Errors that go on however low it gets are a background, and the ceiling is lifted.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .demand import Demand
from .timing import Sample

# The alarm is a CUSUM test, which needs ALARM_ERRORS more than ALARM_SHARE of the calls. Less
# limits a small server that is now and then full; more lets a fleet waste calls.
ALARM_SHARE, ALARM_ERRORS = 0.25, 8
# This share is enough if there is another sign of load. More lets one process of a fleet go
# unlimited while the others give way; less refuses calls to test every background.
STRAINED_SHARE = 0.08
# An error takes CUT of the ceiling, within these slots. Large ceilings so lose more than small
# ones, which evens out a fleet. More idles the dependency; less wastes calls.
CUT, LEAST_CUT, MOST_CUT = 0.16, 0.75, 3
# With a backlog, an error also rests one slot for this many successes, so that a process that has
# none can take it. Fewer starve that process; more idle a small server.
YIELD_CALLS = 2
# Slots come back twice as fast after this many times the usual run of successes. Fewer overshoot a
# quota; more are slow to use capacity that has returned.
PATIENCE = 3
UNUSED_CALLS = 100  # successes with room to spare that lift it; fewer lift it between bursts
# The test for a background holds the ceiling at TEST_LEVEL of where it stood for a round of
# TEST_ERRORS, twice over. Higher or fewer clears load by chance; lower or more refuses calls.
TEST_LEVEL, TEST_ERRORS = 0.6, 7
# Overloads need this many rounds at the lowest limit. Fewer has a fleet take each other's 429s for
# a background; more starves a small process that gets stray ones.
ROUNDS_AT_LOWEST = 5
PROVEN = 2  # load is the cause if errors fall to this many times the rate; more believes chance
MOSTLY = 0.7  # overloads above this share are never a background; more ignores a full server
EXCUSED = 1.3  # times its share, for the errors that a background explains; less slides back down
FADE = 0.99  # what each error under a ceiling leaves of a background; more excuses real overloads
FORGET = 2  # a background is at most this many times the share of errors; less forgets it by chance
SHARE_CALLS = 100  # over which the share of errors is taken; fewer forget a background by chance
# Errors that set no ceiling are usual, and are excused under one that has hit the lowest limit.
# They are counted over USUAL_CALLS, up to MOST_USUAL. Fewer calls or more excuse real overloads.
USUAL_CALLS, MOST_USUAL = 500, 0.08
OUTAGE = 8  # errors in a row that are an outage; fewer happen by chance, more waste calls
COLLAPSE = 0.5  # so is a fall to this part in one spell; more rebounds into a cap, less is slow
# After one, the ceiling returns to REBOUND of where it was, within REBOUND_CALLS successes. More or
# sooner runs into a quota again; less or later is slow to recover.
REBOUND, REBOUND_CALLS = 0.9, 8
STRAYS = 2  # errors that do not stop that; fewer leave a flaky dependency idle, more waste calls


@dataclass(slots=True)
class ErrorAlarm:
    """Watches one spell of errors, while there is no ceiling."""

    share: float = ALARM_SHARE  # of errors, that it lets pass
    has_background: bool = False
    score: float = 0.0
    errors: int = 0
    mean_concurrency: float = 0.0  # at which they began
    least_concurrency: float = math.inf

    @property
    def _odds(self) -> float:
        return self.share / (1 - self.share)

    def failed(self, call: Sample, in_flight: int) -> bool:
        """Whether errors are now clearly too many."""
        self.score, self.errors = self.score + 1, self.errors + 1
        self.mean_concurrency += (call.concurrency - self.mean_concurrency) / self.errors
        self.least_concurrency = min(self.least_concurrency, call.concurrency)
        # A burst's quick errors come back before its successes, so count those as on their way.
        pending = max(0, in_flight - self.least_concurrency)
        return self.score >= ALARM_ERRORS * (2 if self.has_background else 1) + pending * self._odds

    def succeeded(self, call: Sample, rate: float) -> bool:
        """Whether the spell is over. A success below every error says little about a cap."""
        counts = self.has_background or call.concurrency >= self.least_concurrency
        self.score -= self._odds if counts else rate
        return self.score <= 0


@dataclass(slots=True)
class BackgroundTest:
    """Holds the ceiling up at a floor, and counts the errors that go on pressing it down."""

    floor: float
    rounds: int = 0  # in a row that looked like a background
    # The present round.
    began: float = math.inf
    errors: int = 0
    successes: int = 0
    complete: bool = False  # a call that began in it has succeeded, so the floor has been felt

    def succeeded(self, call: Sample) -> None:
        self.successes += 1
        self.complete |= call.began >= self.began

    def failed_at_floor(self, demand: Demand, of_load: bool, proven: bool) -> float | None:
        """The share of errors, once it is clear that no limit makes them rarer.

        If load has been `proven` to cause them, only the lowest limit can show that.
        """
        if not self.errors:
            self.began, self.successes, self.complete = demand.now, 0, False
        self.errors += 1
        if self.errors < TEST_ERRORS:
            return None
        share, self.errors = self.errors / (self.errors + self.successes), 0
        lowest = self.floor <= demand.min_limit
        counts = (lowest or not proven) and share < MOSTLY and self.complete
        self.rounds = self.rounds + 1 if counts or (lowest and not of_load) else 0
        if self.rounds >= (ROUNDS_AT_LOWEST if of_load and lowest else 2):
            return share
        self.floor = max(demand.min_limit, TEST_LEVEL * self.floor)
        return None


@dataclass(slots=True)
class Recovery:
    """Remembers where the ceiling was before an outage, and brings it back in a slow start."""

    good: float  # the ceiling when the latest spell of errors began
    # When that was. It lasts until a later call succeeds: older ones go on after a quota runs out.
    spell_began: float | None
    kept: float = 0.0  # older calls that succeeded in it; infinite if even one call was too many
    target: float = 0.0
    spare_errors: int = 0  # that will not stop the return to `target`
    down: bool = False
    down_at: float = -math.inf
    busy: float = 0.0  # seconds that successes have taken since then

    def failed(self, slots: float, outage: bool, demand: Demand) -> None:
        if self.spare_errors:
            self.spare_errors -= 1
            return
        if self.spell_began is None:
            self.spell_began, self.good, self.target = demand.now, slots, 0.0
            self.kept = 0.0
        if slots <= demand.min_limit:
            self.kept = math.inf
        collapsed = slots < COLLAPSE * self.good or (outage and slots <= demand.min_limit)
        if collapsed and not self.down:
            if demand.waiting and -math.inf < self.down_at < demand.now:
                # A backlog that runs into one outage after another has found a quota. By Little's
                # law, what successes kept busy in between is what it sustains.
                self.good = min(self.good, self.busy / (demand.now - self.down_at) / REBOUND)
            self.down, self.down_at, self.busy = True, demand.now, 0.0

    def succeeded(self, call: Sample, slots: float) -> float:
        """The slots to give back."""
        self.busy += call.held
        if self.spell_began is not None and call.began >= self.spell_began:
            # If some calls were served, it was a burst beyond what the dependency takes.
            self.target = min(REBOUND * self.good, self.kept or math.inf) if self.down else 0.0
            self.spare_errors = STRAYS if self.down and self.kept == math.inf else 0
            self.spell_began, self.down = None, False
        self.kept += 1
        # A dependency that went on serving some calls has a quota, which a leap would flood.
        leap = self.target / REBOUND_CALLS if self.kept == math.inf else 1
        return max(0.0, min(self.target - slots, max(1, leap)))


@dataclass(slots=True)
class Bound:
    """A ceiling that is in force."""

    slots: float
    test: BackgroundTest
    recovery: Recovery
    successes: int = 0  # since an error
    unused: int = 0  # successes since it last held a caller back
    backlog: bool = False  # callers were waiting at the last error
    proven: bool = False  # errors became rare while it held callers back
    excused: float = 0.0  # errors for each success that were usual before it

    @property
    def limit(self) -> int:
        return max(1, int(self.slots) - (self.backlog and self.successes < YIELD_CALLS))

    @property
    def cut(self) -> float:
        return max(LEAST_CUT, min(MOST_CUT, CUT * self.slots))


class Ceiling:
    """For one sort of error. If they are `of_load`, like 429s, it never ignores all of them."""

    __slots__ = (
        *("_alarm", "_background", "_bound", "_in_a_row", "_of_load", "_rate", "_share"),
        *("_usual", "reason", "routine"),
    )

    def __init__(self, rate: float, of_load: bool) -> None:
        self._rate, self._of_load = rate, of_load
        self._alarm, self._in_a_row = ErrorAlarm(), 0
        self._bound: Bound | None = None
        self._share = self._background = 0.0  # of errors: all, and those that load does not cause
        self._usual = 0.0  # errors for each success, while there is no ceiling
        self.reason, self.routine = "", True  # of the last cut, or of lifting it

    @property
    def limit(self) -> float:
        return math.inf if self._bound is None else self._bound.limit

    @property
    def wants_fewer(self) -> bool:
        return self._bound is not None and round(self._bound.slots) <= 1

    @property
    def idle(self) -> bool:
        """Whether a new one would do as well."""
        forgotten = max(self._share, self._usual) < 0.1 / SHARE_CALLS
        return self._bound is None and not self._alarm.errors and forgotten

    def tick(self, demand: Demand) -> None:
        if self._bound and demand.unmet and demand.limit >= self._bound.limit:
            self._bound.unused = 0

    def succeeded(self, call: Sample) -> None:
        self._in_a_row = 0
        self._share -= self._share / SHARE_CALLS
        self._background = min(self._background, FORGET * self._share)
        if self._bound:
            self._give_back(self._bound, call)
            return
        self._usual -= self._usual / USUAL_CALLS
        if self._alarm.errors and self._alarm.succeeded(call, self._rate):
            self._usual = min(MOST_USUAL, self._usual + self._alarm.errors / USUAL_CALLS)
            self._alarm = ErrorAlarm()

    def failed(
        self, call: Sample, why: str, demand: Demand, uncapped: int, strained: bool = False
    ) -> None:
        """`uncapped` is the limit under no ceiling, and `strained` any other sign of high load."""
        self._in_a_row += 1
        self._share += (1 - self._share) / SHARE_CALLS
        self._tune(self._alarm, STRAINED_SHARE if strained else ALARM_SHARE)
        if self._bound:
            self.reason, self.routine = why, True
            self._cut(self._bound, call, demand)
        elif self._background < 1 and self._alarm.failed(call, demand.in_flight):
            slots = max(self._alarm.mean_concurrency, demand.in_flight - 1)
            slots = max(demand.min_limit, min(demand.limit, slots))
            test = BackgroundTest(max(demand.min_limit, TEST_LEVEL * slots))
            self._bound = Bound(slots, test, Recovery(uncapped, demand.now))
            self.reason, self.routine = why, False

    def _tune(self, alarm: ErrorAlarm, share: float) -> None:
        alarm.has_background = self._background > self._rate
        alarm.share = min(0.999, share + (1 - share) * EXCUSED * self._background)

    def _give_back(self, bound: Bound, call: Sample) -> None:
        self.routine = True
        bound.successes, bound.unused = bound.successes + 1, bound.unused + 1
        bound.test.succeeded(call)
        bound.proven |= self._share < PROVEN * self._rate and bound.unused <= bound.slots
        if rebound := bound.recovery.succeeded(call, bound.slots):
            bound.slots += rebound
        elif not bound.recovery.down:
            haste = 1 + (bound.successes / (PATIENCE * (1 / self._rate + bound.slots))) ** 2
            background_odds = self._background / max(0.01, 1 - self._background)
            excused = EXCUSED * max(bound.excused, background_odds)
            bound.slots += min(1, self._rate / (1 - self._rate) * haste) + excused * bound.cut
        if bound.slots > bound.test.floor + 1 + bound.cut:
            bound.test = BackgroundTest(max(bound.test.floor, TEST_LEVEL * bound.slots))
        if bound.unused > UNUSED_CALLS + bound.slots and bound.slots >= 2:
            self.lift("the errors have stopped")

    def _cut(self, bound: Bound, call: Sample, demand: Demand) -> None:
        self._background *= FADE
        bound.successes, bound.backlog = 0, demand.waiting
        test, outage = bound.test, self._in_a_row >= OUTAGE
        if outage:  # the slot of a call that failed is not given to another
            bound.slots = max(demand.min_limit, min(bound.slots, demand.in_flight))
            test.floor = max(demand.min_limit, min(test.floor, bound.slots - bound.cut))
        if call.concurrency <= bound.slots + 1 + MOST_CUT:  # else an earlier cut has answered it
            slots = min(bound.slots, demand.limit + 1) - bound.cut
            if slots > test.floor:
                bound.slots = slots
            elif share := test.failed_at_floor(demand, self._of_load, bound.proven):
                self.lift(f"{share:.0%} of calls fail at any limit: ignoring them")
                self._background = self._share = share
            else:
                bound.slots = test.floor
        if bound.limit <= demand.min_limit:  # any sooner, a fleet's processes share unevenly
            bound.excused = self._usual
        bound.recovery.failed(bound.slots, outage, demand)

    def lift(self, reason: str) -> None:
        self._bound, self._alarm = None, ErrorAlarm()
        self.reason, self.routine = reason, False
