"""The HTTP server behind the demo, the soak, the crawl and the transport's benchmark.

`python -m tests.support.http_server PORT [HOSTS]` listens on that many loopback addresses, until
its standard input ends.
"""

import asyncio
import ipaddress
import resource
import sys
from contextlib import AbstractContextManager
from subprocess import Popen

from aiohttp import web

from .servers import serving

WORKERS = 10  # that /work shares


def address(host: int) -> str:
    return str(ipaddress.IPv4Address("127.0.0.1") + host)


def http_server(port: int, hosts: int = 1) -> AbstractContextManager[Popen[bytes]]:
    return serving([sys.executable, "-m", "tests.support.http_server", port, hosts], port)


class Handler:
    def __init__(self) -> None:
        self._workers = asyncio.Semaphore(WORKERS)
        self._work_seconds = 0.0

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        seconds = float(request.query.get("seconds", 0))
        match request.path:
            case "/set-work":
                self._work_seconds = seconds
            case "/work":
                async with self._workers:
                    await asyncio.sleep(self._work_seconds)
            case "/busy":
                return web.Response(status=429, headers={"retry-after-ms": "20"})
            case "/reset":
                request.transport.abort()
            case "/trickle" | "/cut":
                return await self._trickle(request, seconds)
            case _:
                await asyncio.sleep(seconds)
        return web.Response(text="ok")

    async def _trickle(self, request: web.BaseRequest, seconds: float) -> web.StreamResponse:
        response = web.StreamResponse()
        try:
            await response.prepare(request)
            for _ in range(5):
                await response.write(b"x" * 100)
                await asyncio.sleep(seconds / 5)
        except ConnectionError:  # the client has left
            return response
        if request.path == "/cut" and request.transport:
            request.transport.abort()
        return response


async def main(port: int, hosts: int = 1) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, hosts + 4096), most))
    server, loop = web.Server(Handler()), asyncio.get_running_loop()
    # 127.0.0.1 comes last, because that is where `serving` waits.
    for host in reversed(range(hosts)):
        await loop.create_server(server, address(host), port, backlog=1024)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
