"""A fork inside the block. Each program runs in a process of its own, with a cap of 10."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, json, multiprocessing, sys
import redis, redis.asyncio
from aiobulkhead import Bulkhead, Fixed, Quota
from aiobulkhead.redis import SharedLimit

url, form, reenter = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
client = (redis.Redis if form == "blocking" else redis.asyncio.Redis).from_url(url)
shared = SharedLimit(client, "x", total=10, quotas=[Quota(100, per=86400)], lease=2)
bulkhead = Bulkhead("x", shared=shared, policy=Fixed(), initial_limit=100, max_wait=None)
fork = multiprocessing.get_context("fork")
counts = fork.Array("i", 7)  # in flight, their peak, the limit after a fork, each one's calls

def count(index, step):
    with counts.get_lock():
        counts[0] += step
        counts[1] = max(counts[:2])
        counts[3 + index] += step > 0

async def call(index):
    async with bulkhead:
        count(index, +1)
        await asyncio.sleep(0.2)
        count(index, -1)

async def calls(index):
    tasks = [asyncio.create_task(call(index)) for _ in range(10 if index else 5)]
    await asyncio.wait_for(asyncio.gather(*tasks), 60)

async def entered_calls(index):
    async with shared:
        await calls(index)

def child(index):
    with counts.get_lock():
        counts[2] += bulkhead.limit
    if not reenter:
        asyncio.run(calls(index))
    elif form == "blocking":
        with shared:
            asyncio.run(calls(index))
    else:
        asyncio.run(entered_calls(index))

async def parent():
    await calls(0)
    children = [fork.Process(target=child, args=[index]) for index in (1, 2, 3)]
    for process in children:
        process.start()
    while any(process.is_alive() for process in children):
        await asyncio.sleep(0.02)
    assert [process.exitcode for process in children] == [0, 0, 0]

async def entered_parent():
    async with client, shared:
        await parent()
        assert await client.echo("mine") == b"mine"

if form == "blocking":
    with shared:
        asyncio.run(parent())
else:
    asyncio.run(entered_parent())
print(json.dumps(counts[:]))
"""


@pytest.mark.parametrize("reenter", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["async", "blocking"])
def test_children_lease_shares_of_their_own(server, form, reenter):
    command = [sys.executable, "-c", PROGRAM, server.url, form, str(reenter)]
    server.skip_cold_start()
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    _, peak, inherited, *calls = json.loads(result.stdout)
    assert (inherited, calls) == (0, [5, 10, 10, 10])
    assert peak <= 10


LEAVE_IN_THE_CHILD = """
import os, sys, redis
from aiobulkhead import Bulkhead, Quota
from aiobulkhead.redis import SharedLimit

client = redis.Redis.from_url(sys.argv[1])
with SharedLimit(client, "x", total=10, quotas=[Quota(1, per=86400)]) as shared:
    bulkhead = Bulkhead("x", shared=shared, max_wait=0)
    if not (child := os.fork()):
        sys.exit()
    os.waitpid(child, 0)
    assert client.hlen("aiobulkhead:v1:{limit:x}:shares") == 2  # this holder, and the summary
    with bulkhead:
        pass
"""


def test_a_child_that_leaves_the_block_does_not_return_its_parents_share(server):
    server.skip_cold_start()
    subprocess.run([sys.executable, "-c", LEAVE_IN_THE_CHILD, server.url], check=True, timeout=60)


ONE_CONNECTION = """
import asyncio, multiprocessing, sys, redis.asyncio
from aiobulkhead.redis import SharedLimit

client = redis.asyncio.Redis.from_url(sys.argv[1], single_connection_client=True)
shared = SharedLimit(client, "x", total=10)

async def main():
    async with client, shared:
        child = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(shared.__aenter__())
        )
        child.start()
        child.join()

asyncio.run(main())
"""


def test_a_child_that_could_only_use_its_parents_connection_is_told_so(server):
    server.skip_cold_start()
    command = [sys.executable, "-c", ONE_CONNECTION, server.url]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert "make a new client and SharedLimit" in result.stderr
