"""How long a server has asked us to stay away."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from ._errors import causes

LONGEST_PAUSE = 300.0  # seconds; a server's mistake must not close a host for a day


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds from `retry-after-ms` or `Retry-After`, capped; None if absent, past or nonsense."""
    values = {name.lower(): value for name, value in headers.items()}
    for seconds in (
        _number(values.get("retry-after-ms", "")) / 1000,
        _number(values.get("retry-after", "")),
        _date(values.get("retry-after", "")) - time.time(),
    ):
        if 0 < seconds < math.inf:
            return min(seconds, LONGEST_PAUSE)
    return None


def retry_after_in(exc: BaseException) -> float | None:
    """The same, from the response that a client's exception carries, however it is wrapped."""
    for cause in causes(exc):
        with suppress(Exception):  # it carries none, or something else by that name
            holder: Any = getattr(cause, "response", cause)
            if seconds := retry_after(holder.headers):
                return seconds
    return None


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _date(text: str) -> float:
    try:
        parsed = parsedate_tz(text)
        return math.nan if parsed is None else mktime_tz(parsed)
    except (ValueError, OverflowError):
        return math.nan
