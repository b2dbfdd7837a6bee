"""What is known of one scope, and of a group of scopes whose paths begin alike."""

import math
import re
from collections import deque
from dataclasses import dataclass, field

from ..routes import Routes
from .hold import SCOUT_WAIT, Hold
from .request import Request
from .throttle import ScopePause

# A scope's key, model, section, route and ids. Each beginning of it names a group.
Path = tuple[str, ...]
ACCOUNT_DEPTH, ROUTE_DEPTH = 2, 4  # the lengths of the paths that name an account and a route
# A quota's name and limit. Quotas of one kind may be one counter, and others cannot.
Kind = tuple[str, float]
UNSTATED: Kind = ("", -1)

# How many of a group's members must have shown one quota before it is presumed of the others.
# Unseen routes need more than ids do, since APIs often give each route a quota of its own.
IDS_TO_PRESUME, ROUTES_TO_PRESUME = 2, 4
# The bounds of that count, and what a member with a separate counter takes off it. One odd reply
# must not release a whole queue, and two ids that ran out together must not undo a narrowing.
LEAST_SUPPORT, MOST_SUPPORT, SEPARATE_COUNTER = -4, 8, 3
# Replies after which scopes that were never refused stop keeping to the pace of those that were.
SERVED_UNREFUSED = 8

_SECTION = re.compile(r"(?:/api|/v\d+)*(/[^/]*)")
_LONGEST_ID = 128  # characters that are kept
MOST_KINDS = 64  # of quota, that a group remembers


def path_of(routes: Routes, key: str, model: str, method: str, target: str) -> Path:
    """For `GET /v3/users/42`: the key, the model, `/users`, `GET /v3/users/{}` and `42`."""
    url_path = target.partition("?")[0]
    route = routes.kind(method, url_path)
    pattern = route.partition(" ")[2]
    section = _SECTION.match(pattern)
    pairs = zip(filter(None, url_path.split("/")), pattern.split("/")[1:], strict=False)
    ids = [segment[:_LONGEST_ID] for segment, word in pairs if segment != word]
    return key, model, section[1] if section else "/", route, *ids


class Scope(Hold):
    """Requests of one key, model, route and ids. As a hold, it waits for its first answer."""

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(label)
        self.path = path
        self.limits: dict[Kind, Hold] = {}  # that its own replies have shown
        self.separate: dict[Kind, float] = {}  # when it last showed that it has its own
        self.pause: ScopePause | None = None
        self.answers = 0
        self.refused = False  # ever, for a reason that no stated quota explains
        self.first_sent = -math.inf
        self.in_flight: dict[Request, list[Hold]] = {}  # and what each has been counted against
        self.likely_joins: dict[Kind, Hold] = {}  # a quota that its last reply seemed to show

    def wait(self, request: Request, now: float, patient: bool) -> float:
        return max(0, self.first_sent + SCOUT_WAIT - now) if patient and self.in_flight else 0

    def move_to(self, kind: Kind, limit: Hold, now: float) -> None:
        """From now on it spends `limit`, and so do its requests in flight."""
        old = self.limits.get(kind)
        self.limits = {**self.limits, kind: limit}
        if old is not None and old is not limit:
            for request, paid in self.in_flight.items():
                if old in paid:
                    paid.remove(old)
                    old.refund(request)
                    if not request.answered:
                        old.answered(request)
            old.wake()
        self.count_against(limit, now)

    def count_against(self, limit: Hold, now: float) -> None:
        """Its unanswered requests spend `limit`, though they were sent before that was known."""
        for request, paid in self.in_flight.items():
            if limit not in paid and not request.answered:
                paid.append(limit)
                limit.adopt(request, now)


@dataclass(slots=True)
class Consensus:
    """The quota of one kind that a group's members show, and how many of them do."""

    limit: Hold
    support: int = 0
    members: deque[str] = field(default_factory=lambda: deque(maxlen=MOST_SUPPORT))


class ScopeGroup:
    def __init__(self, depth: int) -> None:
        self.depth = depth  # the length of the path that its scopes have in common
        self.latest: dict[Kind, Hold] = {}  # the last of each kind that a member showed
        self.consensus: dict[Kind, Consensus] = {}
        self.accepted = 0  # requests
        self.last_accepted = -math.inf  # when that request was sent

    @property
    def is_of_ids(self) -> bool:
        return self.depth >= ROUTE_DEPTH

    def presumed(self, kind: Kind) -> Hold | None:
        """What a new member is presumed to spend. Nothing is presumed of a new key or model."""
        needed = IDS_TO_PRESUME if self.is_of_ids else ROUTES_TO_PRESUME
        consensus = self.consensus.get(kind)
        if consensus and consensus.support >= needed and self.depth >= ACCOUNT_DEPTH:
            return consensus.limit
        return None

    def allows(self, kind: Kind, limit: Hold) -> bool:
        """Whether nothing seen here speaks against a wider group's presumption of `limit`."""
        if kind is UNSTATED and kind not in self.latest:
            return self.accepted < SERVED_UNREFUSED
        return self.latest.get(kind) is limit

    def is_divided(self, kind: Kind) -> bool:
        """Whether its members have lately shown separate counters."""
        return kind in self.consensus and self.consensus[kind].support < 0

    def vote(self, path: Path, kind: Kind, limit: Hold, parted_at: int | None = None) -> bool:
        """A member shows `limit`. Returns whether a quota is now presumed that was not before.

        `parted_at` is the depth of the narrowest group in which it has shown a separate counter.
        """
        before, consensus = self.presumed(kind), self.consensus.get(kind)
        if consensus and consensus.limit is not limit:
            consensus.limit.wake()
            if parted_at is None:
                consensus.support -= consensus.support > 0
            elif self.depth <= parted_at:
                self.dissent(kind)
            else:  # it has parted from another group, and the others of this one go with it
                consensus.limit = limit
        if consensus is None or (consensus.limit is not limit and consensus.support < 1):
            consensus = Consensus(limit, min(0, consensus.support) if consensus else 0)
            self.consensus[kind] = consensus
            if consensus.support < 0:  # a counter of its own is no sign that they share one
                consensus.members.append(path[self.depth])
        if consensus.limit is limit and path[self.depth] not in consensus.members:
            consensus.members.append(path[self.depth])
            consensus.support = min(MOST_SUPPORT, consensus.support + 1)
        self.latest[kind] = limit
        if len(self.latest) > MOST_KINDS:
            oldest = next(iter(self.latest))
            del self.latest[oldest], self.consensus[oldest]
        return self.presumed(kind) not in (None, before)

    def dissent(self, kind: Kind) -> None:
        """A member has shown that it does not spend the quota that the others do."""
        consensus = self.consensus[kind]
        consensus.support = max(LEAST_SUPPORT, consensus.support - SEPARATE_COUNTER)
        consensus.limit.wake()
