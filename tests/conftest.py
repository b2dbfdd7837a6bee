import fcntl
import gc
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A job in the background ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # Slow tests start first, so that no worker is left with one while the others have finished.
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in ("alone", "slow")])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Keep every other test of this checkout waiting while one that is marked `alone` runs."""
    # A readers-writer lock on two files that are always there. The turnstile keeps a stream of
    # readers from starving the writer.
    here = Path(__file__)
    with here.with_name("__init__.py").open() as turnstile, here.open() as room:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(room, fcntl.LOCK_UN)  # closing would not, if the test has forked


def pytest_collection_finish():
    # Many tests call gc.collect(), which would go over every imported module each time.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.delenv("AIOBULKHEAD_ENFORCE", raising=False)
