import pytest

from tests.support.http_helpers import Library, serve


@pytest.fixture(params=["httpx", "httpx2"])
def lib(request):
    return Library(request.param)


@pytest.fixture
async def server():
    async with serve() as server:
        yield server
