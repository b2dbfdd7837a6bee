"""An experiment holds the limit at some level, times the calls, and compares them with another's.

A `Search` goes down to the knee, a `Dip` briefly lower, and a `Climb` or a `Retest` upwards.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from .demand import Demand
from .knowledge import Knowledge
from .steady import Steady

BURST = 0.25  # call times after a rise that are not timed; fewer take its own burst for a queue


@dataclass(slots=True)
class Experiment(ABC):
    slots: float
    reason: str

    @abstractmethod
    def step(self, known: Knowledge, demand: Demand) -> Steady | Experiment | None:
        """Judge the calls that have been timed. Returns what comes next, once it is over."""


def skip_burst(known: Knowledge, raised_at: float) -> None:
    known.timeline.cursor = raised_at + BURST * known.baseline.call_time
