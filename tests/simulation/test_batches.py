import pytest

from tests.support import batches
from tests.support.virtual_time import on_virtual_time


@pytest.mark.slow
@pytest.mark.parametrize("name", batches.DEPENDENCIES)
@on_virtual_time
async def test_fifty_thousand_slow_calls_lose_none_and_keep_the_dependency_busy(name):
    result = await batches.run_batch(batches.DEPENDENCIES[name]())
    assert result.lost == 0
    assert result.slowdown < 1.2
