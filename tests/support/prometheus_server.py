"""A real Prometheus on loopback, for the length of a `with` block."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from .servers import ROOT, free_port, serving

Query = Callable[[str], list[tuple[dict[str, str], float]]]


@contextmanager
def prometheus_server(directory: Path, target_port: int) -> Iterator[Query]:
    """Scrapes the port five times a second. A query gives the labels and value of each series."""
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/prometheus/bin")])
    if (program := shutil.which("prometheus", path=path)) is None:
        raise RuntimeError("Prometheus is not installed: run scripts/ensure-prometheus.sh")
    job = {"job_name": "shop", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config, port = directory / "prometheus.yml", free_port()
    config.write_text(json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}))
    command = [program, f"--config.file={config}", f"--storage.tsdb.path={directory / 'data'}"]
    command += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    with serving(command, port), httpx.Client(verify=False, timeout=60) as client:

        def query(text: str) -> list[tuple[dict[str, str], float]]:
            reply = client.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": text})
            if reply.status_code == 503:  # still starting
                return []
            assert reply.status_code == 200, (text, reply.text)
            return [
                (row["metric"], float(row["value"][1])) for row in reply.json()["data"]["result"]
            ]

        yield query
