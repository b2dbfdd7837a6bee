"""What a finished call says about the dependency."""

import re
from collections.abc import Mapping

from .._types import Outcome, causes, is_refusal
from .evidence import BODY_PEEK as BODY_PEEK
from .evidence import Evidence, evidence_of_exception, evidence_of_response, lower_case
from .rules import Meaning, meaning_of, names_a_timeout, outcome_of_evidence
from .rules import outcome_of_status as outcome_of_status
from .unreachable import is_unreachable as is_unreachable
from .wrappers import class_names

_MILDEST_FIRST = (Outcome.IGNORE, Outcome.SUCCESS, Outcome.FAILURE, Outcome.OVERLOAD)
_VALID_PUSHBACK = re.compile(r"\s*\+?[0-9]+\s*")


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
    return outcome_of_evidence(evidence_of_response(status, headers, body, sent))


def outcome_of_exception(
    exc: BaseException, overload_on: tuple[type[BaseException], ...] = ()
) -> Outcome:
    """The outcome of a call that raised `exc`. A group has the worst of its members' outcomes."""
    if isinstance(exc, overload_on):
        return Outcome.OVERLOAD
    if isinstance(exc, BaseExceptionGroup):
        members = (outcome_of_exception(member, overload_on) for member in exc.exceptions)
        return max(members, key=_MILDEST_FIRST.index)
    if is_refusal(exc):
        return Outcome.IGNORE
    if not isinstance(exc, Exception):  # an interrupt or an exit, unless it is gevent's Timeout
        return Outcome.OVERLOAD if names_a_timeout(class_names(exc)) else Outcome.IGNORE
    return outcome_of_evidence(evidence_of_exception(exc))


def is_hopeless(exc: BaseException) -> bool:
    """Whether `exc`, or what it was raised from, says that a retry is of no use."""
    return any(
        meaning_of(evidence) is Meaning.NEVER_RETRY or _pushback_forbids_retry(evidence)
        for evidence in map(evidence_of_exception, causes(exc))
    )


def _pushback_forbids_retry(evidence: Evidence) -> bool:
    """A negative or unreadable gRPC pushback means "do not retry" (gRFC A6)."""
    pushback = evidence.headers.get("grpc-retry-pushback-ms")
    return pushback is not None and not _VALID_PUSHBACK.fullmatch(pushback)
