"""Options that the ASGI middleware and the gRPC interceptors have in common."""

from collections.abc import Iterable

from .._bulkhead import BulkheadOptions
from .._group import BulkheadGroup


class GroupOptions(BulkheadOptions, total=False):
    max_size: int


def group_for(group: BulkheadGroup | None, options: GroupOptions) -> BulkheadGroup:
    if group is None:
        return BulkheadGroup(**options)
    if not isinstance(group, BulkheadGroup):
        raise TypeError(f"group must be a BulkheadGroup, not {group!r}")
    if options:
        raise TypeError(f"{', '.join(options)} would be ignored: set it on the given group")
    return group


def bare_paths(exempt: Iterable[str]) -> set[str]:
    """Without their trailing slashes."""
    listed = [exempt] if isinstance(exempt, str) or not isinstance(exempt, Iterable) else [*exempt]
    if not all(isinstance(path, str) and path.startswith("/") for path in listed):
        raise TypeError(f"exempt must hold paths that start with '/', not {exempt!r}")
    return {path.rstrip("/") for path in listed}
