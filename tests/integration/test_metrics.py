"""Both back ends make the same promises, so most tests run on each."""

import asyncio
import gc
import json
import re
import subprocess
import sys
import textwrap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.openmetrics import parser as strict_parser
from prometheus_client.parser import text_string_to_metric_families

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Fixed, Outcome, Quota
from aiobulkhead import opentelemetry as otel
from aiobulkhead import prometheus as prom
from aiobulkhead.asgi import BulkheadMiddleware
from tests.support.core_helpers import Spy
from tests.support.virtual_time import on_virtual_time

DASHBOARD = Path(__file__).parents[2] / "docs" / "grafana-dashboard.json"


class Prometheus:
    def __init__(self):
        self.registry = CollectorRegistry()

    def instrument(self, source, **options):
        prom.instrument(source, registry=self.registry, **options)

    def samples(self):
        text = generate_latest(self.registry).decode()
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def scrape(self):
        """{(metric, bulkhead, outcome or reason): value}, in the form that both back ends share."""
        values = {}
        for name, labels, value, *_ in self.samples():
            if "le" not in labels:
                metric = re.sub("^aiobulkhead_|_total$|_seconds", "", name)
                values[metric, labels.pop("bulkhead"), *labels.values()] = value
        return values


class OpenTelemetry:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def instrument(self, source, **options):
        otel.instrument(source, meter_provider=self.provider, **options)

    def metrics(self):
        data = self.reader.get_metrics_data()
        return data.resource_metrics[0].scope_metrics[0].metrics if data else []

    def scrape(self):
        values = {}
        for metric in self.metrics():
            name = metric.name.removeprefix("aiobulkhead.")
            histogram = {"call.duration": "latency", "wait.duration": "wait"}.get(name)
            for point in metric.data.data_points:
                labels = dict(point.attributes)
                key = labels.pop("aiobulkhead.name"), *labels.values()
                if histogram:
                    values[f"{histogram}_count", *key] = point.count
                    values[f"{histogram}_sum", *key] = point.sum
                else:
                    values[name, *key] = point.value
        return values


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def backend(request):
    return request.param()


def fixed(name="db", limit=1, **options):
    return Bulkhead(name, initial_limit=limit, policy=Fixed(), **options)


async def call(bulkhead, seconds=0, outcome=Outcome.SUCCESS, **options):
    with suppress(BulkheadFull):
        async with bulkhead.acquire(**options) as permit:
            await asyncio.sleep(seconds)
            permit.report(outcome)


def names(values, metric=None):
    return {key[1] for key in values if metric in (None, key[0])}


def run_python(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True)


@on_virtual_time
async def test_gauges_show_the_limit_the_calls_in_flight_and_the_waiters(backend):
    backend.instrument(db := fixed(limit=2, max_wait=None))
    calls = asyncio.gather(*(call(db, 1) for _ in range(5)))
    await asyncio.sleep(0.5)
    db.resize(1)
    values = backend.scrape()
    assert [values[gauge, "db"] for gauge in ("limit", "in_flight", "waiting")] == [1, 2, 3]
    await calls


async def test_calls_are_counted_by_outcome_and_ignored_ones_are_not_latency(backend):
    backend.instrument(db := fixed())
    for count, outcome in enumerate(Outcome, 1):
        for _ in range(count):
            await call(db, outcome=outcome)
    values = backend.scrape()
    outcomes = ("success", "failure", "overload", "ignore")
    assert [values["calls", "db", outcome] for outcome in outcomes] == [1, 2, 3, 4]
    assert values["latency_count", "db"] == 6


async def test_a_bare_block_of_a_bulkhead_already_in_use_is_counted(backend):
    await call(db := fixed())
    backend.instrument(db)
    async with db:
        pass
    values = backend.scrape()
    assert values["calls", "db", "success"] == values["wait_count", "db"] == 1


@on_virtual_time
async def test_refusals_are_counted_by_reason(backend):
    backend.instrument(db := fixed())
    await asyncio.gather(call(db, 1), call(db), call(db), call(db, max_wait=0.1))
    values = backend.scrape()
    assert (values["refusals", "db", "full"], values["refusals", "db", "timeout"]) == (2, 1)


@on_virtual_time
async def test_would_be_refusals_are_kept_apart_from_real_ones(backend):
    backend.instrument(db := fixed(enforce=False))
    await asyncio.gather(*(call(db, 1) for _ in range(4)))
    db.enforce = True
    await asyncio.gather(call(db, 1), call(db, 1))
    values = backend.scrape()
    assert values["unenforced_refusals", "db", "full"] == 3
    assert values["refusals", "db", "full"] == 1


@on_virtual_time
async def test_latency_and_wait_are_measured_apart_in_seconds(backend):
    backend.instrument(db := fixed(max_wait=None))
    await asyncio.gather(call(db, 2), call(db, 0.25))
    values = backend.scrape()
    assert values["latency_sum", "db"] == pytest.approx(2.25)
    assert values["wait_sum", "db"] == pytest.approx(2)


async def test_the_policys_state_pinning_and_enforcement_are_shown(backend):
    def shown():
        values = backend.scrape()
        (state,) = (key[2] for key in values if key[0] == "state")
        return state, values["pinned", "db"], values["unenforced", "db"]

    backend.instrument(db := Bulkhead("db"))
    assert shown() == (db.stats().state, 0, 0)
    db.pin(0)
    assert shown() == ("pinned", 1, 0)
    db.unpin()
    db.enforce = False
    assert shown() == (db.stats().state, 0, 1)


def test_a_fixed_limit_shows_its_state_while_it_is_pinned_or_not_enforced(backend):
    backend.instrument(pinned := fixed("pinned"))
    backend.instrument(trial := fixed("trial", enforce=False))
    pinned.pin(1)
    values = backend.scrape()
    assert values["pinned", "pinned"] == values["unenforced", trial.name] == 1


def test_states_of_a_users_policy_make_a_bounded_number_of_labels(backend):
    backend.instrument(_db := Bulkhead("db", policy=(spy := Spy())))
    seen = set()
    for number in range(120):
        spy.state = f"step {number}"
        seen |= {key[2] for key in backend.scrape() if key[0] == "state"}
    assert len(seen) == 101 and "(other)" in seen


@on_virtual_time
async def test_the_quota_that_holds_calls_is_shown_with_its_end(backend):
    def held():
        return {key[2]: end for key, end in backend.scrape().items() if "quota_held" in key[0]}

    quotas = [Quota(1, per=60), Quota(1000, per=60, unit="tokens")]
    twins = [fixed(quotas=quotas, max_wait=None) for _ in range(2)]
    for twin in twins:
        backend.instrument(twin)
        await call(twin)
    assert held() == {}
    waiters = asyncio.gather(*map(call, twins))
    await asyncio.sleep(10)
    (label,) = twins[0].stats().held_by_quota
    assert held() == {label: pytest.approx(time.time() + 50, abs=0.1)}
    await waiters
    await asyncio.sleep(1)
    assert held() == {}


async def test_a_dependencys_503_is_counted_apart_from_the_services_own(backend):
    async def app(scope, receive, send):
        raise BulkheadFull(scope["path"], 1)

    middleware, sent = BulkheadMiddleware(app), asyncio.Queue()
    backend.instrument(middleware.group)
    for path in ("/a", "/a", *(f"/{host}" for host in range(109))):
        await middleware({"type": "http", "path": path}, None, sent.put)
    middleware.group["asgi"].pin(0)
    await middleware({"type": "http", "path": "/a"}, None, sent.put)
    values = backend.scrape()
    assert values["dependency_refusals", "asgi", "/a"] == 2
    assert values["dependency_refusals", "asgi", "(other)"] == 10
    assert sum(count for key, count in values.items() if key[0] == "refusals") == 1


async def test_kinds_and_tenants_are_not_labels(backend):
    backend.instrument(db := Bulkhead("db"))
    await call(db, kind="private kind", tenant="private tenant")
    async with db.acquire(kind="private kind", tenant="private tenant"):
        assert "private" not in str(backend.scrape())


def test_threads_lose_no_count_when_their_bulkheads_share_a_label(backend):
    def work(bulkhead):
        for _ in range(500):
            with bulkhead:
                pass

    twins = [fixed(limit=10) for _ in range(3)]
    for twin in twins:
        backend.instrument(twin)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, twins * 2))
    finally:
        sys.setswitchinterval(interval)
    values = backend.scrape()
    counted = ("calls", "db", "success"), ("latency_count", "db"), ("wait_count", "db")
    assert [values[key] for key in counted] == [3000] * 3


async def test_a_group_exports_its_members_whenever_they_join(backend):
    group = BulkheadGroup()
    group.bulkhead("early")
    backend.instrument(group)
    group.add(fixed("added"))
    await call(group.bulkhead("late"))
    values = backend.scrape()
    assert names(values, "limit") == {"early", "added", "late"}
    assert values["calls", "late", "success"] == 1


async def test_a_bulkhead_instrumented_twice_is_counted_once(backend):
    group = BulkheadGroup()
    db = group.add(fixed(limit=7))
    for source in (db, group, db, group):
        backend.instrument(source)
    await call(db)
    values = backend.scrape()
    assert (values["limit", "db"], values["calls", "db", "success"]) == (7, 1)


async def test_bulkheads_of_one_name_are_summed(backend):
    twins = fixed(limit=3), fixed(limit=4)
    for twin in twins:
        backend.instrument(twin)
        await call(twin)
    values = backend.scrape()
    assert (values["limit", "db"], values["calls", "db", "success"]) == (7, 2)


async def test_names_beyond_the_bound_share_one_label_and_lose_no_count(backend):
    backend.instrument(group := BulkheadGroup(policy=Fixed()))
    for host in range(250):
        await call(group.bulkhead(f"host{host}"))
    backend.instrument(payments := fixed("payments"))
    values = backend.scrape()
    assert names(values) == {*(f"host{host}" for host in range(100)), "(other)", payments.name}
    assert values["calls", "(other)", "success"] == 150


async def test_the_bound_on_names_holds_over_time_as_members_come_and_go(backend):
    backend.instrument(group := BulkheadGroup(max_size=2), max_names=3)
    seen = set()
    for host in range(20):
        await call(group.bulkhead(f"host{host}"))
        seen |= names(backend.scrape())
    assert seen == {"host0", "host1", "host2", "(other)"}


async def test_the_shared_label_keeps_its_counts_when_its_members_are_forgotten(backend):
    backend.instrument(group := BulkheadGroup(max_size=1), max_names=1)
    for name in ("named", "a", "named", "b"):
        await call(group.bulkhead(name))
    assert backend.scrape()["calls", "(other)", "success"] == 2


async def test_a_forgotten_member_is_freed_and_leaves_the_export(backend):
    backend.instrument(group := BulkheadGroup(max_size=1))
    await call(group.bulkhead("old"))
    old = weakref.ref(group["old"])
    assert names(backend.scrape()) == {"old"}
    group.bulkhead("new")
    assert old() is None
    # OpenTelemetry's SDK repeats a cumulative total for ever; only gauges are ours to end.
    assert names(backend.scrape(), "limit" if isinstance(backend, OpenTelemetry) else None) == {
        "new"
    }


def test_a_dropped_group_is_not_kept_alive(backend):
    backend.instrument(group := BulkheadGroup())
    member = weakref.ref(group.bulkhead("db"))
    del group
    gc.collect()
    assert member() is None


def test_a_name_from_outside_stays_one_label_of_bounded_length(backend):
    backend.instrument(group := BulkheadGroup())
    awkward = 'a"} 1\nfake_metric{b="\\'
    for name in (awkward, "café", "\udcff", "x" * 10_000):
        group.bulkhead(name)
    assert names(backend.scrape()) == {awkward, "café", "\\udcff", "x" * 256}


async def test_another_thread_can_scrape_while_members_come_and_go(backend, caplog):
    backend.instrument(group := BulkheadGroup(max_size=300, policy=Fixed()), max_names=2)
    interval, calls = sys.getswitchinterval(), 0
    sys.setswitchinterval(1e-5)
    try:
        loop = asyncio.get_running_loop()
        scrapes = loop.run_in_executor(None, lambda: [backend.scrape() for _ in range(40)])
        while calls < 1000 or not scrapes.done():
            await call(group.bulkhead(f"host{calls}"))
            calls += 1
    finally:
        sys.setswitchinterval(interval)
    counts = [values.get(("calls", "(other)", "success"), 0) for values in await scrapes]
    assert counts == sorted(counts)
    assert backend.scrape()["calls", "(other)", "success"] == calls - 2
    assert not caplog.records  # where OpenTelemetry reports a callback that raised


def test_bad_arguments_are_named(backend):
    with pytest.raises(TypeError, match="source"):
        backend.instrument("db")
    with pytest.raises(ValueError, match="max_names"):
        backend.instrument(BulkheadGroup(), max_names=0)
    with pytest.raises(TypeError, match="registry"):
        prom.instrument(fixed(), registry="default")
    with pytest.raises(TypeError, match="meter_provider"):
        otel.instrument(fixed(), meter_provider="default")


async def test_a_bulkhead_that_is_not_instrumented_runs_no_metrics_code(backend):
    async def files_run_by(bulkhead):
        files = set()
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename).name))
        try:
            async with bulkhead:
                pass
        finally:
            sys.setprofile(None)
        return files & {"_metrics.py", "prometheus.py", "opentelemetry.py"}

    backend.instrument(watched := fixed("watched"))
    assert await files_run_by(watched)
    assert not await files_run_by(fixed("plain"))


@pytest.mark.parametrize(
    ("extra", "package"), [("prometheus", "prometheus_client"), ("opentelemetry", "opentelemetry")]
)
def test_a_missing_client_names_the_extra(extra, package):
    result = run_python(f"import sys; sys.modules[{package!r}] = None; import aiobulkhead.{extra}")
    assert f"pip install 'aiobulkhead[{extra}]'" in result.stderr


@on_virtual_time
async def test_prometheus_buckets_are_cumulative_and_include_their_bound():
    backend = Prometheus()
    backend.instrument(db := fixed())
    for seconds in (0.25, 0.375, 1000):
        await call(db, seconds)
    name = "aiobulkhead_latency_seconds_bucket"
    buckets = {s.labels["le"]: s.value for s in backend.samples() if s.name == name}
    assert [buckets[bound] for bound in ("0.1", "0.25", "0.5", "300.0", "+Inf")] == [0, 1, 2, 2, 3]


async def test_prometheus_output_is_valid_openmetrics_with_counters_that_start_at_zero():
    backend = Prometheus()
    backend.instrument(db := fixed())
    await call(db)
    text = openmetrics.generate_latest(backend.registry).decode()
    assert {
        (f.name, f.type, f.unit) for f in strict_parser.text_string_to_metric_families(text)
    } == {
        ("aiobulkhead_limit", "gauge", ""),
        ("aiobulkhead_in_flight", "gauge", ""),
        ("aiobulkhead_waiting", "gauge", ""),
        ("aiobulkhead_calls", "counter", ""),
        ("aiobulkhead_refusals", "counter", ""),
        ("aiobulkhead_unenforced_refusals", "counter", ""),
        ("aiobulkhead_latency_seconds", "histogram", "seconds"),
        ("aiobulkhead_wait_seconds", "histogram", "seconds"),
    }
    assert backend.scrape()["refusals", "db", "timeout"] == 0


def test_prometheus_own_server_serves_the_default_registry():
    prom.instrument(db := fixed("served", limit=9))
    server, thread = start_http_server(0, "127.0.0.1")
    try:
        page = httpx.get(f"http://127.0.0.1:{server.server_port}/metrics", timeout=60).text
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    assert f'aiobulkhead_limit{{bulkhead="{db.name}"}} 9.0' in page


@on_virtual_time
async def test_opentelemetry_units_attributes_and_buckets_follow_its_conventions():
    backend = OpenTelemetry()
    backend.instrument(db := fixed())
    await asyncio.gather(call(db, 0.02), call(db))
    metrics = {metric.name: metric for metric in backend.metrics()}
    name = "aiobulkhead.name"
    assert {n: (m.unit, *sorted(m.data.data_points[0].attributes)) for n, m in metrics.items()} == {
        "aiobulkhead.limit": ("{call}", name),
        "aiobulkhead.in_flight": ("{call}", name),
        "aiobulkhead.waiting": ("{call}", name),
        "aiobulkhead.calls": ("{call}", name, "aiobulkhead.outcome"),
        "aiobulkhead.refusals": ("{call}", name, "aiobulkhead.reason"),
        "aiobulkhead.call.duration": ("s", name),
        "aiobulkhead.wait.duration": ("s", name),
    }
    latency = metrics["aiobulkhead.call.duration"].data.data_points[0]
    assert latency.explicit_bounds[list(latency.bucket_counts).index(1)] == 0.025


def test_opentelemetry_global_provider_may_be_set_between_two_calls():
    result = run_python("""
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export
        from aiobulkhead import Bulkhead
        from aiobulkhead.opentelemetry import instrument

        instrument(before := Bulkhead("before"))
        provider = MeterProvider([reader := export.InMemoryMetricReader()])
        metrics.set_meter_provider(provider)
        instrument(after := Bulkhead("after"))
        instrument(explicit := Bulkhead("explicit"), meter_provider=provider)
        gauge = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0]
        print(*(point.attributes["aiobulkhead.name"] for point in gauge.data.data_points))
    """)
    assert (result.stdout, result.stderr) == ("before after explicit\n", "")


def test_the_dashboard_queries_every_exported_metric_and_only_real_names_and_labels():
    backend = Prometheus()
    backend.instrument(_db := fixed())
    exported = {s.name: {*s.labels, "job", "instance"} for s in backend.samples()}
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    variables = dashboard["templating"]["list"]
    queries = [(target["expr"], target["legendFormat"]) for target in targets]
    queries += [(variable["query"], "") for variable in variables if variable["type"] == "query"]
    queried = set()
    for query, legend in queries:
        assert set(re.findall(r"\$(\w+)", query)) <= {"__rate_interval"} | {
            variable["name"] for variable in variables
        }
        words = set(re.findall(r"\b[a-z]\w*", re.sub(r"\$\w+", "", query)))
        words -= {"sum", "by", "rate", "histogram_quantile", "label_values"}
        (metric,) = words & exported.keys()
        assert words - {metric} <= exported[metric], query
        assert ("rate(" in query) == metric.endswith(("_total", "_bucket")), query
        grouping = re.search(r"by \((.*?)\)", query)
        kept = set(grouping[1].split(", ")) if grouping else exported[metric]
        assert set(re.findall(r"{{(\w+)}}", legend)) <= kept, legend
        queried.add(metric)
    assert queried == {name for name in exported if not name.endswith(("_sum", "_count"))}
