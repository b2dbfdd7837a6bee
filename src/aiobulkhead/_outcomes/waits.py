"""How long a server has asked us to stay away."""

import math
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from .._types import BulkheadFull, causes
from .evidence import Evidence, evidence_of_exception, evidence_of_response

LONGEST_PAUSE = 300.0  # seconds; a server's mistake must not close a host for a day
SECONDARY_LIMIT_PAUSE = 60.0  # what GitHub asks for when it names no time


def retry_after(
    headers: Mapping[str, str], body: bytes = b"", longest: float = LONGEST_PAUSE
) -> float | None:
    """The seconds that a refusal asks for, capped; None if absent, past or nonsense."""
    return _capped(_asked(evidence_of_response(0, headers, body)), longest)


def retry_after_in(exc: BaseException) -> float | None:
    """The same, from a client's exception, however it is wrapped."""
    for cause in causes(exc):
        if isinstance(cause, BulkheadFull):
            seconds = getattr(cause, "retry_after", None) or math.nan
        else:
            evidence = evidence_of_exception(cause)
            seconds = _first_wait(_asked(evidence), _until_window_ends(evidence.headers))
        if wait := _capped(seconds, LONGEST_PAUSE):
            return wait
    return None


def server_time(headers: Mapping[str, str]) -> float:
    """The time on the server's clock, by the response's `date`; ours if that is missing."""
    sent_at = parse_date(headers.get("date", ""))
    return time.time() if math.isnan(sent_at) else sent_at


def parse_number(text: str) -> float:
    """NaN if it is not one."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_date(text: str) -> float:
    """An HTTP date in seconds since the epoch, or NaN."""
    try:
        parsed = parsedate_tz(text)
        return math.nan if parsed is None else mktime_tz(parsed)
    except (ValueError, OverflowError):
        return math.nan


def _asked(evidence: Evidence) -> float:
    headers = evidence.headers
    return _first_wait(
        parse_number(headers.get("retry-after-ms", "")) / 1000,
        parse_number(headers.get("grpc-retry-pushback-ms", "")) / 1000,
        parse_number(headers.get("retry-after", "")),
        parse_date(headers.get("retry-after", "")) - server_time(headers),
        SECONDARY_LIMIT_PAUSE if evidence.says("secondary rate limit") else math.nan,
    )


def _until_window_ends(headers: Mapping[str, str]) -> float:
    """GitHub's primary limit names no wait but this."""
    if headers.get("x-ratelimit-remaining") != "0":
        return math.nan
    return parse_number(headers.get("x-ratelimit-reset", "")) - server_time(headers)


def _first_wait(*candidates: float) -> float:
    return next((seconds for seconds in candidates if 0 < seconds < math.inf), math.nan)


def _capped(seconds: float, longest: float) -> float | None:
    return min(seconds, longest) if seconds > 0 else None
