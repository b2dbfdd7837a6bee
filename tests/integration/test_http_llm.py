"""The real openai and anthropic clients, against a local server that streams and answers 429."""

import asyncio
import json
import socket

import anthropic
import httpx
import openai
import pytest
from aiohttp import web
from httpx_retries import Retry, RetryTransport

import aiobulkhead.httpx
from aiobulkhead import is_refusal
from aiobulkhead.httpx2 import BulkheadTransport
from tests.support.http_helpers import running
from tests.support.virtual_time import on_virtual_time

WORDS = ["one ", "two ", "three"]
MESSAGES = [{"role": "user", "content": "Count."}]


class Provider:
    """Streams so many replies at once, and refuses any more."""

    CAPACITY, SECONDS_A_WORD = 50, 0.1

    def __init__(self):
        self.requests = self.refused = self.streaming = 0

    async def handle(self, request):
        await request.read()
        self.requests += 1
        if self.streaming >= self.CAPACITY:
            self.refused += 1
            error = {"type": "error", "error": {"type": "rate_limit_error", "message": "busy"}}
            return web.json_response(error, status=429, headers={"retry-after-ms": "300"})
        self.streaming += 1
        try:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for word in WORDS:
                await asyncio.sleep(self.SECONDS_A_WORD)
                await response.write(self.event(request.path, word).encode())
            return response
        finally:
            self.streaming -= 1

    def event(self, path, word):
        if path.endswith("/chat/completions"):
            return (
                f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': word}}]})}\n\n"
            )
        kind, delta = "content_block_delta", {"type": "text_delta", "text": word}
        return f"event: {kind}\ndata: {json.dumps({'type': kind, 'index': 0, 'delta': delta})}\n\n"


@pytest.fixture
async def provider():
    provider, listener = Provider(), socket.create_server(("127.0.0.1", 0))
    provider.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with running(provider.handle, listener):
        yield provider


def connect(sdk, provider, transport, **options):
    client = openai.AsyncOpenAI if sdk is openai else anthropic.AsyncAnthropic
    http_client = sdk.DefaultAsyncHttpxClient(transport=transport)
    # One timeout for all phases: the default 5 s to connect can pass on a busy machine.
    return client(
        api_key="-", base_url=provider.url, http_client=http_client, timeout=600, **options
    )


async def ask(client, model="small"):
    options = {"model": model, "messages": MESSAGES, "max_tokens": 9, "stream": True}
    if isinstance(client, openai.AsyncOpenAI):
        stream = await client.chat.completions.create(**options)
        return [chunk.choices[0].delta.content async for chunk in stream]
    return [event.delta.text async for event in await client.messages.create(**options)]


@pytest.mark.slow
@pytest.mark.parametrize(("sdk", "respect"), [(openai, False), (anthropic, True)])
async def test_2000_calls_in_one_gather_complete_with_few_refused(provider, sdk, respect):
    transport = BulkheadTransport(respect_retry_after=respect)
    async with connect(sdk, provider, transport) as client:
        replies = await asyncio.gather(*(ask(client) for _ in range(2000)))
    [bulkhead] = transport.group.values()
    assert replies == [WORDS] * 2000
    assert provider.refused < 0.05 * provider.requests, bulkhead.adjustments
    assert bulkhead.in_flight == 0


@pytest.mark.slow
async def test_2000_calls_at_a_cap_of_12_lose_none_to_the_sdks_two_retries(provider):
    provider.CAPACITY, provider.SECONDS_A_WORD = 12, 0.02
    async with connect(openai, provider, BulkheadTransport(), max_retries=2) as client:
        replies = await asyncio.gather(*(ask(client) for _ in range(2000)), return_exceptions=True)
    assert [reply for reply in replies if reply != WORDS] == []


@pytest.mark.parametrize("sdk", [openai, anthropic])
async def test_each_model_has_a_bulkhead_and_its_refusal_is_recognised(provider, sdk):
    transport = BulkheadTransport(key=lambda r: json.loads(r.content)["model"], max_wait=0)
    transport.group.bulkhead("large").pin(0)
    async with connect(sdk, provider, transport, max_retries=0) as client:
        with pytest.raises(sdk.APITimeoutError) as refusal:
            await ask(client, "large")
        assert await ask(client, "small") == WORDS
    assert is_refusal(refusal.value)
    assert (sorted(transport.group), provider.requests) == (["large", "small"], 1)


@pytest.mark.parametrize("sdk", [openai, anthropic])
async def test_blocking_sdk_streams_from_threads_under_one_limit(provider, sdk):
    provider.CAPACITY, provider.SECONDS_A_WORD = 2, 0.01
    transport = BulkheadTransport(max_limit=2)
    client = (openai.OpenAI if sdk is openai else anthropic.Anthropic)(
        api_key="-",
        base_url=provider.url,
        http_client=sdk.DefaultHttpxClient(transport=transport),
        timeout=600,
    )
    endpoint = client.chat.completions if sdk is openai else client.messages

    def count_words():
        return len(list(endpoint.create(model="m", messages=MESSAGES, max_tokens=9, stream=True)))

    with client:
        counts = await asyncio.gather(*(asyncio.to_thread(count_words) for _ in range(6)))
    [bulkhead] = transport.group.values()
    assert (counts, provider.refused, bulkhead.in_flight) == ([len(WORDS)] * 6, 0, 0)


@on_virtual_time
async def test_httpx_retries_outside_retries_overloads_and_refusals_and_sleeps_off_the_slot():
    statuses = [503, 200]
    inner = httpx.MockTransport(lambda request: httpx.Response(statuses.pop(0)))
    transport = aiobulkhead.httpx.BulkheadTransport(inner, max_wait=0)
    bulkhead = transport.group.bulkhead("host.test")
    bulkhead.pin(0)
    retrying = RetryTransport(transport, Retry(total=2, backoff_factor=1, backoff_jitter=0))
    async with httpx.AsyncClient(transport=retrying) as client:
        call = asyncio.create_task(client.get("http://host.test"))
        await asyncio.sleep(0.1)
        bulkhead.unpin()
        await asyncio.sleep(3)
        assert (statuses, bulkhead.in_flight) == ([200], 0)
        assert (await call).status_code == 200
    stats = bulkhead.stats()
    assert (stats.rejected, stats.admitted, stats.error_rate) == (1, 2, 0.5)
