"""One place to which requests may be sent."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass

from .address import origin_of

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"(?:[!-~]+(?:[ \t]+[!-~]+)*)?")
_OF_THE_BODY = ("content-length", "transfer-encoding")


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A key, a deployment or a replica, for a transport's `endpoints`. It is immutable.

    Args:
        url: Its base URL, which takes the place of the prefix in each request's. Its query is
            added to the request's, and a user name and password become basic authentication.
        headers: Its credentials. If given, even empty, these are added to each request, and the
            request's own keys and cookies are left out. By default it is a replica, which gets
            the request's own.
        name: Names its bulkhead in `transport.group`, the log and the metrics. By default its
            scheme and host, followed by `#1`, `#2` and so on where several have the same.
    """

    url: str
    _: KW_ONLY
    headers: Mapping[str, str] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        origin_of("an endpoint's url", self.url)
        if self.headers is not None:
            object.__setattr__(self, "headers", SecretHeaders(self.headers))
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a str or None, not {type(self.name).__name__}")
        if self.name == "":
            raise ValueError("name must not be empty")

    def __repr__(self) -> str:
        # Some providers put the key in the path.
        origin = origin_of("url", self.url)
        return f"<Endpoint {origin}>" if self.name is None else f"<Endpoint {self.name!r} {origin}>"


class SecretHeaders(Mapping[str, str]):
    """An immutable copy that prints no value.

    They are checked here because the HTTP library would refuse a bad value by quoting it.
    """

    def __init__(self, headers: Mapping[str, str]) -> None:
        if not isinstance(headers, Mapping):
            raise TypeError(f"headers must be a mapping or None, not {type(headers).__name__}")
        self._headers = dict(headers)
        for name, value in self._headers.items():
            if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header's name must be one word, such as 'api-key'")
            if name.lower() in _OF_THE_BODY:
                raise ValueError(f"the header {name!r} belongs to a request, not to an endpoint")
            if not isinstance(value, str):
                raise TypeError(f"the header {name!r} must be a str, not {type(value).__name__}")
            if not _HEADER_VALUE.fullmatch(value):
                raise ValueError(
                    f"the header {name!r} must be printable ASCII, with no space or line break at"
                    " either end; a key read from a file may need .strip()"
                )
        if len({name.lower() for name in self._headers}) < len(self._headers):
            raise ValueError("headers has the same name twice, in different letter case")

    def __getitem__(self, name: str) -> str:
        return self._headers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)

    def __hash__(self) -> int:
        return hash(frozenset(self._headers.items()))

    def __repr__(self) -> str:
        return f"<headers {list(self._headers)}, with their values hidden>"
