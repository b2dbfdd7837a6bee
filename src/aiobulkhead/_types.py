"""The words that every layer shares: outcomes, priorities, refusals and snapshots."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from types import MappingProxyType
from typing import Any, ClassVar


class Outcome(StrEnum):
    """What a finished call says about the dependency."""

    SUCCESS = "success"
    FAILURE = "failure"  # it went wrong, with no sign that load is the cause
    OVERLOAD = "overload"  # a 429, a 503, a timeout
    IGNORE = "ignore"  # says nothing of the dependency


class Priority(IntEnum):
    """Under overload, the lowest is refused first."""

    LOW = 0
    NORMAL = 1
    HIGH = 2
    CRITICAL = 3


class Reason(StrEnum):
    """Why a call was refused. Later releases may add members."""

    FULL = "full"
    TIMEOUT = "timeout"
    QUEUE_FULL = "queue_full"
    SHED = "shed"
    RESERVED = "reserved"
    CLOSED = "closed"
    PAUSED = "paused"
    NO_SHARE = "no_share"
    MAX_TOTAL = "max_total"
    QUOTA = "quota"


ADVICE = {
    Reason.FULL: "every slot is taken; pass max_wait= to wait out a burst",
    Reason.TIMEOUT: "no slot came free within max_wait; retry later",
    Reason.QUEUE_FULL: "too many callers are waiting; raise max_waiting= or lower max_wait=",
    Reason.SHED: "the queue is too long for max_wait (shed_early); retry later",
    Reason.RESERVED: (
        "the free slots are kept for higher priorities, or for tenants and kinds that hold fewer;"
        " pass max_wait= to wait"
    ),
    Reason.CLOSED: "it is pinned at 0; call unpin(), or pass max_wait= to wait for that",
    Reason.PAUSED: (
        "calls are paused, as the server asked (Retry-After) or as min_limit=0 allows while it"
        " struggles; retry later, or raise max_wait= unless waiting ties up a worker"
    ),
    Reason.NO_SHARE: "this process's share of the fleet's cap is taken; pass max_wait= to wait",
    Reason.MAX_TOTAL: "too many requests are open over all hosts; raise max_total= or max_wait=",
    Reason.QUOTA: "a quota is used up; retry later, or raise max_wait= to wait for it",
}


class BulkheadFull(Exception):
    """The bulkhead did not admit the call, so nothing was sent.

    Args:
        name: The bulkhead's name.
        limit: Its limit at the time.
        reason: What stood in the way.
        retry_after: The seconds until a quota or a pause would admit a retry, or None if unknown.
    """

    def __init__(
        self, name: str, limit: int, reason: Reason = Reason.FULL, retry_after: float | None = None
    ) -> None:
        self.name, self.limit, self.reason = name, limit, Reason(reason)
        self.retry_after = retry_after
        message = f"bulkhead {name!r} (limit {limit}) refused a call: {ADVICE[self.reason]}"
        super().__init__(message if retry_after is None else f"{message} ({retry_after:.3g} s)")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.limit, self.reason, self.retry_after), self.__dict__


def causes(exc: BaseException) -> Iterator[BaseException]:
    """`exc`, what it was raised from, and the members of any group among them, each once."""
    pending, seen = [exc], set()
    while pending:
        exc = pending.pop()
        if id(exc) in seen:
            continue
        seen.add(id(exc))
        yield exc
        if isinstance(exc, BaseExceptionGroup):
            pending.extend(exc.exceptions)
        if exc.__cause__ is not None:
            pending.append(exc.__cause__)


def is_refusal(exc: BaseException) -> bool:
    """Whether `exc` is a `BulkheadFull`, was raised from one, or is a group that holds one."""
    return any(isinstance(cause, BulkheadFull) for cause in causes(exc))


@dataclass(frozen=True, repr=False)
class Stats:
    """A bulkhead at one moment. Times are in seconds.

    Attributes:
        name, limit, in_flight, waiting: As on the bulkhead.
        samples: Calls in the window, which holds the latest 100 that were not ignored.
        p50, p95, p99: Quantiles of their latency, or 0 if there are none.
        error_rate: The part of them that ended in `FAILURE` or `OVERLOAD`.
        admitted, rejected, rejected_by_reason: Counts over the bulkhead's life.
        would_reject: Calls admitted only because `enforce` was false.
        state: What the policy is doing, in words, or "pinned".
        oldest_call_age: Of the calls in flight, or 0 if there are none.
        baseline: The latency that `Auto` takes to be normal, once it is known.
        kinds, tenants: The five of each that hold the most slots, with how many.
        kind_limits: The kinds that are held under a limit of their own.
        held_by_quota: The quotas that hold calls back, and until when, since the epoch.
    """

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

    # Set on each snapshot, but not fields: programs write `asdict(stats)` to fixed columns.
    baseline: ClassVar[float | None] = None
    kinds: ClassVar[Mapping[str, int]] = MappingProxyType({})
    tenants: ClassVar[Mapping[Hashable, int]] = MappingProxyType({})
    kind_limits: ClassVar[Mapping[str | None, int]] = MappingProxyType({})
    held_by_quota: ClassVar[Mapping[str, float]] = MappingProxyType({})

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


@dataclass(frozen=True, slots=True)
class Adjustment:
    """One change of limit, with the window's figures at that moment.

    Attributes:
        old, new: The limit before and after.
        reason: Why, in words.
        time: Seconds since the epoch.
        in_flight, samples, p95, error_rate: As in `Stats`.
    """

    old: int
    new: int
    reason: str
    time: float
    in_flight: int
    samples: int
    p95: float
    error_rate: float
