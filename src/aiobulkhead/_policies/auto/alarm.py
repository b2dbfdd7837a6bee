"""Whether calls are piling up at a dependency that nothing limits yet. No test here refuses a call.

Higher latency alone is no reason to act, since requests change in size and routes in length. It
takes a second sign as well: more traffic than usual, timeouts, or a load that has queued before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .estimates import Spell
from .knowledge import Knowledge
from .timing import Sample, Timeline

# A call is late after this many call times of waiting. Fewer takes growth on a batching server for
# overload; more lets a surge pile up.
LATE = 0.85
# Call times after a busy start in which that is measured against the first calls alone, and not
# recent ones too. Fewer let a newcomer get used to its own queue; more blame requests that grow.
INFANT = 12
YOUNG_LATE = 0.3  # likewise at the start; more lets a newcomer take a fleet's whole capacity
YOUNG_FEWEST = 8  # calls in flight, for that; fewer cut a trickle of slow calls to one at a time
# After this many it is stalled, which needs no second sign. Fewer searches when a route has only
# become longer; more lets calls pile up in a hang or a slowdown.
STALLED = 7.0
# A stream waits only for its first chunk, so the rest of it counts this much towards that. More
# lets a mild overload build; less searches behind a longer route.
STREAM_WEIGHT = 0.6
JITTER = 0.02  # seconds added to both; less takes a pause of the process for a queue, more is late
# Calls in a row that must be late, and stalled. Fewer happen by chance when some requests are
# large; more are long in coming to one process of a fleet.
FEWEST_LATE, FEWEST_STALLED = 7, 3
QUICK_SHARE = 0.2  # of further calls, that may be on time; less overlooks a time-shared server
# Calls in flight are a sign by themselves at RELAPSE times a proven limit, plus RELAPSE_SPARE. Less
# searches after every burst; more lets a contended server collapse again.
RELAPSE, RELAPSE_SPARE = 1.8, 2


def pile_up(known: Knowledge, now: float, in_flight: int, young: bool) -> str | None:
    """What shows that calls are piling up. If `young`, no traffic is usual yet."""
    timeline, baseline, usual = known.timeline, known.baseline, known.usual
    count, lateness = max(FEWEST_LATE, in_flight // 2), YOUNG_LATE if young else LATE
    call_time = max(baseline.call_time, timeline.stream_time)
    if not (calls := _if_slower(timeline, baseline.latency + lateness * call_time, count, now)):
        return None
    risen = _if_slower(timeline, usual.latency + lateness * usual.call_time, count, now)
    infant = known.started_busy and now < baseline.last_began + INFANT * call_time
    if young and (risen or infant) and in_flight >= YOUNG_FEWEST:
        return "latency has been rising since the first calls"
    if in_flight > RELAPSE * known.proven_slots + RELAPSE_SPARE:
        return "calls are slow at a load that has made them queue before"
    unloaded = baseline.latency + STREAM_WEIGHT * max(0.0, call_time - baseline.latency)
    stalled = baseline.latency + STALLED * unloaded
    if _if_slower(timeline, stalled, max(FEWEST_STALLED, in_flight // 20), now):
        return f"calls take over {stalled * 1000:,.0f} ms, far longer than normal"
    if any(call.timed_out for call in calls):
        return "calls are slow, and some time out"
    return _surge(known, risen) if risen else None


def _surge(known: Knowledge, late: Sequence[Sample]) -> str | None:
    """A sharp one shows in the late calls alone, and a milder one over a longer spell."""
    spells = [Spell(late[0].began, known.usual.rate, len(late))]
    if busy := known.usual.busy_spell:
        spells.append(replace(busy, calls=busy.calls + known.timeline.count_unread()))
    for spell in spells:
        # It is counted up to the last call, since a pool of callers sends no more while all wait.
        now = max(late[-1].began, spell.began + known.baseline.call_time)
        if spell.is_surge(now):
            times = spell.calls / spell.expected(now)
            return f"latency has risen with {times:.1f}x the usual traffic"
    return None


def _if_slower(timeline: Timeline, seconds: float, count: int, now: float) -> Sequence[Sample]:
    """The latest calls, if hardly any was answered within `seconds`. `count` had the time to be."""
    seconds += JITTER
    calls = timeline.since_last(count, now - seconds)
    if calls and calls[0].began == calls[-1].began:
        return ()  # they may be just the slowest of one burst
    quick = len([call for call in calls if call.answered and call.latency < seconds])
    return calls if quick <= QUICK_SHARE * max(0, count - FEWEST_LATE) else ()
