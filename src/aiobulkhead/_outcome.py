"""What a finished call says about the dependency."""

from contextlib import suppress
from enum import StrEnum

from ._errors import is_refusal


class Outcome(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"  # it went wrong, with no sign that load is the cause
    OVERLOAD = "overload"  # a 429, a 503, a timeout
    IGNORE = "ignore"  # says nothing of the dependency


_OVERLOAD_STATUSES = frozenset({429, 503, 504, 529})
_BY_GRAVITY = (Outcome.IGNORE, Outcome.SUCCESS, Outcome.FAILURE, Outcome.OVERLOAD)


def outcome_of_status(status: int) -> Outcome:
    if status in _OVERLOAD_STATUSES:
        return Outcome.OVERLOAD
    return Outcome.FAILURE if 500 <= status <= 599 else Outcome.SUCCESS


def outcome_of_exception(
    exc: BaseException, overload_on: tuple[type[BaseException], ...] = ()
) -> Outcome:
    """The default classification. It goes by shape, so that no client has to be imported."""
    if isinstance(exc, overload_on):
        return Outcome.OVERLOAD
    if isinstance(exc, BaseExceptionGroup):
        members = (outcome_of_exception(member, overload_on) for member in exc.exceptions)
        return max(members, key=_BY_GRAVITY.index)
    if not isinstance(exc, Exception) or is_refusal(exc):
        return Outcome.IGNORE
    with suppress(Exception):  # a `response` or `status` property that raises
        for holder in (exc, getattr(exc, "response", None)):
            for attribute in ("status_code", "status"):
                status = getattr(holder, attribute, None)
                if isinstance(status, int) and 100 <= status <= 599:
                    return outcome_of_status(status)
    # Few clients' timeouts subclass TimeoutError, but all are named for what they are.
    if any("Timeout" in kind.__name__ for kind in type(exc).__mro__):
        return Outcome.OVERLOAD
    return Outcome.FAILURE
