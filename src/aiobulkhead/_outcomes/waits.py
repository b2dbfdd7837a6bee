"""How long a refusal asks us to stay away. `map` and every adapter read it here."""

import math
import re
from collections.abc import Mapping

from .._types import BulkheadFull, causes
from .evidence import Evidence, evidence_of_exception, evidence_of_response
from .quota_headers import Reading, readings
from .times import parse_date, parse_number, server_time

LONGEST_PAUSE = 300.0  # seconds; a server's mistake must not close a host for a day
SECONDARY_LIMIT_PAUSE = 60.0  # what GitHub asks for when it names no time

# Google's RetryInfo, as JSON, as a Python dict's repr, or in protobuf's text format.
_RETRY_INFO = re.compile(r"""retry_?delay(?:\\?["']\s*:\s*\\?["']|\s*\{\s*seconds:\s*)([\d.]+)""")


def retry_after(headers: Mapping[str, str], body: bytes = b"") -> float | None:
    """The seconds to wait after a refusal, capped; None if it names none, or only nonsense.

    That is the wait that the server asks for, or else the time until its spent quota has room.
    """
    return _capped(_wait(evidence_of_response(0, headers, body)))


def retry_after_in(exc: BaseException) -> float | None:
    """The same, from a client's exception, however it is wrapped."""
    for cause in causes(exc):
        if isinstance(cause, BulkheadFull):
            seconds = getattr(cause, "retry_after", None)
        else:
            seconds = _wait(evidence_of_exception(cause))
        if wait := _capped(seconds):
            return wait
    return None


def asked_wait(evidence: Evidence) -> float | None:
    """The seconds that a refusal asks for in so many words, with no cap."""
    headers = evidence.headers
    retry_info = _RETRY_INFO.search(evidence.text)
    candidates = (
        parse_number(headers.get("retry-after-ms", "")) / 1000,
        parse_number(headers.get("grpc-retry-pushback-ms", "")) / 1000,
        parse_number(headers.get("retry-after", "")),
        parse_date(headers.get("retry-after", "")) - server_time(headers),
        parse_number(retry_info[1]) if retry_info else math.nan,
        SECONDARY_LIMIT_PAUSE if evidence.says("secondary rate limit") else math.nan,
    )
    return next((seconds for seconds in candidates if 0 < seconds < math.inf), None)


def _wait(evidence: Evidence) -> float | None:
    if asked := asked_wait(evidence):
        return asked
    waits = (_until_room(each) for each in readings(evidence.headers) if each.remaining < 1)
    return max((seconds for seconds in waits if seconds > 0), default=None)


def _until_room(spent: Reading) -> float:
    until_whole = spent.period if math.isnan(spent.reset) else spent.reset
    return until_whole / spent.limit if spent.steady else until_whole


def _capped(seconds: float | None) -> float | None:
    return min(seconds, LONGEST_PAUSE) if seconds and seconds > 0 else None
