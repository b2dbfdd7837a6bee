"""The ceiling that 429s and timeouts set, unless they turn out to have nothing to do with load."""

from __future__ import annotations

import math

from ..protocol import Load

# Overloads beyond the accepted share that bring the ceiling in. Fewer lets chance do it.
TRIGGER = 6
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
# A share of overloads above this is never a background. More would learn to ignore a real limit.
MOST_STRAY = 0.35
# Overloads before a trial, and how that grows with each one that blames load, up to a most.
# Fewer idles a dependency with a real limit; more starves one that has none.
FIRST_TRIAL, TRIAL_BACKOFF, LAST_TRIAL = 8, 4, 2000
# A ceiling that has slid to this part of its level at the last trial gets another soon.
# Less lets a background starve the dependency; more tries a quota at every swing.
SLID = 0.7
# The part of the ceiling at which a trial runs. More does not get clear of a real limit.
TRIAL_DEPTH = 0.8
# A trial lasts for as many calls as would bring this many overloads, and this many of them show a
# background. Fewer is quicker, and more often wrong.
EXPECTED, TELLING = 7, 3
# A background is accepted this many times over, because few overloads have measured it.
MARGIN = 1.6


class Count:
    __slots__ = ("calls", "overloads")

    def __init__(self) -> None:
        self.calls = self.overloads = 0

    @property
    def share(self) -> float:
        return self.overloads / self.calls


class Trial(Count):
    """A spell at a ceiling so low that overloads caused by load would stop."""

    __slots__ = ("began", "length", "restore")

    def __init__(self, began: float, length: float, restore: float) -> None:
        super().__init__()
        self.began, self.length, self.restore = began, length, restore


class Slump:
    """The overloads until a call that began after the first of them succeeds.

    Older calls prove nothing: they go on succeeding after a quota has run out.
    """

    __slots__ = ("_overloads", "_top", "began")

    def __init__(self, began: float, top: float) -> None:
        self.began, self._top, self._overloads = began, top, 0

    def deepen(self, ceiling: float) -> float:
        """Count an overload, and return the level that the ceiling will rebound to."""
        self._overloads += 1
        if self._overloads < OUTAGE:
            return 0.0
        return REBOUND * min(self._top, ceiling + self._overloads)


class Pushback:
    """Each overload takes a slot and each success gives a little back, so their ratio settles."""

    __slots__ = (
        "_count", "_debt", "_lull", "_patience", "_rate", "_rebound", "_recent", "_run", "_slump",
        "_streak", "_tried_at", "background", "ceiling", "trial",
    )  # fmt: skip

    def __init__(self, rate: float) -> None:
        self.ceiling = math.inf
        self.background = 0.0  # the share of overloads that a lower limit does not reduce
        self.trial: Trial | None = None
        self._rate, self._patience, self._count = rate, FIRST_TRIAL, Count()
        self._slump: Slump | None = None
        self._debt = self._lull = self._recent = self._rebound = self._tried_at = 0.0
        self._run = self._streak = 0  # successes since an overload; overloads in the last run

    @property
    def _accepted(self) -> float:
        return min(0.6, self._rate + MARGIN * self.background)

    @property
    def outage(self) -> bool:
        return self.ceiling < self._rebound

    def succeeded(self, calls: int, began: float, limit: float) -> None:
        """The last of them `began` then. A ceiling well above latency's `limit` is lifted."""
        if self._slump and began > self._slump.began:
            self._slump = None
        refund = self._accepted / (1 - self._accepted)
        self._debt = max(0.0, self._debt - refund * calls)
        self._recent *= (1 - 1 / RECENT) ** calls
        self._run += calls
        if self._run * self.background > 2 * EXPECTED:
            self.background = 0.0
        if self.trial:
            self.trial.calls += calls
            if self.trial.calls >= self.trial.length:
                self._judge(self.trial)
        elif self.outage:
            step = 0 if self._slump else max(1, self._rebound / REBOUND_CALLS)
            self.ceiling = min(self._rebound, self.ceiling + calls * step)
        elif self.ceiling < math.inf:
            self._count.calls += calls
            favour = 1 if self.background else FAVOUR_FLAT + FAVOUR_SMALL / math.sqrt(self.ceiling)
            haste = 1 + (self._run / (RUN + RUN_PER_SLOT * self.ceiling + self._lull)) ** 2
            self.ceiling += calls * min(1, refund * haste * favour)
            if self.ceiling > limit + TRIGGER:
                self.lift()

    def overloaded(self, began: float, slow: bool, load: Load) -> None:
        now, floor, in_flight = load.now, load.min_limit, min(load.limit, load.in_flight)
        self._recent += (1 - self._recent) / RECENT
        # Had a queue caused a few timeouts, the other calls would be slow, and latency would tell.
        if slow and self._recent < MOST_STRAY:
            return
        if self.ceiling < math.inf:
            self._lull = max(self._run, LULL_FADE * self._lull)
        self._streak, self._run = 1 if self._run else self._streak + 1, 0
        self._slump = self._slump or Slump(now, max(load.limit, self._rebound))
        if self.ceiling == math.inf:
            self._debt += 1
            if self._debt > TRIGGER * (1 + 10 * self.background):
                self.ceiling, self._count = max(floor, in_flight), Count()
        elif not self.trial:
            self.ceiling = max(floor, self.ceiling - 1)
            self._count.calls += 1
            self._count.overloads += 1
            slid = self.ceiling <= max(floor, SLID * self._tried_at)
            if self._count.overloads >= (FIRST_TRIAL if slid else self._patience):
                self._try_lower(now, floor)
        elif self._streak >= OUTAGE:
            self.trial = None
        elif began > self.trial.began:
            self.trial.calls += 1
            self.trial.overloads += 1
            telling = self.trial.overloads > TELLING and self._streak == 1
            if telling and self.trial.calls > self.trial.length / 3:
                self._judge(self.trial)
        self._rebound = self._slump.deepen(self.ceiling)

    def explain(self, old_ceiling: float) -> tuple[str, bool]:
        """Why the ceiling has moved, and whether that is routine."""
        if self.ceiling == math.inf and self.background:
            return (
                f"{self.background:.0%} of calls are overloads at any limit: ignoring them",
                False,
            )
        if self.ceiling >= old_ceiling:
            return "calls succeed: giving slots back", True
        if self.trial:
            return "trying whether a lower limit stops the 429s and timeouts", True
        return "the dependency is answering 429 or timing out", old_ceiling < math.inf

    def lift(self) -> None:
        self.ceiling, self.trial = math.inf, None
        self._debt = self._lull = self._rebound = 0.0

    def _try_lower(self, now: float, floor: int) -> None:
        share, self._count = self._count.share, Count()
        if share < MOST_STRAY and self._recent < MOST_STRAY:
            # Were a share s of calls too many, a ceiling lower by s would stop them.
            level = max(floor, self.ceiling * TRIAL_DEPTH * (1 - share))
            self.trial = Trial(now, EXPECTED / share + self.ceiling - level, self.ceiling)
            self._tried_at, self.ceiling = self.ceiling, level

    def _judge(self, trial: Trial) -> None:
        stray = trial.overloads >= TELLING and trial.share < MOST_STRAY
        news = stray and trial.share > self.background * 1.2
        self.ceiling, self.trial = trial.restore, None
        self.background = trial.share if stray else 0.0
        if news:
            self.lift()
        else:
            self._patience = min(LAST_TRIAL, self._patience * TRIAL_BACKOFF)
