"""What an error or a response shows, read by shape so that no client has to be imported."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .stream_errors import error_in_event, status_of_error
from .wrappers import class_names, layers_of

BODY_PEEK = 4096  # bytes of a body or a message that are looked at
BYTES_PER_TOKEN = 4  # the providers' own rule of thumb
TOKENS_PER_IMAGE = 1000  # a rough figure; by its base64 bytes an image would seem far larger
_BASE64_DATA = re.compile(rb'(?:;base64,|"data"\s*:\s*")[A-Za-z0-9+/=]{1000,}')
_RETRIED_STATUS = re.compile(r"too many (\d{3}) error responses")  # urllib3 keeps nothing else


@dataclass(slots=True)
class Evidence:
    """The facts that the rules go by. A field is empty if the error or response lacks it."""

    status: int = 0  # HTTP; for an error inside a stream, the status that it stands for
    headers: dict[str, str] = field(default_factory=dict)  # or gRPC's trailers; lower-case names
    text: str = ""  # the start of the message and of the body, in lower case
    sent: bytes = b""  # the request's body
    code: str = ""  # gRPC's status, AWS's error code or a SQLSTATE, in lower case
    types: tuple[str, ...] = ()  # class names of the exception, its bases and the errors it wraps
    cause_types: tuple[str, ...] = ()  # class names of its `__cause__`

    def says(self, *phrases: str) -> bool:
        return any(phrase in self.text for phrase in phrases)


def estimate_tokens(body: bytes) -> float:
    """The size of the prompt in a request to a language model."""
    text, images = _BASE64_DATA.subn(b"", body)
    return len(text) / BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


def lower_case(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): str(value) for name, value in headers.items()}


def evidence_of_response(
    status: int, headers: Mapping[str, str], body: bytes = b"", sent: bytes = b""
) -> Evidence:
    return Evidence(status, lower_case(headers), _text(body), sent)


def evidence_of_stream_error(error: dict[str, Any]) -> Evidence:
    """`error` is the error object of an event in a stream."""
    return Evidence(status_of_error(error), text=str(error)[:BODY_PEEK].lower())


def evidence_of_exception(exc: BaseException) -> Evidence:
    """Reads the original error, if a library has wrapped one. Never raises."""
    layers = layers_of(exc)
    types = tuple(name for layer in layers for name in class_names(layer))
    found = Evidence(types=types, cause_types=class_names(exc.__cause__))
    for read in _READERS:
        with suppress(Exception):  # a reader fails on the errors of other clients than its own
            read(layers[-1], found)
    return found


def sqlstate_of(exc: BaseException) -> str:
    """PostgreSQL's error code in lower case, as asyncpg, psycopg or psycopg2 holds it, or ""."""
    return str(getattr(exc, "sqlstate", None) or getattr(exc, "pgcode", None) or "").lower()


def _read_message(exc: Any, found: Evidence) -> None:
    found.text = str(exc)[:BODY_PEEK].lower()
    found.text += str(getattr(exc, "body", ""))[:BODY_PEEK].lower()  # as an LLM SDK parsed it


def _read_http(exc: Any, found: Evidence) -> None:
    found.status = _status(exc)
    response = getattr(exc, "response", None)
    found.status = found.status or _status(response)
    # httpx and requests keep a body here once it is read. Their `content` might do I/O.
    if isinstance(body := getattr(response, "_content", None), bytes):
        found.text += _text(body)
    found.headers = lower_case((exc if response is None else response).headers)


def _read_stream_error(exc: Any, found: Evidence) -> None:
    # For an error inside a stream, openai gives no status and anthropic gives the stream's 200.
    is_sdk_error = "APIError" in found.types and found.status in (0, 200)
    if is_sdk_error and (error := error_in_event("error", exc.body)):
        found.status = status_of_error(error) or found.status


def _read_exhausted_retries(exc: Any, found: Evidence) -> None:
    if "MaxRetryError" in found.types and (retried := _RETRIED_STATUS.fullmatch(found.text)):
        found.status = int(retried[1])


def _read_request(exc: Any, found: Evidence) -> None:
    body = exc.request.body if hasattr(exc.request, "body") else exc.request.content
    found.sent = body if isinstance(body, bytes) else b""


def _read_grpc(exc: Any, found: Evidence) -> None:
    if "RpcError" in found.types:
        found.code = exc.code().name.lower()
        found.headers = lower_case(dict(iter(exc.trailing_metadata())))


def _read_aws(exc: Any, found: Evidence) -> None:
    found.code = str(exc.response["Error"].get("Code")).lower()
    found.status = int(exc.response["ResponseMetadata"]["HTTPStatusCode"])
    found.headers = lower_case(exc.response["ResponseMetadata"]["HTTPHeaders"])


def _read_sql(exc: Any, found: Evidence) -> None:
    found.code = sqlstate_of(exc) or found.code


# In this order, since some use what an earlier one found.
_READERS = (
    _read_message,
    _read_http,
    _read_stream_error,
    _read_exhausted_retries,
    _read_request,
    _read_grpc,
    _read_aws,
    _read_sql,
)


def _status(holder: object) -> int:
    for attribute in ("status_code", "status"):
        status = getattr(holder, attribute, None)
        if isinstance(status, int) and 100 <= status <= 599:
            return status
    return 0


def _text(body: bytes) -> str:
    return body[:BODY_PEEK].decode(errors="replace").lower()
