"""Each engine's example in docs/workers.md runs as a script, after the page's first block."""

import importlib.util
import os
import socket
import subprocess
import sys

import pytest

from tests.support.docs import code_of, sections_of
from tests.support.http_server import http_server
from tests.support.redis_server import redis_server
from tests.support.servers import ROOT, free_port

PAGE = (ROOT / "docs" / "workers.md").read_text()
EIGHT_REPLIES = str(["ok"] * 8)


def output_of(section, folder, ending="", **variables):
    with http_server(port := free_port()), redis_server() as redis:
        addresses = {
            "https://api.example.com": f"http://127.0.0.1:{port}",
            "redis://localhost:6379": redis.url,
        }
        text = PAGE.partition("\n## ")[0] + sections_of(PAGE)[section]
        (script := folder / "job.py").write_text(code_of(text, addresses) + ending)
        result = subprocess.run(
            [sys.executable, script], env=os.environ | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "cmdstat_evalsha" in redis.command("INFO", "commandstats")
    return result.stdout


@pytest.mark.parametrize(
    "section", ["A process pool", pytest.param("Dask", marks=pytest.mark.slow)]
)
def test_example_gets_every_reply(section, tmp_path):
    assert EIGHT_REPLIES in output_of(section, tmp_path)


def test_celery_task_takes_a_slot(tmp_path):
    ending = "print(summarise.apply(['a']).get(), llm.stats().admitted)"
    assert output_of("Celery", tmp_path, ending) == "ok 1\n"


@pytest.mark.skipif(
    importlib.util.find_spec("ray") is None
    or [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="needs ray, and a network with only loopback, since Ray opens sockets in native code:"
    " unshare -rn sh -c 'ip link set lo up && python -m pytest tests/heavy -k ray'",
)
def test_ray_example_gets_every_reply(tmp_path):
    # Without this file Ray asks the clouds' metadata addresses, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    # The second setting makes it use 127.0.0.1, and not look for an outward address.
    variables = {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert EIGHT_REPLIES in output_of("Ray", tmp_path, **variables)
