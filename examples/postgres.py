"""How many queries at once should PostgreSQL get? A sweep of fixed limits, then `Auto`.

Starts a throwaway server on loopback and keeps it flooded with a query that needs the CPU. Past
about one query a core, a higher limit adds only latency; `Auto` has to find that point unaided.
Needs asyncpg, and PostgreSQL's server programs: scripts/ensure-postgres.sh installs them.
"""

import asyncio
import os
import pwd
import secrets
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import asyncpg

from aiobulkhead import Bulkhead, Fixed, Outcome

QUERY = "SELECT count(*) FROM generate_series(1, 4000) AS n WHERE md5(n::text) LIKE 'a%'"
CONNECTIONS, CALLERS = 64, 200
SWEEP = (1, 2, 4, 8, 16, 32, 64)


async def flood(pool, bulkhead, settle, seconds):
    """Print the figures of the queries that end in the `seconds` that follow `settle`."""
    samples, start = [], time.monotonic() + settle
    end = start + seconds

    async def caller():
        while True:
            # The pool has a connection for every slot, so the only queue is the bulkhead's.
            async with bulkhead as permit:
                if (began := time.monotonic()) > end:
                    permit.report(Outcome.IGNORE)
                    return
                await pool.fetchval(QUERY)
                if start < (ended := time.monotonic()) and (ended < end or not samples):
                    samples.append((bulkhead.limit, ended - began))

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    rate = len(samples) / seconds
    limit, latency = map(statistics.median_low, zip(*samples, strict=True))
    print(f"{bulkhead.name:6} {limit:6} {rate:10.0f} {latency * 1000:10.1f}", flush=True)


async def main(dsn):
    async with asyncpg.create_pool(dsn, min_size=CONNECTIONS, max_size=CONNECTIONS) as pool:
        print("policy  limit  queries/s  median ms")
        for limit in SWEEP:
            fixed = Bulkhead("Fixed", policy=Fixed(), initial_limit=limit, max_wait=None)
            await flood(pool, fixed, settle=0.5, seconds=1.5)
        auto = Bulkhead("Auto", max_limit=CONNECTIONS, max_wait=None)
        await flood(pool, auto, settle=6, seconds=6)
    print("\nAuto's last changes:")
    for change in auto.adjustments[-8:]:
        print(f"  {change.old} -> {change.new}: {change.reason}")


def find_programs():
    places = [
        os.environ.get("PATH", ""),
        *Path("/usr/lib/postgresql").glob("*/bin"),
        Path(__file__).resolve().parent.parent / ".tools/postgres/bin",
    ]
    if postgres := shutil.which("postgres", path=os.pathsep.join(map(str, places))):
        return Path(postgres).resolve().parent
    sys.exit("PostgreSQL's server programs are missing: run scripts/ensure-postgres.sh")


@contextmanager
def throwaway_postgres():
    programs, password = find_programs(), secrets.token_hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "password").write_text(password)
        process = {"cwd": home, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            process |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (home, Path(home, "password")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        setup = "-D data -U postgres -A scram-sha-256 --pwfile password --no-locale --no-sync"
        subprocess.run([programs / "initdb", *setup.split()], check=True, **process)
        listen = ["-h", "127.0.0.1", "-p", str(port)]
        settings = ["--unix_socket_directories=", "--log_min_messages=panic"]
        command = [programs / "postgres", "-D", "data", *listen, *settings]
        with subprocess.Popen(command, **process) as server:
            try:
                while subprocess.run([programs / "pg_isready", "-q", *listen]).returncode:
                    if server.poll() is not None:
                        sys.exit(f"PostgreSQL could not start on port {port}")
                    time.sleep(0.05)
                yield f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)  # its "fast shutdown"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    with throwaway_postgres() as dsn:
        asyncio.run(main(dsn))
