"""The rules of the script, one request at a time, on a real server."""

import json
import random
import secrets
import time
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
from redis.asyncio import Redis

from aiobulkhead import Quota
from aiobulkhead._fleet.holder import LeaseHolder
from aiobulkhead._fleet.ledger import RedisLedger, Terms
from aiobulkhead._fleet.quota import QuotaLease
from tests.support.redis_server import redis_server

ALIVE = "aiobulkhead:v1:{limit:x}:alive"
SHARES = "aiobulkhead:v1:{limit:x}:shares"


class OpenForBusiness(Redis):
    """A fleet that is past its recovery, however long the test is held up."""

    async def evalsha(self, *arguments):
        self.last = arguments
        await self.set(ALIVE, json.dumps({"since": 0, "wait": 0}))
        return await super().evalsha(*arguments)


class Holder:
    def __init__(self, redis, total, want=0):
        self.redis, self.want, self.share, self.in_flight = redis, want, 0, 0
        self.ledger = RedisLedger(redis, "x", Terms(60, strict=False))
        self.ask = {"id": secrets.token_hex(8), "serial": 0, "total": total, "leaving": False}

    async def renew(self, reply_arrives=True):
        self.ask |= {"share": self.share, "in_flight": self.in_flight, "want": self.want}
        self.ask["serial"] += 1
        (grant,) = await self.ledger.renew([(SHARES, self.ask)])
        self.request = self.redis.last
        if reply_arrives:
            self.share = grant["share"]


@pytest.fixture(scope="module")
def server():
    with redis_server() as server:
        yield server


@pytest.fixture
async def redis(server):
    async with OpenForBusiness(host="127.0.0.1", port=server.port) as client:
        await client.flushall()
        yield client


async def settle(*holders):
    for holder in holders * 4:
        await holder.renew()
    return [holder.share for holder in holders]


@pytest.mark.parametrize(
    ("total", "wants", "shares"),
    [
        (30, [99, 99, 99], [10, 10, 10]),
        (30, [30, 30], [15, 15]),
        (30, [12, 12, 12], [10, 10, 10]),
        (30, [2, 99, 99], [2, 14, 14]),
        (30, [2, 12, 99], [2, 12, 16]),
        (30, [10, 10, 10], [10, 10, 10]),
        (30, [0, 0, 99], [0, 0, 30]),
        (30, [0, 0], [10, 10]),  # spare slots, with a part left for a newcomer
        (30, [6, 0], [14, 8]),
        (1, [0], [1]),
    ],
)
async def test_shares_are_max_min_fair(redis, total, wants, shares):
    assert await settle(*(Holder(redis, total, want) for want in wants)) == shares


async def test_any_demands_are_met_as_if_the_slots_were_dealt_out_one_by_one(redis):
    rng = random.Random(0)
    for _ in range(40):
        await redis.flushall()
        wants = [rng.randint(1, 12) for _ in range(rng.randint(1, 6))]
        total, dealt = rng.randint(len(wants), sum(wants)), [0] * len(wants)
        for _ in range(total):
            dealt[min((n, i) for i, n in enumerate(dealt) if n < wants[i])[1]] += 1
        holders = [Holder(redis, total, want) for want in wants]
        shares = await settle(*holders)
        assert sorted(shares) == sorted(dealt), (total, wants)
        assert all(holder.share <= holder.want for holder in holders)


async def test_those_lately_busy_keep_a_slot_each_but_only_a_tenth_of_the_cap(redis):
    holders = [Holder(redis, 20, 99) for _ in range(6)]
    await settle(*holders)
    for holder in holders[1:]:
        holder.want = 0
    assert sorted(await settle(*holders)) == [0, 0, 0, 1, 1, 18]


async def test_a_slot_on_standby_never_leaves_a_busy_holder_with_none(redis):
    holders = [Holder(redis, 2, 99) for _ in range(3)]
    await settle(*holders)
    holders[0].want = 0
    assert await settle(*holders) == [0, 1, 1]


async def test_records_of_version_1_are_read_and_written_field_for_field(redis):
    """As release 0.1.0 stores them, for a process that holds the whole cap."""
    now = (await redis.time())[0] * 1000
    old = {"id": "old", "serial": 7, "share": 10, "held": 10, "target": 10, "want": 99, "total": 10}
    old |= {"active": now, "queued": now, "turn_began": now, "expires": now + 600_000}
    summary = {"holders": 1, "held": 10, "cap": 10, "level": 10, "next_up": 0, "planned": now}
    await redis.hset(SHARES, mapping={"old": json.dumps(old), "fleet": json.dumps(summary)})
    new = Holder(redis, 10, 99)
    assert await settle(new) == [0]
    stored = {
        key.decode(): json.loads(value) for key, value in (await redis.hgetall(SHARES)).items()
    }
    assert stored["old"] == old | {"target": 5}
    assert stored[new.ask["id"]].keys() == old.keys()
    assert stored["fleet"] == summary | {"holders": 2, "level": 5, "planned": ANY}


async def test_a_cut_whose_reply_is_lost_frees_nothing(redis):
    first, second = Holder(redis, 10, 99), Holder(redis, 10, 99)
    await settle(first)
    for _ in range(3):
        await second.renew()
        await first.renew(reply_arrives=False)
    assert (first.share, second.share) == (10, 0)
    assert await settle(first, second) == [5, 5]


async def test_a_request_that_arrives_late_or_twice_frees_nothing(redis):
    first, second = Holder(redis, 10, 99), Holder(redis, 10, 99)
    await first.renew()
    holding_nothing = first.request
    for _ in range(2):
        await second.renew()
        await redis.evalsha(*holding_nothing)
        await second.renew()
        assert second.share == 0
        await first.renew(reply_arrives=False)


@pytest.mark.parametrize("seed", range(3))
async def test_the_cap_stands_under_lost_replies_late_requests_and_slow_calls(redis, seed):
    rng, total, requests, fullest = random.Random(seed), 12, [], 0
    holders = [Holder(redis, total) for _ in range(5)]
    for _ in range(500):
        holder = rng.choice(holders)
        holder.want = rng.choice([0, 1, 4, 99, holder.want, holder.want])
        holder.in_flight = rng.randint(0, max(holder.share, holder.in_flight))
        await holder.renew(reply_arrives=rng.random() < 0.7)
        requests.append(holder.request)
        if rng.random() < 0.3:
            await redis.evalsha(*rng.choice(requests[-20:]))
        fullest = max(fullest, sum(max(h.share, h.in_flight) for h in holders))
    assert fullest == total


@pytest.mark.slow
async def test_a_large_fleet_is_not_read_in_full_at_every_renewal(redis):
    holders = [Holder(redis, 50, 99) for _ in range(1000)]
    for holder in holders:
        await holder.renew()
    await redis.config_resetstat()
    began = time.time()
    for holder in holders[:200]:
        await holder.renew()
    plans = (await redis.info("commandstats")).get("cmdstat_hgetall", {"calls": 0})["calls"]
    assert plans <= 2 + (time.time() - began) / 0.2
    assert 0 < sum(holder.share for holder in holders) <= 50
    assert json.loads(await redis.hget(SHARES, "fleet"))["holders"] == 1000


@pytest.mark.parametrize("seed", range(3))
async def test_no_token_is_lost_or_doubled_by_lost_replies_and_late_requests(redis, seed):
    """The holders are real ones, on a quota that takes years to refill."""
    rng, requests, spent = random.Random(seed), [], 0
    ledger, quota = (
        RedisLedger(redis, "x", Terms(60, strict=False)),
        Quota(1000, per=1e9, unit="tokens"),
    )
    holders = [LeaseHolder(None, lambda holder: None) for _ in range(4)]
    for holder in holders:
        holder.leases, holder.enrolled = [QuotaLease(holder, "quota", ledger.terms, quota)], True

    async def renew(holder, request_arrives=True, reply_arrives=True, leaving=False):
        asks = holder.report(now, leaving)
        if request_arrives:
            grants = await ledger.renew(asks)
            requests.append(redis.last)
            if reply_arrives:
                holder.accept(grants, now, now)

    now = time.monotonic()
    for holder in holders:
        await renew(holder)
    for _ in range(200):
        holder, now = rng.choice(holders), now + rng.choice([0, 0.1, 1])
        (lease,), cost = holder.leases, rng.choice([1, 3, 20, 400])
        ticket = SimpleNamespace(cost={"tokens": cost})
        if rng.random() < 0.3 and not lease.delay(ticket, None, now) and spent + cost < 900:
            lease.admitted(ticket, now)
            spent += cost
        await renew(holder, rng.random() < 0.8, rng.random() < 0.7)
        if rng.random() < 0.3:
            await redis.evalsha(*rng.choice(requests[-20:]))
    for holder in holders:
        await renew(holder, leaving=True)
    assert spent > 100
    left = json.loads(await redis.hget("quota", "fleet"))["tokens"]
    assert left == pytest.approx(1000 - spent, abs=0.1)


@pytest.mark.parametrize("leavers_share", [0, 300_000])
async def test_a_holder_that_leaves_takes_no_token_out_of_the_pool(redis, leavers_share):
    """The pool holds more than the unheld parts have room for, as it does after a refund."""
    now = (await redis.time())[0] * 1000
    tokens, common = leavers_share / 1000, {"rate": 1e-6, "burst": 1000, "want": 0, "need": 0}
    record = common | {"id": "a", "serial": 1, "held": leavers_share, "target": 0, "turn": 0}
    record |= {"tokens": tokens, "balance": 0, "active": 0}
    summary = common | {"holders": 2, "held": 1_000_000, "planned": now, "refilled": now, "debt": 0}
    summary |= {"tokens": 600, "stock": 50 + tokens, "contended": False}
    await redis.hset("quota", mapping={"a": json.dumps(record), "fleet": json.dumps(summary)})
    ask = common | {"id": "a", "serial": 2, "leaving": True, "share": 0, "turn": 0}
    ask |= {"tokens": 0, "balance": -tokens}
    await RedisLedger(redis, "x", Terms(60, strict=False)).renew([("quota", ask)])
    left = json.loads(await redis.hget("quota", "fleet"))["tokens"]
    assert left == pytest.approx(600 + tokens, abs=0.1)
