"""Greenlets as callers. Each test has a process of its own, which is patched before any import."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.http_server import http_server
from tests.support.servers import free_port

PRELUDE = """
from gevent import monkey
monkey.patch_all()

import contextlib, gevent
from aiobulkhead import Bulkhead, Fixed

bulkhead = Bulkhead("db", initial_limit=3, policy=Fixed(), max_wait=None)

def together(function, count):
    gevent.joinall([gevent.spawn(function) for _ in range(count)], raise_error=True)
"""


def run_patched(code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


def test_waiting_greenlets_let_the_others_run_and_each_call_is_timed():
    run_patched("""
        seen = []

        def call():
            with contextlib.ExitStack() as stack:  # which leaves only the greenlet to match by
                stack.enter_context(bulkhead)
                gevent.sleep(0.01)
                seen.append(bulkhead.in_flight)

        together(call, 12)
        assert (max(seen), bulkhead.stats().samples, bulkhead.in_flight) == (3, 12, 0)
    """)


def test_a_timeout_counts_as_an_error_and_a_killed_greenlet_loses_nothing():
    run_patched("""
        with contextlib.suppress(gevent.Timeout), bulkhead, gevent.Timeout(0.01):
            gevent.sleep(60)
        assert (bulkhead.stats().samples, bulkhead.stats().error_rate) == (1, 1)

        greenlets = [gevent.spawn(bulkhead(gevent.sleep), 60) for _ in range(5)]
        gevent.sleep(0.01)
        assert (bulkhead.in_flight, bulkhead.waiting) == (3, 2)
        gevent.killall(greenlets)
        assert (bulkhead.in_flight, bulkhead.waiting, bulkhead.stats().samples) == (0, 0, 1)
    """)


def test_map_runs_its_calls_on_greenlets():
    run_patched("""
        def call(item):
            gevent.sleep(0.05)
            return bulkhead.in_flight

        with bulkhead.map(call, range(9)) as results:
            assert max(results) == 3
    """)


@pytest.mark.slow
def test_greenlets_that_share_an_http_client_each_take_a_slot_of_their_own():
    with http_server(port := free_port()):
        run_patched(f"""
            import httpx, requests
            from aiobulkhead.httpx import BulkheadTransport
            from aiobulkhead.requests import BulkheadAdapter

            transport, adapter = BulkheadTransport(max_limit=3), BulkheadAdapter(max_limit=3)
            session = requests.Session()
            session.mount("http://", adapter)
            url = "http://127.0.0.1:{port}/trickle?seconds=0.05"
            for client, group in [
                (httpx.Client(transport=transport, timeout=30), transport.group),
                (session, adapter.group),
            ]:
                together(lambda: client.get(url), 9)
                [host] = group.values()
                # A request that borrowed another greenlet's slot would leave no sample.
                assert (host.stats().samples, host.in_flight) == (9, 0)
        """)
