"""Keeps every heavy test, and each Python process that it starts, off the network.

This runs before any test module is imported, since some packages go online at import.
"""

import os
import runpy
import tempfile
from pathlib import Path

import pytest

GUARD = Path(__file__).with_name("loopback_only")

# What the packages would fetch or report by default.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file that it finds
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}

_log = tempfile.NamedTemporaryFile("r", prefix="loopback-only-")  # noqa: SIM115
os.environ.update(OFFLINE, LOOPBACK_ONLY_LOG=_log.name)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(GUARD), os.getenv("PYTHONPATH")]))
runpy.run_path(str(GUARD / "sitecustomize.py"))


@pytest.fixture(autouse=True)
def refused_connections():
    """The guard's log. A test fails if it leaves a line there unread."""
    yield _log
    assert _log.read() == "", "something tried to reach a host other than loopback"
