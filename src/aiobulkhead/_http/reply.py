"""What a response says about its host: the outcome, and for a stream the latency."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache

from .._outcomes.defaults import BODY_PEEK, needs_body, outcome_of_response
from .._outcomes.event_stream import EventStreamWatcher
from .._runtime.call import Call
from .._types import Outcome

EVENT_STREAM = "text/event-stream"
STREAMING_TYPES = frozenset(
    [EVENT_STREAM]
    + [f"application/{x}{name}" for x in ("", "x-") for name in ("ndjson", "jsonl", "jsonlines")]
    + ["application/json-seq", "application/stream+json"]
)
# A reader that comes later than this, in seconds, would make its own delay look like a hung call.
PROMPT_READER = 0.1

Decoder = Callable[[Mapping[str, str], bytes], bytes]
Review = Callable[[int, Mapping[str, str], bytes, Outcome], Outcome]


def content_length(declared: str) -> int | None:
    return int(declared) if declared.isdecimal() and len(declared) < 20 else None


@lru_cache(maxsize=64)
def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def streaming_type(headers: Mapping[str, str]) -> str | None:
    """The response's media type, if that is one of a stream."""
    sort = media_type(headers.get("content-type", ""))
    return sort if sort in STREAMING_TYPES else None


class Reply:
    """Watches a body go by. It never reads ahead, so the caller gets the bytes as they come."""

    _is_stream = _awaits_first_chunk = False
    _unread_since: float | None = None  # of a stream, until its caller asks for it
    _start: bytes | None = None  # of the body, while the outcome waits for it
    _length: int | None = None  # of that body, if it is declared
    _events: EventStreamWatcher | None = None  # until an event reports an error

    def __init__(
        self,
        call: Call,
        status: int,
        headers: Mapping[str, str],
        sent: bytes | None,
        chosen: Outcome | None,
        review: Review | None,
        decode: Decoder | None,
    ) -> None:
        """`chosen` is the user's own outcome. `review` is asked once, and has the last word."""
        self._call, self._status, self._headers, self._sent = call, status, headers, sent
        self._review, self._decode = review, decode
        outcome = chosen or outcome_of_response(status, headers, b"", sent or b"")
        if chosen is None and needs_body(status, headers):
            self._start, self._length = b"", content_length(headers.get("content-length", ""))
        elif review is not None:
            outcome = review(status, headers, b"", outcome)
        call.answered(outcome)
        if status < 300 and (sort := streaming_type(headers)):
            call.start_stream()
            self._is_stream = self._awaits_first_chunk = True
            self._unread_since = time.monotonic()
            if sort == EVENT_STREAM and chosen is None:
                self._events = EventStreamWatcher()

    @property
    def undecided(self) -> bool:
        return self._start is not None

    @property
    def wants_chunks(self) -> bool:
        return self.undecided or self._is_stream

    @property
    def wants_body(self) -> bool:
        """The outcome hangs on a short body that nobody has begun to read."""
        return self._start == b"" and (self._length or 0) <= BODY_PEEK

    def awaited(self) -> None:
        """The caller asks for the body. Only from now does a stream's silence count as latency."""
        if self._unread_since is None:
            return
        unread, self._unread_since = time.monotonic() - self._unread_since, None
        self._call.waited_on_caller(unread)
        # A request with no body subscribes to events, and may rightly hear nothing for hours.
        if self._sent != b"" and unread < PROMPT_READER:
            self._call.await_first_chunk()

    def saw(self, chunk: bytes) -> None:
        if self._awaits_first_chunk and chunk:
            self.awaited()
            self._awaits_first_chunk = False
            self._call.first_chunk()
        if self._events is not None:
            if outcome := self._events.feed(chunk):
                self._call.answered(outcome)
                self._events = None
        elif self._start is not None:
            self._start += chunk[: BODY_PEEK - len(self._start)]
            if len(self._start) >= min(BODY_PEEK, self._length or BODY_PEEK):
                self.close()

    def close(self) -> None:
        """Give any outcome that waited for the body, by as much of it as was seen."""
        if (body := self._start) is None:
            return
        self._start = None
        if self._decode is not None:
            with suppress(Exception):  # the caller will hear of a body that cannot be decoded
                body = self._decode(self._headers, body)[:BODY_PEEK]
        outcome = outcome_of_response(self._status, self._headers, body, self._sent or b"")
        if self._review is not None:
            outcome = self._review(self._status, self._headers, body, outcome)
        self._call.answered(outcome)
