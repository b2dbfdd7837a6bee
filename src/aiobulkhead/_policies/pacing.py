"""Spacing the requests to a site that refuses some and states no quota.

A limit on concurrency cannot go below one slot, which may still be too fast. A *stall* is a run of
refusals, during which requests back off. When stalls take up most of the time, the site's rate is
the requests that it accepted from the end of one to the end of the next. The pacer keeps to that
rate and then speeds up, ever faster as in CUBIC, until it is refused again or is not needed.
"""

import math

# Refusals in a row that make a stall. With fewer, stray 503s make them; more are more waste.
STALL = 4
# Seconds between requests in a stall: at first, and at most. It doubles with each refusal.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 30.0
# Seconds between paced requests, at most. A site that seems slower than this had an outage.
LONGEST_GAP = 60.0
# The nth success in a row shortens the gap by n times this. More is refused more often; less is
# slower to find that the site allows more.
SPEEDUP = 0.0005
# The first gap includes our own backing off, so each success also takes this part off it until the
# site refuses again. With none, a small job at three requests a second takes a quarter longer.
HASTE = 0.1


class Pacer:
    def __init__(self) -> None:
        self.gap = 0.0  # seconds between requests, once the site's rate is known
        self._backoff = 0.0
        self._credit = 0  # requests that may skip the backoff
        self._stalled = self._hasty = False
        self._refusals = 0  # in a row
        self._successes = 0  # since the last stall
        self._latency = 0.0
        self._last_sent = self._last_success = self._last_backoff = -math.inf
        self._recovered = self._closed_until = -math.inf

    def wait(self, now: float) -> float:
        spacing = self._backoff
        if self.gap and not self._stalled:
            spacing = self.gap
        elif self._credit:
            spacing = 0
        return max(0, self._last_sent + spacing - now, self._closed_until - now)

    def sent(self, now: float) -> None:
        self._last_sent, self._credit = now, max(0, self._credit - 1)

    def refused(self, sent: float, asked: float | None, now: float) -> None:
        self._refusals += 1
        if asked and not self.gap:
            self._stalled = True  # the host's pause does the backing off
        elif self.gap or self._backoff or self._refusals >= STALL:
            self._closed_until = max(self._closed_until, now + (asked or 0))
            self._stalled = True
            if sent >= self._last_backoff:  # those sent earlier say nothing of the new spacing
                backoff = max(2 * self._backoff, min(self.gap / 4, 1.5), FIRST_BACKOFF)
                self._backoff, self._last_backoff = min(backoff, LONGEST_BACKOFF), now

    def accepted(self, sent: float, now: float) -> None:
        self._latency += (now - sent - self._latency) / (4 if self._latency else 1)
        # While calls were being served, a cap on concurrency may explain the refusals.
        if self._stalled and (self.gap or sent > self._last_success):
            self._end_stall(sent)
        self._refusals, self._last_success = 0, now
        self._successes += 1
        # As in TCP's slow start, each success lets two more go, until the backoff has melted away.
        if self.gap:
            self._credit = 0
            self.gap *= 1 - min(0.5, SPEEDUP * self._successes + HASTE * self._hasty)
            if self.gap < self._latency / 2:  # a limit on concurrency can do the rest
                self.gap = self._backoff = 0
        elif self._backoff >= FIRST_BACKOFF / 2:
            self._backoff, self._credit = self._backoff / 2, self._credit + 2
        else:
            self._backoff, self._credit, self._stalled = 0, 0, False

    def _end_stall(self, at: float) -> None:
        cycle = at - self._recovered
        interval = cycle / max(1, self._successes)
        if self.gap:
            # The cycle may hold idle time. After haste, only the stall shows how far it overshot.
            most = at - self._last_success + self._latency if self._hasty else 2 * self.gap
            self.gap, self._hasty = min(interval, most, LONGEST_GAP), False
        elif at - self._last_success > cycle / 2 and self._latency < interval < LONGEST_GAP:
            self.gap, self._hasty = interval, True
        self._backoff /= 4 if self.gap else 1  # the next stall starts at half of where this ended
        self._stalled, self._recovered, self._successes = False, at, 0
