from contextlib import AsyncExitStack

import pytest

from tests.support.fleet import Fleet
from tests.support.redis_server import redis_server


@pytest.fixture
def server():
    with redis_server() as server:
        yield server


@pytest.fixture
async def fleet(server):
    async with AsyncExitStack() as stack:
        server.skip_cold_start()
        yield Fleet(server, stack)
