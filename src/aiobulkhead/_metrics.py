"""What the metrics back ends share: which bulkheads are watched, and under which label."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from . import _checks
from ._bulkhead import Bulkhead
from ._group import BulkheadGroup
from ._hooks import Observer

SeriesT = TypeVar("SeriesT", bound=Observer)

MAX_NAMES = 100
OTHER = "(other)"  # the label shared by a group's members beyond `max_names`
LONGEST_LABEL = 256  # characters; any host and port fits in about this
# Seconds, from a cache hit to a long completion.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

GAUGES = {  # by the attribute of a bulkhead that each one reads
    "limit": "Calls that may be in flight at once.",
    "in_flight": "Calls that hold a slot.",
    "waiting": "Callers who wait for a slot.",
}
CALLS = "Calls that have ended, by outcome."
REFUSALS = "Calls that were refused, by reason."
UNENFORCED = "Calls that were admitted under enforce=False but would have been refused, by reason."
LATENCY = "Latency of calls, without the wait for a slot and without ignored calls."
WAIT = "Time that admitted calls waited for a slot."


class Roster(Generic[SeriesT]):
    """Gives each label one observer. It keeps no bulkhead alive, and any thread may read it."""

    def __init__(self, new_series: Callable[[str], SeriesT]) -> None:
        self._new_series = new_series
        self._labels: WeakKeyDictionary[Bulkhead, str] = WeakKeyDictionary()
        # A series lives as long as a bulkhead reports to it.
        self._series: WeakValueDictionary[str, SeriesT] = WeakValueDictionary()
        self._other: SeriesT | None = None  # kept, or its counters would restart as members go
        self._lock = threading.Lock()

    def watch(self, source: Bulkhead | BulkheadGroup, max_names: int) -> None:
        if not isinstance(source, Bulkhead | BulkheadGroup):
            raise TypeError(f"source must be a Bulkhead or a BulkheadGroup, not {source!r}")
        _checks.whole("max_names", max_names)
        # Never freed: a time-series database pays for every value that it has ever seen.
        named: set[str] = set()

        def join(bulkhead: Bulkhead) -> None:
            # A lone surrogate in one name would make the whole export fail to encode.
            label = bulkhead.name.encode(errors="backslashreplace").decode()[:LONGEST_LABEL]
            if len(named) < max_names:
                named.add(label)
            self._attach(bulkhead, label if label in named else OTHER)

        if isinstance(source, Bulkhead):
            join(source)
        else:
            source._on_join.append(join)
            for member in source.values():
                join(member)

    def series(self) -> dict[str, SeriesT]:
        with self._lock:
            return dict(self._series.items())

    def gauge(self, attribute: str) -> dict[str, int]:
        """One of `GAUGES`, summed over the bulkheads of each label."""
        with self._lock:
            members = list(self._labels.items())
        totals: Counter[str] = Counter()
        for bulkhead, label in members:
            totals[label] += getattr(bulkhead, attribute)
        return totals

    def _attach(self, bulkhead: Bulkhead, label: str) -> None:
        with self._lock:
            if bulkhead in self._labels:
                return
            self._labels[bulkhead] = label
            series = self._series[label] = self._series.get(label) or self._new_series(label)
            if label == OTHER:
                self._other = series
        bulkhead._observe(series)
