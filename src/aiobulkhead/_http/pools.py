"""The connections of a transport that was given no inner transport."""

import ssl
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from .._runtime.fork import after_fork
from .._runtime.loops import EventLoop

# A cancellation at the wrong moment strands a connection in httpcore's pool until the pool is
# closed, so a pool is replaced after this many. Fewer throws away more good connections.
CANCELLATIONS = 100
# A replaced pool stays open until its last response ends; past this many, none is replaced.
MOST_POOLS = 4


class ConnectionOptions(TypedDict, total=False):
    verify: ssl.SSLContext | str | bool
    cert: str | tuple[str, str] | tuple[str, str, str] | None
    trust_env: bool
    proxy: Any
    http1: bool
    http2: bool
    uds: str | None
    local_address: str | None
    retries: int
    socket_options: Iterable[tuple[Any, ...]] | None


class Blueprint:
    """What all of a transport's pools are built from. TLS and the environment are read once."""

    def __init__(self, library: Any, proxies: Any, limits: object, options: Mapping[str, Any]):
        """`proxies` is the library's module that reads and matches the proxy variables."""
        options = dict(options)
        trust_env = options.pop("trust_env", True)
        verify, cert = options.pop("verify", True), options.pop("cert", None)
        options["verify"] = library.create_ssl_context(
            verify=verify, cert=cert, trust_env=trust_env
        )
        if options.get("socket_options") is not None:
            options["socket_options"] = list(options["socket_options"])
        self._options = options | {"limits": limits}
        routes = {}
        if trust_env and options.get("proxy") is None and options.get("uds") is None:
            routes = proxies.get_environment_proxies()
        patterns = ((proxies.URLPattern(pattern), url) for pattern, url in routes.items())
        self._routes = sorted(patterns, key=lambda route: route[0])  # the most specific first

    def build(self, transport_class: Any) -> "Pool":
        direct = transport_class(**self._options)
        routes = [
            (pattern, transport_class(**self._options | {"proxy": url}) if url else direct)
            for pattern, url in self._routes
        ]
        return Pool(direct, routes)


class Pool:
    """The library's own transports: one for each proxy, and one for the other requests."""

    def __init__(self, direct: Any, routes: list[tuple[Any, Any]]) -> None:
        self._direct, self._routes = direct, routes
        self._transports = [direct, *(each for _, each in routes if each is not direct)]
        self.open_requests = 0  # counted only on an event loop

    def transport_for(self, url: object) -> Any:
        for pattern, transport in self._routes:
            if pattern.matches(url):
                return transport
        return self._direct

    def close(self) -> None:
        for transport in self._transports:
            transport.close()

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.aclose()


class ThreadPools:
    """The pool that all threads share. A child process must not speak on its parent's."""

    def __init__(self, blueprint: Blueprint, transport_class: Any) -> None:
        self._blueprint, self._transport_class = blueprint, transport_class
        self.forked()
        after_fork(self)

    def forked(self) -> None:
        self.current = self._blueprint.build(self._transport_class)


class LoopPools:
    """One event loop's pool, and those that it has replaced. Used only on that loop."""

    def __init__(self, first: Pool, build: Callable[[], Pool] | None) -> None:
        """`build` is None for the user's own transport, which is never replaced."""
        self.current, self._build, self._cancellations = first, build, 0
        self._replaced: set[Pool] = set()

    def take(self) -> Pool:
        self.current.open_requests += 1
        return self.current

    def give_back(self, pool: Pool, loop: EventLoop, exc: BaseException | None) -> None:
        """Once for each `take`, with whatever ended the request."""
        pool.open_requests -= 1
        cancelled = not (exc is None or isinstance(exc, Exception | GeneratorExit))
        if cancelled and pool is self.current and self._build is not None:
            self._cancellations += 1
            if self._cancellations >= CANCELLATIONS and len(self._replaced) < MOST_POOLS - 1:
                self._replaced.add(pool)
                self.current, self._cancellations = self._build(), 0
        if pool in self._replaced and not pool.open_requests:

            async def close() -> None:
                await pool.aclose()
                self._replaced.discard(pool)

            loop.clean_up_soon(close)

    async def aclose(self) -> None:
        for pool in (self.current, *self._replaced):
            await pool.aclose()
