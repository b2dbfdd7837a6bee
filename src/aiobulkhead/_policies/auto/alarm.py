"""Whether calls are piling up at a dependency that nothing limits yet. No test here refuses a call.

Higher latency alone is no reason to act, since requests change in size and routes in length. It
takes a second sign as well: more traffic than usual, timeouts, or a rise that goes on and on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .estimates import Estimate
from .knowledge import Knowledge
from .timing import Sample, Timeline

# A call is late after this many call times of waiting. Fewer takes growth on a batching server for
# overload; more lets a surge pile up.
LATE = 1.0
# Call times after a busy start in which that is measured against the first calls alone, and not
# recent ones too. Fewer let a newcomer get used to its own queue; more blame requests that grow.
INFANT = 12
YOUNG_LATE = 0.5  # likewise at the start; more lets a newcomer take a fleet's whole capacity
# After this many it is stalled, which needs no second sign. Fewer searches when a route has only
# become longer; more lets calls pile up in a hang or a slowdown.
STALLED = 7.0
JITTER = 0.02  # seconds added to both; less takes a pause of the process for a queue, more is late
# Calls in a row that must be late, and stalled. Fewer happen by chance when some requests are
# large; more are long in coming to one process of a fleet.
FEWEST_LATE, FEWEST_STALLED = 8, 4
QUICK_SHARE = 0.25  # of further calls, that may be on time; less overlooks a time-shared server
# Traffic has surged at SURGE times the usual rate, plus SURGE_SURE standard deviations. Less takes
# a tide for a surge; more is late, above all in a fleet.
SURGE, SURGE_SURE = 1.4, 4
# Latency that creeps up by this many baselines, beyond any level that has proved harmless, is a
# queue. Less searches when latency only wanders; more leaves a mild overload alone.
CREEP = 2.8
STEP = 1.5  # a sudden rise by this factor is a step; less excuses a queue, more blames a new route
RAISED_COHORTS = 4  # in a row, before it is creeping; fewer take wandering for it, more are late
RECEDED = 0.8  # a fall to this part of a peak shows that it was harmless; more is just noise
PEAK_MARGIN = 1.8  # the bar is at least this many times such a peak; less searches again and again


def pile_up(known: Knowledge, now: float, in_flight: int, young: bool) -> str | None:
    """What shows that calls are piling up, in words. If `young`, no traffic is usual yet."""
    timeline, baseline, usual = known.timeline, known.baseline, known.usual
    count = max(FEWEST_LATE, in_flight // 2)
    call_time = max(baseline.call_time, timeline.stream_time)
    late = baseline.latency + (YOUNG_LATE if young else LATE) * call_time
    if not (calls := _if_slower(timeline, late, count, now)):
        return None
    lately = usual.latency + (YOUNG_LATE if young else LATE) * usual.call_time
    risen = _if_slower(timeline, lately, count, now)
    infant = known.started_busy and now < baseline.last_began + INFANT * call_time
    if young and (risen or infant):
        return "latency has been rising since the first calls"
    stalled = baseline.latency + STALLED * call_time
    if _if_slower(timeline, stalled, max(FEWEST_STALLED, in_flight // 8), now):
        return f"calls take over {stalled * 1000:,.0f} ms, far longer than normal"
    if any(call.timed_out for call in calls):
        return "calls are slow, and some time out"
    if risen:
        for recent in risen, timeline.calls:  # a sharp surge, or a milder one for longer
            expected = usual.rate * (now - recent[0].began)
            if len(recent) > SURGE * expected + SURGE_SURE * math.sqrt(expected):
                return f"latency has risen with {len(recent) / expected:.1f}x the usual traffic"
    return None


def _if_slower(timeline: Timeline, seconds: float, count: int, now: float) -> Sequence[Sample]:
    """The latest calls, if hardly any was answered within `seconds`. `count` had the time to be."""
    seconds += JITTER
    calls = timeline.since_last(count, now - seconds)
    if calls and calls[0].began == calls[-1].began:
        return ()  # they may be just the slowest of one burst
    quick = len([call for call in calls if call.answered and call.latency < seconds])
    return calls if quick <= QUICK_SHARE * max(0, count - FEWEST_LATE) else ()


class CreepDetector:
    """Sees a mild overload, in which each call waits a little longer than the last.

    A longer route raises latency in one step, and latency that wanders comes down again by itself.
    Either lifts the bar.
    """

    __slots__ = ("_bar", "_last", "_peak", "_raised", "_stepped")

    def __init__(self) -> None:
        self._bar, self._last, self._peak = 1 + CREEP, 1.0, 1.0  # multiples of the baseline
        self._raised, self._stepped = 0, False

    def sees_queue(self, delay: Estimate) -> bool:
        """Give it each cohort's delay in turn."""
        ratio = 1 + delay.value
        stepped = self._last < STEP and ratio > STEP * self._last
        if stepped or self._stepped:  # the first cohort may have begun partly before the step
            self._bar = max(self._bar, ratio + CREEP)
        if ratio + delay.error < RECEDED * self._peak:
            self._bar = max(self._bar, self._peak + CREEP, PEAK_MARGIN * self._peak)
            self._peak = ratio
        self._last, self._stepped = ratio, stepped
        self._raised = self._raised + 1 if ratio > STEP else 0
        self._peak = max(self._peak, ratio - delay.error)
        return self._raised >= RAISED_COHORTS and ratio - delay.error > self._bar
