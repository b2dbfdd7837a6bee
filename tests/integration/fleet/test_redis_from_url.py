"""`SharedLimit.from_url`, which needs no block."""

import asyncio
import gc
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import pytest
import redis

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Quota, Reason
from aiobulkhead.redis import SharedLimit
from tests.support.engines import holders
from tests.support.fleet import LEASE, logged, until, wait_until
from tests.support.redis_server import redis_server
from tests.support.servers import free_port

DAILY = [Quota(1000, per=86_400, unit="tokens")]
PASSWORD = "hunter2"


@pytest.fixture
def limit(server):
    """Makes limits, and returns their shares before the server stops."""
    made = []

    def limit(total=None, quotas=(), url=server.url, lease=LEASE):
        made.append(SharedLimit.from_url(url, "x", total, quotas, lease=lease))
        return made[-1]

    yield limit
    for shared in made:
        shared.__exit__()


def call(bulkhead, **options):
    with bulkhead.acquire(**options):
        pass


def test_it_connects_at_the_first_call_which_waits_out_the_fleets_cold_start(server, limit):
    bulkhead = Bulkhead("x", shared=limit(5, DAILY), max_wait=0)
    pickle.dumps(bulkhead)
    assert server.command("INFO", "clients")["connected_clients"] == 1  # this command's own
    call(bulkhead, cost=1000)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_first_calls_wait_without_blocking_their_loop_and_the_excess_is_refused(limit, backend):
    bulkhead, admitted, refused = Bulkhead("x", shared=limit(3), max_wait=0), [], []

    async def task():
        try:
            async with bulkhead:
                admitted.append(True)
                while len(admitted) + len(refused) < 8:
                    await anyio.sleep(0.01)
        except BulkheadFull as refusal:
            refused.append(refusal.reason)

    async def main():
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                for _ in range(8):
                    tasks.start_soon(task)

    anyio.run(main, backend=backend)
    assert refused == [Reason.NO_SHARE] * 5


def test_once_it_has_its_share_a_call_that_cannot_wait_is_refused_at_once(limit):
    bulkhead = Bulkhead("x", shared=limit(1), max_wait=0)
    with bulkhead, pytest.raises(BulkheadFull), bulkhead:
        pass
    assert bulkhead.stats().waiting == 0


def test_a_first_call_waits_for_tokens_that_idle_processes_hold(server, limit):
    server.skip_cold_start()
    others = [Bulkhead("x", shared=limit(quotas=DAILY)) for _ in range(3)]
    for other in others:
        call(other, cost=10)
    call(Bulkhead("x", shared=limit(quotas=DAILY), max_wait=0), cost=700)


def test_each_member_of_a_group_has_its_first_call_admitted_and_again_after_a_rest(
    server, limit, monkeypatch
):
    monkeypatch.setattr("aiobulkhead._fleet.renewer.WARM_HOSTS", 1)
    server.skip_cold_start()
    group = BulkheadGroup(shared=limit(2), max_wait=0)
    call(group.bulkhead("a")), call(group.bulkhead("b"))
    wait_until(lambda: not server.command("KEYS", "*:shares:a") and not group["a"].limit)
    call(group["a"])


async def test_it_shares_a_cap_with_a_process_that_uses_a_block(fleet, limit):
    (other,) = await fleet.busy(1, 4)
    async with Bulkhead("x", shared=limit(4), max_wait=30):
        await until(lambda: other.share == 3)


def test_with_redis_down_the_first_call_is_refused_and_the_log_says_why(limit, caplog):
    bulkhead = Bulkhead("x", shared=limit(1, url=f"redis://:{PASSWORD}@127.0.0.1:{free_port()}"))
    with pytest.raises(BulkheadFull) as refused:
        call(bulkhead)
    assert refused.value.reason is Reason.NO_SHARE
    assert "outage" in logged(caplog, logging.WARNING)[0] and PASSWORD not in caplog.text


def test_a_server_that_quotes_the_password_does_not_get_it_into_the_log(limit, caplog):
    unknown = "--rename-command", "AUTH", "", "--rename-command", "HELLO", ""
    with redis_server(*unknown) as server:
        shared = limit(1, url=f"redis://user:{PASSWORD}@127.0.0.1:{server.port}")
        with pytest.raises(BulkheadFull):
            call(Bulkhead("x", shared=shared))
    assert "***" in caplog.text and PASSWORD not in caplog.text + repr(shared)


@pytest.mark.parametrize(
    "url",
    [
        f"http://:{PASSWORD}@localhost",
        f"redis://:{PASSWORD}/x@localhost",
        f"redis://:x@{PASSWORD}#x@localhost",
        f"redis://:{PASSWORD}@localhost?no_such_option=1",
        f"redis://:{PASSWORD}@localhost?socket_timeout=soon",
        f"redis://:[{PASSWORD}]@[localhost",
        f"redis://:{PASSWORD}@localhost".encode(),
    ],
)
def test_a_bad_url_is_refused_at_once_and_is_not_quoted(url):
    with pytest.raises((TypeError, ValueError), match="url must") as raised:
        SharedLimit.from_url(url, "x", total=1)
    assert PASSWORD not in repr(raised.value) and raised.value.__context__ is None


async def test_blocks_are_optional_and_the_last_to_end_returns_the_share(server, limit):
    server.skip_cold_start()
    bulkhead = Bulkhead("x", shared=(shared := limit(2)))
    async with shared:
        with shared:
            assert bulkhead.limit > 0
        assert holders(server) == 1
    assert holders(server) == 0
    async with bulkhead:
        assert holders(server) == 1


def test_a_waiter_outlasts_the_end_of_a_block(server, limit):
    server.skip_cold_start()
    bulkhead = Bulkhead("x", shared=(shared := limit(1)), max_wait=60)
    with ThreadPoolExecutor(1) as pool, ExitStack() as held:
        with shared:
            held.enter_context(bulkhead)
            waiter = pool.submit(call, bulkhead)
            wait_until(lambda: bulkhead.waiting)
        held.close()
        waiter.result()


def test_a_limit_that_nothing_refers_to_returns_its_share(server):
    server.skip_cold_start()
    bulkhead = Bulkhead("x", shared=SharedLimit.from_url(server.url, "x", total=2))
    call(bulkhead)
    gc.collect()
    assert holders(server) == 1
    del bulkhead
    gc.collect()
    wait_until(lambda: holders(server) == 0)


EXITS = """
import os, sys
from aiobulkhead import Bulkhead
from aiobulkhead.redis import SharedLimit

bulkhead = Bulkhead("x", shared=SharedLimit.from_url(sys.argv[1], "x", total=4))
with bulkhead:
    child = os.fork()
with bulkhead:
    pass
if child:
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_program_and_its_forked_child_return_their_shares_at_exit(server):
    server.skip_cold_start()
    subprocess.run([sys.executable, "-c", EXITS, server.url], check=True, timeout=60)
    assert holders(server) == 0


GEVENT = """
import os, sys, threading, gevent, gevent.monkey
if sys.argv[2] == "before":
    gevent.monkey.patch_all()
from aiobulkhead import Bulkhead
from aiobulkhead.redis import SharedLimit
if sys.argv[2] == "after":
    gevent.monkey.patch_all(ssl=False)

bulkhead = Bulkhead("x", shared=SharedLimit.from_url(sys.argv[1], "x", total=4), max_wait=30)
with bulkhead:
    pass
while threading.active_count() > 2:  # a request's greenlet would survive the fork, and its socket
    gevent.sleep(0.001)
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1])
with bulkhead:
    for _ in range(12):  # past the time at which the parent's renewer wakes
        gevent.sleep(0.05)
        assert bulkhead.limit > 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("patched", ["before", "after"])
def test_under_gevent_a_forked_child_keeps_a_share_of_its_own(server, patched):
    server.skip_cold_start()
    command = [sys.executable, "-c", GEVENT, server.url, patched]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")


# A limit that was given a client.


def test_one_with_a_client_cannot_be_pickled_and_says_what_to_use():
    shared = SharedLimit(redis.Redis(password=PASSWORD), "x", total=1)
    with pytest.raises(TypeError, match=r"SharedLimit\.from_url") as raised:
        pickle.dumps(Bulkhead("x", shared=shared))
    assert PASSWORD not in str(raised.value)


async def test_a_call_that_waits_on_one_that_was_never_entered_is_told_what_to_do(caplog):
    bulkhead = Bulkhead("x", shared=SharedLimit(redis.Redis(), "x", total=1), max_wait=None)
    waiter = asyncio.create_task(bulkhead.acquire().__aenter__())
    await until(lambda: logged(caplog, logging.WARNING))
    waiter.cancel()
    assert "from_url" in logged(caplog, logging.WARNING)[0]


async def test_a_blocking_call_does_not_wait_on_the_loop_that_renews_its_lease(fleet, limit):
    quotas = [Quota(10, per=1, burst=1)]
    process = await fleet.join(quotas=quotas)
    with pytest.raises(RuntimeError, match="renews its shared limit"):
        for _ in range(100):
            call(process.bulkhead)
    await asyncio.to_thread(call, process.bulkhead)
    await process.leave()
    on_a_thread = Bulkhead("x", shared=limit(quotas=quotas), max_wait=None)
    for _ in range(3):
        call(on_a_thread)
