"""Which bulkheads are watched, and under which label."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from .. import _checks
from .._bulkhead import Bulkhead, runtime_of
from .._engine.events import Observer
from .._group import BulkheadGroup, members_of
from .._runtime.fork import after_fork
from .catalog import Gauge

MAX_NAMES = 100
OTHER = "(other)"  # the label shared by the names beyond the bound
LONGEST_LABEL = 256  # characters; any host and port fits in about this


class BackEndSeries(Protocol):
    """What a back end keeps for one label."""

    def observer(self) -> Observer:
        """For one more bulkhead, which calls it under its own lock."""

    def dependency_refused(self, dependency: str) -> None: ...


SeriesT = TypeVar("SeriesT", bound=BackEndSeries)


class Labels:
    """Turns text from outside into a bounded number of label values."""

    def __init__(self, most: int = MAX_NAMES) -> None:
        self._most = most
        # Never freed: a time-series database pays for every value that it has ever seen.
        self._given: set[str] = set()

    def label(self, text: str) -> str:
        # A lone surrogate in one name would make the whole export fail to encode.
        label = text.encode(errors="backslashreplace").decode()[:LONGEST_LABEL]
        if len(self._given) < self._most:
            self._given.add(label)
        return label if label in self._given else OTHER


class Roster(Generic[SeriesT]):
    """Gives each label one series. It keeps no bulkhead alive, and any thread may use it."""

    def __init__(self, new_series: Callable[[str], SeriesT]) -> None:
        self._new_series = new_series
        self._members: WeakKeyDictionary[Bulkhead, tuple[str, SeriesT]] = WeakKeyDictionary()
        # A series lives as long as one of its bulkheads.
        self._series: WeakValueDictionary[str, SeriesT] = WeakValueDictionary()
        self._other: SeriesT | None = None  # kept, or its counters would restart as members go
        self._details: defaultdict[str, Labels] = defaultdict(Labels)  # by the label's name
        self._lock = threading.Lock()
        after_fork(self)

    def forked(self) -> None:
        self._lock = threading.Lock()

    def watch(self, source: Bulkhead | BulkheadGroup, max_names: int) -> None:
        if not isinstance(source, Bulkhead | BulkheadGroup):
            raise TypeError(f"source must be a Bulkhead or a BulkheadGroup, not {source!r}")
        names = Labels(_checks.whole("max_names", max_names))

        def join(bulkhead: Bulkhead) -> None:
            self._attach(bulkhead, names)

        if isinstance(source, Bulkhead):
            join(source)
        else:
            members_of(source).on_join.append(join)
            for member in source.values():
                join(member)

    def series(self) -> dict[str, SeriesT]:
        with self._lock:
            return dict(self._series.items())

    def read(self, gauge: Gauge) -> dict[tuple[str, ...], float]:
        """By label, and then by the gauge's detail if it has one."""
        with self._lock:
            members = list(self._members.items())
        values: dict[tuple[str, ...], float] = {}
        for bulkhead, (label, _) in members:
            for detail, value in gauge.read(runtime_of(bulkhead).limiter).items():
                key = (label, self._detail(gauge.detail, detail)) if gauge.detail else (label,)
                values[key] = gauge.merge(values.get(key, 0), value)
        return values

    def _detail(self, name: str, text: str) -> str:
        with self._lock:
            return self._details[name].label(text)

    def _attach(self, bulkhead: Bulkhead, names: Labels) -> None:
        with self._lock:
            label = names.label(bulkhead.name)
            if bulkhead in self._members:
                return
            series = self._series[label] = self._series.get(label) or self._new_series(label)
            self._members[bulkhead] = label, series
            if label == OTHER:
                self._other = series
            observer = series.observer()
        limiter = runtime_of(bulkhead).limiter
        limiter.update(limiter.admission.observers.append, observer)
        _counters.setdefault(bulkhead, []).append(
            lambda dependency: series.dependency_refused(self._detail("dependency", dependency))
        )


_counters: WeakKeyDictionary[Bulkhead, list[Callable[[str], None]]] = WeakKeyDictionary()


def count_dependency_refusal(bulkhead: Bulkhead, dependency: str) -> None:
    """A request that `bulkhead` admitted has met a refusal by the bulkhead named `dependency`."""
    for count in _counters.get(bulkhead, ()):
        count(dependency)
