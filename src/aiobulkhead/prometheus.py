"""Metrics for Prometheus, on its official client."""

import os
import threading
from collections.abc import Iterator
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, ref

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric, core
    from prometheus_client.multiprocess import MultiProcessCollector
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        "aiobulkhead.prometheus needs prometheus-client: pip install 'aiobulkhead[prometheus]'"
    ) from error

from ._bulkhead import Bulkhead
from ._group import BulkheadGroup
from ._metrics.catalog import GAUGES
from ._metrics.prometheus import FAMILIES, SUM, Family, Series, Store, gauge_labels, gauge_name
from ._metrics.roster import MAX_NAMES, Roster

if TYPE_CHECKING:
    from ._metrics.multiprocess import Worker

__all__ = ["instrument"]

# Read once, as the client does: it chooses its own mode when it is imported.
_DIRECTORY = os.environ.get("PROMETHEUS_MULTIPROC_DIR", os.environ.get("prometheus_multiproc_dir"))  # noqa: SIM112


def instrument(
    source: Bulkhead | BulkheadGroup,
    *,
    registry: CollectorRegistry = REGISTRY,
    max_names: int = MAX_NAMES,
) -> None:
    """Export a bulkhead's metrics. With `PROMETHEUS_MULTIPROC_DIR` set, they also go there.

    Args:
        source: A bulkhead, or a group for its present and future members.
        registry: Where this process's metrics are registered.
        max_names: How many of a group's members get a label of their own. The rest are summed
            under "(other)".
    """
    if not isinstance(registry, CollectorRegistry):
        raise TypeError(f"registry must be a CollectorRegistry, not {registry!r}")
    with _lock:
        worker = _worker(_DIRECTORY) if _DIRECTORY and os.name == "posix" else None
        if registry not in _rosters:  # a registry takes each metric's name only once
            if worker is None:
                collector = _Collector(Roster(partial(Series, Store())))
            else:
                collector = _WorkersCollector(worker.roster, registry)
            registry.register(collector)
            _rosters[registry] = collector.roster
    _rosters[registry].watch(source, max_names)
    if worker is not None:
        worker.start()


@cache
def _worker(directory: str) -> "Worker":
    from ._metrics.multiprocess import Worker  # needs fcntl, which Windows lacks

    return Worker(Path(directory).absolute())


class _Collector(Collector):
    def __init__(self, roster: Roster[Series]) -> None:
        self.roster = roster

    def describe(self) -> Iterator[Metric]:
        """So that every registry knows the names, and can filter by them."""
        return self._metrics()

    def collect(self) -> Iterator[Metric]:
        return (metric for metric in self._metrics() if metric.samples)

    def _metrics(self) -> Iterator[Metric]:
        for gauge in GAUGES:
            metric = core.GaugeMetricFamily(
                gauge_name(gauge), gauge.text, labels=gauge_labels(gauge)
            )
            for labels, value in self.roster.read(gauge).items():
                metric.add_metric(labels, value)
            yield metric
        everyone = self.roster.series()
        for family in FAMILIES:
            counts = {label: series.counts(family) for label, series in everyone.items()}
            yield (_counter if family.type == "counter" else _histogram)(family, counts)


class _WorkersCollector(_Collector):
    """Gives way to a `MultiProcessCollector` in its registry, which exports the same names."""

    def __init__(self, roster: Roster[Series], registry: CollectorRegistry) -> None:
        super().__init__(roster)
        self._registry = ref(registry)

    def describe(self) -> Iterator[Metric]:
        return iter(())

    def collect(self) -> Iterator[Metric]:
        # A registry has no public list of its collectors.
        others = list(getattr(self._registry(), "_collector_to_names", ()))
        if not any(isinstance(other, MultiProcessCollector) for other in others):
            yield from super().collect()


def _counter(family: Family, counts: dict[str, dict[str, float]]) -> Metric:
    metric = core.CounterMetricFamily(family.name, family.text, labels=["bulkhead", family.detail])
    for label, by_value in counts.items():
        for value, count in by_value.items():
            metric.add_metric([label, value], count)
    return metric


def _histogram(family: Family, counts: dict[str, dict[str, float]]) -> Metric:
    metric = core.HistogramMetricFamily(
        family.name, family.text, labels=["bulkhead"], unit="seconds"
    )
    for label, buckets in counts.items():
        total = buckets.pop(SUM)
        metric.add_metric(
            [label], [*zip(buckets, accumulate(buckets.values()), strict=True)], total
        )
    return metric


_rosters: WeakKeyDictionary[CollectorRegistry, Roster[Series]] = WeakKeyDictionary()
_lock = threading.Lock()
