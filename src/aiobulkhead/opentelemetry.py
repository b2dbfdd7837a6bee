"""Metrics for OpenTelemetry, on its official API."""

from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

try:
    from opentelemetry import metrics
except ImportError as error:
    raise ImportError(
        "aiobulkhead.opentelemetry needs opentelemetry-api:"
        " pip install 'aiobulkhead[opentelemetry]'"
    ) from error

from ._bulkhead import Bulkhead
from ._group import BulkheadGroup
from ._metrics import catalog
from ._metrics.roster import MAX_NAMES, Roster
from ._types import Outcome, Reason

__all__ = ["instrument"]


def instrument(
    source: Bulkhead | BulkheadGroup,
    *,
    meter_provider: metrics.MeterProvider | None = None,
    max_names: int = MAX_NAMES,
) -> None:
    """Export a bulkhead's metrics.

    Args:
        source: A bulkhead, or a group for its present and future members.
        meter_provider: By default the global one, which may be set before or after.
        max_names: How many of a group's members get an attribute of their own. The rest are
            summed under "(other)".
    """
    default = metrics.get_meter_provider()
    provider = default if meter_provider is None else meter_provider
    if not isinstance(provider, metrics.MeterProvider):
        raise TypeError(f"meter_provider must be a MeterProvider, not {provider!r}")
    # A provider ignores the callbacks of an instrument that it already has, so each gets one set.
    # The default one is a proxy until the application sets it, so it needs a key that lasts.
    key = metrics if provider is default and provider not in _instruments else provider
    if key not in _instruments:
        _instruments[key] = _Instruments(provider.get_meter("aiobulkhead"))
    _instruments[key].roster.watch(source, max_names)


class _Instruments:
    def __init__(self, meter: metrics.Meter) -> None:
        self.roster = Roster(partial(_Series, self))
        for gauge in catalog.GAUGES:
            name, callbacks = f"aiobulkhead.{gauge.name}", [partial(self._read, gauge)]
            if gauge.merge is max:  # a back end may add up counters over processes, but not this
                meter.create_observable_gauge(name, callbacks, gauge.unit, gauge.text)
            else:
                meter.create_observable_up_down_counter(name, callbacks, gauge.unit, gauge.text)
        counter = partial(meter.create_counter, unit="{call}")
        self.calls = counter("aiobulkhead.calls", description=catalog.CALLS)
        self.refusals = counter("aiobulkhead.refusals", description=catalog.REFUSALS)
        self.unenforced_refusals = counter(
            "aiobulkhead.unenforced_refusals", description=catalog.UNENFORCED
        )
        self.dependency_refusals = counter(
            "aiobulkhead.dependency_refusals", description=catalog.DEPENDENCY_REFUSALS
        )
        histogram = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=catalog.BUCKETS
        )
        self.latency = histogram("aiobulkhead.call.duration", description=catalog.LATENCY)
        self.wait = histogram("aiobulkhead.wait.duration", description=catalog.WAIT)

    def _read(self, gauge: catalog.Gauge, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        names = "aiobulkhead.name", f"aiobulkhead.{gauge.detail}"
        return [
            metrics.Observation(value, dict(zip(names, labels, strict=False)))
            for labels, value in self.roster.read(gauge).items()
        ]


class _Series:
    def __init__(self, instruments: _Instruments, label: str) -> None:
        self._instruments, self._name = instruments, {"aiobulkhead.name": label}

    def observer(self) -> Self:
        return self

    def dependency_refused(self, dependency: str) -> None:
        attributes = {**self._name, "aiobulkhead.dependency": dependency}
        self._instruments.dependency_refusals.add(1, attributes)

    def admitted(self, waited: float) -> None:
        self._instruments.wait.record(waited, self._name)

    def refused(self, reason: Reason, enforced: bool) -> None:
        counter = self._instruments.refusals if enforced else self._instruments.unenforced_refusals
        counter.add(1, {**self._name, "aiobulkhead.reason": reason.value})

    def ended(self, outcome: Outcome, latency: float) -> None:
        self._instruments.calls.add(1, {**self._name, "aiobulkhead.outcome": outcome.value})
        if outcome is not Outcome.IGNORE:
            self._instruments.latency.record(latency, self._name)


_instruments: WeakKeyDictionary[object, _Instruments] = WeakKeyDictionary()
