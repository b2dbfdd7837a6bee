"""The lines of a bulkhead's log."""

import logging
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .._types import Adjustment, Reason
from .headlines import Headlines, is_far
from .history import History

logger = logging.getLogger("aiobulkhead")

QUIET_SECONDS = 5.0  # without a refusal, after which refusals have stopped
REPEAT_SECONDS = 60.0  # between two lines about refusals, a quota, or a broken policy
STUCK_SECONDS = 600.0  # between two warnings that a limit of 1 is not low enough

_NO_SLOT = Reason.FULL, Reason.RESERVED


class Journal:
    """Names may come from outside, so every line quotes them with %r."""

    __slots__ = (
        "_advice",
        "_failed_at",
        "_headlines",
        "_history",
        "_name",
        "_outbox",
        "_quota_at",
        "_quota_wait",
        "_refused_at",
        "_state",
        "_stuck_at",
        "_warned_at",
        "episode",
        "refusals",
    )

    def __init__(self, name: str, outbox: list[Callable[[], object]]) -> None:
        """Lines go to the `outbox`, to be written once the engine's lock is free."""
        self._name, self._outbox = name, outbox
        self._warned_at = self._refused_at = -math.inf
        self._failed_at = self._quota_at = self._stuck_at = -math.inf
        self._quota_wait = 0.0
        self._advice = ""  # as first given in this episode, until it has had a second look
        self._history = History()
        self.refusals: dict[Reason, int] = {}
        self.episode = 0

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        return self._history.adjustments()

    def started(self, state: str, limit: int) -> None:
        self._state, self._headlines = state, Headlines(state, limit)

    def adjusted(self, change: Adjustment, routine: bool) -> None:
        self._history.add(change)
        self._write_change(logging.DEBUG if routine else logging.INFO, change.old, change)

    def observed(self, state: str, limit: int, now: float) -> None:
        shown, previous, self._state = self._headlines, self._state, state
        news = shown.is_news(state, limit, now)
        message = "bulkhead %r: state %r -> %r, at a limit of %d"
        if news and state != shown.state:
            self._write(logging.INFO, message, shown.state, state, limit)
            shown.state = state
        elif state != previous:
            self._write(logging.DEBUG, message, previous, state, limit)
        if news and is_far(limit, shown.limit) and (changes := self.adjustments):
            last = changes[-1]
            # Its reason explains the whole move only if the two go the same way.
            same_way = (last.new > shown.limit) == (last.new > last.old)
            self._write_change(logging.INFO, shown.limit if same_way else last.old, last)

    def stuck_at_one(self, can_leave_gaps: bool, now: float) -> None:
        if now - self._stuck_at >= STUCK_SECONDS:
            self._stuck_at = now
            message = (
                "bulkhead %r is at a limit of 1, and calls still fail or queue. If one at a time is"
                " too many, as when many processes share a dependency, pass %s to leave gaps"
            )
            options = "min_limit=0" if can_leave_gaps else "min_limit=0 with policy=Auto()"
            self._write(logging.WARNING, message, options)

    def refused(
        self, reason: Reason, limit: int, now: float, advise: Callable[[Reason, float], str]
    ) -> None:
        self.refusals[reason] = self.refusals.get(reason, 0) + 1
        self._refused_at = now
        if self.episode:
            self.episode += 1
            if self._advice and now - self._warned_at >= REPEAT_SECONDS:
                # The first refusal of an overload can look like a burst. This is no burst, so it
                # gets the advice for callers who have waited in vain.
                advice = advise(Reason.TIMEOUT if reason in _NO_SLOT else reason, now)
                if advice != self._advice:
                    self._warn("is still", limit, reason, advice, now)
                self._advice = ""
        elif now - self._warned_at >= REPEAT_SECONDS:
            self.episode, self._advice = 1, advise(reason, now)
            self._warn("is", limit, reason, self._advice, now)

    def held_by_quota(self, label: str, seconds: float, now: float) -> None:
        # A far longer wait is news, even if a short one has just been logged.
        if now - self._quota_at >= REPEAT_SECONDS or seconds > max(1, 10 * self._quota_wait):
            self._quota_at, self._quota_wait = now, seconds
            message = "bulkhead %r: the quota %r is holding calls for the next %.1f s"
            self._write(logging.INFO, message, label, seconds)

    def policy_failed(self, now: float) -> None:
        if now - self._failed_at >= REPEAT_SECONDS:
            self._failed_at = now
            message = "bulkhead %r: its policy raised; the limit stays"
            self._write(logging.ERROR, message, exc_info=sys.exception())

    def tick(self, now: float) -> None:
        if self.episode and now - self._refused_at >= QUIET_SECONDS:
            self._write(
                logging.INFO, "bulkhead %r has stopped refusing calls, after %d", self.episode
            )
            self.episode = 0

    def _warn(self, verb: str, limit: int, reason: Reason, advice: str, now: float) -> None:
        self._warned_at = now
        message = f"bulkhead %r {verb} refusing calls at a limit of %d (%s): %s"
        self._write(logging.WARNING, message, limit, reason, advice)

    def _write_change(self, level: int, old: int, change: Adjustment) -> None:
        if level == logging.INFO:
            self._headlines.limit = change.new
        self._write(
            level,
            "bulkhead %r: limit %d -> %d: %s (in flight %d, p95 %.1f ms, errors %.0f%%)",
            old,
            change.new,
            change.reason,
            change.in_flight,
            change.p95 * 1000,
            change.error_rate * 100,
            extra={"bulkhead": self._name, "adjustment": change},
        )

    def _write(self, level: int, message: str, *args: object, **options: Any) -> None:
        self._outbox.append(partial(logger.log, level, message, self._name, *args, **options))
