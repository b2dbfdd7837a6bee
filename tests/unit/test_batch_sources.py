"""`map` over real sources and with real costs: `lookahead`, an idle queue, and `charge`."""

import itertools
import logging
import queue
import threading
import time

import anyio
import pytest

from aiobulkhead import Batch, BulkheadGroup, Quota
from tests.support.batch_crawls import RUNNERS, crawl, host_of, pages, polite_crawl
from tests.support.batch_helpers import EITHER_ORDER, Endless, Flaky, collect, nap
from tests.support.core_helpers import fixed, wait_until
from tests.support.virtual_time import on_virtual_time

EITHER_LOOP = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)

# lookahead


@EITHER_LOOP
@EITHER_ORDER
def test_sorted_crawl_takes_as_long_as_one_host_needs_with_the_quotas_in_a_transport(run, ordered):
    result = run(polite_crawl(pages(30, 10, "sorted"), lookahead=1000, ordered=ordered))
    assert result.lost == []
    assert 9 <= result.seconds < 10.5


@on_virtual_time
async def test_one_slow_tenant_does_not_take_the_slots_of_the_others():
    slow = fixed(1, max_wait=None)

    async def fetch(item):
        if host_of(item) == 0:
            async with slow:
                await nap(1)
        else:
            await nap(1)

    result = await crawl(fixed(8), fetch, pages(4, 40, "sorted"), tenant=host_of, lookahead=200)
    assert result.seconds == pytest.approx(40)


@EITHER_ORDER
@pytest.mark.parametrize(("lookahead", "first"), [(0, 20), (500, 520)])
@on_virtual_time
async def test_lookahead_bounds_what_is_pulled_early(lookahead, first, ordered):
    options = {"tenant": str, "lookahead": lookahead, "ordered": ordered}
    async with fixed(10).map(nap, items := Endless(), **options) as results:
        await anyio.sleep(0.5)
        assert items.pulled == first
        for taken in range(1000):
            await anext(results)
            assert items.pulled <= taken + lookahead + 8 * 10


@on_virtual_time
async def test_lookahead_does_not_wait_for_a_source_that_has_no_more_for_now():
    async def items():
        yield 1
        await anyio.sleep(1000)

    began = time.monotonic()
    async with fixed(2).map(nap, items(), tenant=str, lookahead=99) as results:
        await anext(results)
    assert time.monotonic() - began < 1.3


@on_virtual_time
async def test_error_in_order_follows_the_earlier_items_that_lookahead_had_passed_over():
    async def fetch(item):
        await nap(1)
        return 1 / (item != (2, 0)) and item

    items, seen = pages(3, 10, "sorted"), []
    with pytest.raises(ZeroDivisionError):
        async with fixed(2).map(fetch, items, tenant=host_of, lookahead=99) as results:
            async for result in results:
                seen.append(result)
    assert seen == items[:20]


@on_virtual_time
async def test_tenant_that_raises_or_is_unhashable_fails_its_own_item_only():
    options = {"tenant": lambda item: item[0], "return_exceptions": True, "lookahead": 9}
    results = await collect(fixed(1), Flaky(), ["a", "", [[]], "b"], **options)
    assert [type(result) for result in results] == [str, IndexError, TypeError, str]


@EITHER_ORDER
def test_on_threads_the_items_that_wait_hold_no_thread(ordered):
    hosts, started, used = BulkheadGroup(quotas=[Quota(1, per=0.02)], max_wait=None), [], set()

    def fetch(item):
        used.add(threading.current_thread())
        started.append(host_of(item))
        with hosts.bulkhead(str(host_of(item))):
            return item

    items = pages(4, 20, "sorted")
    with fixed(4).map(fetch, items, tenant=host_of, lookahead=99, ordered=ordered) as results:
        assert (list(results) if ordered else sorted(results)) == items
    assert set(started[:20]) == {0, 1, 2, 3}
    assert len(used) <= 8


@pytest.mark.parametrize(
    "options", [{"lookahead": -1, "tenant": str}, {"lookahead": 9}, {"lookahead": 9, "kind": "a"}]
)
def test_lookahead_that_could_do_nothing_is_refused(options):
    with pytest.raises(ValueError, match="lookahead"):
        fixed(1).map(nap, [], **options)


# An idle queue


def poll(messages):
    while True:
        try:
            yield messages.get(timeout=0.01)
        except queue.Empty:
            yield Batch.IDLE


@pytest.mark.parametrize("options", [{}, {"ordered": False}, {"tenant": str, "lookahead": 9}])
def test_results_are_handed_over_while_the_source_is_idle(options):
    bulkhead, messages = fixed(2), queue.Queue()
    with bulkhead.map(str.upper, poll(messages), **options) as results:
        for message in "abc":
            messages.put(message)
            assert next(results) == message.upper()
        results.stop()
        assert list(results) == []
    assert bulkhead.stats().admitted == 3


def test_result_that_is_ready_is_not_kept_waiting_for_a_source_that_blocks():
    pulls = []

    def items():
        for number in itertools.count():
            pulls.append(number)
            wait_until(lambda: batch.stats().done == number)  # noqa: B023
            time.sleep(0.06)
            yield number

    with (batch := fixed(5).map(str, items())) as results:
        pulled = len(pulls)
        assert (next(results), len(pulls)) == ("0", pulled)


@on_virtual_time
async def test_idle_is_no_item_for_tasks_either():
    assert await collect(fixed(1), nap, [1, Batch.IDLE, 2]) == [1, 2]


# charge


def tokens():
    return fixed(1, quotas=[Quota(100, per=10, unit="tokens")])


@EITHER_LOOP
@pytest.mark.parametrize(
    ("cost", "charge", "seconds"),
    [
        (100, lambda reply: 10, 10),
        (1, lambda reply: {"tokens": 100}, 90.1),
        (None, lambda reply: 100, 90),
        (50, lambda reply: None, 45),
    ],
)
def test_charge_replaces_the_estimate_with_the_true_cost(run, cost, charge, seconds, caplog):
    result = run(crawl(tokens(), Flaky(), [*range(11)], cost=cost, charge=charge))
    assert result.seconds == pytest.approx(seconds, abs=0.01)
    assert "cost" not in caplog.text


def test_charge_works_on_threads():
    bulkhead = fixed(1, quotas=[Quota(100, per=3600, unit="tokens")])
    with bulkhead.map(int, "1111", cost=90, charge=lambda reply: reply) as results:
        assert list(results) == [1] * 4  # at their estimates they would take hours


@pytest.mark.parametrize("charge", [lambda reply: reply.usage, lambda reply: -1])
@on_virtual_time
async def test_charge_that_fails_loses_no_result_and_is_logged_once(charge, caplog):
    result = await crawl(tokens(), Flaky(), [*range(4)], cost=50, charge=charge)
    assert (result.lost, result.seconds) == ([], pytest.approx(10))
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "charge=" in record.getMessage() and record.exc_info


@pytest.mark.parametrize(("bulkhead", "charge"), [(tokens(), 3), (tokens(), nap), (fixed(1), len)])
async def test_charge_that_could_do_nothing_is_refused(bulkhead, charge):
    with pytest.raises((TypeError, ValueError), match="charge"):
        await collect(bulkhead, nap, [], charge=charge)


@pytest.mark.parametrize("options", [{"cost": len}, {"cost": 1}, {"retry_on": KeyError}])
@on_virtual_time
async def test_option_that_has_no_effect_logs_one_warning(options, caplog):
    bulkhead = fixed(1)
    for _ in range(2):
        assert await collect(bulkhead, Flaky(), "ab", **options) == ["a", "b"]
    [record] = caplog.records
    assert record.levelno == logging.WARNING and next(iter(options)) in record.getMessage()
