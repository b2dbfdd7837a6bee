"""Whether an error says that no connection to the dependency could be made."""

import errno
import socket
from collections.abc import Iterator

from .._types import BulkheadFull, causes
from .evidence import BODY_PEEK, sqlstate_of
from .wrappers import class_names, wrapped_error

_NO_ROUTE = frozenset({errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN})
# Classes that a client raises only while it connects: httpx's, aiohttp's, urllib3's and botocore's.
_CONNECT_ERRORS = frozenset(
    {"ConnectError", "ClientConnectorError", "NewConnectionError", "EndpointConnectionError"}
)
# Other clients have one class for many faults, and only its message tells them apart.
_CONNECT_MESSAGES = {
    # asyncio merges the errors of a host's several addresses into one with no errno.
    "OSError": ("connect call failed", "connection refused"),
    # redis-py and valkey-py
    "ConnectionError": (" connecting to ", "connection refused"),
    # psycopg. The first is libpq's hint after any failure of `connect()`.
    "OperationalError": (
        "is the server running",
        "failed to resolve host",
        "could not translate host name",
    ),
    "RpcError": ("failed to connect to all addresses", "dns resolution failed", "errors resolving"),
}
# A connection also fails when the dependency is up: TLS is set up wrongly, this process has no file
# descriptor left, or PostgreSQL answered with a refusal on another of the host's addresses.
_NOT_DOWN_CLASSES = frozenset({"SSLError", "ClientSSLError"})
_NOT_DOWN_MESSAGES = ("[ssl", "handshake failed", "too many open files", "fatal: ")


def is_unreachable(exc: BaseException) -> bool:
    """Whether the connection was refused, had no route, or the host's name did not resolve.

    A connect timeout is not counted. A server whose accept queue is full causes one too, so it is
    treated as overload, like any other timeout. Never raises.
    """
    try:
        errors = list(_errors_within(exc))
        return any(map(_failed_to_connect, errors)) and not any(map(_is_not_down, errors))
    except Exception:  # from a property or the `__str__` of a stranger's exception
        return False


def _errors_within(exc: BaseException) -> Iterator[BaseException]:
    """`exc` and everything that it was raised from, groups or wraps, each once."""
    pending, seen = [exc], set()
    while pending:
        for error in causes(pending.pop()):
            if id(error) not in seen:
                seen.add(id(error))
                yield error
                if (inner := wrapped_error(error)) is not None:
                    pending.append(inner)


def _failed_to_connect(exc: BaseException) -> bool:
    if type(exc) is ConnectionError or isinstance(exc, (ConnectionRefusedError, socket.gaierror)):
        return True
    if isinstance(exc, OSError) and exc.errno in _NO_ROUTE:
        return True
    names = class_names(exc)
    if not _CONNECT_ERRORS.isdisjoint(names):
        return True
    phrases = [phrase for name in names for phrase in _CONNECT_MESSAGES.get(name, ())]
    # An error with a SQLSTATE came from a server, even if it is about that server's own connection.
    return bool(phrases) and not sqlstate_of(exc) and _says(exc, *phrases)


def _is_not_down(exc: BaseException) -> bool:
    return (
        isinstance(exc, BulkheadFull)
        or not _NOT_DOWN_CLASSES.isdisjoint(class_names(exc))
        or _says(exc, *_NOT_DOWN_MESSAGES)
    )


def _says(exc: BaseException, *phrases: str) -> bool:
    if wrapped_error(exc) is not None:  # its message may quote a URL or a statement
        return False
    text = str(exc)[:BODY_PEEK].lower()
    return any(phrase in text for phrase in phrases)
