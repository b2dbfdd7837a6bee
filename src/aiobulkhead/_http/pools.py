"""The connections of a transport that was given no inner transport."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

Spawn = Callable[[Coroutine[Any, Any, None]], None]

OPTIONS = ("verify", "cert", "http2", "proxy", "trust_env")

# A cancellation at the wrong moment strands a connection in httpcore's pool until the pool is
# closed, so a pool is replaced after this many. Fewer throws away more good connections.
CANCELLATIONS = 100
# A replaced pool stays open until its last response ends; past this many, none is replaced.
MOST_POOLS = 4


class Pools:
    """Each pool is a client that never sends: it is built for its choice of proxy for a URL."""

    def __init__(
        self,
        library: Any,
        limits: object,
        spawn: Spawn,
        verify: object = True,
        cert: object = None,
        http2: bool = False,
        proxy: object = None,
        trust_env: bool = True,
    ) -> None:
        tls = library.create_ssl_context(verify=verify, cert=cert, trust_env=trust_env)
        options = {"verify": tls, "http2": http2, "limits": limits}
        # Read once, as a plain client does, and not again for each new pool.
        routes = library._utils.get_environment_proxies() if trust_env and proxy is None else {}

        def build() -> Any:
            mounts = {
                pattern: url and library.AsyncHTTPTransport(proxy=url, **options)
                for pattern, url in routes.items()
            }
            return library.AsyncClient(proxy=proxy, mounts=mounts, trust_env=False, **options)

        self._build, self._spawn = build, spawn
        self._current, self._cancellations = build(), 0
        self._requests = {self._current: 0}

    def take(self, url: object) -> tuple[Any, Any]:
        """A pool, to be given back when the request has ended, and its transport for `url`."""
        transport = self._current._transport_for_url(url)
        self._requests[self._current] += 1
        return self._current, transport

    def give_back(self, pool: Any, exc: BaseException | None) -> None:
        self._requests[pool] -= 1
        if isinstance(exc, asyncio.CancelledError) and pool is self._current:
            self._cancellations += 1
            if self._cancellations >= CANCELLATIONS and len(self._requests) < MOST_POOLS:
                self._current, self._cancellations = self._build(), 0
                self._requests[self._current] = 0
        if pool is not self._current and not self._requests[pool]:
            del self._requests[pool]
            self._spawn(pool.aclose())

    async def aclose(self) -> None:
        for pool in list(self._requests):
            # A transport may serve one client after another, and `aclose` would work only once.
            await pool.__aexit__()
