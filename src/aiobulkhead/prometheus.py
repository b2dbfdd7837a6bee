"""Metrics for Prometheus, on its official client."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from weakref import WeakKeyDictionary

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric, core
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        "aiobulkhead.prometheus needs prometheus-client: pip install 'aiobulkhead[prometheus]'"
    ) from error

from . import _metrics
from ._bulkhead import Bulkhead
from ._group import BulkheadGroup
from ._types import Outcome, Reason

__all__ = ["instrument"]

_BOUNDS = [*(str(float(bound)) for bound in _metrics.BUCKETS), "+Inf"]


def instrument(
    source: Bulkhead | BulkheadGroup,
    *,
    registry: CollectorRegistry = REGISTRY,
    max_names: int = _metrics.MAX_NAMES,
) -> None:
    """Export a bulkhead, or a group's present and future members. Call it once for each source.

    The members of a group beyond the first `max_names` are summed under the name "(other)".
    """
    if not isinstance(registry, CollectorRegistry):
        raise TypeError(f"registry must be a CollectorRegistry, not {registry!r}")
    if registry not in _collectors:  # a registry takes each metric's name only once
        collector = _Collector()
        registry.register(collector)
        _collectors[registry] = collector
    _collectors[registry].roster.watch(source, max_names)


class _Histogram:
    def __init__(self) -> None:
        self.counts, self.sum = [0] * len(_BOUNDS), 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_metrics.BUCKETS, seconds)] += 1
        self.sum += seconds


class _Series:
    """Plain numbers: the client's own metrics take a lock a call, and outlive their bulkhead."""

    def __init__(self) -> None:
        # All start at 0, since rate() misses the increase with which a series appears.
        self.calls = dict.fromkeys(Outcome, 0)
        self.refusals = dict.fromkeys(Reason, 0)
        self.unenforced_refusals = dict.fromkeys(Reason, 0)
        self.latency, self.wait = _Histogram(), _Histogram()

    def admitted(self, waited: float) -> None:
        self.wait.add(waited)

    def refused(self, reason: Reason, enforced: bool) -> None:
        (self.refusals if enforced else self.unenforced_refusals)[reason] += 1

    def ended(self, outcome: Outcome, latency: float) -> None:
        self.calls[outcome] += 1
        if outcome is not Outcome.IGNORE:
            self.latency.add(latency)


class _Collector(Collector):
    def __init__(self) -> None:
        self.roster = _metrics.Roster(lambda label: _Series())

    def collect(self) -> Iterator[Metric]:
        for name, text in _metrics.GAUGES.items():
            gauge = core.GaugeMetricFamily(f"aiobulkhead_{name}", text, labels=["bulkhead"])
            for label, value in self.roster.gauge(name).items():
                gauge.add_metric([label], value)
            yield gauge
        everyone = self.roster.series().items()
        for name, by, text in (
            ("calls", "outcome", _metrics.CALLS),
            ("refusals", "reason", _metrics.REFUSALS),
            ("unenforced_refusals", "reason", _metrics.UNENFORCED),
        ):
            counter = core.CounterMetricFamily(f"aiobulkhead_{name}", text, labels=["bulkhead", by])
            for label, series in everyone:
                for kind, count in getattr(series, name).items():
                    counter.add_metric([label, kind.value], count)
            yield counter
        for name, text in (("latency", _metrics.LATENCY), ("wait", _metrics.WAIT)):
            histogram = core.HistogramMetricFamily(
                f"aiobulkhead_{name}", text, labels=["bulkhead"], unit="seconds"
            )
            for label, series in everyone:
                times = getattr(series, name)
                buckets = list(zip(_BOUNDS, accumulate(times.counts), strict=True))
                histogram.add_metric([label], buckets, times.sum)
            yield histogram

    describe = collect  # so that every registry knows the names, and can filter by them


_collectors: WeakKeyDictionary[CollectorRegistry, _Collector] = WeakKeyDictionary()
