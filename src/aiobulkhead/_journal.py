"""What a bulkhead tells its operator: the log, and the history of its limit."""

import logging
import math
import pickle
import sys
import zlib
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any

from ._types import Adjustment, Reason

logger = logging.getLogger("aiobulkhead")

HISTORY = 50  # adjustments kept
QUIET_SECONDS = 5.0  # without a refusal, after which refusals have stopped
REPEAT_SECONDS = 60.0  # between two lines about refusals, a quota, or a broken policy

_NO_SLOT = Reason.FULL, Reason.RESERVED


class Journal:
    """Names may come from outside, so every line quotes them with %r."""

    __slots__ = (
        "_advice",
        "_failed_at",
        "_history",
        "_name",
        "_quiet",
        "_quota_at",
        "_quota_wait",
        "_refused_at",
        "_warned_at",
        "episode",
        "outbox",
        "refusals",
    )

    def __init__(self, name: str, quiet: bool = False) -> None:
        self._name, self._quiet = name, quiet
        self._warned_at = self._refused_at = self._failed_at = self._quota_at = -math.inf
        self._quota_wait = 0.0
        self._advice = ""  # as first given in this episode, until it has had a second look
        self._history = b""  # packed by column: as objects it is most of an idle bulkhead's memory
        self.outbox: list[Callable[[], object]] = []
        self.refusals: dict[Reason, int] = {}
        self.episode = 0

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        return tuple(Adjustment(*row) for row in self._rows())

    def adjusted(self, change: Adjustment, routine: bool) -> None:
        rows = [*self._rows()[1 - HISTORY :], astuple(change)]
        self._history = zlib.compress(pickle.dumps(list(zip(*rows, strict=True))))
        self._write(
            logging.DEBUG if routine else logging.INFO,
            "bulkhead %r: limit %d -> %d: %s (in flight %d, p95 %.1f ms, errors %.0f%%)",
            *(change.old, change.new, change.reason),
            *(change.in_flight, change.p95 * 1000, change.error_rate * 100),
            extra={"bulkhead": self._name, "adjustment": change},
        )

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

    def _rows(self) -> list[tuple[Any, ...]]:
        columns = pickle.loads(zlib.decompress(self._history)) if self._history else ()
        return list(zip(*columns, strict=True))

    def _write(self, level: int, message: str, *args: object, **options: Any) -> None:
        if not self._quiet:
            self.outbox.append(partial(logger.log, level, message, self._name, *args, **options))
