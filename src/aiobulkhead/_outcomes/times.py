"""Numbers, durations and dates as servers write them in headers. What is unreadable is NaN."""

import math
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache

_SECONDS_IN = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_DURATION_PART = re.compile(rf"(\d{{1,12}}(?:\.\d+)?)({'|'.join(_SECONDS_IN)})")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+")
# A number this large is a Unix time, in seconds or in milliseconds. Both are in the year 1973.
_EPOCH_SECONDS, _EPOCH_MILLISECONDS = 1e8, 1e11
_LONGEST_DATE = 64  # characters


def parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_duration(text: str) -> float:
    """The seconds in a duration such as `41ms` or `6m0s`."""
    if not _DURATION.fullmatch(text):
        return math.nan
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION_PART.findall(text))


def parse_date(text: str) -> float:
    """An HTTP date, as a Unix time."""
    return _unix_time(parsedate_to_datetime, text) if 0 < len(text) <= _LONGEST_DATE else math.nan


def server_time(headers: Mapping[str, str]) -> float:
    """The time on the server's clock, by the response's `date`; ours if that is missing."""
    sent_at = parse_date(headers.get("date", ""))
    return time.time() if math.isnan(sent_at) else sent_at


def parse_reset(text: str, headers: Mapping[str, str]) -> tuple[float, bool]:
    """Seconds from the response until a reset, and whether it was given as a point in time."""
    text = text.strip()
    if not math.isnan(seconds := parse_duration(text)):
        return seconds, False
    when = parse_number(text)
    if when < _EPOCH_SECONDS:
        return when, False
    if when > _EPOCH_MILLISECONDS:
        when /= 1000
    elif math.isnan(when) and math.isnan(when := _unix_time(datetime.fromisoformat, text.upper())):
        when = parse_date(text)
    return when - server_time(headers), True


@lru_cache(maxsize=16)  # every response of one second has the same date
def _unix_time(parse: Callable[[str], datetime], text: str) -> float:
    try:
        moment = parse(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return math.nan
