"""One change of a setting reaches every worker of a server, with no restart.

Each worker is a process with its own bulkheads, so an admin route would change only the one that
took the request. Instead every worker follows one file, such as a mounted ConfigMap; a key in
Redis or a feature flag would do as well. A worker that starts later reads the same file.
Needs starlette and uvicorn; everything runs on loopback.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from aiobulkhead import BulkheadGroup, Fixed
from aiobulkhead.asgi import BulkheadMiddleware

# The service.

DEFAULTS = {"enforce": True, "max_wait": 0}  # what a setting goes back to when it leaves the file
group = BulkheadGroup(initial_limit=1, policy=Fixed(), **DEFAULTS)  # tiny, so that it refuses


def apply(text):
    settings = DEFAULTS | json.loads(text)
    if unknown := settings.keys() - DEFAULTS.keys():
        raise ValueError(f"unknown settings: {sorted(unknown)}")
    BulkheadGroup(**settings)  # checks them all first, so that a bad file changes nothing
    for name, value in settings.items():
        setattr(group, name, value)


async def follow(path, seconds=0.2):
    seen = None
    while True:
        try:
            if (text := path.read_bytes()) != seen:
                apply(seen := text)
                say(f"enforce={group.enforce} max_wait={group.max_wait}")
        except (OSError, TypeError, ValueError) as error:
            say(f"keeps its settings: {error}")
        await asyncio.sleep(seconds)


def say(news):
    print(f"worker {os.getpid()} {news}\n", end="", flush=True)  # one write, so lines stay whole


@asynccontextmanager
async def lifespan(app):
    follower = asyncio.create_task(follow(Path(os.environ["BULKHEAD_SETTINGS"])))
    yield
    follower.cancel()


async def work(request):
    await asyncio.sleep(0.1)
    return PlainTextResponse("done")


app = BulkheadMiddleware(Starlette(routes=[Route("/", work)], lifespan=lifespan), group=group)

# Its operator.

WORKERS, BURST = 3, 12
CHANGES = ({"enforce": False}, {"enforce": False, "max_wait": -1}, {"max_wait": 30}, {})


def publish(path, settings):
    """A rename is atomic, so no worker reads half a file."""
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(settings))
    draft.replace(path)
    print(f"\nsettings {json.dumps(settings)}")


async def burst(url):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
        replies = await asyncio.gather(*(client.get(url) for _ in range(BURST)))
    statuses = Counter(reply.status_code for reply in replies)
    print(f"  {statuses[200]} served, {statuses[503]} refused")


def main():
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        path, url = Path(folder, "bulkhead.json"), f"http://127.0.0.1:{port.getsockname()[1]}"
        publish(path, {})
        command = [sys.executable, "-m", "uvicorn", "live_settings:app", f"--workers={WORKERS}"]
        command += [f"--fd={port.fileno()}", "--log-level=error", "--timeout-worker-healthcheck=60"]
        with subprocess.Popen(
            command,
            cwd=Path(__file__).parent,
            env={**os.environ, "BULKHEAD_SETTINGS": str(path)},
            pass_fds=[port.fileno()],
            stdout=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                for change in (None, *CHANGES):
                    if change is not None:
                        publish(path, change)
                    for _ in range(WORKERS):
                        print(" ", server.stdout.readline(), end="")
                    asyncio.run(burst(url))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
