"""How fast and how reliable an endpoint has lately been, and how two of them compare."""

import math

# Calls over which latency and errors are averaged. With fewer, chance makes the shares uneven.
MEMORY = 20
FEWEST_SAMPLES = 5  # below which its latency is unknown, since the first calls also connect
# Seconds of silence in which the past loses all but 1/e of its weight. With more, an endpoint that
# gets few calls needs many of them to show that it has recovered.
FADE_SECONDS = 1.5
SLOWEST_DECAY = 0.99  # by which the slowest latency fades with each success

# Seconds added to every latency, so that differences which nobody would notice move no traffic.
NEGLIGIBLE = 0.005
# Latencies within this factor count as equal, or within more if they are of few calls. With less,
# chance starves one of several equals.
TOLERANCE = 1.25
# Success rates count as equal within this many standard errors. With fewer, errors that all the
# endpoints give alike, such as 404s, make the load uneven.
SIGNIFICANT = 3
# Latency is divided by the success rate to this power, so failing half the calls counts as 16 times
# as slow. At 1, an endpoint that fails them at once would still get its full share.
ERROR_WEIGHT = 4
LOWEST_SUCCESS_RATE = 0.05  # that is reckoned with, so that nothing is divided by 0


class FadingMean:
    """The mean of about the last `MEMORY` samples, or of fewer after a silence."""

    def __init__(self, value: float) -> None:
        self.value, self.count, self._updated = value, 0.0, math.inf

    def add(self, sample: float, sent: float, now: float) -> None:
        silence, self._updated = max(0.0, sent - self._updated), now
        self.count = min(MEMORY, self.count * math.exp(-silence / FADE_SECONDS) + 1)
        self.value += (sample - self.value) / self.count


class Averages:
    def __init__(self) -> None:
        self.slowest = 0.0  # of the recent successes
        self.success_rate = FadingMean(1)
        self.log_latency = FadingMean(0)  # a geometric mean, which a long tail does not sway
        self._successes = 0

    @property
    def knows_latency(self) -> bool:
        return self._successes >= FEWEST_SAMPLES

    def add(self, latency: float | None, sent: float, now: float) -> None:
        """`latency` is None for a call that did not succeed."""
        self.success_rate.add(latency is not None, sent, now)
        if latency is not None:
            self._successes += 1
            self.log_latency.add(math.log(latency + NEGLIGIBLE), sent, now)
            self.slowest = max(latency, self.slowest * SLOWEST_DECAY)


def slowness(one: Averages, other: Averages) -> float:
    """How many times slower one is than the other, with its errors counted as slowness."""
    ratio = _error_ratio(one.success_rate, other.success_rate)
    if one.knows_latency and other.knows_latency:
        ratio *= _latency_ratio(one.log_latency, other.log_latency)
    return ratio


def _latency_ratio(one: FadingMean, other: FadingMean) -> float:
    difference = one.value - other.value
    tolerance = math.log(TOLERANCE) * math.sqrt(MEMORY / min(one.count, other.count))
    return math.exp(difference) if abs(difference) > tolerance else 1.0


def _error_ratio(one: FadingMean, other: FadingMean) -> float:
    if one.value == other.value:
        return 1.0
    # A moving average over n samples varies as much as a plain mean of 2n.
    pooled = (one.value + other.value) / 2
    variance = pooled * (1 - pooled) * sum(1 / (2 * max(1, each.count)) for each in (one, other))
    if (one.value - other.value) ** 2 < SIGNIFICANT**2 * variance:
        return 1.0
    rates = max(LOWEST_SUCCESS_RATE, other.value) / max(LOWEST_SUCCESS_RATE, one.value)
    return rates**ERROR_WEIGHT
