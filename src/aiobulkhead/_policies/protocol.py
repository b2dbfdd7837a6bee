"""What a bulkhead and its policy say to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .._types import Outcome


@dataclass(slots=True)
class Load:
    """The bulkhead as a tick finds it.

    Attributes:
        now: Monotonic seconds, the clock of every `began`.
        wall: Seconds since the epoch, on which processes roughly agree.
        limit, min_limit, max_limit: The policy's limit and its bounds.
        in_flight, waiting: Calls that hold a slot, and callers whom more slots would help.
        peak: The most in flight since the last tick.
        blocked: Callers since the last tick who found no free slot.
        overridden: Whether an operator has stepped in since the last tick.
        running: Lists each call in flight as (began, latency if it has been reported).
    """

    now: float
    wall: float
    limit: int
    min_limit: int
    max_limit: int
    in_flight: int
    peak: int
    waiting: int
    blocked: int
    overridden: bool
    running: Callable[[], list[tuple[float, float | None]]]


@dataclass(frozen=True, slots=True)
class Decision:
    """A limit that a policy asks for. The bulkhead applies its bounds and `max_step`.

    Args:
        limit: The new limit.
        reason: Why, in words, for the log and `adjustments`.
        routine: It is a small step of a steady state, to be logged at DEBUG and not at INFO.
    """

    limit: int
    reason: str
    routine: bool = False


class Controller(Protocol):
    """A policy's state for one bulkhead."""

    @property
    def state(self) -> str:
        """What it is doing, in words."""

    @property
    def interval(self) -> float:
        """Seconds until it next wants a tick. An idle bulkhead ticks later than that."""

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        """Take note of a finished call. Calls that ended in `IGNORE` are left out.

        Args:
            began: When it got its slot, on the clock of `Load.now`.
            latency: Seconds until its answer.
            held: Seconds until it gave the slot back.
            outcome: How it went.
        """

    def tick(self, load: Load) -> Decision | None:
        """Ask for a new limit, given the `load`, or return None to leave it."""


class Policy(Protocol):
    """Immutable settings, which many bulkheads can share."""

    def start(self) -> Controller:
        """Make the state for one bulkhead."""
