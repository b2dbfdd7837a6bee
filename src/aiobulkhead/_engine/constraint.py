"""The one form of whatever can hold a call back besides the limit."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Protocol

from .._types import Reason
from .ticket import FREE, Ticket


class Slots(Protocol):
    """What a constraint may know of the semaphore."""

    in_flight: int
    mean_hold: float

    def capacity(self, now: float) -> int:
        """The limit, or the lowest cap if that is lower."""


class Constraint:
    """A pause, a quota, a fleet's share, a reserve. By default it holds nothing back.

    Its methods run under the limiter's lock, so they are quick and do no I/O.
    """

    reason = Reason.FULL  # what a caller is told when this is in the way
    label = ""  # names a quota in stats(), the metrics and the log
    units: Mapping[str, float] = FREE  # of cost, each with the most that one call may cost

    def cap(self, now: float) -> int | None:
        """The most calls in flight, if it sets that. Also read outside the lock."""
        return None

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        """Seconds until it is worth asking again: 0 to go now, or inf to wait for a change."""
        cap = self.cap(now)
        return 0.0 if cap is None or slots.in_flight < cap else inf

    def narrower(self) -> "Constraint | None":
        """For a call's own constraint, which has just delayed it but may not delay its whole line.

        The call then moves to the line of the constraint that is returned, which has no narrower.
        """
        return None

    def watch(self, wake: Callable[[], None]) -> bool:
        """For a call's own constraint, which has just delayed it: may its line be set aside?

        If this returns True, the line costs nothing, and is not asked again until the delay is up
        or `wake` is called. Call that, under the lock, when the delay may have become shorter.
        """
        return False

    def least_wait(self, ticket: Ticket, now: float) -> float:
        """Seconds that a newcomer is sure to wait, behind those who are queued."""
        return 0.0

    def check(self, cost: Mapping[str, float]) -> None:
        """Raise ValueError if the cost could never fit."""

    def admitted(self, ticket: Ticket, now: float) -> None:
        """The call takes its slot."""

    def blocked(self, ticket: Ticket, now: float) -> None:
        """The call has arrived and cannot go at once, whatever stops it."""

    def queued(self, ticket: Ticket, change: int) -> None:
        """The call joins the queue (+1) or leaves it (-1)."""

    def cancelled(self, ticket: Ticket, now: float) -> None:
        """The call was admitted, but its caller left before it ran. `released` follows."""

    def charged(self, ticket: Ticket, previous: Mapping[str, float], now: float) -> None:
        """The call's cost has been corrected."""

    def released(self, ticket: Ticket, now: float) -> None:
        """The call gives up its slot."""

    def enforced(self, now: float) -> None:
        """A dry run has ended, in which calls were admitted whatever the delay."""

    def forked(self) -> None:
        """This is a child process, in which no call is in flight or queued."""

    def needs_thread(self, thread: int) -> bool:
        """Whether it could hold calls back for ever while that thread's event loop is blocked."""
        return False

    def pending(self, now: float) -> bool:
        """Whether forgetting an idle bulkhead would let calls past that this still holds back."""
        return False

    def expired(self, now: float) -> bool:
        """Whether it has been lifted for good."""
        return False
