"""PROMETHEUS_MULTIPROC_DIR, with real processes: forked ones, and gunicorn under a Prometheus."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import httpx
import pytest

from tests.support.prometheus_server import prometheus_server
from tests.support.servers import ROOT, free_port, serving

PRELUDE = """
import os, signal, sys, time
from prometheus_client import REGISTRY, CollectorRegistry, Gauge, multiprocess
from aiobulkhead import Bulkhead, BulkheadGroup, Fixed
from aiobulkhead.prometheus import instrument

def read(metric, name="db", **labels):
    multiprocess.MultiProcessCollector(registry := CollectorRegistry())
    return registry.get_sample_value("aiobulkhead_" + metric, {"bulkhead": name, **labels})

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def calls(bulkhead, count):
    for _ in range(count):
        with bulkhead:
            pass

def fork(work):
    '''The child does `work`, and stays until it is killed or the parent ends.'''
    (done, tell), (parent_ended, alive) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.close(alive)
        work()
        os.write(tell, b".")
        os.read(parent_ended, 1)
        os._exit(0)
    os.close(tell)
    assert os.read(done, 1)
    return pid

db = Bulkhead("db", initial_limit=10, policy=Fixed())
"""


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "metrics").mkdir()
    return path


def run(code, directory):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(directory)}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def check(code, directory):
    result = run(code, directory)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_killed_workers_counts_stay_and_its_gauges_go_and_a_master_has_none(directory):
    code = """
        instrument(db)
        assert read("limit") == 10
        first = fork(lambda: (calls(db, 5), db.__enter__(), db.pin(7)))
        second = fork(lambda: calls(db, 3))
        idle = fork(lambda: None)
        assert read("calls_total", outcome="success") == read("latency_seconds_count") == 8
        until(lambda: [read("limit"), read("in_flight"), read("pinned")] == [27, 1, 1])
        os.kill(first, signal.SIGKILL)  # and not waited for: a zombie is dead too
        until(lambda: [read("limit"), read("in_flight"), read("pinned")] == [20, 0, None])
        assert read("calls_total", outcome="success") == 8
        assert read("wait_seconds_bucket", le="0.001") == 9
    """
    check(code, directory)


def test_a_workers_child_repeats_no_count_and_leaves_no_file_unless_it_calls(directory):
    code = """
        instrument(db)
        calls(db, 2)
        files = sorted(os.listdir(os.environ["PROMETHEUS_MULTIPROC_DIR"]))
        fork(lambda: None)
        assert sorted(os.listdir(os.environ["PROMETHEUS_MULTIPROC_DIR"])) == files
        fork(lambda: calls(db, 3))
        calls(db, 1)
        assert read("calls_total", outcome="success") == 6
        until(lambda: read("limit") == 20)
    """
    check(code, directory)


def test_many_labels_share_the_files_and_what_has_ended_reads_zero(directory):
    code = """
        instrument(group := BulkheadGroup(max_size=5), max_names=30)
        instrument(db)
        calls(db, 1)
        db.pin(1)
        until(lambda: read("state", state="pinned") == 1)
        db.unpin()
        for host in [*range(40), 0]:
            calls(group.bulkhead(f"host{host}"), 1)
        calls(db, 1)  # through a mapping from before the files grew
        counts = {"db": 2, "host0": 2, "host29": 1, "(other)": 10}
        assert {name: read("calls_total", name, outcome="success") for name in counts} == counts
        until(lambda: read("state", state="pinned") == 0)
    """
    check(code, directory)


def test_each_series_is_exported_once_whichever_registry_is_served(directory):
    code = """
        before, after = CollectorRegistry(auto_describe=True), CollectorRegistry(auto_describe=True)
        multiprocess.MultiProcessCollector(before)
        for registry in (REGISTRY, before, after):
            instrument(db, registry=registry)
        multiprocess.MultiProcessCollector(after)
        calls(db, 1)
        pages = [
            sorted(
                (sample.name, sorted(sample.labels.items()), sample.value)
                for metric in registry.collect() if metric.name.startswith("aiobulkhead")
                for sample in metric.samples
            )
            for registry in (REGISTRY, before, after)
        ]
        assert pages[0] == pages[1] == pages[2] and len(pages[0]) > 50
        assert read("calls_total", outcome="success") == 1
        multiprocess.mark_process_dead(os.getpid())  # as a child_exit hook would
        assert read("limit") is None
    """
    check(code, directory)


def test_the_last_process_takes_its_gauges_with_it(directory):
    check("instrument(db); calls(db, 1)", directory)
    check("assert (read('limit'), read('calls_total', outcome='success')) == (None, 1)", directory)


def test_a_directory_that_is_missing_is_named_and_one_that_goes_breaks_no_call(directory):
    assert "PROMETHEUS_MULTIPROC_DIR is not a" in run("instrument(db)", directory / "no").stderr
    code = """
        import shutil
        instrument(group := BulkheadGroup())
        shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"])
        calls(group.bulkhead("a"), 2), calls(group.bulkhead("b"), 2)
    """
    result = run(code, directory)
    assert result.returncode == 0 and result.stderr.count("counts will be missing") == 1


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def documented_queries():
    (block,) = re.findall(r"```promql\n(.*?)```", (ROOT / "docs/metrics.md").read_text(), re.DOTALL)
    yield from block.split("\n\n")
    rows = json.loads((ROOT / "docs/grafana-dashboard.json").read_text())["panels"]
    for panel in (panel for row in rows for panel in row.get("panels", [row])):
        for target in panel["targets"]:
            yield re.sub(r"\$\w+", ".*", target["expr"].replace("$__rate_interval", "5m"))


@pytest.mark.slow
@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["plain", "preload"])
def test_prometheus_sees_all_of_gunicorns_workers_through_a_kill(preload, directory, tmp_path):
    port = free_port()
    command = ["env", f"PROMETHEUS_MULTIPROC_DIR={directory}", sys.executable, "-m", "gunicorn"]
    command += ["--workers=3", "--worker-class=uvicorn.workers.UvicornWorker", *preload]
    command += [f"--bind=127.0.0.1:{port}", "--no-control-socket", "--log-level=error"]
    command += ["tests.support.metrics_app:app"]
    with (
        serving(command, port) as gunicorn,
        prometheus_server(tmp_path, port) as query,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers={"Connection": "close"}, timeout=60
        ) as client,
    ):

        def shows(**expected):
            return all(
                [value for _, value in query(f'sum(aiobulkhead_{name}{{bulkhead="asgi"}})')] == [n]
                for name, n in expected.items()
            )

        try:
            until(lambda: shows(limit=30, calls_total=0))
            workers, sent = set(), 0
            while len(workers) < 3 or sent < 30:
                workers.add(client.get("/").text)
                sent += 1
            with client.stream("GET", "/hold") as held:
                lines = held.iter_lines()
                victim = int(next(lines))
                until(lambda: shows(in_flight=1, calls_total=sent, latency_seconds_count=sent))
                os.kill(victim, signal.SIGKILL)
            until(lambda: shows(in_flight=0, limit=30, calls_total=sent))
            assert query("resets(aiobulkhead_calls_total[5m]) > 0") == []

            def answers(text):
                client.get("/llm")  # keeps the refusals rising
                return any(math.isfinite(value) for _, value in query(text))

            for text in documented_queries():
                until(lambda text=text: answers(text))
            ((_, left),) = query("aiobulkhead_quota_held_until_seconds - time() > 0")
            assert 3000 < left < 3601
        finally:
            gunicorn.terminate()  # a kill would leave its workers behind
            gunicorn.wait()
