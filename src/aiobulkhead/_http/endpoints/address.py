"""A base URL, in the parts that endpoints need."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from ..hosts import host_key

_UNSAFE = re.compile(r"[\x00-\x20\x7f#]")
_ENCODED_PARENT = re.compile(r"(?:/|%2f)(?:\.|%2e){2}(?:/|%2f|\Z)", re.IGNORECASE)


def origin_of(what: str, url: object) -> str:
    """Its scheme, host and port. Raises unless it is a whole HTTP URL."""
    if not isinstance(url, str):
        raise TypeError(f"{what} must be a str, not {type(url).__name__}")
    if _UNSAFE.search(url):
        raise ValueError(f"{what} must have no space, line break or '#' in it")
    with suppress(ValueError):  # which may quote a password
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return f"{parts.scheme}://{host_key(parts.scheme, parts.hostname, parts.port)}"
    raise ValueError(f"{what} must be a URL with a scheme and a host, as in 'https://host:8443/v1'")


def parse(library: Any, what: str, url: str) -> Any:
    """The library's URL, which is encoded as those of its requests are."""
    with suppress(library.InvalidURL, UnicodeError):
        return library.URL(url)
    raise ValueError(f"{what} is not a valid URL")


@dataclass(frozen=True, slots=True)
class Address:
    """Two ways of writing one base URL give equal addresses."""

    scheme: str
    host: str  # with the port, unless that is the default
    path: str = field(repr=False)  # with no slash at the end

    @classmethod
    def of(cls, url: Any) -> Self:
        host = host_key(url.scheme, url.raw_host.decode("ascii"), url.port)
        return cls(url.scheme, host, url.raw_path.decode("ascii").partition("?")[0].rstrip("/"))

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.host}"

    def rest_of(self, target: str, moves_under_a_path: bool = False) -> str | None:
        """What follows this path in a path and query, if that is under it by whole segments."""
        rest = target[len(self.path) :]
        is_under = target.startswith(self.path) and rest[:1] in ("", "/", "?")
        # A server that decodes "%2e%2e" would find a path outside this one, or the one it moves to.
        if (self.path or moves_under_a_path) and _ENCODED_PARENT.search(rest.partition("?")[0]):
            return None
        return rest if is_under else None
