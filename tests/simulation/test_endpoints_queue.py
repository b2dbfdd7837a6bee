"""One queue for several endpoints: every setting of a bulkhead holds through it."""

import asyncio
import logging
import random
import time
from collections import Counter
from contextlib import suppress

import httpx
import pytest

from aiobulkhead import (
    BulkheadFull,
    BulkheadGroup,
    BulkheadTransport,
    Decision,
    Endpoint,
    Fixed,
    Outcome,
    Priority,
    Quota,
    Reason,
)
from tests.support.core_helpers import end
from tests.support.http_helpers import Outcomes
from tests.support.quota_servers import Provider, TokenBucket, openai
from tests.support.replicas import misbehave
from tests.support.virtual_time import on_virtual_time, run

ALL = "http://all.test"


class Site:
    """Endpoints "a", "b" and so on under `ALL`, and each alone under http://only-a.test."""

    def __init__(self, names="ab", limit=1, **options):
        self.began, self.sent, self.answers = time.monotonic(), [], {}
        listed = [Endpoint(f"http://{n}.test", headers={"api-key": n}, name=n) for n in names]
        lists = {ALL: listed} | {f"http://only-{each.name}.test": [each] for each in listed}
        if "group" not in options:
            options = {"policy": Fixed(), "initial_limit": limit, "max_wait": None} | options
        transport = BulkheadTransport(httpx.MockTransport(self.handle), endpoints=lists, **options)
        self.client, self.group = httpx.AsyncClient(transport=transport), transport.group

    async def handle(self, request):
        name, params = request.url.host[0], request.url.params
        self.sent.append((params.get("tag"), name, round(time.monotonic() - self.began, 2)))
        if name in self.answers:
            return await self.answers[name](request)
        await asyncio.sleep(float(params.get("seconds", 1)))
        return httpx.Response(200, stream=httpx.ByteStream(b"ok"))

    async def start(self, url=ALL, priority=Priority.NORMAL, **params):
        extensions = {"bulkhead_priority": priority}
        task = asyncio.create_task(self.client.get(url, params=params, extensions=extensions))
        await asyncio.sleep(1e-6)
        return task

    async def many(self, count, **params):
        return [await self.start(**params) for _ in range(count)]

    async def refusal(self, url=ALL, **options):
        with pytest.raises(BulkheadFull) as caught:
            await self.client.get(url, **options)
        assert isinstance(caught.value, httpx.PoolTimeout)
        return caught.value

    def total(self, figure):
        return sum(getattr(member.stats(), figure) for member in self.group.values())

    def tags(self):
        return [tag for tag, _, _ in self.sent if tag]

    def counts(self):
        return Counter(name for _, name, _ in self.sent)


def answering(status, **headers):
    async def answer(request):
        await asyncio.sleep(0.01)
        return httpx.Response(status, headers={k.replace("_", "-"): v for k, v in headers.items()})

    return answer


def param(name):
    return lambda request: request.url.params.get(name)


@on_virtual_time
async def test_waiter_goes_to_whichever_endpoint_is_free_first_and_is_counted_once():
    site = Site()
    tasks = [await site.start("http://only-a.test", seconds=100), *await site.many(6)]
    assert (site.total("waiting"), site.total("in_flight"), site.total("admitted")) == (5, 2, 2)
    await asyncio.gather(*tasks)
    assert [(name, at) for _, name, at in site.sent[1:]] == [("b", n) for n in range(6)]
    assert (site.total("waiting"), site.total("in_flight")) == (0, 0)


@on_virtual_time
async def test_priorities_hold_across_endpoints_and_across_lists():
    site = Site()
    tasks = [await site.start("http://only-b.test", seconds=100), await site.start()]
    tasks.append(await site.start(tag="low", priority=Priority.LOW))
    tasks.append(await site.start("http://only-b.test", tag="for b", priority=Priority.CRITICAL))
    tasks.append(await site.start("http://only-a.test", tag="normal"))
    tasks.append(await site.start(tag="high", priority=Priority.HIGH))
    await asyncio.gather(*tasks)
    assert site.tags() == ["high", "normal", "low", "for b"]


@on_virtual_time
async def test_tenant_that_holds_fewest_over_all_endpoints_goes_first():
    site = Site("abc", tenant=param("tag"))
    tasks = [await site.start(tag="big", seconds=seconds) for seconds in (1, 50, 50, 1, 1)]
    await asyncio.gather(*tasks, *await site.many(2, tag="small"))
    assert site.tags()[3:] == ["small", "small", "big", "big"]


@on_virtual_time
async def test_refusal_comes_only_when_all_are_full_and_is_counted_once():
    site = Site("abc", max_wait=0)
    tasks = await site.many(3)
    refusal = await site.refusal()
    assert (refusal.reason, site.group[refusal.name].stats().rejected) == (Reason.FULL, 1)
    assert site.total("rejected") == 1
    await asyncio.gather(*tasks)


@on_virtual_time
async def test_pool_timeout_bounds_the_wait_and_max_waiting_the_one_queue():
    site = Site(group=BulkheadGroup(policy=Fixed(), initial_limit=1, max_waiting=2))
    tasks = await site.many(2, seconds=60)
    assert (await site.refusal(timeout=3)).reason is Reason.TIMEOUT
    assert time.monotonic() - site.began == pytest.approx(3, abs=0.01)
    low = await site.many(2, priority=Priority.LOW)
    high = await site.start(priority=Priority.HIGH)
    ends = await asyncio.gather(
        *low, high, await site.start(priority=Priority.LOW), *tasks, return_exceptions=True
    )
    assert [end.reason for end in ends[:4]] == ["timeout", "queue_full", "timeout", "queue_full"]


@on_virtual_time
async def test_shed_early_reckons_with_the_speed_of_all_endpoints():
    site = Site("abcd", max_wait=2.1, shed_early=True)
    await asyncio.gather(*await site.many(4))
    ends = await asyncio.gather(*await site.many(20), return_exceptions=True)
    assert Counter(getattr(end, "reason", "ok") for end in ends) == {"ok": 12, Reason.SHED: 8}


@on_virtual_time
async def test_max_total_is_shared_with_other_hosts():
    site = Site(limit=10, max_total=2)
    tasks = [await site.start(f"http://{host}.test") for host in "xy"] + await site.many(4)
    assert site.total("in_flight") == 2
    await asyncio.gather(*tasks)
    assert sorted(at for _, _, at in site.sent) == [0, 0, 1, 1, 2, 2]


@on_virtual_time
async def test_each_endpoint_has_its_quota_and_only_the_one_that_admits_is_paid():
    site = Site(limit=100, quotas=[Quota(1, per=10)])
    site.group["b"].quotas = [Quota(1, per=4)]
    tasks = await site.many(8)
    tasks.pop(3).cancel()
    await asyncio.gather(*tasks)
    expected = [("a", 0), ("a", 10), ("b", 0), ("b", 4), ("b", 8), ("b", 12), ("b", 16)]
    assert sorted((name, at) for _, name, at in site.sent) == expected
    site.group.max_wait = 1
    refusal = await site.refusal()
    assert (refusal.reason, round(refusal.retry_after)) == (Reason.QUOTA, 3)


@on_virtual_time
async def test_cost_goes_where_it_fits_and_a_large_one_is_not_starved():
    costs = []

    def cost(request):
        costs.append(request)
        return int(request.url.params["tag"])

    site = Site(limit=100, quotas=[Quota(10, per=10, unit="tokens")], cost=cost)
    tasks = [*await site.many(2, tag=10), await site.start(tag=9, priority=Priority.HIGH)]
    await asyncio.gather(*tasks, *await site.many(4, tag=1))
    assert (site.sent[2][::2], len(costs)) == (("9", 9), 7)
    site.group["b"].quotas = [Quota(50, per=1, unit="tokens")]
    await asyncio.gather(*await site.many(3, tag=50))
    assert [name for _, name, _ in site.sent[-3:]] == ["b"] * 3
    with pytest.raises(ValueError, match="could never fit"):
        await site.client.get(ALL, params={"tag": 51})


@on_virtual_time
async def test_pause_holds_only_the_endpoint_that_asked():
    site = Site(limit=5, respect_retry_after=True)
    site.answers["a"] = answering(429, retry_after="30")
    await site.client.get("http://only-a.test")
    del site.answers["a"]
    await asyncio.gather(*await site.many(200))
    assert min(at for _, name, at in site.sent[1:] if name == "a") == pytest.approx(30, abs=0.1)


@on_virtual_time
async def test_keys_on_one_url_each_follow_their_own_stated_quota():
    providers = {
        key: Provider(TokenBucket(limit, 10), lambda quota: openai(quota, "requests"))
        for key, limit in {"small": 20, "large": 80}.items()
    }
    listed = [Endpoint("http://api.test", headers={"api-key": key}) for key in providers]
    inner = httpx.MockTransport(lambda request: providers[request.headers["api-key"]](request))
    transport = BulkheadTransport(
        inner, endpoints={ALL: listed}, respect_rate_limits=True, max_wait=None, initial_limit=5
    )
    client, began = httpx.AsyncClient(transport=transport), time.monotonic()
    await asyncio.gather(*(client.get(ALL) for _ in range(400)))
    assert time.monotonic() - began < 1.1 * 30
    assert sum(provider.refused for provider in providers.values()) <= 4


@on_virtual_time
async def test_pinning_an_endpoint_at_0_drains_it_and_unpinning_serves_the_queue():
    site = Site(limit=2)
    site.group["a"].pin(0)
    tasks = await site.many(4)
    assert site.counts() == {"b": 2}
    site.group["a"].unpin()
    await asyncio.gather(*tasks)
    assert [at for _, _, at in site.sent] == [0] * 4
    site.group.max_wait = 0
    for member in site.group.values():
        member.pin(0)
    assert (await site.refusal()).reason is Reason.CLOSED


@on_virtual_time
async def test_dry_run_admits_everyone_and_counts_what_all_together_would_refuse():
    site = Site(limit=2)
    tasks = await site.many(6)
    site.group.enforce, site.group.max_wait = False, 0
    await asyncio.gather(*tasks)
    before = site.total("would_reject")
    await asyncio.gather(*await site.many(7))
    assert [at for _, _, at in site.sent] == [0] * 6 + [1] * 7
    assert (site.total("would_reject") - before, site.total("rejected")) == (3, 0)


@on_virtual_time
async def test_dry_run_stays_balanced_after_calls_over_the_limit_have_hung():
    site = Site(limit=2, max_wait=0, enforce=False)
    await asyncio.gather(*await site.many(20, seconds=0.1))
    tasks = [await site.start("http://only-a.test", seconds=s) for s in (20, 20, *[60] * 8)]
    for _ in range(70):
        await site.client.get(ALL, params={"seconds": 0.1})
        await asyncio.sleep(1)
    await asyncio.gather(*tasks, *await site.many(4, tag="burst"))
    assert Counter(name for tag, name, _ in site.sent if tag) == {"a": 2, "b": 2}
    await asyncio.gather(*await site.many(20, tag="flood"))
    assert 7 <= Counter(name for tag, name, _ in site.sent if tag == "flood")["a"] <= 13


@on_virtual_time
async def test_requests_made_while_a_response_is_open_borrow_its_slot():
    site = Site()

    async def nested():
        async with site.client.stream("GET", ALL):
            await site.client.get(ALL)

    await asyncio.gather(*(nested() for _ in range(6)))
    assert (len(site.sent), site.total("in_flight")) == (12, 0)


@on_virtual_time
async def test_borrower_waits_for_its_quota_without_a_slot():
    site = Site("a", quotas=[Quota(1, per=10)])
    async with site.client.stream("GET", ALL):
        await site.client.get(ALL)
    assert [at for _, _, at in site.sent] == [0, 10]


@on_virtual_time
async def test_key_of_none_skips_the_wait_and_another_name_is_warned_of(caplog):
    site = Site(key=param("key"))
    await asyncio.gather(*await site.many(5))
    assert ([at for _, _, at in site.sent], caplog.text) == ([0] * 5, "")
    await asyncio.gather(*await site.many(2, key="mine"))
    assert (caplog.text.count("key= does not name"), list(site.group)) == (1, ["a", "b"])


@on_virtual_time
async def test_each_policy_hears_of_the_waiters_that_it_could_serve():
    class Demand(Outcomes):
        def start(self):
            heard.append(controller := Demand())
            return controller

        def tick(self, load):
            self.running.append((load.waiting, load.blocked))

    heard = []
    site = Site("abc", policy=Demand())
    site.group["c"].quotas = [Quota(1, per=100)]
    await site.client.get("http://only-c.test")
    await asyncio.gather(*await site.many(12))
    a, b, c = (controller.running for controller in heard[-3:])
    for ticks in a, b:
        assert (max(waiting for waiting, _ in ticks), sum(n for _, n in ticks) >= 10) == (10, True)
    assert set(c) == {(0, 0)}


@on_virtual_time
async def test_limits_grow_from_1_while_callers_wait():
    site = Site("abc", policy=None)
    await asyncio.gather(*await site.many(1500, seconds=0.1))
    assert min(member.limit for member in site.group.values()) > 10


@pytest.mark.parametrize("status", [401, 429, 500, 503])
@on_virtual_time
async def test_endpoint_that_always_fails_gets_only_probes_and_is_logged(status, caplog):
    caplog.set_level(logging.INFO, "aiobulkhead")
    site = Site(limit=10)
    site.answers["a"] = answering(status)
    for _ in range(400):
        await site.client.get(ALL, params={"seconds": 0.1})
    assert site.counts()["a"] <= 10
    del site.answers["a"]
    for _ in range(400):
        await site.client.get(ALL, params={"seconds": 0.1})
    assert Counter(name for _, name, _ in site.sent[-100:])["a"] > 25
    lines = [(r.levelname, r.message) for r in caplog.records if "endpoint 'a'" in r.message]
    assert [level for level, _ in lines] == ["WARNING", "INFO"]


@on_virtual_time
async def test_endpoint_recovers_by_streams_that_have_yet_to_end():
    site = Site(limit=40)
    site.group["b"].pin(1)
    site.answers["a"] = answering(500)
    for _ in range(3):
        await site.client.get("http://only-a.test")
    del site.answers["a"]

    async def listen():
        async with site.client.stream("GET", ALL):
            await asyncio.sleep(600)

    await asyncio.gather(*(listen() for _ in range(41)))
    starts = [at for _, name, at in site.sent[3:] if name == "a"]
    assert (len(starts), starts[-1] < 20, sum(at < 3 for at in starts) < 10) == (40, True, True)


@on_virtual_time
async def test_calls_that_hang_for_ever_do_not_keep_a_recovered_endpoint_out_of_use():
    site = Site(limit=20)
    await asyncio.gather(*await site.many(40, seconds=0.1))
    site.answers["a"] = lambda request: asyncio.Event().wait()
    tasks = []
    for step in range(900):
        if step == 100:
            site.group["a"].resize(1)  # as a policy would
        if step == 600:
            assert site.group["a"].in_flight <= 12
            del site.answers["a"]
        tasks.append(await site.start(seconds=0.05))
        await asyncio.sleep(0.1)
    assert Counter(name for _, name, _ in site.sent[-100:])["a"] > 25
    await end(*tasks)


async def hanging(request):
    return await misbehave("hangs", request)


@on_virtual_time
async def test_caller_whose_timeout_is_longer_than_the_gap_does_not_send_only_probes():
    site = Site()
    site.answers["a"] = hanging
    for _ in range(300):
        with suppress(httpx.ReadTimeout):
            await site.client.get(ALL, params={"seconds": 0.1}, timeout=30)
    assert site.counts()["a"] <= 9  # three to take it down, and then one in 49


@on_virtual_time
async def test_gap_between_probes_is_as_long_as_a_failure_takes():
    site = Site(limit=10)
    site.answers["a"] = hanging
    tasks = [await site.start("http://only-a.test") for _ in range(4)]
    await asyncio.gather(*tasks, return_exceptions=True)  # at the default timeout of 5 s
    while site.counts()["a"] == 4:
        with suppress(httpx.ReadTimeout):
            await site.client.get(ALL, params={"seconds": 0.1})
    assert site.sent[-1][2] == pytest.approx(5 + 5, abs=0.2)


@on_virtual_time
async def test_light_traffic_is_not_spent_on_probes_and_still_finds_the_endpoint_back():
    site = Site()
    site.answers["a"] = answering(500)
    for step in range(400):
        if step == 300:
            assert site.counts()["a"] <= 13
            del site.answers["a"]
        await site.client.get(ALL)
        await asyncio.sleep(20)
    assert Counter(name for _, name, _ in site.sent[-50:])["a"] > 15


@on_virtual_time
async def test_endpoint_that_hangs_from_the_start_does_not_take_every_caller():
    site = Site(limit=100)
    site.group["b"].quotas = [Quota(2, per=1, burst=20)]
    site.answers["a"] = lambda request: asyncio.Event().wait()

    async def worker():
        while True:
            await site.client.get(ALL)

    workers = [asyncio.create_task(worker()) for _ in range(40)]
    await asyncio.sleep(60)
    assert site.group["a"].in_flight <= 30  # half of the first wave, a few more, and the probes
    assert site.counts()["b"] > 130
    await end(*workers)


@pytest.mark.parametrize(("resized", "restored"), [(None, 20), (3, 3)])
@on_virtual_time
async def test_limit_that_an_outage_has_cut_is_restored_unless_an_operator_set_it(
    resized, restored
):
    class CutsForGood(Outcomes):
        failed = False

        def start(self):
            return CutsForGood()

        def record(self, began, latency, held, outcome):
            self.failed |= outcome is not Outcome.SUCCESS

        def tick(self, load):
            failed, self.failed = self.failed, False
            return Decision(1, "a call failed") if failed else None

    async def traffic(count):
        for _ in range(count):
            await site.client.get(ALL, params={"seconds": 0.1})

    site = Site(limit=20, policy=CutsForGood())
    await traffic(20)
    site.answers["a"] = answering(500)
    await traffic(100)
    if resized:
        site.group["a"].resize(resized)
    await traffic(200)
    assert site.group["a"].limit == 1
    del site.answers["a"]
    await traffic(200)
    assert site.group["a"].limit == restored


@on_virtual_time
async def test_request_for_one_endpoint_goes_there_even_while_it_is_down():
    site = Site()
    site.answers["a"] = answering(500)
    tasks = [await site.start("http://only-b.test", seconds=100)]
    for _ in range(3):
        await site.client.get("http://only-a.test")
    tasks += await site.many(50, priority=Priority.HIGH, seconds=0)
    began = time.monotonic()
    await site.client.get("http://only-a.test")
    assert time.monotonic() - began < 0.05
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_no_waiter_is_left_and_no_limit_is_passed(seed):
    rng = random.Random(seed)

    async def flaky(request):
        await asyncio.sleep(rng.expovariate(2))
        status = rng.choice([200, 200, 200, 404, 429, 500, 503])
        headers = {"retry-after": "1"} if status == 429 else {}
        return httpx.Response(status, headers=headers, stream=httpx.ByteStream(b""))

    async def request(site):
        url = rng.choice([ALL, ALL, ALL, "http://only-a.test", "http://other.test"])
        options = {"params": {"tag": rng.choice("xyz")}, "timeout": rng.choice([0, 2, None, None])}
        options["extensions"] = {"bulkhead_priority": rng.choice(list(Priority))}
        with suppress(BulkheadFull):
            async with site.client.stream("GET", f"{url}/{rng.choice('pq')}", **options):
                if rng.random() < 0.1 and url != ALL:
                    await site.client.get(url)

    async def main():
        group = BulkheadGroup(policy=Fixed(), initial_limit=2, max_waiting=30)
        group.quotas = [Quota(3, per=1)]
        options = {"tenant": param("tag"), "respect_rate_limits": seed % 2 == 0}
        site = Site("abc", group=group, max_total=5, **options)
        site.answers, tasks = dict.fromkeys("abc", flaky), []
        for _ in range(150):
            tasks.append(asyncio.create_task(request(site)))
            if (roll := rng.random()) < 0.15:
                rng.choice(tasks).cancel()
            elif roll < 0.2:
                group[rng.choice("abc")].pin(rng.choice([0, 1, 2]))
            await asyncio.sleep(rng.choice([0, 0, 0.01, 0.3]))
            assert site.total("in_flight") <= 5
            assert all(member.in_flight <= 2 for member in group.values())
        for member in group.values():
            member.unpin()
        done, pending = await asyncio.wait(tasks, timeout=3000)
        assert not (pending or any(task.cancelled() is False and task.exception() for task in done))
        assert (site.total("in_flight"), site.total("waiting")) == (0, 0)

    run(main())
