"""Who holds the slots. Kinds and tenants are counted alike, and only while they hold one."""

from collections import Counter
from collections.abc import Hashable
from typing import Any


class Holders:
    """Calls with no kind, or no tenant, count as one more holder, None, at no cost to them."""

    __slots__ = ("_counts", "_named")

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}
        self._named = 0

    def add(self, holder: Hashable) -> None:
        self._named += 1
        self._counts[holder] = self._counts.get(holder, 0) + 1

    def remove(self, holder: Hashable) -> None:
        self._named -= 1
        if left := self._counts[holder] - 1:
            self._counts[holder] = left
        else:
            del self._counts[holder]

    def held(self, holder: Hashable, in_flight: int) -> int:
        return in_flight - self._named if holder is None else self._counts.get(holder, 0)

    def most(self, in_flight: int) -> int:
        return max(in_flight - self._named, max(self._counts.values(), default=0))

    def everyone(self, in_flight: int) -> dict[Any, int]:
        unnamed = in_flight - self._named
        return {**self._counts, None: unnamed} if unnamed else self._counts.copy()

    def top(self, count: int) -> dict[Any, int]:
        """Needs no lock."""
        return dict(Counter(self._counts.copy()).most_common(count))
