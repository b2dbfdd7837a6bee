"""Clients, permissions and event loops as they are in the field."""

import asyncio
import logging
import re
import sys
from contextlib import AsyncExitStack, ExitStack

import pytest
import redis
import redis.asyncio
import valkey
import valkey.asyncio

from aiobulkhead import Bulkhead, BulkheadGroup, Quota
from aiobulkhead.redis import SharedLimit
from tests.support.fleet import LEASE, OPTIONS, logged, until
from tests.support.redis_server import redis_cluster
from tests.support.servers import ROOT

LIMITS = {"total": 4, "quotas": [Quota(100, per=1)], "lease": LEASE}


@pytest.mark.parametrize(
    ("make_client", "advice"),
    [
        (valkey.Valkey, r"pass redis\.asyncio\.Redis"),
        (valkey.asyncio.Valkey, r"pass redis\.asyncio\.Redis"),
        (redis.ConnectionPool, r"pass redis\.asyncio\.Redis"),
        (lambda: redis.Sentinel([]), "master_for"),
        (lambda: redis.asyncio.Sentinel([]), "master_for"),
        (lambda: redis.Redis().pipeline(), "the client that made"),
        (lambda: redis.asyncio.Redis().pipeline(), "the client that made"),
    ],
)
def test_a_client_that_could_never_get_a_share_is_refused_with_what_to_pass(make_client, advice):
    with pytest.raises(TypeError, match=f"^redis must .*{advice}"):
        SharedLimit(make_client(), "x", total=1)


@pytest.mark.parametrize("module", [redis, redis.asyncio])
def test_a_sentinels_master_is_accepted(module):
    shared = SharedLimit(module.Sentinel([]).master_for("service"), "x", **LIMITS)
    assert repr(shared) == "<SharedLimit 'x': total 4, 100 calls per 1 s>"


async def test_a_proxy_for_a_client_works(fleet):
    class Traced:
        def __getattr__(self, name, client=fleet.link()):  # noqa: B008
            return getattr(client, name)

    assert Bulkhead("x", shared=await fleet.limit(4, link=Traced())).limit


async def enter(stack, module, kind, port, **options):
    """A SharedLimit on a new client from `module`, in the form of `with` that goes with it."""
    client = getattr(module, kind)(host="127.0.0.1", port=port, **options)
    shared = SharedLimit(client, "x", **LIMITS)
    if module is redis:
        stack.callback(client.close)
        return stack.enter_context(shared)
    stack.push_async_callback(client.aclose)
    return await stack.enter_async_context(shared)


@pytest.mark.parametrize("kind", ["Redis", pytest.param("RedisCluster", marks=pytest.mark.slow)])
async def test_the_acl_in_the_docs_allows_all_that_is_sent(server, kind, caplog):
    (rule,) = re.findall(
        r"^ACL SETUSER .*?(?=\n```)", (ROOT / "docs/redis.md").read_text(), re.M | re.S
    )
    _, _, user, _, password, *_ = words = rule.split()
    options = {"username": user, "password": password[1:], "client_name": "shop"}
    with ExitStack() as servers:
        nodes = servers.enter_context(redis_cluster()) if kind == "RedisCluster" else [server]
        for node in nodes:
            node.command(*words)
        for module in redis, redis.asyncio:
            async with AsyncExitStack() as stack:
                database = {"db": 3} if kind == "Redis" else {}
                for _ in range(2):  # a second holder makes the script read the whole ledger
                    shared = await enter(stack, module, kind, nodes[0].port, **options, **database)
                    async with Bulkhead("x", shared=shared, max_wait=30):
                        pass
        denied = {entry["object"] for node in nodes for entry in node.denials()}
    assert denied <= {"client|setinfo", "client|maint_notifications"}  # clients can do without
    assert not [line for line in logged(caplog, logging.WARNING) if "permission" in line]


@pytest.mark.parametrize("module", [redis, redis.asyncio])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("password", "invalid username-password"), ("permission", "evalsha"), ("down", "Error 111")],
)
async def test_the_outage_warning_has_the_errors_message(server, caplog, module, fault, message):
    server.command("ACL", "SETUSER", "shop", "on", ">secret", "~*", "+@all", "-evalsha")
    if fault == "down":
        server.stop()
    options = {"username": "shop", "password": "not-secret" if fault == "password" else "secret"}
    async with asyncio.timeout(30):
        # Again, if the machine was so busy that time ran out before the client had its error.
        while not any(message in line for line in logged(caplog, logging.WARNING)):
            async with AsyncExitStack() as stack:
                await enter(stack, module, "Redis", server.port, **options)
            await asyncio.sleep(0)
    assert "secret" not in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
async def test_it_works_under_the_eager_task_factory(fleet):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    shared = await fleet.limit(**LIMITS)
    for bulkhead in Bulkhead("x", shared=shared), BulkheadGroup(shared=shared).bulkhead("host"):
        async with bulkhead.acquire(max_wait=30):
            pass
    await shared.__aexit__()
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.slow
async def test_thousands_of_busy_hosts_keep_their_leases_with_redis_far_away(fleet, caplog):
    link, lease = fleet.link(), 4
    link.distance = 0.02
    group = BulkheadGroup(shared=await fleet.limit(1, link=link, lease=lease), **OPTIONS)
    hosts = [group.bulkhead(str(host)) for host in range(3000)]

    async def call(host):
        async with host:
            await asyncio.Event().wait()

    async with asyncio.TaskGroup() as tasks:
        calls = [tasks.create_task(call(host)) for host in hosts]
        await until(lambda: all(host.in_flight for host in hosts))
        rivals = BulkheadGroup(shared=await fleet.limit(1, lease=lease), **OPTIONS)
        rivals = [rivals.bulkhead(host.name) for host in hosts[::30]]
        calls += [tasks.create_task(call(rival)) for rival in rivals]
        await asyncio.sleep(1.2 * lease)
        admitted = sum(rival.in_flight for rival in rivals)
        for task in calls:
            task.cancel()
    assert admitted == 0


async def test_renewals_that_fall_behind_are_reported_once(fleet, caplog, monkeypatch):
    monkeypatch.setattr("aiobulkhead._fleet.renewer.BATCH", 1)
    monkeypatch.setattr("aiobulkhead._fleet.renewer.CONNECTIONS", 1)
    link = fleet.link()
    shared = await fleet.limit(1000, link=link)
    bulkheads = [Bulkhead("x", shared=shared) for _ in range(30)]
    await until(lambda: all(bulkhead.limit for bulkhead in bulkheads))
    link.distance = 0.03

    def warnings():
        return [line for line in logged(caplog, logging.WARNING) if "falling behind" in line]

    await until(warnings)
    answered = link.answered
    await until(lambda: link.answered > answered + 5)
    assert len(warnings()) == 1
    link.distance = 0
