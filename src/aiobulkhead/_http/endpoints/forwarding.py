"""A request as one endpoint gets it, and the response as the caller gets it back.

The caller's request is never changed, and the one that is sent never reaches the caller. The client
builds a redirect from the caller's, so that carries nothing of the endpoint's.
"""

from base64 import b64encode
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_plus

from ..._types import causes
from ..credentials import KEY_HEADERS, KEY_PARAMETERS
from .address import Address, parse
from .endpoint import Endpoint


class Forwarder:
    """From one prefix to one endpoint. `library` is httpx or httpx2."""

    def __init__(self, library: Any, prefix: Address, endpoint: Endpoint, name: str) -> None:
        self._library, self._prefix = library, prefix
        url = parse(library, f"the url of the endpoint {name!r}", endpoint.url)
        self._address = Address.of(url)
        self._origin = library.URL(self._address.origin)
        self.has_own_credentials = endpoint.headers is not None
        self.has_path = bool(self._address.path)

        self._headers = {"host": self._address.host}
        if url.userinfo:
            basic = b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {basic}"
        self._headers |= {name.lower(): value for name, value in (endpoint.headers or {}).items()}
        self._query = _parameters(url.query.decode("ascii"))
        self._own_parameters = set(map(_name_of, self._query))

        # What is left out of the caller's request.
        self._dropped_headers = set(self._headers)
        self._dropped_parameters = set(self._own_parameters)
        if self.has_own_credentials:
            self._dropped_headers |= {*KEY_HEADERS, "cookie"}
            self._dropped_parameters |= {*KEY_PARAMETERS}

    def target(self, rest: str) -> str:
        """The path and query, given what follows the prefix in the caller's."""
        return _target(self._address.path, rest, self._dropped_parameters, self._query)

    def headers(self, callers: Mapping[str, str]) -> dict[str, str]:
        """For reading only. The names are in lower case."""
        kept = {name: value for name, value in callers.items() if name not in self._dropped_headers}
        return kept | self._headers

    def request(self, callers: Any, rest: str, is_in_memory: bool) -> Any:
        dropped = self._dropped_headers
        headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        headers += [h for h in callers.headers.raw if h[0].decode("latin-1").lower() not in dropped]
        request = self._library.Request(
            callers.method,
            self._origin.copy_with(raw_path=self.target(rest).encode("ascii")),
            headers=headers,
            stream=callers.stream,
            extensions=self._extensions(callers.extensions),
        )
        if is_in_memory:
            request.read()  # so that an inner transport finds its `content`
        return request

    def _extensions(self, callers: Mapping[str, Any]) -> dict[str, Any]:
        extensions = dict(callers)
        if self.has_own_credentials:
            # With it, a server that has a certificate for that other name would get the key.
            extensions.pop("sni_hostname", None)
        if (rest := rest_of_target_extension(self._prefix, callers)) is not None:
            extensions["target"] = self.target(rest).encode("latin-1")
        return extensions

    def restore(self, response: Any, sent: Any) -> None:
        """Take out of a response what would carry this endpoint's secrets to another."""
        if self.has_own_credentials:
            # The client would keep them under the prefix, and send them to whatever else is there.
            response.headers.pop("set-cookie", None)
        if response.has_redirect_location:
            with suppress(self._library.InvalidURL, ValueError):  # the client will say so
                response.headers["location"] = self._location(response.headers["location"], sent)

    def _location(self, stated: str, sent: Any) -> str:
        """A redirect within the endpoint's URL leads back under the prefix, as a proxy's does."""
        url = sent.url.join(stated)
        address, target = Address.of(url), url.raw_path.decode("ascii")
        rest = self._address.rest_of(target) if address.origin == self._address.origin else None
        fragment = "".join(stated.partition("#")[1:])
        if rest is not None:
            target = _target(self._prefix.path, rest, self._own_parameters)
            return self._prefix.origin + target + fragment
        if not self.has_own_credentials:
            stated = str(url)  # or a relative one would lead to the prefix's host
        # A server may repeat the query that it was sent, and with it the endpoint's key.
        base, _, query = stated.partition("#")[0].partition("?")
        own = set(map(unquote_plus, self._query))
        kept = "&".join(each for each in _parameters(query) if unquote_plus(each) not in own)
        return base + (kept and f"?{kept}") + fragment

    def hide(self, exc: BaseException, callers: Any) -> None:
        """Make an error refer to the caller's request, and not to the one that was sent."""
        for cause in causes(exc):
            if isinstance(cause, self._library.HTTPError):
                cause.request = callers


def rest_of_target_extension(prefix: Address, extensions: Mapping[str, Any]) -> str | None:
    """That extension is sent in place of the URL's path and query, so it is forwarded like them."""
    if (target := extensions.get("target")) is None:
        return None
    text = target.decode("latin-1") if isinstance(target, bytes) else target
    if (rest := prefix.rest_of(text)) is None:
        raise ValueError("the 'target' extension of a request to endpoints must be under their URL")
    return rest


def _target(base: str, rest: str, dropped: Collection[str], added: Collection[str] = ()) -> str:
    """The parameters that are kept stay exactly as they were written."""
    path, mark, query = rest.partition("?")
    if dropped:
        kept = [each for each in _parameters(query) if _name_of(each) not in dropped]
        query = "&".join([*kept, *added])
        mark = query and "?"
    return (base + path or "/") + mark + query


def _parameters(query: str) -> list[str]:
    return [each for each in query.split("&") if each]


def _name_of(parameter: str) -> str:
    return unquote_plus(parameter.partition("=")[0]).lower()
