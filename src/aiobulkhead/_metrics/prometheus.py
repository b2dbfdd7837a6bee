"""Prometheus's counters and histograms as plain numbers, which are read at a scrape.

The client's own metrics cost several times a whole call, and outlive their bulkhead.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._engine.events import Observer
from .._runtime.fork import after_fork
from .._types import Outcome, Reason
from . import catalog
from .catalog import BUCKETS, Gauge

BOUNDS = (*map(str, BUCKETS), "+Inf")
_IGNORE = Outcome.IGNORE


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    name: str
    text: str
    detail: str  # the label besides the bulkhead's name
    values: Sequence[str] = ()  # all start at 0: rate() misses the increase that starts a series

    @property
    def type(self) -> str:
        return "histogram" if self.detail == "le" else "counter"


SUM = "sum"  # stands among a histogram's bounds for the sum of its observations
CALLS = Family("aiobulkhead_calls", catalog.CALLS, "outcome", tuple(Outcome))
REFUSALS = Family("aiobulkhead_refusals", catalog.REFUSALS, "reason", tuple(Reason))
UNENFORCED = Family("aiobulkhead_unenforced_refusals", catalog.UNENFORCED, "reason", tuple(Reason))
DEPENDENCIES = Family("aiobulkhead_dependency_refusals", catalog.DEPENDENCY_REFUSALS, "dependency")
LATENCY = Family("aiobulkhead_latency_seconds", catalog.LATENCY, "le", (*BOUNDS, SUM))
WAIT = Family("aiobulkhead_wait_seconds", catalog.WAIT, "le", (*BOUNDS, SUM))
FAMILIES = (CALLS, REFUSALS, UNENFORCED, DEPENDENCIES, LATENCY, WAIT)


def gauge_name(gauge: Gauge) -> str:
    return f"aiobulkhead_{gauge.name}{'_seconds' if gauge.unit == 's' else ''}"


def gauge_labels(gauge: Gauge) -> list[str]:
    return ["bulkhead", gauge.detail] if gauge.detail else ["bulkhead"]


class Cells(NamedTuple):
    numbers: MutableSequence[float]
    places: Sequence[int]  # in `numbers`, one for each value of the label


class Store:
    """Where the numbers live: here, in this process's memory."""

    def cells(self, family: Family, label: str, values: Sequence[str], shared: bool) -> Cells:
        """Cells that only one writer has. A label has two writers: `shared` tells them apart."""
        return Cells([0.0] * len(values), tuple(range(len(values))))

    def used(self) -> None:
        """A tally has been called for the first time, or the first since its `detach`."""


class Tally:
    """An observer with no lock of its own."""

    def __init__(self, store: Store, label: str, shared: bool) -> None:
        self._store, self._label, self._shared = store, label, shared
        self._cells: dict[Family, Cells] = {}
        self.in_use = False

    def attach(self) -> None:
        cells = self._cells = self._cells or {
            family: self._store.cells(family, self._label, family.values, self._shared)
            for family in FAMILIES
            if family.values
        }
        self._waits, self._wait_at = cells[WAIT]
        self._latencies, self._latency_at = cells[LATENCY]
        self._no_wait_at, self._latency_sum_at = self._wait_at[0], self._latency_at[-1]
        self._calls, places = cells[CALLS]
        self._call_at = dict(zip(Outcome, places, strict=True))

    def detach(self) -> None:
        self._cells, self.in_use = {}, False

    def admitted(self, waited: float) -> None:
        if not self.in_use:
            self._start()
        if waited:
            self._waits[self._wait_at[bisect_left(BUCKETS, waited)]] += 1.0
            self._waits[self._wait_at[-1]] += waited
        else:
            self._waits[self._no_wait_at] += 1.0

    def refused(self, reason: Reason, enforced: bool) -> None:
        if not self.in_use:
            self._start()
        numbers, places = self._cells[REFUSALS if enforced else UNENFORCED]
        numbers[places[REFUSALS.values.index(reason)]] += 1.0

    def ended(self, outcome: Outcome, latency: float) -> None:
        if not self.in_use:
            self._start()
        self._calls[self._call_at[outcome]] += 1.0
        if outcome is not _IGNORE:
            self._latencies[self._latency_at[bisect_left(BUCKETS, latency)]] += 1.0
            self._latencies[self._latency_sum_at] += latency

    def counts(self, family: Family) -> Iterator[tuple[str, float]]:
        if (cells := self._cells.get(family)) is not None:
            for value, place in zip(family.values, cells.places, strict=True):
                yield str(value), cells.numbers[place]

    def _start(self) -> None:
        self.attach()
        self.in_use = True
        self._store.used()


class Series:
    """One label's numbers.

    Its first bulkhead, which is nearly always the only one, has a tally to itself and so needs no
    lock. Any others share a second tally, through the methods here.
    """

    def __init__(self, store: Store, label: str) -> None:
        self._store, self._label = store, label
        self._shared = Tally(store, label, shared=True)
        self.tallies = [self._shared]
        self._dependencies: dict[str, Cells] = {}
        self._lock = threading.RLock()  # the collector may end a call while this is held
        after_fork(self)

    def forked(self) -> None:
        self._lock = threading.RLock()

    def detach(self) -> None:
        """Let go of the store's cells, and ask for new ones when they are needed."""
        self._dependencies = {}
        for tally in self.tallies:
            tally.detach()

    def observer(self) -> Observer:
        if len(self.tallies) > 1:
            return self
        self.tallies.append(sole := Tally(self._store, self._label, shared=False))
        sole.attach()
        return sole

    def admitted(self, waited: float) -> None:
        with self._lock:
            self._shared.admitted(waited)

    def refused(self, reason: Reason, enforced: bool) -> None:
        with self._lock:
            self._shared.refused(reason, enforced)

    def ended(self, outcome: Outcome, latency: float) -> None:
        with self._lock:
            self._shared.ended(outcome, latency)

    def dependency_refused(self, dependency: str) -> None:
        with self._lock:
            if dependency not in self._dependencies:
                cells = self._store.cells(DEPENDENCIES, self._label, [dependency], shared=True)
                self._dependencies[dependency] = cells
            numbers, (place,) = self._dependencies[dependency]
            numbers[place] += 1.0

    def counts(self, family: Family) -> dict[str, float]:
        if family is DEPENDENCIES:
            cells = self._dependencies.copy().items()
            return {dependency: numbers[place] for dependency, (numbers, (place,)) in cells}
        totals = dict.fromkeys(map(str, family.values), 0.0)
        for tally in self.tallies:
            for value, count in tally.counts(family):
                totals[value] += count
        return totals
