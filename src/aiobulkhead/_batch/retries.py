"""Which failed calls are repeated, and after how long."""

import random
from collections.abc import Collection

from .._outcomes.defaults import is_hopeless
from .._outcomes.waits import retry_after_in
from .._types import Outcome, is_refusal
from .circuit import CircuitState
from .jobs import Job
from .options import ExceptionTypes

# Seconds before a first retry, doubling up to the longest, which outlasts a quota's minute.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 60.0
DOUBLINGS = 7  # enough to reach the longest; thousands would overflow a float


class Retries:
    def __init__(self, most: int, retry_on: ExceptionTypes) -> None:
        types = tuple(retry_on) if isinstance(retry_on, Collection) else (retry_on,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
            raise TypeError(f"retry_on must hold subclasses of Exception, not {retry_on!r}")
        self._most, self._types = most, types

    def pause(self, job: Job, error: BaseException, outcome: Outcome | None) -> float | None:
        """Seconds until the next attempt, or None if this error is the item's last."""
        # Another bulkhead's refusal says nothing of our dependency, and nothing was sent.
        unsent = outcome is Outcome.IGNORE and is_refusal(error)
        transient = outcome is Outcome.OVERLOAD or unsent or isinstance(error, self._types)
        return _backoff(job, error) if transient and self._may_retry(job, error) else None

    def pause_to_reconnect(
        self, job: Job, error: BaseException, outcome: Outcome | None, circuit: CircuitState
    ) -> float | None:
        """The same, after a call that could not connect."""
        if not self._may_retry(job, error):
            return None
        if circuit is CircuitState.OPEN:
            return 0.0  # the circuit holds it for as long as is needed
        if circuit is CircuitState.CLOSED and job.connect_failures == 1:
            return _backoff(job, error)  # by then it is known whether an outage has begun
        return self.pause(job, error, outcome)

    def _may_retry(self, job: Job, error: BaseException) -> bool:
        return (
            job.attempts <= self._most and isinstance(error, Exception) and not is_hopeless(error)
        )


def _backoff(job: Job, error: BaseException) -> float:
    backoff = min(FIRST_BACKOFF * 2.0 ** min(job.attempts - 1, DOUBLINGS), LONGEST_BACKOFF)
    return (retry_after_in(error) or 0) + backoff * random.uniform(0.5, 1)
