"""What a bulkhead tells its operator: snapshots, changes of limit, and the log."""

import logging
import math
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from ._errors import ADVICE, Reason

logger = logging.getLogger("aiobulkhead")

HISTORY = 50  # adjustments kept
QUIET_SECONDS = 5.0  # without a refusal, after which refusals have stopped
REPEAT_SECONDS = 60.0  # between two warnings, or two reports of a broken policy


@dataclass(frozen=True, slots=True)
class Stats:
    """A bulkhead at one moment. Times are in seconds."""

    name: str
    limit: int
    in_flight: int
    waiting: int
    samples: int
    p50: float
    p95: float
    p99: float
    error_rate: float
    admitted: int
    rejected: int
    rejected_by_reason: Mapping[Reason, int]
    would_reject: int
    state: str
    oldest_call_age: float


@dataclass(frozen=True, slots=True)
class Adjustment:
    """One change of limit, with the window's figures at that moment."""

    old: int
    new: int
    reason: str
    time: float  # seconds since the epoch
    in_flight: int
    samples: int
    p95: float
    error_rate: float


class Journal:
    """Names may come from outside, so every line quotes them with %r."""

    __slots__ = (
        "_failed_at",
        "_history",
        "_name",
        "_refused_at",
        "_warned_at",
        "episode",
        "refusals",
    )

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned_at = self._refused_at = self._failed_at = -math.inf
        self._history = b""  # packed: as objects it would be most of an idle bulkhead's memory
        self.refusals: dict[Reason, int] = {}
        self.episode = 0  # refusals since the warning, until they stop

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        return tuple(Adjustment(*row) for row in self._rows())

    def _rows(self) -> list[tuple[Any, ...]]:
        return pickle.loads(zlib.decompress(self._history)) if self._history else []

    def adjusted(self, change: Adjustment, routine: bool) -> None:
        rows = [*self._rows()[1 - HISTORY :], astuple(change)]
        self._history = zlib.compress(pickle.dumps(rows), 1)
        logger.log(
            logging.DEBUG if routine else logging.INFO,
            "bulkhead %r: limit %d -> %d: %s (in flight %d, p95 %.1f ms, errors %.0f%%)",
            *(self._name, change.old, change.new, change.reason),
            *(change.in_flight, change.p95 * 1000, change.error_rate * 100),
            extra={"bulkhead": self._name, "adjustment": change},
        )

    def refused(self, reason: Reason, limit: int, now: float) -> None:
        self.refusals[reason] = self.refusals.get(reason, 0) + 1
        self._refused_at = now
        if self.episode:
            self.episode += 1
        elif now - self._warned_at >= REPEAT_SECONDS:
            self._warned_at, self.episode = now, 1
            logger.warning(
                "bulkhead %r is refusing calls at a limit of %d (%s): %s",
                *(self._name, limit, reason, ADVICE[reason]),
            )

    def tick(self, now: float) -> None:
        if self.episode and now - self._refused_at >= QUIET_SECONDS:
            logger.info(
                "bulkhead %r has stopped refusing calls, after %d", self._name, self.episode
            )
            self.episode = 0

    def policy_failed(self, now: float) -> None:
        if now - self._failed_at >= REPEAT_SECONDS:
            self._failed_at = now
            logger.exception("bulkhead %r: its policy raised; the limit stays", self._name)
