"""Telling a cached reply from a fresh one. A cache keeps the old `Date`, and may add no `Age`."""

import math
from collections.abc import Mapping

from ..._outcomes.times import parse_date, parse_number

# Seconds by which a reply may seem old. The clocks of one host's servers differ by about as much.
OLDEST_FRESH = 5.0
# Old replies in a row whose dates keep pace with our clock, which show that the server's clock has
# stepped back. With fewer, a crawl through a cache looks like that.
CLOCK_STEP_EVIDENCE = 4


class ServerClock:
    def __init__(self) -> None:
        self._offset = -math.inf  # its time less ours, by the freshest reply
        self._last_old = self._last_old_offset = -math.inf
        self._in_step = 0

    def is_cached(self, headers: Mapping[str, str], sent: float, now: float) -> bool:
        """Whether the reply was made well before its request was sent."""
        if parse_number(headers.get("age", "0")) > OLDEST_FRESH:
            return True
        if math.isnan(date := parse_date(headers.get("date", ""))):
            return False
        if date + OLDEST_FRESH < sent + self._offset and not self._has_stepped_back(date, sent):
            return True
        if date + OLDEST_FRESH < sent + self._offset:
            self._offset = -math.inf
        self._offset, self._in_step = max(self._offset, date - now), 0
        return False

    def _has_stepped_back(self, date: float, sent: float) -> bool:
        if abs(date - sent - self._last_old_offset) > OLDEST_FRESH:
            self._in_step, self._last_old_offset = 0, date - sent
        elif date > self._last_old:
            self._in_step += 1
        self._last_old = date
        return self._in_step >= CLOCK_STEP_EVIDENCE
