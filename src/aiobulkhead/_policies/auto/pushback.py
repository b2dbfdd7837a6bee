"""The ceiling that 429s and timeouts set, unless they turn out to have nothing to do with load."""

from __future__ import annotations

import math

from ..protocol import Load
from .background import MOST_STRAY, Background, Count, Trial

# Overloads beyond the accepted share that bring the ceiling in. Fewer lets chance do it.
TRIGGER = 6
# The ceiling comes in at no less than this many times the calls in flight, averaged over this many
# overloads. Less refuses more calls under a background; more is slow to find a real limit.
FIRST_CEILING, LEVEL_MEMORY = 1.1, 3
# An overload takes FLAT slots and PART of the ceiling, up to MOST in all. More PART evens out a
# fleet sooner, and idles a dependency that has one client.
CUT_FLAT, CUT_PART, CUT_MOST = 0.75, 0.025, 1.35
# Successes in a row, plus this many for each slot, after which slots come back twice as fast.
# Fewer overshoots a quota; more is slow to use capacity that has returned.
RUN, RUN_PER_SLOT = 110, 3
# A quota's bucket gives long runs that end in overloads, so the longest such lull is added to that.
# Each overload leaves this part of it. Less wastes calls on a quota; more leaves some of it unused.
LULL_FADE = 0.95
# Slots come back at FLAT + SMALL / sqrt(ceiling) times the usual rate, which evens out a fleet.
# More SMALL wastes calls on a small dependency.
FAVOUR_FLAT, FAVOUR_SMALL = 0.6, 1.6
# Overloads that make an outage, in a row or in a slump. Fewer lets chance do it.
OUTAGE = 6
# The part of its level before a slump that the ceiling returns to, and the successes that this
# takes. A larger part overshoots a quota; more successes idle a dependency whose calls are slow.
REBOUND, REBOUND_CALLS = 0.7, 8
# Calls over which the recent share of overloads is taken. Fewer takes stray timeouts for an outage.
RECENT = 30
# Overloads before a trial, and how that grows with each one that blames load, up to a most.
# Fewer idles a dependency with a real limit; more starves one that has none.
FIRST_TRIAL, TRIAL_BACKOFF, LAST_TRIAL = 8, 4, 2000
# A ceiling that has slid to this part of its level at the last trial gets another soon.
# Less lets a background starve the dependency; more tries a quota at every swing.
SLID = 0.7
# The part of the ceiling at which a trial runs. More does not get clear of a real limit.
TRIAL_DEPTH = 0.8
# Overloads in a row that need no trial at once, since a background rarely has so many.
STREAK = 4
# Each background that changes soon halves SLID and doubles FIRST_TRIAL, up to this many times.
# Fewer has a fleet take each other's overloads for a background again and again.
MOST_DOUBTS = 3
# Doubts are dropped after a background has lasted for this many overloads, or after this many
# successes in a row, as is a ceiling that is not in use. More is slow to ignore a background that
# comes and goes.
LASTING, ALL_CLEAR = 100, 2000


class Slump:
    """The overloads until a call that began after the first of them succeeds.

    Older calls prove nothing: they go on succeeding after a quota has run out.
    """

    __slots__ = ("_overloads", "_top", "began")

    def __init__(self, began: float, top: float) -> None:
        self.began, self._top, self._overloads = began, top, 0

    def deepen(self, ceiling: float, in_flight: int) -> float:
        """Count an overload, and return the level that the ceiling will rebound to."""
        self._overloads += 1
        if self._overloads < OUTAGE:
            return 0.0
        level = REBOUND * min(self._top, ceiling + self._overloads)
        # If overloads stop with the calls in flight still well over the ceiling, the dependency has
        # kept those and refused the rest of a burst. That is its limit, not an outage.
        return min(level, in_flight) if in_flight > ceiling + OUTAGE else level


class Pushback:
    """Each overload takes about a slot and each success gives a little back, so they settle."""

    __slots__ = (
        "_count", "_doubts", "_level", "_lull", "_patience", "_rate", "_rebound", "_recent", "_run",
        "_slump", "_streak", "_tried_at", "background", "ceiling", "trial",
    )  # fmt: skip

    def __init__(self, rate: float) -> None:
        self.ceiling = math.inf
        self.background: Background | None = None  # while there is one, there is no ceiling
        self.trial: Trial | None = None
        self._rate, self._patience, self._doubts, self._count = rate, FIRST_TRIAL, 0, Count()
        self._slump: Slump | None = None
        self._level = self._lull = self._recent = self._rebound = self._tried_at = 0.0
        self._run = self._streak = 0  # successes since an overload; overloads in the last run

    @property
    def outage(self) -> bool:
        return self.ceiling < self._rebound

    @property
    def _surplus(self) -> float:
        """The overloads counted beyond the accepted share."""
        return self._count.overloads - self._rate * self._count.calls

    def succeeded(self, calls: int, began: float, limit: float) -> None:
        """The last of them `began` then. A ceiling well above latency's `limit` is lifted."""
        if self._slump and began > self._slump.began:
            self._slump = None
        self._recent *= (1 - 1 / RECENT) ** calls
        self._run += calls
        if self.background:
            self.background.succeeded(calls)
            self._check(self.background)
        elif self.ceiling == math.inf:
            self._count.succeeded(calls)
            if self._surplus < -1:
                self._count = Count()
            if self._run > ALL_CLEAR:
                self._doubts, self._patience = 0, FIRST_TRIAL
        elif self.trial:
            self.trial.succeeded(calls)
            self._judge(self.trial)
        elif self.outage:
            step = 0 if self._slump else max(1, self._rebound / REBOUND_CALLS)
            self.ceiling = min(self._rebound, self.ceiling + calls * step)
        else:
            self._count.succeeded(calls)
            favour = FAVOUR_FLAT + FAVOUR_SMALL / math.sqrt(self.ceiling)
            haste = 1 + (self._run / (RUN + RUN_PER_SLOT * self.ceiling + self._lull)) ** 2
            self._grow(calls * min(1, self._rate / (1 - self._rate) * haste * favour), limit)

    def overloaded(self, began: float, slow: bool, load: Load) -> None:
        self._recent += (1 - self._recent) / RECENT
        # Had a queue caused a few timeouts, the other calls would be slow, and latency would tell.
        if slow and self._recent < MOST_STRAY:
            return
        if self.ceiling < math.inf:
            self._lull = max(self._run, LULL_FADE * self._lull)
        self._streak, self._run = 1 if self._run else self._streak + 1, 0
        self._slump = self._slump or Slump(load.now, max(load.limit, self._rebound))
        if self.ceiling == math.inf:
            self._consider_ceiling(load)
        elif not self.trial:
            self._cut(load)
        elif self._streak >= OUTAGE:
            self.trial = None
        elif began > self.trial.began:
            self.trial.overloaded()
        self._rebound = self._slump.deepen(self.ceiling, load.in_flight)

    def explain(self, old_ceiling: float) -> tuple[str, bool]:
        """Why the ceiling has moved, and whether that is routine."""
        if self.background:
            share = self.background.share
            return f"{share:.0%} of calls are overloads at any limit: ignoring them", False
        if self.ceiling >= old_ceiling:
            return "calls succeed: giving slots back", True
        if self.trial and old_ceiling < math.inf:
            return "trying whether a lower limit stops the 429s and timeouts", True
        return "the dependency is answering 429 or timing out", old_ceiling < math.inf

    def lift(self) -> None:
        self.ceiling, self.trial, self._count = math.inf, None, Count()
        self._lull = self._rebound = 0.0

    def _grow(self, slots: float, limit: float) -> None:
        if self.ceiling + slots <= limit + TRIGGER:
            self.ceiling += slots
        elif self._patience > FIRST_TRIAL and self._run <= ALL_CLEAR:
            # A trial has blamed load. Latency may be in a brief experiment, and finding the
            # ceiling again would cost a burst of overloads.
            self.ceiling = max(self.ceiling, limit + TRIGGER)
        else:
            self.lift()

    def _consider_ceiling(self, load: Load) -> None:
        in_flight = max(load.min_limit, min(load.limit, load.in_flight))
        self._level += (in_flight - self._level) / LEVEL_MEMORY
        if self.background:
            self.background.overloaded()
            self._check(self.background)
            if not self.background:
                self.ceiling = self._tried_at = in_flight
            return
        self._count.overloaded()
        if self._surplus > TRIGGER:
            self.ceiling = self._tried_at = max(in_flight, FIRST_CEILING * self._level)
            if self._streak < STREAK and not self._doubts:
                self._try_lower(load)
            self._count = Count()

    def _cut(self, load: Load) -> None:
        cut = min(CUT_MOST, CUT_FLAT + CUT_PART * self.ceiling)
        self.ceiling = max(load.min_limit, self.ceiling - cut)
        self._count.overloaded()
        wariness = 2**self._doubts
        slid = self.ceiling <= max(load.min_limit, SLID / wariness * self._tried_at)
        if self._count.overloads >= (FIRST_TRIAL * wariness if slid else self._patience):
            self._try_lower(load)

    def _try_lower(self, load: Load) -> None:
        before, self._count = self._count, Count()
        if before.share < MOST_STRAY and self._recent < MOST_STRAY:
            # Were a share s of calls too many, a ceiling lower by s would stop them.
            level = max(load.min_limit, self.ceiling * TRIAL_DEPTH * (1 - before.share))
            self.trial = Trial(load.now, before, self.ceiling, level)
            self._tried_at, self.ceiling = self.ceiling, level

    def _judge(self, trial: Trial) -> None:
        if not trial.over:
            return
        self.ceiling, self.trial, self.background = trial.restore, None, trial.verdict()
        if self.background:
            self.lift()
        else:
            self._patience = min(LAST_TRIAL, self._patience * TRIAL_BACKOFF)

    def _check(self, background: Background) -> None:
        if not background.changed:
            return
        self.background = None
        if background.overloads > LASTING:
            self._doubts, self._patience = 0, FIRST_TRIAL
        else:
            self._doubts, self._patience = min(MOST_DOUBTS, self._doubts + 1), LAST_TRIAL
