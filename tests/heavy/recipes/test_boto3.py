from functools import partial

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from .recipe import Witness

HEADING = "boto3"
OBJECT = {"Bucket": "reports", "Key": "today.csv"}


@pytest.fixture
def witness(page, provider):
    return Witness(provider, page.storage)


async def test_operations_paginators_resources_and_uploads_take_a_slot(page, witness, provider):
    pages = page.s3.get_paginator("list_objects_v2").paginate(Bucket="reports")
    resource = page.session.resource("s3", endpoint_url=provider.url)
    await witness.assert_limited(partial(page.s3.put_object, **OBJECT))
    await witness.assert_limited(lambda: list(pages))
    await witness.assert_limited(resource.Object(*OBJECT.values()).put)
    await witness.assert_limited(partial(page.s3.upload_file, __file__, **OBJECT))
    await witness.assert_refused_when_closed(partial(page.s3.put_object, **OBJECT))


async def test_the_bulkhead_sees_every_throttled_request(page, provider):
    provider.slots_held.clear()
    with pytest.raises(ClientError, match="SlowDown"):
        page.s3.put_object(Bucket="busy", Key="today.csv")
    assert len(provider.slots_held) == 1
    assert page.storage.stats().error_rate == 0.5  # the other call is the page's own


async def test_botocores_retries_run_on_one_slot_and_count_once(page, witness, provider):
    config = Config(retries={"total_max_attempts": 2})
    retrying = page.session.client("s3", endpoint_url=provider.url, config=config)
    provider.slots_held.clear()
    with pytest.raises(ClientError, match="SlowDown"):
        retrying.put_object(Bucket="busy", Key="today.csv")
    assert provider.slots_held == [1, 1]
    assert page.storage.stats().samples == 2  # with the page's own


async def test_clients_of_other_sessions_and_earlier_ones_are_unlimited(page, witness, provider):
    session = boto3.Session()
    earlier = session.client("s3", endpoint_url=provider.url)
    session.events.register("creating-client-class.s3", page.add_limit)
    for client in (earlier, boto3.client("s3", endpoint_url=provider.url)):
        await witness.assert_bypasses(partial(client.put_object, **OBJECT))


async def test_a_body_is_read_after_its_slot_is_freed(page):
    body = page.s3.get_object(**OBJECT)["Body"]
    assert page.storage.in_flight == 0
    assert body.read() == b"<Result/>"
