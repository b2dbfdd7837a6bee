"""One job on each distributed engine: four workers share a quota, and one of them is killed.

An engine is a context manager that submits `calls` calls of `llm(ask)`. On the way out it drops
those that are left, and lets its workers end in the ordinary way.
"""

import asyncio
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import NamedTuple

from aiohttp.test_utils import RawTestServer

from aiobulkhead import Bulkhead, Quota
from aiobulkhead.redis import SharedLimit

from .fleet import until
from .quota_fleet import Provider
from .servers import ROOT
from .worker_tasks import ask

WORKERS = 4
QUOTA = Quota(20, per=1)  # which the three workers that are left can still use up


class Job(NamedTuple):
    redis_url: str
    lease: float
    port: int  # the provider's
    calls: int

    def function(self):
        shared = SharedLimit.from_url(self.redis_url, "x", quotas=[QUOTA], lease=self.lease)
        return Bulkhead("llm", shared=shared, max_wait=None)(ask)


@contextmanager
def process_pools(method, job):
    """A pool for each worker, since a pool that loses one worker ends all the others."""
    function, context = job.function(), multiprocessing.get_context(method)
    with ExitStack() as stack:
        pools = [ProcessPoolExecutor(1, context) for _ in range(WORKERS)]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
            pool.submit(int).result()  # so that no worker is forked while a task is being pickled
        for pool in pools:
            for _ in range(job.calls // 2):
                pool.submit(function, job.port)
        yield


@contextmanager
def dask_cluster(job):
    from distributed import Client, LocalCluster

    on_loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **on_loopback) as cluster,
        closing(Client(cluster)) as client,  # its own `with` must end in the thread it began in
    ):
        futures = client.map(job.function(), [job.port] * job.calls, range(job.calls))
        yield
        client.cancel(futures)


@contextmanager
def celery_prefork(job):
    from celery import Celery

    command = [
        *(sys.executable, "-m", "celery", "--quiet", "--app", "tests.support.celery_app", "worker"),
        *("--pool", "prefork", "--concurrency", str(WORKERS), "--hostname", "worker@localhost"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
    ]
    settings = {"CELERY_APP_SETTINGS": json.dumps([job.redis_url, QUOTA.limit, job.lease])}
    with Celery(broker=job.redis_url, set_as_current=False) as app:
        for _ in range(job.calls):
            app.send_task("ask", [job.port], ignore_result=True)
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | settings) as worker:
        try:
            yield
        finally:
            worker.terminate()  # a warm shutdown


ENGINES = {
    "fork": partial(process_pools, "fork"),
    "spawn": partial(process_pools, "spawn"),
    "dask": dask_cluster,
    "celery": celery_prefork,
}


@asynccontextmanager
async def job_with_a_kill(engine, redis_url, lease, calls):
    """Yields just after the kill, with a function that gives (quota used, requests refused).

    Both are fractions, counted from a second before the kill.
    """
    provider, stack = Provider(QUOTA), ExitStack()
    async with RawTestServer(provider.handle) as server:
        job = Job(redis_url, lease, server.port, calls)
        await asyncio.to_thread(stack.enter_context, ENGINES[engine](job))
        try:
            await until(lambda: len(provider.callers) == WORKERS)
            await until(lambda: provider.read().level < QUOTA.burst / 2)
            first = provider.read()
            await asyncio.sleep(1)
            os.kill(int(min(provider.callers)), signal.SIGKILL)
            yield partial(provider.since, first)
        finally:
            await asyncio.to_thread(stack.close)


async def check_quota_is_used_through_a_kill(engine, server):
    server.skip_cold_start()
    async with job_with_a_kill(engine, server.url, lease=2, calls=1500) as figures:
        await asyncio.sleep(3)
        # On a busy machine the figures take longer to settle. With a lost share they never would.
        await until(lambda: figures()[0] >= 0.9 and figures()[1] < 0.01)
    assert holders(server) == 0


def holders(server):
    """How many leases of the fleet "x" are on record."""
    ledgers = server.command("KEYS", "aiobulkhead:v1:{limit:x}:[sq]*")
    return sum(len(set(server.command("HKEYS", key)) - {"fleet"}) for key in ledgers)
