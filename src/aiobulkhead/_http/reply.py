"""What a response says about its host: the outcome, the latency, the size and any pause."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache

from .._engine.ticket import Ticket
from .._outcomes.defaults import BODY_PEEK, needs_body, outcome_of_event, outcome_of_response
from .._types import Outcome

EVENT_STREAM = "text/event-stream"
STREAMING_TYPES = frozenset(
    [EVENT_STREAM]
    + [f"application/{x}{name}" for x in ("", "x-") for name in ("ndjson", "jsonl", "jsonlines")]
    + ["application/json-seq", "application/stream+json"]
)
# A reader that comes later than this, in seconds, would make its own delay look like a hung call.
PROMPT_READER = 0.1
_OVERLAP = 64  # bytes of a chunk that are searched again, since an event may be split anywhere

Decoder = Callable[[Mapping[str, str], bytes], bytes]
Verdict = Callable[[int, Mapping[str, str], bytes, Outcome], Outcome]


def content_length(headers: Mapping[str, str]) -> int | None:
    declared = headers.get("content-length", "")
    return int(declared) if declared.isdecimal() and len(declared) < 20 else None


@lru_cache(maxsize=64)
def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


class Reply:
    """Watches a body go by. It never reads ahead, so the caller gets the bytes as they come."""

    __slots__ = (
        "_asked_at",
        "_decode",
        "_headers",
        "_read",
        "_sent",
        "_start",
        "_status",
        "_tail",
        "_ticket",
        "_to_headers",
        "_verdict",
    )

    def __init__(
        self,
        ticket: Ticket,
        status: int,
        headers: Mapping[str, str],
        sent: bytes,
        chosen: Outcome | None,
        verdict: Verdict | None,
        decode: Decoder | None,
    ) -> None:
        """`chosen` is the user's own outcome. `verdict` is asked once, and has the last word."""
        self._ticket, self._status, self._headers, self._sent = ticket, status, headers, sent
        self._verdict, self._decode = verdict, decode
        self._read = 0
        self._start: bytes | None = None  # of the body, while the outcome waits for it
        self._tail: bytes | None = None  # of an event stream that may yet report overload
        self._to_headers: float | None = None  # while a stream's first chunk is awaited
        self._asked_at: float | None = None
        outcome = ticket.outcome = chosen or outcome_of_response(status, headers, b"", sent)
        if chosen is None and needs_body(status, headers):
            self._start, ticket.received = b"", content_length(headers)
        elif verdict is not None:
            ticket.outcome = verdict(status, headers, b"", outcome)
        media_type = _media_type(headers.get("content-type", ""))
        if media_type in STREAMING_TYPES and status < 300:
            ticket.streamed, self._to_headers = True, ticket.latency
            if media_type == EVENT_STREAM and chosen is None:
                self._tail = b""

    @property
    def undecided(self) -> bool:
        return self._start is not None

    @property
    def wants_chunks(self) -> bool:
        return self.undecided or self._ticket.streamed

    @property
    def wants_body(self) -> bool:
        """The outcome hangs on a short body that nobody has begun to read."""
        return self._start == b"" and (self._ticket.received or 0) <= BODY_PEEK

    def awaited(self) -> None:
        """The caller asks for the body. Only from now does a stream's silence count as latency."""
        if self._to_headers is None or self._asked_at is not None:
            return
        ticket, self._asked_at = self._ticket, time.monotonic()
        # A request with no body subscribes to events, and may rightly hear nothing for hours.
        if ticket.sent != 0 and self._asked_at - ticket.began - self._to_headers < PROMPT_READER:
            ticket.latency = None  # still unanswered, as far as the policy can see

    def saw(self, chunk: bytes) -> None:
        self._read += len(chunk)
        if self._to_headers is not None and chunk:
            waited = 0 if self._asked_at is None else time.monotonic() - self._asked_at
            self._ticket.latency, self._to_headers = self._to_headers + waited, None
        if self._tail is not None:
            if outcome := outcome_of_event(text := self._tail + chunk):
                self._ticket.outcome = outcome
            self._tail = None if outcome else text[-_OVERLAP:]
        elif self._start is not None:
            self._start += chunk[: BODY_PEEK - len(self._start)]
            if len(self._start) >= min(BODY_PEEK, self._ticket.received or BODY_PEEK):
                self._settle()

    def _settle(self) -> None:
        """Give the outcome that waited for the body, by as much of it as was seen."""
        body, self._start = self._start or b"", None
        if self._decode is not None:
            with suppress(Exception):  # the caller will hear of a body that cannot be decoded
                body = self._decode(self._headers, body)[:BODY_PEEK]
        outcome = outcome_of_response(self._status, self._headers, body, self._sent)
        if self._verdict is not None:
            outcome = self._verdict(self._status, self._headers, body, outcome)
        self._ticket.outcome = outcome

    def count(self, received: int) -> None:
        """For an adapter that does not show every chunk."""
        self._read = received

    def close(self) -> None:
        ticket = self._ticket
        if self._start is not None:
            self._settle()
        if self._to_headers is not None:  # a stream that never sent shows no queue
            ticket.latency, self._to_headers = self._to_headers, None
        ticket.received = self._read or content_length(self._headers)
