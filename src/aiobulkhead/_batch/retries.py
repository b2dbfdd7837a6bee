"""Which failed calls are repeated, and after how long."""

import random
from collections.abc import Collection

from .._outcomes.defaults import is_hopeless
from .._outcomes.waits import retry_after_in
from .._types import Outcome, is_refusal
from .options import ExceptionTypes

# Seconds before a first retry, doubling up to the longest, which outlasts a quota's minute.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 60.0
DOUBLINGS = 7  # that reach the longest


class Retries:
    def __init__(self, most: int, retry_on: ExceptionTypes) -> None:
        types = tuple(retry_on) if isinstance(retry_on, Collection) else (retry_on,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
            raise TypeError(f"retry_on must hold subclasses of Exception, not {retry_on!r}")
        self._most, self._types = most, types

    def pause(self, attempts: int, error: BaseException, outcome: Outcome | None) -> float | None:
        """Seconds until the next attempt, or None if this error is the item's last."""
        if attempts > self._most or not isinstance(error, Exception):
            return None
        # Another bulkhead's refusal says nothing of our dependency, and nothing was sent.
        unsent = outcome is Outcome.IGNORE and is_refusal(error)
        passing = outcome is Outcome.OVERLOAD or unsent or isinstance(error, self._types)
        if not passing or is_hopeless(error):
            return None
        backoff = min(FIRST_BACKOFF * 2.0 ** min(attempts - 1, DOUBLINGS), LONGEST_BACKOFF)
        return (retry_after_in(error) or 0) + backoff * random.uniform(0.5, 1)
