"""What an error or a response shows, read by shape so that no client has to be imported."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

BODY_PEEK = 4096  # bytes of a body or a message that are looked at
BYTES_PER_TOKEN = 4  # the providers' own rule of thumb
TOKENS_PER_IMAGE = 1000  # roughly, and far fewer than its bytes suggest
_BASE64_DATA = re.compile(rb'(?:;base64,|"data"\s*:\s*")[A-Za-z0-9+/=]{1000,}')


@dataclass(slots=True)
class Evidence:
    """Whatever the source does not have is empty."""

    status: int = 0  # HTTP
    headers: dict[str, str] = field(default_factory=dict)  # or gRPC's trailers; lower-case names
    text: str = ""  # the start of the message and of the body, in lower case
    sent: bytes = b""  # the request's body
    code: str = ""  # gRPC's status, AWS's error code or a SQLSTATE, in lower case
    types: tuple[str, ...] = ()  # names of the exception's class and its bases
    cause_types: tuple[str, ...] = ()  # the same, for what it was raised from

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


def evidence_of_exception(exc: BaseException) -> Evidence:
    """Never raises, though any property of a stranger's exception may."""
    found = Evidence(types=_type_names(exc), cause_types=_type_names(exc.__cause__))
    for read in (_read_message, _read_http, _read_request, _read_grpc, _read_aws, _read_sql):
        with suppress(Exception):  # it is another client's error
            read(exc, found)
    return found


def _read_message(exc: Any, found: Evidence) -> None:
    # SQLAlchemy's own message quotes the statement and its parameters, which could say anything.
    found.text = str(getattr(exc, "orig", exc))[:BODY_PEEK].lower()
    found.text += str(getattr(exc, "body", ""))[:BODY_PEEK].lower()  # as an LLM SDK parsed it


def _read_http(exc: Any, found: Evidence) -> None:
    found.status = _status(exc)
    response = getattr(exc, "response", None)
    found.status = found.status or _status(response)
    # httpx and requests keep a body here once it is read. Their `content` might do I/O.
    if isinstance(body := getattr(response, "_content", None), bytes):
        found.text += _text(body)
    found.headers = lower_case((exc if response is None else response).headers)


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
    driver_error = getattr(exc, "orig", exc)
    found.code = (getattr(driver_error, "sqlstate", None) or driver_error.pgcode).lower()


def _status(holder: object) -> int:
    for attribute in ("status_code", "status"):
        status = getattr(holder, attribute, None)
        if isinstance(status, int) and 100 <= status <= 599:
            return status
    return 0


def _text(body: bytes) -> str:
    return body[:BODY_PEEK].decode(errors="replace").lower()


def _type_names(exc: BaseException | None) -> tuple[str, ...]:
    return tuple(kind.__name__ for kind in type(exc).__mro__)
