"""Keeps the latest calls in the order in which they began, whether or not they have ended."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from ..._types import Outcome
from .estimates import RESOLUTION, STRAGGLER, Cohort, Throughput, typical

COHORT = 16  # calls; fewer are noisier, and more are late to show a queue
# A cohort is settled once this share of it at most is unanswered, and those calls have taken
# OVERDUE times as long as most. Settling sooner makes it look quick; later slows every decision.
UNANSWERED, OVERDUE = 0.1, 2
CALL_TIME_CALLS = 64  # over which the mean call time is taken; fewer are noisy, more lag
# A call is parked, like a long poll or one that was lost, once a call that began this many call
# times after it has succeeded. Fewer takes a heavy tail for parked; more leaves the limit short.
PARKED = 10
# The same under a backlog, whose dips make up for any load that goes uncounted. More leaves the
# dependency idle while slots wait for a slow replica.
PARKED_IN_BACKLOG = 1.6

_began = attrgetter("began")


@dataclass(slots=True)
class Sample:
    """One call, as it stood when it ended or when it was last looked at."""

    began: float
    latency: float  # its age, while it is unanswered
    held: float
    kind: str | None = None
    outcome: Outcome | None = Outcome.SUCCESS  # None while it is unanswered
    concurrency: int = 0  # calls in flight when it began, itself included
    unreachable: bool = False  # it failed because no connection could be made

    @staticmethod
    def in_flight(began: float, latency: float | None, kind: str | None, now: float) -> Sample:
        if latency is None:
            return Sample(began, now - began, now - began, kind, None)
        return Sample(began, latency, now - began, kind)

    @property
    def answered(self) -> bool:
        return self.outcome is not None

    @property
    def timed_out(self) -> bool:
        """The only errors that a timeline is given are overloads that came late."""
        return self.outcome is Outcome.OVERLOAD


class Timeline:
    """Hands out cohorts one after another: `next` shows one, and `take` moves past it."""

    __slots__ = (
        *("_ended", "_forgotten", "_parked_before", "_successes", "call_time", "calls"),
        *("backlog_time", "cursor", "parked", "stream_time", "throughput", "timed_out_at"),
    )

    def __init__(self) -> None:
        self.calls: Sequence[Sample] = ()  # those in flight too, from `read` until `rest`
        self.cursor = -math.inf  # the next cohort is of calls that began after this
        self.call_time = 0.0  # mean seconds for which a success has held its slot of late
        self.backlog_time = 0.0  # the same with no stragglers, while a backlog is being steered
        self.stream_time = 0.0  # until there is a success, the mean age of the open streams
        self.throughput = Throughput()
        self.parked = 0  # calls in flight that put no load on the dependency
        self.timed_out_at = -math.inf
        self._ended: list[Sample] = []
        self._forgotten = self._parked_before = -math.inf
        self._successes = 0  # that `call_time` stands for

    def read(self, ended: list[Sample], running: list[Sample]) -> None:
        """Take in the calls that have ended since the last time, and those now in flight."""
        if successes := [call for call in ended if not call.timed_out]:
            self._count(successes, len(running))
        if len(successes) < len(ended):
            self.timed_out_at = ended[-1].began + ended[-1].held
        streams = [] if self._successes else [c.held for c in running if c.answered]
        self.stream_time = sum(streams) / max(1, len(streams))
        self.parked = len([call for call in running if call.began < self._parked_before])
        self._ended += [call for call in ended if call.began > self._forgotten]
        # A call that began this instant may be the first of a wave, which should stay together.
        begun = [call for call in running if call.began > self._forgotten and call.held]
        self.calls = sorted(self._ended + begun, key=_began)

    def rest(self, keep: int) -> None:
        """Until the next `read`, forget all but `keep` of the calls before the cursor."""
        if (old := self._index_after(self.cursor) - keep) > 0:
            self._forgotten = self.calls[old - 1].began
            self._ended = [call for call in self._ended if call.began > self._forgotten]
        self.calls = ()

    def next(self, size: float, unloaded: float, until: float = -math.inf) -> Cohort | None:
        """The next `size` calls, and any others that began by `until` or with the last of them.

        `unloaded` is the call time against which it is judged whether they have settled. It moves
        the cursor only to pass over a cohort of which most calls hang.
        """
        while (start := self._index_after(self.cursor)) + int(size) <= len(self.calls):
            end = self._index_after(max(until, self.calls[start + int(size) - 1].began))
            cohort = _cohort(self.calls[start:end], unloaded)
            long_parked = cohort.last_began + PARKED * unloaded < self._parked_before
            if cohort.answered >= 0.5 or not long_parked:
                return cohort
            self.take(cohort)  # most of it hangs while later calls succeed, so it may never settle
        return None

    def count_unread(self) -> int:
        return len(self.calls) - self._index_after(self.cursor)

    def take(self, cohort: Cohort) -> None:
        self.cursor = cohort.last_began

    def before(self, time: float, size: int) -> Cohort | None:
        """The last `size` calls that began by `time`, or as many as are known."""
        calls = self.calls or sorted(self._ended, key=_began)  # at rest, those that it has kept
        end = bisect_right(calls, time, key=_began)
        return _cohort(calls[max(0, end - size) : end], self.call_time) if end else None

    def since_last(self, size: int, time: float) -> Sequence[Sample]:
        """The last `size` calls that began by `time` and all later ones, or none if too few did."""
        end = self._index_after(time)
        return self.calls[end - size :] if end >= size else ()

    def park(self, now: float) -> None:
        """Count every call that is now in flight as parked."""
        self._parked_before = now

    def _count(self, successes: list[Sample], in_flight: int) -> None:
        calls, last = len(successes), successes[-1]
        self._successes = min(self._successes, CALL_TIME_CALLS + in_flight) + calls
        held = sum([call.held + RESOLUTION for call in successes])
        self.call_time += (held - calls * self.call_time) / self._successes
        self.throughput.add(calls, successes[0].began, last.began + last.held)
        lead = PARKED_IN_BACKLOG if self.backlog_time else PARKED
        call_time = self.backlog_time or self.call_time
        overtaken = max([c.began - lead * max(c.held, call_time) for c in successes])
        self._parked_before = max(self._parked_before, overtaken)

    def _index_after(self, time: float) -> int:
        return bisect_right(self.calls, time, key=_began)


def _cohort(calls: Sequence[Sample], unloaded: float) -> Cohort:
    latencies = [call.latency for call in calls]
    ages = [call.latency for call in calls if not call.answered]
    enough = OVERDUE if len(ages) <= UNANSWERED * len(calls) else STRAGGLER
    held = [call.held for call in calls if not call.timed_out]
    timed_out = 2 * len(held) <= len(calls)
    if timed_out:
        held = latencies
    return Cohort(
        array("f", latencies),
        call_time=RESOLUTION + sum(held) / len(held),
        first_began=calls[0].began,
        last_began=calls[-1].began,
        answered=1 - len(ages) / len(calls),
        settled=not ages or min(ages) > enough * typical(latencies, unloaded),
        timed_out=timed_out,
    )
