"""Watching a `text/event-stream` body for an error, however its chunks are cut."""

import json
import re

from .._types import Outcome
from .evidence import evidence_of_stream_error
from .rules import outcome_of_evidence
from .stream_errors import error_in_event

# Bytes. A failed response echoes the request's instructions and tools, so an error can be long.
# A longer event, such as a generated image, is passed over.
LONGEST_EVENT = 1 << 20

# Spares parsing nearly every event. All those of the Responses API's lifecycle hold `"error":null`.
_MAY_REPORT_ERROR = re.compile(rb'error(?:"(?!\s*:\s*null)|\n)')


class EventStreamWatcher:
    """Holds the unfinished event of one response."""

    __slots__ = ("_ended_in_cr", "_pending")

    def __init__(self) -> None:
        self._pending = bytearray()  # with every line ending as LF
        self._ended_in_cr = False

    def feed(self, chunk: bytes) -> Outcome | None:
        """`OVERLOAD` or `FAILURE` if this chunk completes an event that reports one."""
        if not chunk:
            return None
        search_from = max(0, len(self._pending) - 1)
        self._pending += self._with_plain_newlines(chunk)
        if (end := self._pending.rfind(b"\n\n", search_from)) < 0:
            if len(self._pending) > LONGEST_EVENT:
                del self._pending[:-1]  # the last byte may be half of the blank line
            return None
        finished = bytes(self._pending[:end])
        del self._pending[: end + 2]
        if not _MAY_REPORT_ERROR.search(finished):
            return None
        return next(filter(None, map(_outcome_of_event, finished.split(b"\n\n"))), None)

    def _with_plain_newlines(self, chunk: bytes) -> bytes:
        """A line may end in CR, LF or CRLF, and a chunk may end in the middle of a CRLF."""
        if self._ended_in_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_in_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _outcome_of_event(event: bytes) -> Outcome | None:
    name, data_lines = "", []
    for line in event.decode("utf-8-sig", errors="replace").split("\n"):
        field, _, value = line.partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data":
            data_lines.append(value)
    try:
        error = error_in_event(name, json.loads("\n".join(data_lines)))
        evidence = None if error is None else evidence_of_stream_error(error)
    except (ValueError, RecursionError):  # not JSON, or nested too deeply to read
        return None
    return outcome_of_evidence(evidence) if evidence and evidence.status else None
