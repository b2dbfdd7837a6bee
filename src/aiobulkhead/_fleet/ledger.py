"""The record in Redis of who holds what: its keys, and the script that keeps it."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote

from redis.exceptions import NoScriptError

SCRIPT = b"".join(
    files(__package__).joinpath(f"{part}.lua").read_bytes()
    for part in ("ledger", "slots", "quota", "renew")
)
SCRIPT_SHA = hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest()

# What a holder says of one lease, and what it is told. The script names the fields.
Ask = dict[str, Any]
Grant = dict[str, Any]


class Terms(NamedTuple):
    """The settings of one `SharedLimit`. Times are in seconds."""

    lease: float
    strict: bool  # a share is given up when its lease ends

    @property
    def renew_interval(self) -> float:
        """Between routine renewals. Longer is less traffic, and slower to follow demand."""
        return min(0.5, self.lease / 10)

    @property
    def fast_interval(self) -> float:
        """Between renewals while a share changes hands. Longer leaves it idle for longer."""
        return self.renew_interval / 10

    @property
    def timeout(self) -> float:
        """For one renewal. SILENCE in renew.lua assumes a new attempt within this time."""
        return 2 * self.renew_interval

    @property
    def time_to_settle(self) -> float:
        """The longest that entering waits: for the fleet to recover, and then for a hand-over."""
        return self.lease + 2 * self.timeout

    @property
    def quota_lease(self) -> float:
        """Shorter than for slots: a dead process wastes its part, and no call must end first."""
        return self.lease if self.strict else self.lease / 2


class RedisLedger:
    """The keys of one name. A renewal takes pairs of a key from `key()` and an ask."""

    def __init__(self, redis: Any, name: str, terms: Terms, password: str | None = None) -> None:
        self.redis, self.name, self.terms, self._password = redis, name, terms, password
        self.blocking = not inspect.iscoroutinefunction(redis.execute_command)
        # The braces keep all the keys of a script on one Cluster node, and must never be empty.
        self._prefix = f"aiobulkhead:v1:{{limit:{_escape(name)}}}"
        times = {
            "lease": terms.lease,
            "quota_lease": terms.quota_lease,
            "renew_interval": terms.renew_interval,
        }
        milliseconds = {field: round(seconds * 1000) for field, seconds in times.items()}
        self._encoded_terms = json.dumps({"strict": terms.strict, **milliseconds})

    def key(self, *parts: str | None) -> str:
        return ":".join([self._prefix, *(_escape(part) for part in parts if part is not None)])

    async def renew(self, asks: Sequence[tuple[str, Ask]]) -> list[Grant]:
        arguments = self._arguments(asks)
        try:
            return list(json.loads(await self.redis.evalsha(SCRIPT_SHA, *arguments)))
        except NoScriptError:
            # Not SCRIPT LOAD, which on a Cluster fails while any other node is down.
            return list(json.loads(await self.redis.eval(SCRIPT, *arguments)))

    def renew_blocking(self, asks: Sequence[tuple[str, Ask]]) -> list[Grant]:
        arguments = self._arguments(asks)
        try:
            return list(json.loads(self.redis.evalsha(SCRIPT_SHA, *arguments)))
        except NoScriptError:
            return list(json.loads(self.redis.eval(SCRIPT, *arguments)))

    def describe(self, error: BaseException) -> str:
        """For the log. A server that does not know a command quotes it, password and all."""
        # Not the error's repr, from which redis-py 8 leaves the message out.
        message = str(error).replace(self._password, "***") if self._password else str(error)
        return f"{type(error).__name__}: {message!r}"

    def _arguments(self, asks: Sequence[tuple[str, Ask]]) -> tuple[object, ...]:
        keys = [f"{self._prefix}:alive", *(key for key, _ in asks)]
        return len(keys), *keys, self._encoded_terms, json.dumps([ask for _, ask in asks])


def _escape(text: str) -> str:
    return quote(text, safe="", errors="surrogatepass")
