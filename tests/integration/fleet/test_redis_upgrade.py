"""A rolling deploy: a process of an earlier release, from git, shares a limit with this code."""

import asyncio
import io
import os
import subprocess
import sys
import zipfile

import pytest

from aiobulkhead import BulkheadFull, Quota
from tests.support.fleet import until
from tests.support.servers import ROOT

FIRST_WITH_A_CAP, FIRST_WITH_QUOTAS = "095ba18", "a677aaa"

# Makes as many calls as it is told, each of which hangs, and says what it holds.
OLD_PROCESS = """
import asyncio, sys
from redis.asyncio import Redis
import aiobulkhead
from aiobulkhead.redis import SharedLimit

async def call(bulkhead):
    async with bulkhead:
        await asyncio.Event().wait()

async def report(bulkhead):
    while True:
        print(bulkhead.limit, bulkhead.in_flight, flush=True)
        await asyncio.sleep(0.02)

async def main():
    async with SharedLimit(Redis.from_url(sys.argv[1]), "x", total=10, lease=2) as shared:
        options = dict(shared=shared, policy=aiobulkhead.Fixed(), initial_limit=99, max_wait=None)
        if sys.argv[2]:
            bulkhead = aiobulkhead.BulkheadGroup(**options).bulkhead(sys.argv[2])
        else:
            bulkhead = aiobulkhead.Bulkhead("x", **options)
        calls, reporter = [], asyncio.create_task(report(bulkhead))
        while line := await asyncio.to_thread(sys.stdin.readline):
            while len(calls) > int(line):
                calls.pop(0).cancel()
            calls += [asyncio.create_task(call(bulkhead)) for _ in range(int(line) - len(calls))]

assert aiobulkhead.__file__.startswith(sys.argv[3]) and not hasattr(aiobulkhead, "Quota")
asyncio.run(main())
"""


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    return source_of(FIRST_WITH_A_CAP, tmp_path_factory.mktemp("release"))


def source_of(release, folder):
    def git(*words):
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True).stdout

    if not (ROOT / ".git").exists() or git("rev-parse", "--is-shallow-repository") == b"true\n":
        pytest.skip(f"needs the project's git history, for the code of {release}")
    zipfile.ZipFile(io.BytesIO(git("archive", "--format=zip", release, "src"))).extractall(folder)
    return str(folder / "src")


class OldProcess:
    share = in_flight = 0

    async def start(self, stack, url, host, source):
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", OLD_PROCESS, url, host, source),
            env=os.environ | {"PYTHONPATH": source},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.push_async_callback(self.leave)
        self._reading = asyncio.create_task(self._read())

    def make_calls(self, count):
        self._process.stdin.write(b"%d\n" % count)

    async def leave(self):
        self._process.stdin.close()
        await self._reading
        assert await self._process.wait() == 0

    async def _read(self):
        async for line in self._process.stdout:
            self.share, self.in_flight = map(int, line.split())


@pytest.mark.slow
@pytest.mark.parametrize("host", ["", "a.example:8000"])
async def test_an_old_process_and_a_new_one_share_one_cap(fleet, old_source, host):
    new = await fleet.join(10, quotas=[Quota(10_000, per=1)], lease=2, member=host or None)
    old = OldProcess()
    await old.start(fleet.stack, fleet.server.url, host, old_source)
    old.make_calls(10)
    await until(lambda: old.in_flight == 10)

    new.work(20, asyncio.Event().wait)
    await until(lambda: old.share == 5)
    await new.renewals(5)
    assert new.bulkhead.in_flight == 0  # the old one's calls still hold every slot
    old.make_calls(5)
    await until(lambda: old.in_flight == new.bulkhead.in_flight == 5)

    old.make_calls(20)
    fleet.server.stop()
    fleet.server.start()
    await new.renewals(12)  # a lease, and so past the recovery
    assert (old.share, old.in_flight, new.share, new.bulkhead.in_flight) == (5, 5, 5, 5)

    await new.rest()
    await until(lambda: old.in_flight >= 9)
    old.make_calls(0)
    await until(lambda: not old.in_flight)
    await old.leave()
    new.work(20, asyncio.Event().wait)
    await until(lambda: new.bulkhead.in_flight == 10)


# For each line, spends that many tokens if the fleet has them, and says whether it did.
OLD_SPENDER = """
import sys, redis, aiobulkhead
from aiobulkhead.redis import SharedLimit

assert aiobulkhead.__file__.startswith(sys.argv[3]) and not hasattr(SharedLimit, "from_url")
quotas = [aiobulkhead.Quota(1000, per=86400, unit="tokens")]
with SharedLimit(redis.Redis.from_url(sys.argv[1]), "x", quotas=quotas, lease=2) as shared:
    if sys.argv[2]:
        bulkhead = aiobulkhead.BulkheadGroup(shared=shared).bulkhead(sys.argv[2])
    else:
        bulkhead = aiobulkhead.Bulkhead("x", shared=shared)
    for line in sys.stdin:
        try:
            with bulkhead.acquire(cost=int(line), max_wait=30):
                print("spent", flush=True)
        except aiobulkhead.BulkheadFull:
            print("refused", flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("host", ["", "a.example:8000"])
async def test_an_old_process_and_a_new_one_share_one_quota(fleet, tmp_path, host):
    source = source_of(FIRST_WITH_QUOTAS, tmp_path)
    quotas = [Quota(1000, per=86400, unit="tokens")]
    new = await fleet.join(quotas=quotas, lease=2, member=host or None)
    old = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", OLD_SPENDER, fleet.server.url, host, source),
        env=os.environ | {"PYTHONPATH": source},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    async def old_spends(cost):
        old.stdin.write(b"%d\n" % cost)
        return await old.stdout.readline() == b"spent\n"

    async def new_spends(cost):
        try:
            async with new.bulkhead.acquire(cost=cost, max_wait=30):
                return True
        except BulkheadFull:
            return False

    try:
        # Each cost is over half of what is left, so the other process must hand tokens over.
        assert await old_spends(600) and await new_spends(250) and await old_spends(100)
        await new.renewals(5)
        assert not await new_spends(100) and not await old_spends(100)
    finally:
        old.stdin.close()
        assert await old.wait() == 0
    assert await new_spends(50) and not await new_spends(10)
