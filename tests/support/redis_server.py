"""Real Redis or Valkey servers on loopback, for the length of a `with` block."""

import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import redis

from .servers import ROOT, STARTUP_SECONDS, free_port, serving

CLUSTER_SLOTS = 16384


class RedisServer:
    """Saves nothing unless told to, so `stop()` and then `start()` is an empty restart."""

    def __init__(self, directory: str, options: tuple[object, ...]) -> None:
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._running = ExitStack()
        self._command = [
            *(_find_program(), "--bind", "127.0.0.1", "--port", self.port, "--save", ""),
            *("--dir", directory, "--logfile", "log", *options),
        ]

    def start(self) -> None:
        self._process = self._running.enter_context(serving(self._command, self.port))

    def stop(self) -> None:
        self._running.close()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Connections stay open, and nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def skip_cold_start(self) -> None:
        """Spare the first process of the fleet "x" its wait for holders that may be out there."""
        self.command("SET", "aiobulkhead:v1:{limit:x}:alive", '{"since":0,"wait":0}')

    def denials(self) -> list[dict]:
        with redis.Redis("127.0.0.1", self.port, decode_responses=True) as client:
            return client.acl_log()

    def command(self, *words: object):
        with redis.Redis("127.0.0.1", self.port, decode_responses=True) as client:
            return client.execute_command(*words)


@contextmanager
def redis_server(*options: object) -> Iterator[RedisServer]:
    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(directory, options)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@contextmanager
def redis_cluster(size: int = 3) -> Iterator[list[RedisServer]]:
    with ExitStack() as stack:
        nodes = []
        for index in range(size):
            bus = free_port()
            options = "--cluster-enabled", "yes", "--cluster-port", bus
            node = stack.enter_context(redis_server(*options))
            first, end = (CLUSTER_SLOTS * i // size for i in (index, index + 1))
            node.command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            node.command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for other in nodes:
                other.command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
            nodes.append(node)
        _wait(lambda: all("cluster_state:ok" in node.command("CLUSTER", "INFO") for node in nodes))
        yield nodes


def _wait(ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + STARTUP_SECONDS
    while not ready():
        if time.monotonic() > deadline:
            raise RuntimeError("the Redis Cluster did not form")
        time.sleep(0.05)


def _find_program() -> str:
    path = os.pathsep.join([*os.get_exec_path(), str(ROOT / ".tools/redis/bin")])
    program = shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)
    if program is None:
        raise RuntimeError("found no redis-server or valkey-server; run scripts/ensure-redis.sh")
    return program
