"""Errors that arrive as events, in a stream whose status was 200."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiobulkhead._outcomes.event_stream import LONGEST_EVENT, EventStreamWatcher

LIMITED = {"code": "rate_limit_exceeded", "message": "Rate limit reached"}


def event(data, name=None):
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n").encode()


def failed(error, **response):
    return event({"type": "response.failed", "response": response | {"error": error}})


def outcomes(*chunks):
    return [outcome for outcome in map(EventStreamWatcher().feed, chunks) if outcome]


ERRORS = {
    "chat": (event({"error": LIMITED}), "overload"),
    "chat with choices": (event({"choices": [], "error": {"code": 429}}), "overload"),
    "responses": (event({"type": "error"} | LIMITED, "error"), "overload"),
    "responses, failed": (failed(LIMITED), "overload"),
    "azure": (failed(None) + event({"error": {"type": "too_many_requests"}}), "overload"),
    "assistants": (event(LIMITED, "error"), "overload"),
    "assistants, run": (event({"object": "thread.run", "last_error": LIMITED}), "overload"),
    "anthropic": (event({"type": "error", "error": {"type": "timeout_error"}}), "overload"),
    "several lines": (b': hi\ndata:{"error":\ndata:{"code":"429"}}\n\n', "overload"),
    "too large": (failed(LIMITED | {"message": "Request too large for m"}), "failure"),
    "server error": (failed({"code": "server_error"}), "failure"),
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(("body", "outcome"), ERRORS.values(), ids=ERRORS)
def test_error_is_found_once_wherever_the_chunks_are_cut(body, outcome, newline):
    body = (event({"delta": "hi"}) + body + b"data: [DONE]\n\n").replace(b"\n", newline)
    for cut in range(len(body)):
        assert outcomes(body[:cut], b"", body[cut:]) == [outcome]
    assert outcomes(*(bytes([byte]) for byte in body)) == [outcome]


@pytest.mark.parametrize(
    "data",
    [
        {"choices": [{"delta": {"content": event({"error": LIMITED}, "error").decode()}}]},
        {"type": "response.output_text.delta", "delta": "rate_limit_exceeded"},
        {"type": "response.created", "response": {"error": None, "metadata": LIMITED}},
        {"type": "response.output_item.done", "item": {"type": "mcp_call", "error": {"code": 429}}},
        {"type": "content_block_start", "content_block": {"input": {"type": "overloaded_error"}}},
        {"candidates": [{"functionCall": {"args": {"error": LIMITED}}}]},
        {"type": "log", "level": "error"} | LIMITED,
        {"type": "error", "error": {"type": "invalid_request_error", "message": "slow_down"}},
        {"error": "rate_limit_exceeded"},
        [{"error": LIMITED}],
    ],
)
def test_same_words_from_a_model_a_tool_or_the_caller_are_no_error(data):
    assert outcomes(event(data)) == []


def test_error_is_found_in_a_long_event():
    body = failed(LIMITED, instructions="word " * 40_000)
    assert outcomes(*(body[at : at + 1000] for at in range(0, len(body), 1000))) == ["overload"]


def test_endless_event_is_not_kept_and_hides_no_later_error():
    watcher, chunk = EventStreamWatcher(), b"x" * 65_536
    tracemalloc.start()
    try:
        assert not any(watcher.feed(chunk) for _ in range(10 * LONGEST_EVENT // len(chunk)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * LONGEST_EVENT
    assert watcher.feed(b"\n\n" + event({"error": LIMITED})) == "overload"


PIECES = [b"data:", b"event: error\n", b"\n\n", b"\r", b'{"error":', b"}", b"[" * 5000, b"9" * 5000]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4)))
def test_bytes_that_are_no_event_never_raise(chunks):
    assert outcomes(*chunks, b"\n\n") == []
