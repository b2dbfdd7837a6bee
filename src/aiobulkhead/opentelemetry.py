"""Metrics for OpenTelemetry, on its official API."""

from functools import partial
from weakref import WeakKeyDictionary

try:
    from opentelemetry import metrics
except ImportError as error:
    raise ImportError(
        "aiobulkhead.opentelemetry needs opentelemetry-api:"
        " pip install 'aiobulkhead[opentelemetry]'"
    ) from error

from . import _metrics
from ._bulkhead import Bulkhead
from ._group import BulkheadGroup
from ._types import Outcome, Reason

__all__ = ["instrument"]


def instrument(
    source: Bulkhead | BulkheadGroup,
    *,
    meter_provider: metrics.MeterProvider | None = None,
    max_names: int = _metrics.MAX_NAMES,
) -> None:
    """Export a bulkhead, or a group's present and future members. Call it once for each source.

    The members of a group beyond the first `max_names` are summed under the name "(other)".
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
        self.roster = _metrics.Roster(partial(_Series, self))
        for name, text in _metrics.GAUGES.items():
            callbacks = [partial(self._read, name)]
            meter.create_observable_up_down_counter(
                f"aiobulkhead.{name}", callbacks, "{call}", text
            )
        counter = partial(meter.create_counter, unit="{call}")
        self.calls = counter("aiobulkhead.calls", description=_metrics.CALLS)
        self.refusals = counter("aiobulkhead.refusals", description=_metrics.REFUSALS)
        self.unenforced_refusals = counter(
            "aiobulkhead.unenforced_refusals", description=_metrics.UNENFORCED
        )
        histogram = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_metrics.BUCKETS
        )
        self.latency = histogram("aiobulkhead.call.duration", description=_metrics.LATENCY)
        self.wait = histogram("aiobulkhead.wait.duration", description=_metrics.WAIT)

    def _read(self, gauge: str, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        values = self.roster.gauge(gauge).items()
        return [metrics.Observation(value, {"aiobulkhead.name": label}) for label, value in values]


class _Series:
    def __init__(self, instruments: _Instruments, label: str) -> None:
        self._instruments, self._name = instruments, {"aiobulkhead.name": label}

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
