"""The transports against a server in its own process: a wide crawl."""

import asyncio
import gc
import resource

import pytest

from aiobulkhead import Bulkhead
from tests.support.http_helpers import Library, until
from tests.support.http_server import address, http_server
from tests.support.servers import free_port

HOSTS = 1500


@pytest.fixture(scope="module")
def port():
    with http_server(port := free_port(), HOSTS):
        yield port


@pytest.fixture
def few_descriptors(port):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["httpx", "httpx2"])
async def test_crawl_of_1500_hosts_fits_1024_descriptors_and_forgets_hosts(
    library, port, few_descriptors
):
    client, group = Library(library).client(timeout=None, policy=None, max_size=200)
    async with client:
        urls = (f"http://{address(host)}:{port}/?seconds=0.05" for host in range(HOSTS))
        responses = await asyncio.gather(*map(client.get, urls))
        assert [response.text for response in responses] == ["ok"] * HOSTS
        await until(lambda: len(group) <= 200)
    gc.collect()
    alive = [each for each in gc.get_objects() if type(each) is Bulkhead]
    assert sum(each.name.endswith(f":{port}") for each in alive) <= 200
