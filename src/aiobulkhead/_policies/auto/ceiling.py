"""The upper bound that errors set on the limit, if load is what causes them.

A `Symptom` decides whether load causes one sort of error. The `Ceiling` backs off from those that
it does, by additive increase and multiplicative decrease, with a slow start after an outage.
"""

from __future__ import annotations

import math

from ..._types import Outcome
from ..detail import Call
from ..protocol import Load

ODDS, ALARM = 8.0, 7.0
USUAL_REFUSALS, USUAL_FAILURES = 0.06, 0.2
GUILTY, INNOCENT = 4.5, 1.5
FEWEST, MEMORY = 8, 100
SLID = 0.4
DENSE = 0.45
PLUNGE = 0.75
CUT, SMALL = 0.14, 8
PATIENCE = 3
SLOW = 2
QUICK = 0.07
MOST = 0.35
FORGIVE = 1.3
BGO = 0
RECENT = 8
PROBE = 1
LONGT = 0
LITTLE = 1
FORGET = 1
FLOORED = 1
GROWN = 1
BETA = 0
SLIDQ = 0.6
PSEUDO = 1
LEARN = 0.12


class Sample:
    """Calls, and how many were in flight when each of them began."""

    __slots__ = ("calls", "squares", "total")

    def __init__(self) -> None:
        self.calls = self.total = self.squares = 0.0

    def add(self, calls: float, total: float, squares: float) -> None:
        self.calls += calls
        self.total += total
        self.squares += squares

    def halve(self) -> None:
        self.add(-self.calls / 2, -self.total / 2, -self.squares / 2)


class Symptom:
    """One sort of error, and whether load causes it or it is a background at any load."""

    __slots__ = (
        "_background", "_bad", "_cusum", "_excused", "_good", "_most", "_since", "_top", "_usual",
        "blamed", "highest", "reason",
    )  # fmt: skip

    def __init__(self, reason: str, usual: float, most: float) -> None:
        self.reason, self._usual, self._most = reason, usual, most
        self.blamed = False
        self.highest = 0
        self._background = self._cusum = self._excused = 0.0
        self.restart(math.inf)

    @property
    def share(self) -> float:
        return self._bad.calls / (self._bad.calls + self._good.calls + 1)

    def restart(self, now: float) -> None:
        """Judge by the calls that begin from now on."""
        self._since, self._top, self._good, self._bad = now, 0.0, Sample(), Sample()

    def note(self, successes: Sample, began: float, admitted: int, in_flight: int) -> None:
        """Take in what has happened since the last tick, errors aside."""
        if began >= self._since:
            self._good.add(successes.calls, successes.total, successes.squares)
        self._excused = min(
            3,
            self._excused
            + FORGIVE
            * self._background
            * successes.calls
            * (BGO or self._most == 1)
            * (self._background < 0.2),
        )
        credit = math.log(1 + (ODDS - 1) * max(self._usual, self._background))
        # Quick errors come back before the successes of their burst, whose credit must wait.
        floor = -credit * in_flight if self._background or self._most == 1 else 0.0
        self._cusum -= credit * admitted
        if self._cusum <= floor:
            self._cusum, self.highest = floor, 0
            if not self.blamed and self._bad.calls >= FEWEST:
                self._background = min(
                    1 if self._most == 1 else max(LEARN, self._background), self.share
                )
        if self._bad.calls > MEMORY or self._good.calls > MEMORY**2 / 2:
            self._forget()
            self._background /= 2 if self.blamed else 1
            if self._bad.calls < 1:
                self._background = 0.0
                self.restart(math.inf)

    def failed(self, began: float, concurrency: int, now: float) -> None:
        if began >= self._since:
            self._bad.add(1, concurrency, concurrency**2)
        self._since = min(self._since, now)
        self._cusum += math.log(ODDS)
        self.highest = max(self.highest, concurrency)

    def convict(self, load: Load) -> bool:
        alarm = ALARM + GROWN * math.log(1 + self._bad.calls) * (self._background > 0)
        if self._cusum > alarm or (self._bad.calls >= FEWEST and self._score(load) > GUILTY):
            self.blamed = True
            self.restart(load.now)
        return self.blamed

    def acquit(self, ceiling: float, hold: float, load: Load) -> bool:
        if self._bad.calls:
            self._top = self._top or ceiling
        if (
            self._bad.calls < FEWEST
            or load.now - self._since < SLOW * hold
            or self.share > self._most
        ):
            return False
        score, slid = (
            self._score(load),
            ceiling < SLID * self._top
            or (
                self.share > QUICK and (ceiling < SLIDQ * self._top or load.limit == load.min_limit)
            ),
        )
        if score < (INNOCENT if slid else LONGT if self._bad.calls > MEMORY / 2 else -math.inf):
            self.clear()
            self._background = self.share
        elif slid and FORGET:
            self._forget()
        return not self.blamed

    def excuse(self) -> bool:
        """Whether a known background accounts for this error."""
        excused = self._excused >= 1
        self._excused -= excused
        return excused

    def clear(self) -> None:
        self.blamed, self._cusum = False, 0.0

    def _forget(self) -> None:
        self._good.halve()
        self._bad.halve()

    def _score(self, load: Load) -> float:
        """Student's t for errors beginning with more calls in flight than successes do."""
        good, bad = Sample(), self._bad
        good.add(self._good.calls, self._good.total, self._good.squares)
        if not self.blamed or not PSEUDO:
            good.add(load.in_flight, load.in_flight**2, load.in_flight**3)  # no errors so far
        if not good.calls:
            return 0.0
        calls = good.calls + bad.calls
        variance = (good.squares + bad.squares) / calls - ((good.total + bad.total) / calls) ** 2
        gap = bad.total / bad.calls - good.total / good.calls
        return gap / math.sqrt(max(variance, 1 / calls) * (1 / good.calls + 1 / bad.calls))


class Ceiling:
    """Fed each outcome, and read after each tick: `limit` is infinite until errors call for one."""

    __slots__ = (
        "_began", "_busy", "_cut_at", "_episode", "_errors", "_held", "_hold", "_in_flight",
        "_plunging", "_raised_at", "_rate", "_rebound", "_recent", "_run", "_step", "_successes",
        "_symptoms", "_top", "interval", "limit", "reason", "routine",
    )  # fmt: skip

    def __init__(self, rate: float) -> None:
        self.limit = self.interval = math.inf
        self.reason, self.routine = "", True
        self._rate = rate
        self._symptoms: dict[str, Symptom] = {}
        self._errors: list[tuple[float, int, Symptom]] = []
        self._successes, self._in_flight = Sample(), 0
        self._began = self._held = self._hold = self._busy = self._step = 0.0
        self._recent = self._run = self._rebound = self._top = 0.0
        self._cut_at = self._raised_at = self._episode = -math.inf
        self._plunging = False

    @property
    def outage(self) -> bool:
        return self.limit < self._rebound

    def succeeded(self, call: Call, held: float) -> None:
        successes, concurrency = self._successes, call.concurrency
        successes.calls += 1
        successes.total += concurrency
        successes.squares += concurrency * concurrency
        self._held += held
        self._began = call.began

    def failed(self, call: Call, held: float, outcome: Outcome) -> None:
        if outcome is Outcome.FAILURE:
            sort = "calls fail more often when more are in flight", USUAL_FAILURES, 1.0
        elif held > 2 * SLOW * self._hold > 0:
            sort = "calls are timing out", USUAL_FAILURES, MOST
        else:
            sort = "the dependency is answering 429 or timing out", USUAL_REFUSALS, MOST
        if sort[0] not in self._symptoms:
            self._symptoms[sort[0]] = Symptom(*sort)
            self._symptoms[sort[0]].note(Sample(), 0, call.concurrency * 99, call.concurrency)
        if len(self._errors) < MEMORY:  # there is no tick while the limit is pinned
            self._errors.append((call.began, call.concurrency, self._symptoms[sort[0]]))
        self.interval = 0.0

    def reset(self) -> None:
        self._errors.clear()
        self._lift("going on from the limit that was set")

    def tick(self, load: Load, target: float) -> None:
        successes, calls = self._successes, int(self._successes.calls)
        admitted = max(0, calls + len(self._errors) + load.in_flight - self._in_flight)
        self._in_flight, self.interval = load.in_flight, math.inf
        self._recent *= (1 - 1 / RECENT) ** admitted
        for symptom in self._symptoms.values():
            symptom.note(successes, self._began, admitted, load.in_flight)
        if calls:
            self._hold += (self._held - calls * self._hold) / (calls + MEMORY * (self._hold > 0))
            self._busy += self._held
            self._successes, self._held = Sample(), 0.0
            if self.limit < math.inf:
                self._give_back(calls, load.now, target)
        for error in self._errors:
            self._judge(*error, load)
        self._errors.clear()

    def _give_back(self, calls: int, now: float, target: float) -> None:
        self._run += calls
        self.reason, self.routine = "calls succeed: giving slots back", True
        # Older calls prove nothing: they go on succeeding after a quota has run out.
        self._plunging &= self._began < self._cut_at
        if self._plunging:
            return
        if self.outage:
            self.limit = min(self._rebound, self.limit + calls * self._step)
            return
        self._rebound = 0.0
        haste = 1 + (self._run / (PATIENCE * (1 / self._rate + self.limit))) ** 2
        raised = self.limit + calls * min(1, self._rate / (1 - self._rate) * haste)
        if raised <= target + FEWEST:
            if int(raised) > self.limit:
                self._raised_at = now
            self.limit = raised
        elif haste > FEWEST:
            self._lift(self.reason)

    def _judge(self, began: float, concurrency: int, symptom: Symptom, load: Load) -> None:
        symptom.failed(began, concurrency, load.now)
        self._recent = min(1, self._recent + 1 / RECENT)
        self.routine = self.limit < math.inf
        if not symptom.blamed:
            if not symptom.convict(load):
                return
            self._top, self._cut_at = min(self.limit, load.limit), load.now
            self.limit = min(self._top, max(symptom.highest, load.in_flight))
        elif symptom.acquit(self.limit, self._hold, load):
            if not any(other.blamed for other in self._symptoms.values()):
                self._lift(f"{symptom.share:.0%} of calls fail at any limit: ignoring them")
            return
        elif self._recent < DENSE and symptom.excuse():
            return
        self.reason, self._run = symptom.reason, 0
        self.limit = min(self.limit, load.limit + 1)
        # A call that began before the last cut only gives up its own slot.
        cut = self._cut(began, concurrency, symptom, load) if began >= self._cut_at else 1
        self.limit = max(load.min_limit, self.limit - cut)
        self._step = max(1, self._rebound / FEWEST) if self.limit == load.min_limit else 1

    def _cut(self, began: float, concurrency: int, symptom: Symptom, load: Load) -> float:
        self._cut_at = load.now
        if self._recent > DENSE:
            self._plunge(load.now)
            if load.limit > load.min_limit:
                symptom.restart(load.now)
            return max(1, PLUNGE * self._recent * self.limit)
        if not self._plunging:
            if self.outage:
                symptom.restart(load.now)
            self._rebound = self._top = 0.0
        if began - self._raised_at <= PROBE * self._hold and concurrency >= int(self.limit):
            return 1 + BETA * self.limit
        return min(CUT * self.limit, (self.limit / SMALL) ** 2)

    def _plunge(self, now: float) -> None:
        if self._plunging:
            return
        if -math.inf < self._episode < now and LITTLE:
            self._rebound = min(self.limit, self._busy / (now - self._episode))
        else:
            self._rebound = self._top or self.limit
        self._plunging, self._episode, self._busy = True, now, 0.0

    def _lift(self, reason: str) -> None:
        self.limit, self._rebound, self._episode = math.inf, 0.0, -math.inf
        self.reason, self.routine, self._plunging = reason, False, False
        for symptom in self._symptoms.values():
            symptom.clear()
