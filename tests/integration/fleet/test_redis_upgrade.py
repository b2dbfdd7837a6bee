"""A rolling deploy: a process of release 0.1.0, from git, and one of this code share one cap."""

import asyncio
import io
import os
import subprocess
import sys
import zipfile

import pytest

from aiobulkhead import Quota
from tests.support.fleet import until
from tests.support.servers import ROOT

RELEASE = "095ba18"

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
    def git(*words):
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True).stdout

    if not (ROOT / ".git").exists() or git("rev-parse", "--is-shallow-repository") == b"true\n":
        pytest.skip(f"needs the project's git history, for the code of {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(git("archive", "--format=zip", RELEASE, "src"))).extractall(folder)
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
