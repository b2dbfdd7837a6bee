"""The scopes of one API key and model on one host, and what holds each of them."""

import math
from collections import OrderedDict
from typing import NamedTuple, TypeVar

from .hold import Hold
from .scope import ACCOUNT_DEPTH, ROUTE_DEPTH, Kind, Path, Scope, ScopeGroup

K = TypeVar("K")
V = TypeVar("V")

# What an account remembers. The entries that were used longest ago are forgotten.
MOST_ROUTES = 256  # scopes with no id
MOST_IDS = 4096  # scopes with an id and a quota or a pause of their own
MOST_PLAIN_IDS = 64  # scopes with an id, that are like the others on their route
MOST_GROUPS = 1024


class Presumption(NamedTuple):
    limit: Hold
    group: ScopeGroup  # whose other members have shown it


class Account:
    def __init__(self, owner: str, above: list[ScopeGroup]) -> None:
        """`owner` ends each label. `above` has the groups of its key and of its host."""
        self.owner, self._above = owner, above
        self.held_until = -math.inf  # the end of the longest wait that a reply has left
        self._routes: OrderedDict[Path, Scope] = OrderedDict()
        self._ids: OrderedDict[Path, Scope] = OrderedDict()
        self._plain_ids: OrderedDict[Path, Scope] = OrderedDict()
        self._busy: dict[Path, Scope] = {}  # with requests in flight, so never forgotten
        self._groups: OrderedDict[Path, ScopeGroup] = OrderedDict()

    def find(self, path: Path) -> Scope | None:
        if len(path) == ROUTE_DEPTH:
            return self._routes.get(path) or self._busy.get(path)
        return self._ids.get(path) or self._busy.get(path) or self._plain_ids.get(path)

    def stands_apart(self, path: Path) -> bool:
        """Whether an id has shown a limit of its own, on a route whose other ids share one."""
        scope, route = self._ids.get(path), self._groups.get(path[:ROUTE_DEPTH])
        return bool(scope and route and any(map(route.presumed, tuple(scope.separate))))

    def enter(self, path: Path) -> Scope:
        """The scope of a request that goes out."""
        scope = self._busy[path] = self.find(path) or Scope(path, f"first request{self.owner}")
        return scope

    def leave(self, scope: Scope) -> None:
        """Its last request in flight has ended."""
        path = scope.path
        self._busy.pop(path, None)
        if len(path) == ROUTE_DEPTH:
            remember(self._routes, path, scope, MOST_ROUTES)
            return
        presumed = [each.limit for each in self.presumed(path).values()] if scope.limits else []
        if scope.pause or any(limit not in presumed for limit in scope.limits.values()):
            self._plain_ids.pop(path, None)
            remember(self._ids, path, scope, MOST_IDS)
        else:
            self._ids.pop(path, None)
            remember(self._plain_ids, path, scope, MOST_PLAIN_IDS)

    def groups(self, path: Path) -> list[ScopeGroup]:
        """All that a scope belongs to, the narrowest first. Those that are missing are made."""
        groups = []
        for depth in range(len(path) - 1, ACCOUNT_DEPTH - 1, -1):
            group = self._groups.get(name := path[:depth]) or ScopeGroup(depth)
            groups.append(remember(self._groups, name, group, MOST_GROUPS))
        return groups + self._above

    def presumed(self, path: Path) -> dict[Kind, Presumption]:
        """What a scope is presumed to spend, since others of its groups do."""
        found: dict[Kind, Presumption] = {}
        narrower: list[ScopeGroup] = []
        for depth in range(len(path) - 1, ACCOUNT_DEPTH - 1, -1) if self._groups else ():
            if (group := self._groups.get(path[:depth])) is None:
                continue
            for kind in group.consensus:
                if kind in found or (limit := group.presumed(kind)) is None:
                    continue
                if all(each.allows(kind, limit) for each in narrower):
                    found[kind] = Presumption(limit, group)
            narrower.append(group)
        return found

    def limits_of(
        self, path: Path, scope: Scope | None
    ) -> tuple[dict[Kind, Hold], ScopeGroup | None]:
        """What a request spends, and the group that it scouts for if all of that is a guess."""
        if scope and scope.answers and len(path) == ROUTE_DEPTH:
            return scope.limits, None
        limits, guessed_by = dict(scope.limits) if scope else {}, None
        for kind, (limit, group) in self.presumed(path).items():
            if group.is_of_ids:
                if not (scope and kind in scope.separate):
                    limits[kind] = limit
            elif not (scope and scope.answers):
                limits[kind], guessed_by = limit, guessed_by or group
        return limits, guessed_by

    def vote(
        self,
        path: Path,
        kind: Kind,
        limit: Hold,
        groups: list[ScopeGroup],
        parted_at: int | None,
        now: float,
    ) -> None:
        """Tell a scope's groups that it has shown `limit`, which may then be presumed of others."""
        widened = [group.vote(path, kind, limit, parted_at) for group in groups]
        for scope in self._busy.values() if any(widened) else ():
            if self.limits_of(scope.path, scope)[0].get(kind) is limit:
                scope.count_against(limit, now)

    def merge(self, kind: Kind, old: Hold, new: Hold) -> list[Scope]:
        """Make the groups take `new` for `old`. Returns the scopes that still spend `old`."""
        for group in *self._groups.values(), *self._above:
            if group.latest.get(kind) is old:
                group.latest[kind] = new
            if (consensus := group.consensus.get(kind)) and consensus.limit is old:
                consensus.limit = new
        tables = self._routes, self._ids, self._plain_ids, self._busy
        return [each for table in tables for each in table.values() if each.limits.get(kind) is old]

    def extent(self, path: Path, hold: Hold) -> Path:
        """The widest part of a route that `hold` holds as a whole."""
        for limit, group in self.presumed(path).values():
            if limit is hold:
                for depth in range(ROUTE_DEPTH, group.depth):
                    wider = self._groups.get(path[:depth])
                    if wider and any(wider.presumed(kind) is hold for kind in wider.consensus):
                        return path[:depth]
                return path[: max(ROUTE_DEPTH, group.depth)]
        return path


def remember(recent: OrderedDict[K, V], key: K, value: V, most: int) -> V:
    """Store `value` as the newest entry, and drop the oldest beyond `most`."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > most:
        recent.popitem(last=False)
    return value
