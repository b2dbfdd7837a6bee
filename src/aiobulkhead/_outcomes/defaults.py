"""What a finished call says about the dependency."""

import re
from collections.abc import Mapping

from .._types import Outcome, causes, is_refusal
from .evidence import BODY_PEEK as BODY_PEEK
from .evidence import Evidence, evidence_of_exception, evidence_of_response, lower_case
from .rules import OVERLOAD_STATUSES, Meaning, meaning_of

_BY_GRAVITY = (Outcome.IGNORE, Outcome.SUCCESS, Outcome.FAILURE, Outcome.OVERLOAD)
# A model that writes these words has its quotes escaped, and so does not match.
_OVERLOAD_EVENT = re.compile(rb'"type"\s*:\s*"(?:overloaded|rate_limit)_error"')


def outcome_of_status(status: int) -> Outcome:
    if status in OVERLOAD_STATUSES:
        return Outcome.OVERLOAD
    return Outcome.FAILURE if 500 <= status <= 599 else Outcome.SUCCESS


def needs_body(status: int, headers: Mapping[str, str]) -> bool:
    """Whether the start of the body could change the outcome. Providers explain in JSON."""
    if status not in (403, 429):
        return False
    media_type = lower_case(headers).get("content-type", "").partition(";")[0]
    return media_type.strip().lower().endswith(("/json", "+json"))


def outcome_of_response(
    status: int, headers: Mapping[str, str], body: bytes = b"", sent: bytes = b""
) -> Outcome:
    """`body` is the decoded start of the response's body, and `sent` is the request's."""
    if status < 400:
        return Outcome.SUCCESS
    return _outcome_of(evidence_of_response(status, headers, body, sent))


def outcome_of_event(chunk: bytes) -> Outcome | None:
    """What a chunk of a `text/event-stream` body adds to its status, if anything."""
    return Outcome.OVERLOAD if _OVERLOAD_EVENT.search(chunk) else None


def outcome_of_exception(
    exc: BaseException, overload_on: tuple[type[BaseException], ...] = ()
) -> Outcome:
    """The default classification."""
    if isinstance(exc, overload_on):
        return Outcome.OVERLOAD
    if isinstance(exc, BaseExceptionGroup):
        members = (outcome_of_exception(member, overload_on) for member in exc.exceptions)
        return max(members, key=_BY_GRAVITY.index)
    if not isinstance(exc, Exception) or is_refusal(exc):
        return Outcome.IGNORE
    return _outcome_of(evidence_of_exception(exc))


def is_unreachable(exc: BaseException) -> bool:
    """Whether `exc`, or what it was raised from, says that no connection could be made."""
    return any(
        type(cause) in (ConnectionError, ConnectionRefusedError)
        or type(cause).__name__ == "ConnectError"
        for cause in causes(exc)
    )


def is_hopeless(exc: BaseException) -> bool:
    """Whether `exc`, or what it was raised from, says that a retry is of no use."""
    return any(
        meaning_of(evidence) is Meaning.HOPELESS
        or evidence.headers.get("grpc-retry-pushback-ms", "").startswith("-")
        for evidence in map(evidence_of_exception, causes(exc))
    )


def _outcome_of(evidence: Evidence) -> Outcome:
    by_status = outcome_of_status(evidence.status) if evidence.status else Outcome.FAILURE
    match meaning_of(evidence):
        case Meaning.OVERLOADED:
            return Outcome.OVERLOAD
        case Meaning.BROKEN:
            return Outcome.FAILURE
        case Meaning.HOPELESS if by_status is Outcome.OVERLOAD or evidence.status == 200:
            return Outcome.FAILURE
    return by_status
