"""Bulkheads sent to the workers of a real ProcessPoolExecutor."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from aiobulkhead import Bulkhead, Quota
from aiobulkhead.redis import SharedLimit
from tests.support import worker_tasks
from tests.support.engines import check_quota_is_used_through_a_kill, holders
from tests.support.fleet import LEASE
from tests.support.servers import ROOT

# pytest's own threads are enough for Python to warn of a fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
each_method = pytest.mark.parametrize("method", ["fork", "spawn"])


def pool_of(workers, method):
    return ProcessPoolExecutor(workers, multiprocessing.get_context(method))


@each_method
def test_a_workers_tasks_share_one_copy(method):
    with pool_of(1, method) as pool:
        assert pool.submit(worker_tasks.in_flight).result() == 1
        made_later = Bulkhead("llm", quotas=[Quota(2, per=3600)])
        assert list(pool.map(worker_tasks.is_admitted, [made_later] * 3)) == [True, True, False]


def test_a_forked_worker_gets_the_bulkhead_that_it_inherited():
    with pool_of(1, "fork") as pool:
        assert pool.submit(worker_tasks.is_the_inherited_one, worker_tasks.INHERITED).result()


FORKS = """
import multiprocessing, sys
from tests.support.worker_tasks import in_flight

def work():
    for _ in range(int(sys.argv[1])):
        in_flight()

in_flight()
multiprocessing.get_context("fork").Process(target=work).start()
"""


@pytest.mark.parametrize(("calls", "warnings"), [(0, 0), (3, 1)])
def test_a_quota_that_a_fork_has_copied_is_warned_of_once_it_is_used(calls, warnings):
    command = [sys.executable, "-c", FORKS, str(calls)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stderr.count("multiplied") == warnings


@each_method
def test_workers_keep_to_one_cap_and_return_their_shares_at_exit(server, method):
    server.skip_cold_start()
    shared = SharedLimit.from_url(server.url, "x", total=2, lease=LEASE)
    hold = Bulkhead("db", shared=shared, max_wait=None)(worker_tasks.hold)
    with pool_of(3, method) as pool:
        calls = list(pool.map(hold, [0.1] * 12))
        assert holders(server) > 0
    assert max(sum(began <= at < ended for began, ended in calls) for at, _ in calls) <= 2
    assert holders(server) == 0


@pytest.mark.slow
@each_method
async def test_workers_use_one_quota_through_a_kill(server, method):
    await check_quota_is_used_through_a_kill(method, server)
