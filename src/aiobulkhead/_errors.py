"""The refusal, and how to recognise one that another library has wrapped."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any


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


ADVICE = {
    Reason.FULL: "every slot is taken; pass max_wait= to wait for one",
    Reason.TIMEOUT: "no slot came free in time; raise max_wait= to wait longer",
    Reason.QUEUE_FULL: "too many callers are waiting; raise max_waiting= or lower max_wait=",
    Reason.SHED: "the queue is too long (shed_early); retry later or raise max_wait=",
    Reason.RESERVED: "the free slots are kept for higher priorities; pass max_wait= to wait",
    Reason.CLOSED: "it is pinned at 0; call unpin(), or pass max_wait= to wait for that",
    Reason.PAUSED: "the host asked for a pause (Retry-After); raise max_wait= to wait it out",
    Reason.NO_SHARE: "this process's share of the fleet's cap is taken; pass max_wait= to wait",
    Reason.MAX_TOTAL: "too many requests are open over all hosts; raise max_total= or max_wait=",
}


class BulkheadFull(Exception):
    """The bulkhead did not admit the call, so nothing was sent."""

    def __init__(self, name: str, limit: int, reason: Reason = Reason.FULL) -> None:
        self.name, self.limit, self.reason = name, limit, Reason(reason)
        super().__init__(f"bulkhead {name!r} (limit {limit}) refused a call: {ADVICE[self.reason]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.limit, self.reason), self.__dict__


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
