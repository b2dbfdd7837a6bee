import functools
import inspect

import pytest
from hypothesis import settings

from benchmarks import virtual_time

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def on_virtual_time(test):
    """Run an async test on a clock that skips every wait."""
    assert inspect.iscoroutinefunction(test)

    @functools.wraps(test)
    def run(*args, **kwargs):
        virtual_time.run(test(*args, **kwargs))

    return run


@pytest.fixture(autouse=True)
def _no_proxy_from_the_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
