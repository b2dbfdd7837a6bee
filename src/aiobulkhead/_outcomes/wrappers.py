"""Finding the original error inside the one that a library raises in its place.

Only the wrappers listed here are opened. `__context__` in general is not followed, because a bug
in an `except` block would then be taken for the error that the block was handling.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

MOST_LAYERS = 8  # requests over urllib3 over a proxy has five; this only ends a cycle


def _exception_in_args(exc: BaseException) -> BaseException | None:
    return next((arg for arg in exc.args if isinstance(arg, BaseException)), None)


# By the name of the wrapper's class or of a base class. The first that finds an error wins.
_ORIGINAL_ERROR: dict[str, Callable[[Any], object]] = {
    # requests. One that holds a response is read by that response's status.
    "RequestException": lambda exc: _exception_in_args(exc) if exc.response is None else None,
    "MaxRetryError": lambda exc: exc.reason,  # urllib3
    "ProtocolError": _exception_in_args,  # urllib3
    "ProxyError": _exception_in_args,  # urllib3
    "URLError": lambda exc: exc.reason,  # urllib.request
    "ConnectError": _exception_in_args,  # httpcore, whose pool erases `__cause__`
    "BotoCoreError": lambda exc: exc.kwargs["error"],
    "S3UploadFailedError": lambda exc: exc.__context__,  # boto3, which raises it with no `from`
    "RetriesExceededError": lambda exc: exc.last_exception,  # boto3 and s3transfer
    "RetryError": lambda exc: exc.__cause__,  # tenacity
    "StatementError": lambda exc: exc.orig,  # SQLAlchemy
}


def class_names(exc: BaseException | None) -> tuple[str, ...]:
    """The names of an exception's class and its bases, which identify it with no import."""
    return tuple(kind.__name__ for kind in type(exc).__mro__)


def wrapped_error(exc: BaseException) -> BaseException | None:
    """The error directly inside `exc`, or None if `exc` is not a known wrapper."""
    for name in class_names(exc):
        if name in _ORIGINAL_ERROR:
            with suppress(Exception):  # another library's class of the same name
                if isinstance(inner := _ORIGINAL_ERROR[name](exc), BaseException):
                    return inner
    return None


def layers_of(exc: BaseException) -> list[BaseException]:
    """`exc`, then each error that is wrapped inside it. The last is the original."""
    layers = [exc]
    while len(layers) < MOST_LAYERS and (inner := wrapped_error(layers[-1])) is not None:
        layers.append(inner)
    return layers
