"""What worker processes run. It is apart from the tests so that a spawned worker starts quickly."""

import http.client
import os
import time

from aiobulkhead import Bulkhead, BulkheadFull, Quota

INHERITED = Bulkhead("inherited", quotas=[Quota(1000, per=1)])


def ask(port, prompt=None):
    """One call to the provider in quota_fleet.py."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", f"/?process={os.getpid()}&tokens=1")
        return connection.getresponse().status
    finally:
        connection.close()


def is_admitted(bulkhead):
    try:
        with bulkhead:
            return True
    except BulkheadFull:
        return False


def is_the_inherited_one(bulkhead):
    return bulkhead is INHERITED


@INHERITED
def in_flight():
    return INHERITED.in_flight


def hold(seconds):
    """When the call began and ended."""
    began = time.monotonic()
    time.sleep(seconds)
    return began, time.monotonic()
