"""The record in Redis of who holds what. The rules are in renew.lua."""

import hashlib
import json
import secrets
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote

from redis.exceptions import NoScriptError

SCRIPT = files(__package__).joinpath("renew.lua").read_bytes()
SCRIPT_SHA = hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest()


class Terms(NamedTuple):
    """The settings of one `SharedLimit`. Times are in seconds."""

    total: int
    lease: float
    strict: bool  # a share is given up when its lease ends

    @property
    def beat(self) -> float:
        """Between renewals. Longer is less traffic, and slower to follow demand."""
        return min(0.5, self.lease / 10)

    @property
    def timeout(self) -> float:
        """For one renewal. The script's SILENCE counts on a new attempt within this time."""
        return 2 * self.beat


class Report(NamedTuple):
    """What a holder says of itself."""

    share: int
    in_flight: int
    want: int
    leaving: bool


class Grant(NamedTuple):
    share: int
    cap: int  # the lowest `total` in the fleet
    moving: bool  # slots are on their way to or from this holder
    recovering: bool  # shares stand still until every holder has had time to report


class Account:
    """One holder's entry under one cap. Open it after any fork: no two may have the same id."""

    def __init__(self, redis: Any, name: str, terms: Terms, key: str | None) -> None:
        self._redis, self._id, self._serial = redis, secrets.token_hex(8), 0
        # The braces keep a script's two keys on one Cluster node, and must never be empty.
        prefix = f"aiobulkhead:v1:{{limit:{_escape(name)}}}"
        suffix = "" if key is None else f":{_escape(key)}"
        self._keys = f"{prefix}:alive", f"{prefix}:shares{suffix}"
        milliseconds = {"lease": round(terms.lease * 1000), "beat": round(terms.beat * 1000)}
        self._terms = terms._asdict() | milliseconds

    async def renew(self, report: Report) -> Grant:
        self._serial += 1
        ask = {"serial": self._serial, **self._terms, **report._asdict()}
        arguments = len(self._keys), *self._keys, self._id, json.dumps(ask)
        try:
            reply = await self._redis.evalsha(SCRIPT_SHA, *arguments)
        except NoScriptError:
            # Not SCRIPT LOAD, which on a Cluster fails while any other node is down.
            reply = await self._redis.eval(SCRIPT, *arguments)
        share, cap, moving, recovering = reply
        return Grant(share, cap, bool(moving), bool(recovering))


def _escape(text: str) -> str:
    return quote(text, safe="", errors="surrogatepass")
