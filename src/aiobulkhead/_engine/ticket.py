"""One call, as the engine keeps it. Only the engine changes it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import TYPE_CHECKING, Final, Protocol

from .._types import BulkheadFull, Outcome, Priority

if TYPE_CHECKING:
    from .constraint import Constraint
    from .queue import WaitLane
    from .total import Total


class State(Enum):
    NEW = auto()
    WAITING = auto()
    HANDED = auto()  # it has been given a slot, and its waiter has yet to wake
    RUNNING = auto()
    ENDED = auto()


NEW, WAITING, HANDED, RUNNING, ENDED = State
NORMAL: Final = Priority.NORMAL
FREE: Final[Mapping[str, float]] = MappingProxyType({})


class Waiter(Protocol):
    """A task or a thread that waits for its ticket."""

    def wake(self) -> bool:
        """Have it look at its ticket again. Never blocks. False if it can never run."""


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class Ticket:
    """A call from its arrival to its end."""

    __slots__ = (
        "_callers_time",
        "_time_to_headers",
        "alarm",
        "arrived",
        "began",
        "borrower",
        "concurrency",
        "constraint",
        "cost",
        "kind",
        "lane",
        "latency",
        "lender",
        "loop",
        "max_wait",
        "outcome",
        "owner",
        "patient",
        "priority",
        "refusal",
        "state",
        "tenant",
        "total",
        "unreachable",
        "waiter",
    )

    # Set on the way in.
    loop: object  # on which it was made, or None on a plain thread
    owner: int  # identifies its task or thread, without keeping that alive
    concurrency: int  # calls in flight when it began, itself included
    arrived: float  # if it had to wait
    alarm: float  # when its waiter should look again, though nobody has woken it

    def __init__(
        self,
        max_wait: float | None,
        priority: int = NORMAL,
        kind: str | None = None,
        tenant: Hashable = None,
    ) -> None:
        self.state = NEW
        self.max_wait = max_wait
        self.priority = priority
        self.kind = kind
        self.tenant = tenant
        # What it needs besides a slot.
        self.cost = FREE
        self.constraint: Constraint | None = None  # on this call alone
        self.total: Total | None = None
        self.lender: Ticket | None = None  # a running call whose slot it may use
        # While it waits.
        self.patient = False  # exempt from max_waiting, and never displaced
        self.lane: WaitLane | None = None
        self.waiter: Waiter | None = None
        self.refusal: BulkheadFull | None = None
        # While it runs.
        self.began = 0.0
        self.borrower: Ticket | None = None
        self.latency: float | None = None  # None until it has been answered
        self.outcome: Outcome | None = None
        self.unreachable = False  # it failed because no connection could be made
        self._callers_time = 0.0  # seconds that it spent waiting on its own caller
        self._time_to_headers: float | None = None  # of a stream whose first chunk has yet to come

    def costs(self, cost: Mapping[str, float]) -> None:
        self.cost = cost

    def needs(
        self, constraint: Constraint | None, total: Total | None, lender: Ticket | None
    ) -> None:
        self.constraint, self.total, self.lender = constraint, total, lender

    def be_patient(self) -> None:
        self.patient = True

    def shorten_wait(self, seconds: float) -> None:
        """Before it arrives: its caller has only this long."""
        if self.max_wait is None or seconds < self.max_wait:
            self.max_wait = max(0.0, seconds)

    def waits_with(self, waiter: Waiter) -> None:
        self.waiter = waiter

    def pass_uncounted(self) -> None:
        """A finalizer has interrupted the engine, and its call can neither wait nor be put off."""
        self.state = ENDED

    def take_refusal(self) -> BulkheadFull | None:
        """Left on the ticket, its traceback would keep the caller's frames alive in a cycle."""
        refusal, self.refusal = self.refusal, None
        return refusal

    @property
    def can_lend(self) -> bool:
        return self.state is RUNNING and self.borrower is None and self.lender is None

    # How it went. Only its own caller says so, and so these need no lock.

    def elapsed(self, now: float) -> float:
        """Seconds that it has spent waiting on the dependency."""
        return max(0.0, now - self.began - self._callers_time)

    def stop_clock(self, now: float) -> None:
        if self.latency is None:
            self.latency = self.elapsed(now)

    def judge(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def fail(self, outcome: Outcome, unreachable: bool) -> None:
        """It raised. If it was a stream that never sent, all the time that it took is latency."""
        self.outcome, self.unreachable, self._time_to_headers = outcome, unreachable, None

    def waited_on_caller(self, seconds: float) -> None:
        self._callers_time += seconds

    def start_stream(self) -> None:
        """What has been answered so far are a stream's headers, so time it to its first chunk."""
        self._time_to_headers = self.latency

    def await_first_chunk(self) -> None:
        """Until that comes, let the policy see the call as unanswered."""
        if self._time_to_headers is not None:
            self.latency = None

    def first_chunk(self, now: float) -> None:
        if self._time_to_headers is not None:
            self.latency, self._time_to_headers = self.elapsed(now), None

    def final_latency(self, now: float) -> float:
        if self._time_to_headers is not None:  # a stream that never sent shows no queue
            return self._time_to_headers
        if self.latency is not None:
            return self.latency
        # Most calls never wait on their caller, and `elapsed` would add about 5% to their cost.
        return self.elapsed(now) if self._callers_time else now - self.began
