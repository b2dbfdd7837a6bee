"""One bulkhead's rules for turning an exception into an outcome."""

import asyncio
import math
import sys
from collections.abc import Callable, Collection

from .. import _checks
from .._journal import logger
from .._types import Outcome
from .._window import Window, quantile
from .defaults import outcome_of_exception

Classify = Callable[[Exception], Outcome | None]
ExceptionTypes = type[BaseException] | Collection[type[BaseException]]

# A cancelled call counts as overload if it ran for this many times the p95 of successful calls,
# since a timeout around the block is then the likely cause.
OVERDUE_FACTOR = 3
# Seconds. A call cancelled sooner is never overload: one slow turn of the event loop takes as long.
OVERDUE_FLOOR = 0.02
# Fewer successes than this do not show how long calls usually take.
FEWEST_SUCCESSES = 5


class Classifier:
    __slots__ = ("_classify", "_overdue_after", "_overload_on", "_window")

    def __init__(
        self, overload_on: ExceptionTypes, classify: Classify | None, window: Window
    ) -> None:
        types = tuple(overload_on) if isinstance(overload_on, Collection) else (overload_on,)
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
            raise TypeError(f"overload_on must hold exception types, not {overload_on!r}")
        _checks.optional_function("classify", classify)
        self._overload_on, self._classify, self._window = types, classify, window
        self._overdue_after = math.inf

    def outcome(self, exc: BaseException, latency: float) -> Outcome:
        """Never raises: the caller's own exception is the one that must get out."""
        trio_cancelled = getattr(sys.modules.get("trio"), "Cancelled", asyncio.CancelledError)
        if isinstance(exc, (asyncio.CancelledError, trio_cancelled)):
            return self._outcome_of_cancellation(latency)
        if self._classify is not None and isinstance(exc, Exception):
            try:
                if (outcome := self._classify(exc)) is not None:
                    return Outcome(outcome)
            except Exception:
                logger.exception("classify failed on a %s; using the default", type(exc).__name__)
        return outcome_of_exception(exc, self._overload_on)

    def _outcome_of_cancellation(self, latency: float) -> Outcome:
        if latency < OVERDUE_FLOOR:
            return Outcome.IGNORE
        # An outage empties the window of successes, so the last threshold is kept.
        if len(successes := self._window.successes()) >= FEWEST_SUCCESSES:
            self._overdue_after = OVERDUE_FACTOR * quantile(successes, 0.95)
        return Outcome.OVERLOAD if latency > self._overdue_after else Outcome.IGNORE
