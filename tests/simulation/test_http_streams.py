"""How a stream is timed, and what the policy sees meanwhile, on virtual time."""

import asyncio
from contextlib import suppress

import pytest

from aiobulkhead import Outcome
from tests.support.http_helpers import Calls, Library
from tests.support.virtual_time import on_virtual_time

URL = "http://host.test/"
EVENTS = {"content-type": "text/event-stream"}
httpx = Library("httpx")


class Unanswered(Calls):
    """Also notes the most calls that it has seen with no answer yet."""

    most = 0

    def tick(self, load):
        old = [call for call in load.calls() if asyncio.get_running_loop().time() - call.began > 2]
        self.most = max(self.most, sum(call.latency is None for call in old))


def streaming(*chunks, status=200, headers=EVENTS, **options):
    """Its headers take a second. Each chunk is a time since the request, and the bytes."""

    async def answer(request):
        async def body():
            for at, chunk in chunks:
                await asyncio.sleep(began + at - loop.time())
                yield chunk

        began = (loop := asyncio.get_running_loop()).time()
        await asyncio.sleep(1)
        return httpx.Response(status, headers=headers, content=body())

    client, group = httpx.client(
        httpx.MockTransport(answer), policy=(calls := Unanswered()), **options
    )
    return client, group, calls


@pytest.mark.parametrize(("method", "body", "seen_waiting"), [("POST", b"{}", 1), ("GET", None, 0)])
@on_virtual_time
async def test_wait_for_the_first_chunk_is_latency_but_a_subscription_never_seems_to_hang(
    method, body, seen_waiting
):
    client, group, calls = streaming((2, b""), (39, b"a"), (100, b"b"))
    await client.request(method, URL, content=body)
    assert group["host.test"].stats().p50 == calls[0].latency == pytest.approx(39)
    assert calls.most == seen_waiting


@pytest.mark.parametrize(("first_chunk", "latency"), [(5, 1), (40, 10)])
@on_virtual_time
async def test_only_the_time_that_a_slow_reader_waits_is_latency(first_chunk, latency):
    client, _, calls = streaming((first_chunk, b"a"), (50, b"b"))
    async with client.stream("POST", URL, content=b"{}") as response:
        await asyncio.sleep(30)
        async for _ in response.aiter_raw():
            await asyncio.sleep(30)
    assert (calls[0].latency, calls.most) == (pytest.approx(latency), 0)


@pytest.mark.parametrize("ends_at", [20, 1000])
@on_virtual_time
async def test_stream_that_ends_or_is_left_with_no_chunk_is_timed_to_its_headers(ends_at):
    client, _, calls = streaming((ends_at, b""))
    with suppress(TimeoutError):
        async with asyncio.timeout(30):
            await client.post(URL, content=b"{}")
    assert (calls[0].latency, calls[0].outcome) == (pytest.approx(1), Outcome.SUCCESS)


@on_virtual_time
async def test_overload_event_is_found_wherever_the_chunks_split_it():
    event = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
    for split in range(len(event)):
        client, _, calls = streaming((1, b"x" * 200 + event[:split]), (1, event[split:]))
        await client.get(URL)
        assert calls[0].outcome is Outcome.OVERLOAD


@pytest.mark.parametrize(("body_at", "outcome"), [(1, Outcome.FAILURE), (500, Outcome.OVERLOAD)])
@on_virtual_time
async def test_refusal_closed_unread_is_judged_by_its_body_only_if_that_has_come(body_at, outcome):
    body, headers = b'{"code": "insufficient_quota"}', {"content-type": "application/json"}
    client, _, calls = streaming((body_at, body), status=429, headers=headers)
    async with asyncio.timeout(1.1), client.stream("GET", URL):
        pass
    assert calls[0].outcome is outcome
