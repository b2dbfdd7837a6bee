"""What the log tells an operator to do about refusals."""

import math
from collections.abc import Collection
from typing import NamedTuple

from .._types import ADVICE, Reason
from .._window import Window, quantile

# A dependency struggles if this part of the calls fail, or latency is this many times the policy's
# baseline, or the policy has cut the limit in this many seconds.
FAILING, SLOW, RECENT_CUT = 0.05, 1.5, 60.0
# Or if latency is this many times the best of the last hour. A policy may have no baseline, or may
# have taken a lasting slowdown for the new normal. Less would take a change of traffic for one.
SLOWED, BEST_MEMORY = 3, 3600.0
SAMPLE_SECONDS = 0.5  # between two looks at the median latency, which takes a sort

OVERLOADED = "what it guards is overloaded or slow, and refusing helps; send less or add capacity"


class Health:
    """Whether what a bulkhead guards is struggling, by signs that any policy leaves."""

    __slots__ = ("_best", "_best_at", "_cut_at", "_sampled_at", "_window")

    def __init__(self, window: Window) -> None:
        self._window = window
        self._best = math.inf  # the lowest median latency
        self._best_at = self._sampled_at = self._cut_at = -math.inf

    def note_cut(self, now: float) -> None:
        self._cut_at = now

    def tick(self, now: float) -> None:
        if now - self._sampled_at < SAMPLE_SECONDS or not len(self._window):
            return
        self._sampled_at = now
        median = quantile(self._window.successes(), 0.5)
        if median and (median <= self._best or now - self._best_at > BEST_MEMORY):
            self._best, self._best_at = median, now

    def is_failing_or_slow(self, baseline: float | None) -> bool:
        median = quantile(self._window.latencies(), 0.5)
        slow = min(SLOW * (baseline or math.inf), SLOWED * self._best)
        return self._window.error_rate > FAILING or median > slow

    def is_struggling(self, now: float, baseline: float | None, ages: Collection[float]) -> bool:
        """`ages` are those of the unanswered calls, which show a slowdown before any has ended."""
        slowest = quantile(self._window.latencies(), 0.95) or math.inf
        return (
            now - self._cut_at < RECENT_CUT
            or self.is_failing_or_slow(baseline)
            or quantile(sorted(ages), 0.5) > SLOW * slowest
        )


class Circumstances(NamedTuple):
    pinned: bool
    struggling: bool
    any_finished: bool
    at_max_limit: bool
    on_threads: bool  # each caller holds a thread, in a call or waiting for one


def advice_for(reason: Reason, facts: Circumstances) -> str:
    """Under overload, a higher limit or a longer wait would make things worse.

    So they would where the limit keeps a server's threads free for other work, however well the
    dependency is. Nothing shows whether it does, so the advice for threads suggests neither.
    """
    queued = reason in (Reason.TIMEOUT, Reason.QUEUE_FULL, Reason.SHED)
    if not queued and reason not in (Reason.FULL, Reason.RESERVED):
        return ADVICE[reason]
    if facts.pinned:
        return "the limit is pinned; pin it higher, or call unpin()"
    if facts.struggling:
        return OVERLOADED  # not "the dependency": the limit may be a server's own
    if facts.at_max_limit and facts.on_threads:
        return (
            "calls hold all the threads that max_limit gives them, and refusing keeps the others"
            " free; if it lasts, find out why calls are slow or many"
        )
    if facts.at_max_limit and not facts.any_finished:
        return "no call has finished yet, and max_limit is keeping more from piling up"
    if facts.at_max_limit:
        return (
            "calls look healthy and the limit is at its bound; raise max_limit, unless it is there"
            " to keep connections or memory for other work"
        )
    if not facts.any_finished:
        return "no call has finished yet; if this is a burst at start-up, raise initial_limit="
    if queued:
        return (
            "calls arrive faster than they finish; send less or add capacity,"
            " and raise the limit only if latency is normal"
        )
    burst = "calls look healthy so far; for bursts, pass max_wait= or raise initial_limit="
    return f"{burst}, unless other work needs those threads" if facts.on_threads else burst
