"""What a bulkhead and its policy say to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .._types import Outcome


@dataclass(slots=True)
class Load:
    """The bulkhead as a tick finds it."""

    now: float  # monotonic seconds, the clock of every `began`
    wall: float  # seconds since the epoch, on which processes roughly agree
    limit: int
    min_limit: int
    max_limit: int
    in_flight: int
    peak: int  # the most in flight since the last tick
    waiting: int
    blocked: int  # callers since the last tick who found no free slot
    overridden: bool  # since the last tick, an operator has stepped in
    running: Callable[[], list[tuple[float, float | None]]]  # (began, latency if reported yet)


@dataclass(frozen=True, slots=True)
class Decision:
    """A limit that a policy asks for. The bulkhead applies its bounds and `max_step`."""

    limit: int
    reason: str
    routine: bool = False  # a small step of a steady state, logged at DEBUG


class Controller(Protocol):
    """A policy's state for one bulkhead."""

    @property
    def state(self) -> str:
        """What it is doing, in words."""

    @property
    def interval(self) -> float:
        """Seconds until it next wants a tick. An idle bulkhead ticks later than that."""

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        """Take note of a finished call. Calls that ended in `IGNORE` are left out."""

    def tick(self, load: Load) -> Decision | None:
        """Ask for a new limit, or leave it."""


class Policy(Protocol):
    """Immutable settings, which many bulkheads can share."""

    def start(self) -> Controller:
        """Make the state for one bulkhead."""
