import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest
from sqlalchemy import column, select, table, text

from aiobulkhead import BulkheadFull
from examples.postgres import throwaway_postgres
from tests.support.http_helpers import until

from .recipe import run_recipe

ORDERS, PRODUCTS = text("SELECT * FROM orders"), text("SELECT * FROM products")
TABLES = """
    CREATE TABLE IF NOT EXISTS products AS SELECT 7 AS id, 'tea' AS name;
    CREATE TABLE IF NOT EXISTS orders AS SELECT 1 AS id;
"""


@pytest.fixture(scope="module")
def dsn():
    with throwaway_postgres() as dsn:
        yield dsn


@pytest.fixture
async def admin(dsn):
    connection = await asyncpg.connect(dsn)
    await connection.execute(TABLES)
    yield connection
    await connection.close()


@pytest.fixture
async def page(dsn, admin):
    page = await run_recipe("SQLAlchemy", {"//localhost/shop": dsn.partition(":")[2]})
    page.database.max_wait = None  # a busy machine can take a second to open connections
    yield page
    await page.engine.dispose()


@asynccontextmanager
async def stuck_on_orders(page, admin, queries):
    """Locks the table and starts that many queries on it, which end after the block."""
    async with asyncio.TaskGroup() as tasks, admin.transaction():
        await admin.execute("LOCK TABLE orders")
        for _ in range(queries):
            tasks.create_task(page.execute(ORDERS))
        await until(lambda: page.database.in_flight + page.database.waiting == queries)
        yield


async def test_the_rows_can_be_read_after_the_slot_is_freed(page):
    result = await page.execute(PRODUCTS)
    assert (page.database.stats().admitted, page.database.in_flight) == (2, 0)
    assert result.all() == [(7, "tea")]


async def test_a_closed_bulkhead_stops_execute_and_not_the_engine(page):
    page.database.max_wait = 0
    page.database.pin(0)
    with pytest.raises(BulkheadFull):
        await page.execute(PRODUCTS)
    async with page.engine.connect() as connection:
        assert await connection.scalar(PRODUCTS) == 7


async def test_every_slot_gets_a_connection_and_no_waiter_does(page, admin):
    slots = page.database.max_limit
    page.database.pin(slots)
    async with stuck_on_orders(page, admin, slots + 5):
        await until(lambda: page.engine.pool.checkedout() == slots)
        assert page.database.waiting == 5


async def test_a_statement_is_one_kind_whatever_its_values(page, admin):
    orders = table("orders", column("id"))
    async with asyncio.TaskGroup() as tasks, admin.transaction():
        await admin.execute("LOCK TABLE orders")
        for ids in ([1], [2, 3]):
            tasks.create_task(page.execute(select(orders).where(orders.c.id.in_(ids))))
        await until(lambda: page.database.in_flight == 2)
        assert list(dict(page.database.stats().kinds).values()) == [2]


async def test_a_free_slot_goes_past_the_queries_that_wait_for_a_locked_table(page, admin):
    page.database.pin(2)
    async with stuck_on_orders(page, admin, 6):
        products = asyncio.create_task(page.execute(PRODUCTS))
        await until(lambda: page.database.waiting == 5)
        page.database.pin(3)
        assert (await asyncio.wait_for(products, 5)).all() == [(7, "tea")]
