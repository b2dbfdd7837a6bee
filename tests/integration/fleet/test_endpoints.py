"""With `shared=`, each endpoint has a share of its own."""

import asyncio
from collections import Counter

import httpx
import pytest

from aiobulkhead import BulkheadTransport, Quota


@pytest.mark.parametrize("terms", [{"total": 2}, {"quotas": [Quota(2, per=0.1)]}])
async def test_waiters_get_a_share_of_every_endpoint_and_keep_to_it(fleet, terms):
    busy, peaks = Counter(), Counter()

    async def answer(request):
        busy[host := request.url.host] += 1
        peaks[host] = max(peaks[host], busy[host])
        await asyncio.sleep(0.02)
        busy[host] -= 1
        return httpx.Response(200)

    endpoints = {"http://all.test": ["http://a.test", "http://b.test"]}
    transport = BulkheadTransport(
        httpx.MockTransport(answer), endpoints=endpoints, shared=await fleet.limit(**terms)
    )
    async with httpx.AsyncClient(transport=transport, timeout=30) as client:
        transport.group["http://a.test"].pin(0)
        await client.get("http://all.test")
        transport.group["http://a.test"].unpin()
        await asyncio.gather(*(client.get("http://all.test") for _ in range(40)))
    assert sorted(peaks) == ["a.test", "b.test"]
    assert max(peaks.values()) <= 3
