"""One cap on concurrent calls, and quotas, across a fleet of processes, kept in Redis or Valkey."""

import asyncio
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, Self

import anyio.to_thread

try:
    import redis as redis_py
    import redis.asyncio
    from redis.commands.core import ScriptCommands
except ImportError as error:
    raise ImportError("aiobulkhead.redis needs: pip install 'aiobulkhead[redis]'") from error

from . import _checks, _copies
from ._engine.quota import Quota, checked_quotas
from ._fleet import urls
from ._fleet.automatic import AutomaticMembership
from ._fleet.drivers import TaskDriver, ThreadDriver
from ._fleet.ledger import RedisLedger, Terms
from ._fleet.membership import Membership
from ._runtime.runtime import Runtime
from ._shared import Shared

__all__ = ["SharedLimit"]

# Seconds. A shorter lease is lost to any hiccup; a longer one would outlive its key in Redis.
SHORTEST_LEASE, LONGEST_LEASE = 0.5, 60
MOST_SLOTS = 10**12  # the script's JSON keeps 14 digits

Client = redis_py.Redis | redis_py.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster


class SharedLimit(Shared, _copies.OnePerProcess):
    """Keeps the calls of all bulkheads that share `name`, in any process, within a cap and quotas.

    Pass it as `shared=` to a bulkhead, or to a group or transport for limits on each member. Shares
    are leased in the background, so no call waits on Redis. They last while the block does:
    `async with` for a client from `redis.asyncio`, and plain `with` for a blocking one.
    `SharedLimit.from_url` makes one that needs no block, and can be sent to other processes.

    Args:
        redis: A `Redis` or `RedisCluster` client of redis-py, async or blocking. For Sentinel,
            `sentinel.master_for(...)`. You close it, after the block.
        name: Any string. Processes that give the same one share the limits.
        total: The most calls at once. Where processes disagree, the lowest applies.
        quotas: Rates for the whole fleet, which calls pay with `cost=` and `permit.charge`. At
            least one of `total` and `quotas` is needed.
        on_outage: While Redis cannot be reached, "keep" the shares, or "refuse" calls once the
            lease ends.
        lease: Seconds for which a silent process keeps its share, from 0.5 to 60. Below the
            default, renewals come more often in proportion.
    """

    def __init__(
        self,
        redis: Client,
        name: str,
        total: int | None = None,
        quotas: Collection[Quota] = (),
        *,
        on_outage: Literal["keep", "refuse"] = "keep",
        lease: float = 5.0,
    ) -> None:
        _check_client(redis)
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        quotas = checked_quotas(quotas)
        if total is None and not quotas:
            raise TypeError("total must be given, or quotas, or both")
        if total is not None and _checks.whole("total", total) > MOST_SLOTS:
            raise ValueError(f"total must be at most {MOST_SLOTS}, not {total!r}")
        if on_outage not in ("keep", "refuse"):
            raise ValueError(f"on_outage must be 'keep' or 'refuse', not {on_outage!r}")
        if _checks.number("lease", lease, most=LONGEST_LEASE) < SHORTEST_LEASE:
            raise ValueError(f"lease must be at least {SHORTEST_LEASE} seconds, not {lease!r}")
        terms = Terms(lease, strict=on_outage == "refuse")
        self._ledger = RedisLedger(redis, name, terms, urls.password_of(redis))
        self._limits = ([] if total is None else [f"total {total}"]) + [str(q) for q in quotas]
        self._membership = Membership(self._ledger, total, quotas)
        self._from_url: Callable[[], Self] | None = None  # makes another like it, if from_url did

    @classmethod
    def from_url(
        cls,
        url: str,
        name: str,
        total: int | None = None,
        quotas: Collection[Quota] = (),
        *,
        on_outage: Literal["keep", "refuse"] = "keep",
        lease: float = 5.0,
    ) -> Self:
        """One that has its own client, needs no `with`, and can be pickled for worker processes.

        In each process it connects at the first call, which waits for a share whatever its
        `max_wait`. It serves threads, asyncio and trio, and returns its share at exit.

        Args:
            url: As for redis-py's `Redis.from_url`, such as "redis://:password@host:6379/0".
                The other arguments are the constructor's.
        """
        shared = cls(urls.client_for(url), name, total, quotas, on_outage=on_outage, lease=lease)
        quotas = checked_quotas(quotas)
        shared._from_url = partial(
            cls.from_url, url, name, total, quotas, on_outage=on_outage, lease=lease
        )
        shared._membership = membership = AutomaticMembership(shared._ledger, total, quotas)
        weakref.finalize(shared, membership.close).atexit = False
        return shared

    def __reduce__(self) -> tuple[Any, ...]:
        if self._from_url is None:
            raise TypeError(
                f"cannot pickle {self!r}, since it uses a client and a `with` block of this"
                " process; make it with SharedLimit.from_url(url, name, ...)"
            )
        return _copies.receive, (_copies.Recipe(self._identity, self._from_url, (), {}),)

    def __repr__(self) -> str:
        return f"<SharedLimit {self._ledger.name!r}: {', '.join(self._limits)}>"

    async def __aenter__(self) -> Self:
        if self._from_url is not None:
            return await anyio.to_thread.run_sync(self.__enter__)
        if self._ledger.blocking:
            raise TypeError(
                "redis must be a client from redis.asyncio for `async with`;"
                " with a blocking client, use plain `with SharedLimit(...)`"
            )
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "redis.asyncio needs asyncio; under trio, pass a blocking redis.Redis"
                " and use plain `with SharedLimit(...)`"
            ) from None
        driver = self._membership.enter()
        assert isinstance(driver, TaskDriver)
        try:
            await driver.settle()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._from_url is not None:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self.__exit__)
        elif isinstance(driver := self._membership.leave(), TaskDriver):
            await driver.stop()

    def __enter__(self) -> Self:
        if not self._ledger.blocking:
            raise TypeError(
                "redis must be a blocking client, such as redis.Redis, for plain `with`;"
                " with a client from redis.asyncio, use `async with SharedLimit(...)`"
            )
        driver = self._membership.enter()
        try:
            if isinstance(driver, ThreadDriver):
                driver.settle()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        if isinstance(driver := self._membership.leave(), ThreadDriver):
            driver.stop()

    def _attach(self, runtime: Runtime, key: str | None) -> None:
        self._membership.attach(runtime, key)


def _check_client(client: object) -> None:
    """Anything else would be taken for a Redis that never answers."""
    runs_scripts = getattr(getattr(client, "eval", None), "__self__", client)  # sees past a proxy
    if hasattr(client, "master_for"):
        advice = "pass sentinel.master_for(service_name), from redis-py"
    elif not isinstance(runs_scripts, ScriptCommands):
        advice = "pass redis.asyncio.Redis(...) or redis.Redis(...), which also work with Valkey"
        if isinstance(client, str):
            advice += ", or call SharedLimit.from_url(...)"
    elif hasattr(client, "execute"):
        advice = "pass the client that made this pipeline"
    else:
        return
    # Only the type: a URL or a client's repr may hold a password.
    kind = f"{type(client).__module__}.{type(client).__name__}"
    raise TypeError(f"redis must be a client of redis-py, not a {kind}; {advice}")
