"""The default policy takes neither a quiet event stream nor a slow reader for a queue."""

import asyncio
import random

import pytest

from aiobulkhead import BulkheadFull
from tests.support.http_helpers import Library
from tests.support.virtual_time import on_virtual_time

httpx = Library("httpx")


@pytest.mark.parametrize(
    ("method", "first_event", "reader_delay"),
    [("GET", 20, 0), ("GET", 1000, 0), ("POST", 0.05, 20)],
    ids=["quiet", "silent", "slow reader"],
)
@on_virtual_time
async def test_healthy_host_refuses_nothing(method, first_event, reader_delay):
    """Streams are lively for a minute, and then as the arguments say. Short calls go on beside."""
    chance, loop, refused = random.Random(1), asyncio.get_running_loop(), []

    async def answer(request):
        async def events(wait):
            await asyncio.sleep(wait)
            yield b"data: 1\n\n"

        await asyncio.sleep(chance.uniform(0.04, 0.06))
        if request.url.path != "/events":
            return httpx.Response(200)
        wait = chance.uniform(0.5, 1.5) * (first_event if loop.time() > turn else 0.05)
        return httpx.Response(
            200, headers={"content-type": "text/event-stream"}, content=events(wait)
        )

    async def call(method, path, delay):
        body = b"{}" if method == "POST" else None
        try:
            async with client.stream(method, f"http://a.test{path}", content=body) as response:
                await asyncio.sleep(delay)
                await asyncio.wait_for(response.aread(), 30)
        except BulkheadFull:
            refused.append(path)
        except TimeoutError:
            pass

    client, _ = httpx.client(httpx.MockTransport(answer), policy=None, max_wait=0)
    turn = loop.time() + 60
    async with client, asyncio.TaskGroup() as calls:
        while loop.time() < turn + 120:
            await asyncio.sleep(chance.expovariate(8))
            if chance.random() < 0.25:
                calls.create_task(call(method, "/events", reader_delay * (loop.time() > turn)))
            else:
                calls.create_task(call("GET", "/items/1", 0))
    assert refused == []
