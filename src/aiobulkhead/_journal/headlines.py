"""When a change of state or of limit is worth a line at INFO."""

import math

FAR = 1.5  # a limit that has moved by this factor since it was last logged is logged again
# A change that is REPEATS times among the last RECENT logged is part of a cycle. It is news again
# only if it lasts for LASTING_SECONDS, or after FORGET_SECONDS with no change at all.
RECENT, REPEATS, LASTING_SECONDS, FORGET_SECONDS = 16, 3, 5.0, 60.0


def is_far(one: int, other: int) -> bool:
    return one != other and max(one, other) >= FAR * min(one, other)


class Headlines:
    """The state and the limit as the INFO log last gave them, and when to give them again.

    A steady state can be a cycle, such as `Auto`'s dips, which would fill the log with repeats.
    """

    __slots__ = ("_looked_at", "_recent", "_stale", "_stale_at", "_staleness", "limit", "state")

    def __init__(self, state: str, limit: int) -> None:
        self.state, self.limit = state, limit
        self._recent: list[tuple[str, int]] = []
        self._stale = False  # whether the log was out of date at the last look
        self._staleness = 0.0  # seconds out of date, less the seconds up to date in between
        self._looked_at = self._stale_at = -math.inf

    def is_news(self, state: str, limit: int, now: float) -> bool:
        elapsed, self._looked_at = now - self._looked_at, now
        self._staleness = max(0.0, self._staleness + (elapsed if self._stale else -elapsed))
        self._stale = state != self.state or is_far(limit, self.limit)
        if not self._stale:
            return False
        if now - self._stale_at > FORGET_SECONDS:
            self._recent = []
        self._stale_at = now
        # The log falls silent on the commonest part of a cycle, and not in the middle of a dip.
        is_repeat = REPEATS <= self._count(state, limit) <= self._count(self.state, self.limit)
        if is_repeat and self._staleness < LASTING_SECONDS:
            return False
        self._recent = [*self._recent, (state, limit)][-RECENT:]
        self._stale, self._staleness = False, 0.0
        return True

    def _count(self, state: str, limit: int) -> int:
        return sum(was == state and not is_far(at, limit) for was, at in self._recent)
