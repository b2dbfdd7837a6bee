"""One bulkhead's share of a fleet's cap, and its demand for more. No I/O."""

import math
import time
import weakref
from collections.abc import Callable

from .._bulkhead import Bulkhead
from .._types import Reason
from .ledger import Report


class Demand:
    """The most slots that were wanted at once, over the last one or two periods."""

    def __init__(self, period: float) -> None:
        self._period, self._index = period, 0
        self._peak = self._previous_peak = self._missed = 0

    def note(self, now: float, in_flight: int, waiting: int, missed: bool = False) -> int:
        """Take in the present load, and return the demand."""
        index = int(now / self._period)
        if index != self._index:
            self._previous_peak = self._peak if index == self._index + 1 else 0
            self._index, self._peak, self._missed = index, 0, 0
        self._missed += missed
        # One who found no slot is either waiting or was refused, and might still be in flight.
        self._peak = max(self._peak, in_flight + max(waiting + missed, self._missed))
        return max(self._peak, self._previous_peak)


class Lease:
    """A `Ceiling`. It refers to its bulkhead weakly, so that a group can still forget that."""

    reason = Reason.NO_SHARE

    def __init__(self, key: str | None, beat: float, on_call: Callable[["Lease"], None]) -> None:
        self.key = key
        self.outgrown = False  # a call has found no slot, and the fleet has yet to hear of it
        self._on_call, self._demand = on_call, Demand(beat)
        self._share, self._reported_want, self._good_until = 0, 0, math.inf
        self._bulkhead: Callable[[], Bulkhead | None] = lambda: None

    @property
    def attached(self) -> bool:
        return self._bulkhead() is not None

    @property
    def in_use(self) -> bool:
        bulkhead = self._bulkhead()
        return bool(bulkhead and (bulkhead.in_flight or bulkhead.waiting or self._want()))

    def attach(self, bulkhead: Bulkhead) -> None:
        self._bulkhead = weakref.ref(bulkhead)
        bulkhead._add_ceiling(self)

    def slots(self, now: float) -> int:
        return self._share if now < self._good_until else 0

    def notice(self, found_slot: bool) -> None:
        if self._want(missed=not found_slot) > self._share >= self._reported_want:
            self.outgrown = True
        self._on_call(self)

    def _want(self, missed: bool = False) -> int:
        """Slots to ask for: never more than the bulkhead's own limit would let it use."""
        if (bulkhead := self._bulkhead()) is None:
            return 0
        demand = self._demand.note(time.monotonic(), bulkhead.in_flight, bulkhead.waiting, missed)
        return min(demand, bulkhead._governor.limit)

    def report(self, leaving: bool) -> Report:
        if leaving:
            self.set_share(0)
        self._reported_want, self.outgrown = 0 if leaving else self._want(), False
        in_flight = bulkhead.in_flight if (bulkhead := self._bulkhead()) else 0
        return Report(self.slots(time.monotonic()), in_flight, self._reported_want, leaving)

    def set_share(self, share: int, good_until: float = math.inf) -> None:
        self._share, self._good_until = share, good_until
        if bulkhead := self._bulkhead():
            bulkhead._refresh()
