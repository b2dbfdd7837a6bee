"""A host's name and the settings that its bulkhead starts with."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .._group import BulkheadGroup

INITIAL_LIMIT = 100  # the size of a plain client's pool, so a healthy workload is no worse off

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class _Unset(float):
    """A `max_wait` that `Bulkhead` accepts, and that can be told from one the user chose."""

    def __repr__(self) -> str:
        return "<the request's own timeout>"

    def __reduce__(self) -> str:
        return "AS_THE_REQUEST_SAYS"  # by name, since it is told apart with `is`


AS_THE_REQUEST_SAYS = _Unset(0)


@lru_cache(maxsize=256)
def host_key(scheme: str, host: str, port: int | None) -> str:
    host = f"[{host.lower()}]" if ":" in host else host.lower()
    return host if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{host}:{port}"


def host_defaults(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The two settings in which a host differs from a bare `Bulkhead`, unless already chosen."""
    defaults: dict[str, Any] = {}
    if "max_wait" not in chosen:
        defaults["max_wait"] = AS_THE_REQUEST_SAYS
    lowest, highest = chosen.get("min_limit", 1), chosen.get("max_limit", INITIAL_LIMIT)
    # Bounds of the wrong type are left for `Bulkhead` to refuse by name.
    if chosen.get("initial_limit") is None and type(lowest) is type(highest) is int:
        defaults["initial_limit"] = max(lowest, min(highest, INITIAL_LIMIT))
    return defaults


class HostGroup(BulkheadGroup):
    """A host that the user sets up ahead of its first request gets a host's defaults too."""

    def __init__(self, **options: Any) -> None:
        defaults: dict[str, Any] = {"max_wait": AS_THE_REQUEST_SAYS}
        super().__init__(**defaults | options)

    def _member_defaults(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return host_defaults(chosen)
