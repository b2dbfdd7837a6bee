"""Options that the ASGI middleware and the gRPC interceptors have in common."""

from collections.abc import Iterable


def bare_paths(exempt: Iterable[str]) -> set[str]:
    """Without their trailing slashes."""
    listed = [exempt] if isinstance(exempt, str) or not isinstance(exempt, Iterable) else [*exempt]
    if not all(isinstance(path, str) and path.startswith("/") for path in listed):
        raise TypeError(f"exempt must hold paths that start with '/', not {exempt!r}")
    return {path.rstrip("/") for path in listed}
