"""`map` while calls cannot connect: a whole dependency that is down, and one dead host."""

import logging
import random
import threading
import time
import weakref

import anyio
import pytest

from aiobulkhead import Bulkhead, Outcome
from aiobulkhead._batch import circuit, jobs, scheduler
from tests.support.batch_crawls import RUNNERS, Hosts, crawl, host_of, pages
from tests.support.batch_helpers import EITHER_ORDER, Endless, Flaky, assert_nothing_left, collect
from tests.support.core_helpers import Spy, fixed
from tests.support.virtual_time import on_virtual_time

EITHER_LOOP = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)
EITHER_LAYOUT = pytest.mark.parametrize("order", ["sorted", "shuffled"])


def warnings(caplog):
    records = (r for r in caplog.records if r.levelno == logging.WARNING and "batch" in r.msg)
    return [record.getMessage() for record in records]


# The whole dependency is down


@EITHER_LOOP
@EITHER_ORDER
@pytest.mark.parametrize(
    ("items", "tenant"),
    [
        (pages(1, 400), None),
        (pages(2, 200), host_of),
        (pages(400, 1), host_of),
        (pages(20, 20, "sorted"), host_of),
    ],
    ids=["no tenants", "two tenants", "a tenant for each item", "sorted tenants"],
)
def test_outage_costs_a_few_dozen_attempts_and_with_one_retry_no_item(run, ordered, items, tenant):
    hosts = Hosts(start=0.55, seconds=30)
    result = run(crawl(fixed(10), hosts.fetch, items, ordered=ordered, tenant=tenant, retries=1))
    assert hosts.refused.total() <= 50
    assert hosts.resumed_after() < 3
    assert result.lost == []


@pytest.mark.parametrize("options", [{}, {"min_limit": 0}, {"enforce": False}])
@on_virtual_time
async def test_with_no_retries_each_item_is_called_once_and_only_the_attempts_are_lost(options):
    hosts, bulkhead = Hosts(start=0, seconds=30), Bulkhead("dep", **options)
    result = await crawl(bulkhead, hosts.fetch, pages(1, 400))
    assert len(result.lost) == hosts.refused.total() <= 40
    assert len(result.lost) + len(hosts.connected) == 400
    assert (bulkhead.in_flight, bulkhead.waiting) == (0, 0)


@on_virtual_time
async def test_probes_go_one_at_a_time_at_growing_intervals():
    fn = Flaky(*[ConnectionRefusedError()] * 16)
    await collect(fixed(1), fn, range(20), return_exceptions=True)
    expected = [0] * 7 + [0.1, 0.2, 0.4, 0.8, 1.6, 2, 2, 2, 2] + [0] * 3
    assert fn.pauses == pytest.approx(expected, abs=0.02)


@on_virtual_time
async def test_job_of_slow_calls_resumes_without_waiting_for_its_probe_to_be_answered():
    hosts = Hosts(start=30, seconds=60, latency=60, time_to_fail=1.5)
    await crawl(fixed(10), hosts.fetch, pages(1, 60), retries=1)
    assert hosts.resumed_after() < 8


@on_virtual_time
async def test_calls_from_before_the_outage_that_succeed_do_not_end_it():
    hosts, rng = Hosts(start=1, seconds=30), random.Random(0)

    async def fetch(item):
        await hosts.fetch(item)
        await anyio.sleep(rng.uniform(0, 30))

    await crawl(fixed(20), fetch, pages(1, 100), ordered=False)
    assert hosts.refused.total() <= 30


@pytest.mark.parametrize("tenant", [None, host_of])
@pytest.mark.parametrize("options", [{}, {"retries": 99}, {"retries": 2, "retry_on": OSError}])
@on_virtual_time
async def test_after_five_minutes_the_items_fail_and_the_job_ends(options, tenant, caplog):
    bulkhead, items = fixed(10), pages(50, 10)
    result = await crawl(bulkhead, Hosts(start=0).fetch, items, tenant=tenant, **options)
    assert result.lost == items
    assert 300 <= result.seconds < 305
    began, stalled, gave_up = warnings(caplog)
    assert "cannot connect" in began and "ConnectionRefusedError" in began
    assert "no success" in stalled and "lets those items fail" in gave_up
    await assert_nothing_left(bulkhead)


@on_virtual_time
async def test_retry_on_outlasts_an_outage_of_more_than_five_minutes():
    hosts, options = Hosts(start=0, seconds=900), {"retries": 99, "retry_on": ConnectionError}
    assert (await crawl(fixed(10), hosts.fetch, pages(1, 50), **options)).lost == []


@on_virtual_time
async def test_outage_pulls_no_more_items_than_it_tries():
    hosts, items = Hosts(start=0), Endless()
    async with fixed(10).map(hosts.fetch, items, retries=5):
        await anyio.sleep(100)
        assert items.pulled <= hosts.refused.total() + 20


@on_virtual_time
async def test_without_retries_or_return_exceptions_the_first_failure_is_raised_at_once():
    began = time.monotonic()
    with pytest.raises(ConnectionRefusedError):
        await collect(fixed(10), Hosts(start=0).fetch, pages(1, 99))
    assert time.monotonic() - began < 0.1


@EITHER_ORDER
@on_virtual_time
async def test_stop_ends_a_hold_at_once(ordered):
    bulkhead, hosts = fixed(10), Hosts(start=0)
    options = {"retries": 1, "return_exceptions": True, "ordered": ordered}
    async with bulkhead.map(hosts.fetch, pages(1, 999), **options) as results:
        await anyio.sleep(10.5)
        results.stop()
        errors = [error async for error in results]
    assert (len(errors), hosts.now()) == (len(hosts.refused), pytest.approx(10.5))
    await assert_nothing_left(bulkhead)


# Failures that are no outage


@on_virtual_time
async def test_items_that_fail_for_their_own_reasons_are_not_held():
    result = await crawl(fixed(10), Flaky(*[KeyError()] * 500), pages(1, 500), retries=3)
    assert (len(result.lost), result.seconds) == (500, 0)


@EITHER_LOOP
@EITHER_ORDER
@EITHER_LAYOUT
@pytest.mark.parametrize("dead", [range(1), range(2, 3), range(4, 5), range(1, 3)], ids=str)
def test_dead_hosts_do_not_slow_a_crawl(run, ordered, order, dead):
    hosts, items = Hosts(start=0, down=dead), pages(5, 40, order)
    result = run(crawl(fixed(5), hosts.fetch, items, tenant=host_of, ordered=ordered, retries=5))
    assert sorted(result.lost) == sorted(item for item in items if host_of(item) in dead)
    assert result.seconds <= 200 * 0.1 / 5  # the time with every host alive


@pytest.mark.parametrize("retries", [0, 10])
@on_virtual_time
async def test_dead_host_mixed_in_with_live_ones_needs_no_tenant(retries):
    hosts = Hosts(start=0, down=range(1))
    result = await crawl(fixed(10), hosts.fetch, pages(4, 250, "shuffled"), retries=retries)
    assert len(result.lost) == 250
    assert result.seconds < 750 * 0.1 / 10 + 1


@on_virtual_time
async def test_urls_are_told_apart_by_host_when_no_tenant_is_given():
    async def fetch(url):
        if "dead" in url.lower():
            raise ConnectionRefusedError
        await anyio.sleep(0.1)

    hosts = ("HTTP://Dead.test", "http://[", "https://live.test", "https://also-dead.test")
    result = await crawl(fixed(10), fetch, [f"{host}/{n}" for host in hosts for n in range(100)])
    assert (len(result.lost), result.seconds) == (200, pytest.approx(2, abs=0.2))


@EITHER_ORDER
@pytest.mark.parametrize("label", ["tenant", "kind"])
@on_virtual_time
async def test_one_hosts_outage_holds_its_items_and_leaves_the_slots_to_the_others(label, ordered):
    hosts, options = Hosts(start=1, seconds=30, down=range(1)), {label: lambda item: str(item[0])}
    items = pages(2, 500)
    result = await crawl(fixed(10), hosts.fetch, items, retries=1, ordered=ordered, **options)
    assert result.lost == []
    assert hosts.refused.total() <= 40
    assert max(at for at, item in hosts.connected if host_of(item) == 1) < 6


@EITHER_ORDER
@on_virtual_time
async def test_held_items_are_bounded_and_are_let_go_when_they_block_others(ordered, monkeypatch):
    monkeypatch.setattr(jobs, "EXTRA_WINDOW", 100)
    hosts, pulled = Hosts(start=1, down=range(1)), []
    items = (pulled.append(item) or item for item in pages(2, 1000))
    options = {"tenant": host_of, "ordered": ordered, "return_exceptions": True}
    async with fixed(5).map(hosts.fetch, items, **options) as results:
        yielded = 0
        async for _ in results:
            yielded += 1
            assert len(pulled) - yielded <= 100 + 8 * 5
    assert hosts.now() < 1000 * 0.1 / 5 + 2


@on_virtual_time
async def test_host_that_was_down_long_ago_is_tried_at_once():
    async def items():
        for item in pages(1, 8):
            yield item
        await anyio.sleep(1000)
        yield 0, 8

    hosts = Hosts(start=0, seconds=30)
    results = await collect(fixed(1), hosts.fetch, items(), return_exceptions=True)
    assert (results[-1], hosts.now()) == ((0, 8), pytest.approx(1000.1, abs=0.1))


@on_virtual_time
async def test_policy_does_not_hear_a_dead_hosts_bunch_of_failures():
    bulkhead = Bulkhead("dep", initial_limit=5, policy=(spy := Spy()))
    await crawl(bulkhead, Hosts(start=0, down=range(1)).fetch, pages(2, 200), tenant=host_of)
    assert spy.outcomes.count(Outcome.SUCCESS) == 200
    assert spy.outcomes.count(Outcome.FAILURE) < 20


@on_virtual_time
async def test_destinations_that_are_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_DESTINATIONS", 20)
    made, alive = circuit.Circuit, weakref.WeakSet()
    monkeypatch.setattr(
        scheduler, "Circuit", lambda **options: alive.add(new := made(**options)) or new
    )
    hosts = Hosts(start=0, down=range(0, 500, 3))
    options = {"tenant": host_of, "return_exceptions": True}
    async with fixed(5).map(hosts.fetch, pages(500, 1), **options) as results:
        assert max([len(alive) async for _ in results]) <= 20 + 5


@on_virtual_time
async def test_every_item_is_yielded_once_whatever_goes_down_and_when():
    for seed in range(50):
        rng = random.Random(seed)
        down = rng.choice([None, range(1), range(1, 4)])
        hosts = Hosts(rng.uniform(0, 2), rng.choice([0.3, 5, 400]), down, 0.1, rng.uniform(0, 2))

        async def fetch(item, hosts=hosts, rng=rng):
            if rng.random() < 0.05:
                raise rng.choice([KeyError, TimeoutError])
            return await hosts.fetch(item)

        tenant = rng.choice([None, host_of])
        options = {
            "tenant": tenant,
            "lookahead": rng.choice([0, 30]) if tenant else 0,
            "retries": rng.randrange(3),
            "ordered": rng.random() < 0.5,
        }
        bulkhead = fixed(rng.randint(1, 12), enforce=rng.random() < 0.8)
        items = pages(5, 30, rng.choice(["sorted", "mixed"]))
        with anyio.fail_after(3600):
            result = await crawl(bulkhead, fetch, items, **options)
        assert sorted(result.lost + [item for _, item in hosts.connected]) == sorted(items), seed
        bulkhead.enforce = True
        await assert_nothing_left(bulkhead)


# On threads


@pytest.fixture
def short_gaps(monkeypatch):
    monkeypatch.setattr(circuit, "FIRST_GAP", 0.01)
    monkeypatch.setattr(circuit, "LONGEST_GAP", 0.04)


def lost_on_threads(bulkhead, fn, items, **options):
    with bulkhead.map(fn, items, return_exceptions=True, with_items=True, **options) as results:
        return [item for item, result in results if isinstance(result, Exception)]


@EITHER_ORDER
@pytest.mark.parametrize("tenant", [None, host_of])
def test_threads_probe_an_outage_and_lose_no_item(short_gaps, ordered, tenant):
    hosts, options = Hosts(start=0, seconds=0.5, latency=0), {"tenant": tenant, "ordered": ordered}
    assert lost_on_threads(fixed(4), hosts.fetch_blocking, pages(3, 99), retries=2, **options) == []
    assert 0 < hosts.refused.total() <= 8 + 4 + 15


def test_threads_give_up_on_an_outage_in_the_end(short_gaps, monkeypatch):
    monkeypatch.setattr(circuit, "LONGEST_OUTAGE", 0.3)
    hosts, items = Hosts(start=0), pages(1, 200)
    assert lost_on_threads(fixed(4), hosts.fetch_blocking, items, retries=3) == items
    assert hosts.now() >= 0.3


@EITHER_ORDER
@EITHER_LAYOUT
def test_dead_hosts_items_hold_no_threads_and_do_not_delay_the_end(ordered, order):
    hosts, used = Hosts(start=0, down=range(1), latency=0.001), set()

    def fetch(item):
        used.add(threading.current_thread())
        return hosts.fetch_blocking(item)

    lost = lost_on_threads(fixed(3), fetch, pages(3, 100, order), tenant=host_of, ordered=ordered)
    assert (len(lost), len(hosts.connected)) == (100, 200)
    assert len(used) <= 6
    assert hosts.now() < 60  # holding them all would take minutes
