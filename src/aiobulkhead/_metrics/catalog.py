"""What is exported, and how each gauge is read from a bulkhead."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from .._engine.limiter import Limiter
from .._engine.readings import held_by_quota

# Seconds, from a cache hit to a long completion.
BUCKETS: tuple[float, ...] = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
BUCKETS += (1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)

CALLS = "Calls that have ended, by outcome."
REFUSALS = "Calls that were refused, by reason."
UNENFORCED = "Calls that were admitted under enforce=False but would have been refused, by reason."
DEPENDENCY_REFUSALS = "Admitted requests that failed because a dependency's bulkhead refused."
LATENCY = "Latency of calls, without the wait for a slot and without ignored calls."
WAIT = "Time that admitted calls waited for a slot."


@dataclass(frozen=True, slots=True)
class Gauge:
    name: str
    text: str
    unit: str  # as OpenTelemetry writes it
    read: Callable[[Limiter], dict[str, float]]  # by the value of `detail`, or "" if it has none
    detail: str | None = None  # a label besides the bulkhead's name
    merge: Callable[[float, float], float] = add  # over the bulkheads and processes of one name


def _mode(read: Callable[[Limiter], dict[str, float]]) -> Callable[[Limiter], dict[str, float]]:
    """A fixed limit has no state to tell of until an operator steps in."""
    return lambda limiter: {} if limiter.state == "fixed" and limiter.enforce else read(limiter)


def _held_until(limiter: Limiter) -> dict[str, float]:
    waits = held_by_quota(limiter, time.monotonic())
    return {quota: round(time.time() + seconds, 1) for quota, seconds in waits.items()}


GAUGES = (
    Gauge("limit", "Calls that may be in flight at once.", "{call}", lambda of: {"": of.limit}),
    Gauge("in_flight", "Calls that hold a slot.", "{call}", lambda of: {"": of.in_flight}),
    Gauge("waiting", "Callers who wait for a slot.", "{call}", lambda of: {"": of.waiting}),
    Gauge(
        "state",
        "Bulkheads whose policy is in this state.",
        "{bulkhead}",
        _mode(lambda of: {str(of.state): 1}),
        detail="state",
    ),
    Gauge(
        "pinned",
        "Bulkheads whose limit is pinned.",
        "{bulkhead}",
        _mode(lambda of: {"": int(of.governor.pinned is not None)}),
    ),
    Gauge(
        "unenforced",
        "Bulkheads that admit every call, under enforce=False.",
        "{bulkhead}",
        _mode(lambda of: {"": int(not of.enforce)}),
    ),
    Gauge(
        "quota_held_until",
        "Unix time until which a quota holds calls back.",
        "s",
        _held_until,
        detail="quota",
        merge=max,
    ),
)
