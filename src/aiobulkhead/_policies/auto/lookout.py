"""Notices that other processes are dipping, without refusing a call to find out.

A process that joins a busy dependency takes the others' queue for normal, and would crowd them out.
Its one clue is that latency falls whenever a dip is due.
"""

from __future__ import annotations

import math

# The most that one dip counts for, and what each one costs, in standard errors.
STRONGEST, SCEPTICISM = 5.0, 1.0
# Evidence needed at first. Less has a healthy process join a fleet that is not there.
CONVINCING = 1.2
# Latency differs by about this much from one moment to the next, however many calls are timed.
DRIFT = 0.02


class Lookout:
    __slots__ = ("_dips", "_evidence", "_noise")

    def __init__(self) -> None:
        self._dips = 0
        self._evidence = self._noise = 0.0

    def convinced_by(self, before: float, after: float, error: float) -> bool:
        """`before` and `after` are by how much latency exceeded that during the dip."""
        self._dips += 1
        if (mean := (before + after) / 2) < 0:  # no dip does that, so it shows what chance can do
            self._noise += (mean**2 - self._noise) / min(self._dips, 8)
        strength = min(before, after) / math.sqrt(max(error**2 + DRIFT**2, self._noise))
        self._evidence = max(0.0, self._evidence + min(strength, STRONGEST) - SCEPTICISM)
        # The longer it looks, the more chances it gives to coincidence.
        return self._evidence > CONVINCING + 1.5 * math.log(self._dips)
