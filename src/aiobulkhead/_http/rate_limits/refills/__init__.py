"""The ways in which a quota comes back. A budget starts with one, and changes it on evidence."""

import math

from ...._outcomes.quota_headers import Reading
from ..reckoning import Reckoning
from ..sighting import ResetRule
from .base import Refill
from .bucket import SteadyRefill
from .sliding_log import SlidingLog, UnstatedRefill
from .window import FixedWindow

__all__ = ["BY_RESET_RULE", "FixedWindow", "Refill", "SteadyRefill", "first_guess"]

BY_RESET_RULE: dict[ResetRule, type[Refill]] = {
    ResetRule.PROPORTIONAL: SteadyRefill,
    ResetRule.CONSTANT: SlidingLog,
    ResetRule.COUNTDOWN: FixedWindow,
}


def first_guess(reckoning: Reckoning, reading: Reading) -> Refill:
    if reading.steady:
        return SteadyRefill(reckoning, reading)
    if math.isnan(reading.reset):
        return UnstatedRefill(reckoning, reading)
    return FixedWindow(reckoning, reading)
