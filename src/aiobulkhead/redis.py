"""One hard cap on concurrent calls across a fleet of processes, kept in Redis or Valkey."""

import inspect
import weakref
from typing import Literal, Self

import anyio

try:
    from redis.asyncio import Redis, RedisCluster
except ImportError as error:
    raise ImportError("aiobulkhead.redis needs: pip install 'aiobulkhead[redis]'") from error

from . import _checks
from ._bulkhead import Bulkhead
from ._fleet.keeper import Keeper
from ._fleet.lease import Lease
from ._fleet.ledger import Terms
from ._journal import logger

__all__ = ["SharedLimit"]

# Seconds. A shorter lease is lost to any hiccup; a longer one would outlive its key in Redis.
SHORTEST_LEASE, LONGEST_LEASE = 0.5, 60
MOST_SLOTS = 10**12  # the script's JSON keeps 14 digits


class SharedLimit:
    """Keeps the calls of all bulkheads that share `name`, in any process, within `total`.

    Pass it as `shared=` to a bulkhead, or to a group or transport for a cap on each member.
    Shares are leased in the background while `async with` lasts; outside it there are none.
    """

    def __init__(
        self,
        redis: Redis | RedisCluster,
        name: str,
        *,
        total: int,
        on_outage: Literal["keep", "refuse"] = "keep",
        lease: float = 5.0,
    ) -> None:
        if not inspect.iscoroutinefunction(getattr(redis, "execute_command", None)):
            # Only the type: a URL or a client's repr may hold a password.
            kind = f"{type(redis).__module__}.{type(redis).__name__}"
            raise TypeError(f"redis must be a client from redis.asyncio, not a {kind}")
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if _checks.whole("total", total) > MOST_SLOTS:
            raise ValueError(f"total must be at most {MOST_SLOTS}, not {total!r}")
        if on_outage not in ("keep", "refuse"):
            raise ValueError(f"on_outage must be 'keep' or 'refuse', not {on_outage!r}")
        if _checks.number("lease", lease, most=LONGEST_LEASE) < SHORTEST_LEASE:
            raise ValueError(f"lease must be at least {SHORTEST_LEASE} seconds, not {lease!r}")
        self._redis, self._name = redis, name
        self._terms = Terms(total, lease, strict=on_outage == "refuse")
        self._keeper: Keeper | None = None
        self._warned = False
        # Leased on entry, so that a bulkhead made inside the block has a share from its first call.
        self._first = Lease(None, self._terms.beat, self._on_call)
        self._leases = weakref.WeakSet([self._first])

    def __repr__(self) -> str:
        return f"<SharedLimit {self._name!r}: total {self._terms.total}>"

    async def __aenter__(self) -> Self:
        if self._keeper is not None:
            raise RuntimeError(f"shared limit {self._name!r} has already been entered")
        self._keeper = keeper = Keeper(self._redis, self._name, self._terms, self._first)
        try:
            for lease in list(self._leases):
                keeper.keep(lease)
            await keeper.settle()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._keeper is not None:
            try:
                with anyio.CancelScope(shield=True):
                    await self._keeper.stop()
            finally:
                self._keeper = None

    def _attach(self, bulkhead: Bulkhead, key: str | None) -> None:
        if key is None and not self._first.attached:
            lease = self._first
        else:
            lease = Lease(key, self._terms.beat, self._on_call)
            self._leases.add(lease)
        lease.attach(bulkhead)
        if self._keeper is not None:
            self._keeper.keep(lease)

    def _on_call(self, lease: Lease) -> None:
        if self._keeper is not None:
            self._keeper.keep(lease)
        elif not self._warned:
            self._warned = True
            logger.warning(
                "shared limit %r grants no share outside `async with SharedLimit(...)`", self._name
            )
