"""A transport's `endpoints`: checked, named, given bulkheads, and looked up by a request's URL."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..._bulkhead import Bulkhead, runtime_of
from ..._runtime.balanced import BalancedRuntime
from .address import Address, origin_of, parse
from .endpoint import Endpoint
from .forwarding import Forwarder

Endpoints = Mapping[str, Sequence[Endpoint | str]]


class Identity(NamedTuple):
    """Equal endpoints in different lists are one, and in the same list are several."""

    endpoint: Endpoint
    repeat: int  # how many equal ones come before it in its list


class Destination(NamedTuple):
    bulkhead: Bulkhead
    forwarder: Forwarder


class Service(NamedTuple):
    """The endpoints that stand for one prefix."""

    prefix: Address
    destinations: list[Destination]
    runtime: BalancedRuntime
    has_paths: bool  # whether the URL of any of them has one


class Directory:
    def __init__(
        self, library: Any, endpoints: Endpoints, bulkhead_named: Callable[[str], Bulkhead]
    ) -> None:
        lists = _checked(library, endpoints)
        names = _names(list(dict.fromkeys(each for listed in lists.values() for each in listed)))
        forwarders: dict[Address, dict[str, Forwarder]] = {prefix: {} for prefix in lists}
        for prefix, listed in lists.items():
            for identity in listed:
                name = names[identity]
                forwarders[prefix][name] = Forwarder(library, prefix, identity.endpoint, name)
        # Only now that nothing can be refused, since the group may be the user's.
        bulkheads = {name: bulkhead_named(name) for name in names.values()}
        runtimes: dict[str, BalancedRuntime] = {}
        for linked in _linked(forwarders.values()):
            runtime = BalancedRuntime([runtime_of(bulkheads[name]) for name in sorted(linked)])
            runtimes |= dict.fromkeys(linked, runtime)

        self._services: dict[tuple[str, str], list[Service]] = {}  # by origin, the longest first
        for prefix in sorted(forwarders, key=lambda each: -len(each.path)):
            named = forwarders[prefix]
            destinations = [Destination(bulkheads[name], each) for name, each in named.items()]
            has_paths = any(each.has_path for each in named.values())
            service = Service(prefix, destinations, runtimes[next(iter(named))], has_paths)
            self._services.setdefault((prefix.scheme, prefix.host), []).append(service)

    def find(self, scheme: str, host: str, target: str) -> tuple[Service, str] | None:
        """The service that a request is under, and what follows its prefix."""
        for service in self._services.get((scheme, host), ()):
            if (rest := service.prefix.rest_of(target, service.has_paths)) is not None:
                return service, rest
        return None


def _checked(library: Any, endpoints: Endpoints) -> dict[Address, list[Identity]]:
    if not isinstance(endpoints, Mapping):
        raise TypeError(
            "endpoints must map a base URL to a list, as in {'https://llm.internal/v1': [...]},"
            f" and not be a {type(endpoints).__name__}"
        )
    if not endpoints:
        raise ValueError("endpoints is empty; give it a base URL and a list, or leave it out")
    lists: dict[Address, list[Identity]] = {}
    for key, listed in endpoints.items():
        origin = origin_of("a key of endpoints", key)
        url = parse(library, f"the key of endpoints at {origin}", key)
        if url.query or url.userinfo:
            raise ValueError(f"the key of endpoints at {origin} must have no query or password")
        if (prefix := Address.of(url)) in lists:
            raise ValueError(f"two keys of endpoints at {origin} are the same URL")
        lists[prefix] = _identities(origin, listed)
    return lists


def _identities(origin: str, listed: object) -> list[Identity]:
    if isinstance(listed, str | bytes | Mapping) or not isinstance(listed, Collection):
        raise TypeError(f"the endpoints for {origin} must be a list, not {type(listed).__name__}")
    if not listed:
        raise ValueError(f"the list of endpoints for {origin} is empty")
    identities: list[Identity] = []
    seen: Counter[Endpoint] = Counter()
    for item in listed:
        if not isinstance(item, Endpoint | str):
            raise TypeError(f"an endpoint must be an Endpoint or a str, not {type(item).__name__}")
        endpoint = Endpoint(item) if isinstance(item, str) else item
        identities.append(Identity(endpoint, seen[endpoint]))
        seen[endpoint] += 1
    return identities


def _names(identities: list[Identity]) -> dict[Identity, str]:
    """A default name has the scheme, so that it is never also the name of a host's bulkhead."""
    given = Counter(endpoint.name for endpoint, _ in identities if endpoint.name is not None)
    if repeated := [name for name, count in given.items() if count > 1]:
        raise ValueError(f"two endpoints are named {repeated[0]!r}")
    names = {each: each.endpoint.name or origin_of("url", each.endpoint.url) for each in identities}
    wanted, taken = Counter(names.values()), set(given)
    for identity, origin in names.items():
        if identity.endpoint.name is None and wanted[origin] > 1:
            numbered = (f"{origin}#{number}" for number in range(1, len(names) + 1))
            names[identity] = next(name for name in numbered if name not in taken)
            taken.add(names[identity])
    return names


def _linked(lists: Collection[Collection[str]]) -> list[set[str]]:
    """Lists that have an endpoint in common share a queue, so that priorities hold across them."""
    groups: list[set[str]] = []
    for names in map(set, lists):
        overlapping = [group for group in groups if group & names]
        groups = [group for group in groups if not group & names] + [names.union(*overlapping)]
    return groups
