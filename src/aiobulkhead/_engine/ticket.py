"""One call, as the engine keeps it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, Final, Protocol

from .._permit import Cost, Permit
from .._types import BulkheadFull, Outcome, Priority

NORMAL: Final = Priority.NORMAL  # a global is quicker to look up than an enum's member
FREE: Final[Mapping[str, float]] = MappingProxyType({})

# A ticket's states. HANDED: it has been given a slot, and its waiter has yet to wake.
NEW, WAITING, HANDED, RUNNING, ENDED = range(5)


class Waiter(Protocol):
    """A task or a thread that waits for its ticket."""

    def wake(self) -> bool:
        """Have it look at its ticket again. Never blocks. False if it can never run."""


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class Issuer(Protocol):
    """What a ticket needs of its limiter."""

    @property
    def clock(self) -> Clock: ...

    def charge(self, ticket: Ticket, cost: Cost) -> None: ...


class Ticket(Permit):
    """A call from its arrival to its end."""

    # What most calls use has a slot. The rest costs a call nothing until it is set.
    __slots__ = (
        *("_issuer", "max_wait", "priority", "kind", "tenant", "constraint", "state", "began"),
        *("concurrency", "latency", "outcome", "loop", "owner", "waiter", "arrived", "alarm"),
        *("__dict__", "__weakref__"),
    )

    # Set on the way in.
    began: float
    concurrency: int  # calls in flight, itself included
    owner: int  # identifies its task or thread, without keeping that alive

    cost = FREE
    patient = False  # exempt from max_waiting, and never displaced
    on_hold = False  # it has its slot but waits for something else, so the policy must not see it
    sent: int | None = None
    received: int | None = None
    streamed = False
    unreachable = False  # it failed because no connection could be made
    claim: Any = None  # whatever its own constraint knows of it

    # Set if it cannot go at once.
    arrived: float
    alarm: float  # when its waiter should look again, though nobody has woken it
    refusal: BulkheadFull | None = None

    def __init__(
        self,
        issuer: Issuer,
        max_wait: float | None,
        priority: int = NORMAL,
        kind: str | None = None,
        tenant: Hashable = None,
    ) -> None:
        self._issuer = issuer
        self.max_wait = max_wait
        self.priority = priority
        self.kind = kind
        self.tenant = tenant
        self.constraint: Any = None  # a Constraint on this call alone
        self.state = NEW
        self.began = 0.0
        self.loop: Any = None  # the asyncio loop whose closing would abandon it
        self.waiter: Waiter | None = None
        self.latency: float | None = None
        self.outcome: Outcome | None = None

    def report(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Outcome):
            raise TypeError(f"outcome must be an Outcome, not {outcome!r}")
        self.stop_clock()
        self.outcome = outcome

    def charge(self, cost: Cost) -> None:
        self._issuer.charge(self, cost)

    def stop_clock(self) -> None:
        if self.latency is None:
            self.latency = self._issuer.clock.monotonic() - self.began

    def restart_clock(self) -> None:
        """After a wait for something else: waiting is never latency."""
        self.began, self.on_hold = self._issuer.clock.monotonic(), False
