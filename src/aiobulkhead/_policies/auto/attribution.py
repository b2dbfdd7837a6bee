"""Whether load causes one sort of error, or it is a background that no limit would reduce."""

from __future__ import annotations

import math

from ..protocol import Load

# Page's CUSUM watches for errors at ODDS times the usual odds, and needs ALARM as a log-likelihood
# ratio. More ODDS or less ALARM takes a chance cluster for overload; the reverse wastes calls.
ODDS, ALARM = 5.0, 7.0
# Student's t above which load is blamed, and below which it can be cleared. A lower GUILTY blames
# it by chance; a higher INNOCENT has a fleet take each other's errors for a background.
GUILTY, INNOCENT = 4.0, 1.5
# Errors that a verdict needs, and those after which older ones count half. Fewer judges on chance;
# more is slow to notice a change.
FEWEST, MEMORY = 8, 100
# Errors that go on with the ceiling down to this part of its level are a background. More clears
# load in a fleet; less starves a healthy dependency after a false alarm.
SLID = 0.33
STUCK = 0.15  # so is this share under any ceiling; less clears load in a fleet of small shares
LEARN = 2  # a background is learnt unproven up to this many times the usual share
EXCUSED = 1.3  # times its share, for the errors that a proven background accounts for
FADE = 0.85  # what is left of that proof after MEMORY errors under a ceiling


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


class Attribution:
    """Load is blamed for a burst of errors, or for errors that begin with more calls in flight than
    successes do. Neither test refuses a call.

    A share of `usual` raises no alarm. A `wary` one expects errors to outrun a burst's successes.
    """

    __slots__ = (
        "_bad", "_cusum", "_excused", "_good", "_proven", "_since", "_top", "_usual", "_wary",
        "background", "blamed", "highest",
    )  # fmt: skip

    def __init__(self, usual: float, wary: bool) -> None:
        self._usual, self._wary, self.blamed = usual, wary, False
        self.highest = 0  # the most calls in flight at an error of the present burst
        self.background = self._proven = 0.0  # shares: as seen, and as a lower limit left it
        self._cusum, self._excused = -math.inf, 0.0
        self.restart(math.inf)

    @property
    def share(self) -> float:
        return self._bad.calls / (self._bad.calls + self._good.calls + 1)

    @property
    def active(self) -> bool:
        return self._since < math.inf

    def restart(self, now: float) -> None:
        """Judge by the calls that begin from now on."""
        self._since, self._top, self._good, self._bad = now, 0.0, Sample(), Sample()

    def note(self, successes: Sample, began: float, admitted: int, in_flight: int) -> None:
        """Take in the calls since the last tick. The latest success `began` then."""
        if began >= self._since:
            self._good.add(successes.calls, successes.total, successes.squares)
        self._excused = min(FEWEST / 2, self._excused + self._proven * successes.calls * EXCUSED)
        credit = math.log(1 + (ODDS - 1) * max(self._usual, self.background))
        # A burst's quick errors come back before its successes, so their credit is kept.
        floor = -credit * in_flight if self.background or self._wary else 0.0
        self._cusum -= credit * admitted
        if self._cusum <= floor:
            self._cusum, self.highest = floor, 0
            if not self.blamed and self._bad.calls >= FEWEST:
                self.background = min(self.share, LEARN * max(self._usual, self._proven))
                if self._unrelated():
                    self._proven = self.share
        if self._bad.calls > MEMORY or self._good.calls > MEMORY**2:
            self._forget()
            self._proven *= FADE if self.blamed else 1
            if self._bad.calls < 1:
                self.background = self._proven = 0.0
                self.restart(math.inf)

    def failed(self, began: float, concurrency: int, now: float) -> None:
        if began >= self._since:
            self._bad.add(1, concurrency, concurrency**2)
        self._since = min(self._since, now)
        self._cusum += math.log(ODDS)
        self.highest = max(self.highest, concurrency)

    def convict(self, load: Load) -> bool:
        """Blame load, if the evidence has become enough."""
        alarm = ALARM + (math.log(1 + self._bad.calls) if self.background else 0)
        # Calls in flight together began at much the same load, so they count for less.
        bar = GUILTY * math.sqrt(1 + self.share * load.in_flight / 4)
        if self._cusum > alarm or (self._bad.calls >= FEWEST and self._score() > bar):
            self.blamed = True
            self.restart(load.now)
        return self.blamed

    def acquit(self, ceiling: float, settled: float, load: Load) -> bool:
        """Clear load, if a lower ceiling has made errors no rarer. The calls that began before
        `settled` have had time to succeed."""
        if self._bad.calls:
            self._top = self._top or ceiling
        if self._bad.calls < FEWEST or self._since > settled:
            return False
        slid = ceiling < max(load.min_limit + 1, SLID * self._top)
        slid |= self._bad.calls > MEMORY / 4 and self.share > STUCK
        # A few errors are what a ceiling aims for, so they need a clearer case.
        bar = INNOCENT * min(1, self.share / self._usual)
        if self._unrelated() or (slid and self._score() < bar):
            self.background = self._proven = self.share
            self.clear()
        elif slid:
            self._forget()  # whatever load did cause is not what brought the ceiling down here
        return not self.blamed

    def excuse(self) -> bool:
        """Whether a proven background accounts for this error."""
        excused = self._excused >= 1
        self._excused -= excused
        return excused

    def clear(self) -> None:
        self.blamed, self._cusum = False, 0.0

    def _unrelated(self) -> bool:
        most = LEARN * max(self._usual, self._proven)
        return self._bad.calls > MEMORY / 2 and self.share < most and self._score() < 0

    def _forget(self) -> None:
        self._good.halve()
        self._bad.halve()

    def _score(self) -> float:
        """Student's t for errors beginning with more calls in flight than successes do."""
        good, bad = self._good, self._bad
        if not good.calls:
            return 0.0
        calls = good.calls + bad.calls
        variance = (good.squares + bad.squares) / calls - ((good.total + bad.total) / calls) ** 2
        gap = bad.total / bad.calls - good.total / good.calls
        return gap / math.sqrt(max(variance, 1 / calls) * (1 / good.calls + 1 / bad.calls))
