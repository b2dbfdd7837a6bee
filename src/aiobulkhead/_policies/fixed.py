"""A limit that only an operator changes."""

from dataclasses import dataclass

from .._types import Outcome
from .protocol import Controller, Load


@dataclass(frozen=True)
class Fixed:
    """Keep `initial_limit`, or whatever `resize()` last set."""

    def start(self) -> Controller:
        return _FixedController()


class _FixedController:
    state = "fixed"
    interval = 1.0

    def record(self, began: float, latency: float, held: float, outcome: Outcome) -> None:
        pass

    def tick(self, load: Load) -> None:
        return None
