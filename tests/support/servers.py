"""Run a real server in its own process on loopback, for the length of a `with` block."""

import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
STARTUP_SECONDS = 60


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: Sequence[object], port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` in the project's root, wait until it listens on `port`, and kill it after."""
    # The pipe lets a server notice that this process has died without killing it.
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stdin=subprocess.PIPE) as process:
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while not _listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not start listening on port {port}")
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
