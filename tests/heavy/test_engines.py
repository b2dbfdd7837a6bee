import pytest

from tests.support.engines import check_quota_is_used_through_a_kill
from tests.support.redis_server import redis_server


@pytest.mark.parametrize("engine", [pytest.param("dask", marks=pytest.mark.slow), "celery"])
async def test_workers_use_one_quota_through_a_kill_and_return_their_shares(engine):
    with redis_server() as server:
        await check_quota_is_used_through_a_kill(engine, server)
