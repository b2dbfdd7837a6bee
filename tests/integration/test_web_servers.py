"""examples/flask_shop under each of its gunicorn configurations, while its dependency hangs."""

import asyncio
from collections import Counter

import pytest

from tests.support.flask_shop import flask_shop
from tests.support.http_helpers import until
from tests.support.redis_server import redis_server

pytestmark = pytest.mark.slow

PATIENCE = 30  # seconds


def hang_payments_and_charge(shop, count):
    shop.payments.answering.clear()
    return [asyncio.create_task(shop.status_of("/charge", PATIENCE)) for _ in range(count)]


async def until_payments_holds_all_that_are_unanswered(shop, charges):
    await until(lambda: sum(not charge.done() for charge in charges) == shop.payments.in_flight)


async def statuses_after_recovery(shop, charges):
    shop.payments.answering.set()
    return Counter(await asyncio.gather(*charges))


@pytest.mark.parametrize(
    "settings", ["initial_limit=100, max_wait=None", "max_limit=10, max_wait=None"]
)
async def test_a_high_limit_or_waiting_lets_one_dependency_take_every_thread(settings):
    async with flask_shop("--config=threads.conf.py", f"shop:create_app({settings})") as shop:
        charges = hang_payments_and_charge(shop, 30)
        await until(lambda: shop.payments.in_flight >= 10)
        assert await shop.status_of("/products") is None
        assert await statuses_after_recovery(shop, charges) == {200: 30}


async def test_a_limit_below_the_threads_keeps_other_routes_up_and_the_log_agrees():
    async with flask_shop("--config=threads.conf.py") as shop:
        assert await shop.status_of("/charge", PATIENCE) == 200
        charges = hang_payments_and_charge(shop, 30)
        await until_payments_holds_all_that_are_unanswered(shop, charges)
        assert await shop.status_of("/products", PATIENCE) == 200
        assert await statuses_after_recovery(shop, charges) == {200: 10, 503: 20}
        assert "is refusing calls" in shop.log.read_text()
        assert "raise max_limit" not in shop.log.read_text()


async def test_a_sync_worker_leaves_gaps_while_calls_time_out_and_then_recovers():
    async with flask_shop("--config=sync.conf.py", "--workers=1") as shop:
        shop.payments.answering.clear()
        async with asyncio.timeout(PATIENCE):
            while (status := await shop.status_of("/charge", PATIENCE)) == 504:
                pass
            assert status == 503
            shop.payments.answering.set()
            while await shop.status_of("/charge", PATIENCE) != 200:
                await asyncio.sleep(0.05)


async def test_under_gevent_calls_and_waiters_leave_connections_for_other_routes():
    async with flask_shop("--config=gevent.conf.py") as shop:
        charges = hang_payments_and_charge(shop, 80)
        await until_payments_holds_all_that_are_unanswered(shop, charges)
        assert await shop.status_of("/products", PATIENCE) == 200
        assert await statuses_after_recovery(shop, charges) == {200: 20, 503: 60}


async def test_threaded_workers_keep_to_one_cap():
    with redis_server() as redis:
        async with flask_shop("--config=shared.conf.py", REDIS_URL=redis.url) as shop:
            charges = []
            async with asyncio.timeout(PATIENCE):
                while shop.payments.in_flight < 14:  # more than one worker's limit
                    charges += hang_payments_and_charge(shop, 10)
                    await asyncio.sleep(0.1)
            charges += hang_payments_and_charge(shop, 40)
            await until_payments_holds_all_that_are_unanswered(shop, charges)
            assert shop.payments.peak == 14
            assert (await statuses_after_recovery(shop, charges)).keys() <= {200, 503, 504}
