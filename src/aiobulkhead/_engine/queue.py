"""The order of the waiters: by priority, then whoever holds the fewest slots, then by arrival.

A *lane* is the waiters of one priority, tenant and kind, first come, first served. A *line* is the
lanes that stand or go together. There is one for each priority, and one more for each quota of a
call's own and each kind at its limit, so that those hold up nobody else.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from itertools import count
from typing import Protocol, TypeVar

from .._types import Priority
from .holders import Holders
from .ticket import Ticket

T = TypeVar("T")

_ANY_KIND = object()
_turns = count()


class Holdings(Protocol):
    in_flight: int
    kinds: Holders
    tenants: Holders
    kind_limits: Mapping[str | None, int]

    def kind_is_full(self, kind: str | None) -> bool: ...


class _Lane(OrderedDict[Ticket, None]):  # which drops any waiter in O(1), as a deque cannot
    __slots__ = ("line", "turn")
    line: _Line
    turn: int


class _Line(OrderedDict[Hashable, OrderedDict[Hashable, _Lane]]):
    """Lanes by tenant and kind, those served longest ago first."""

    __slots__ = ("front", "key")
    key: tuple[object, object]
    front: Ticket | None  # keeps its turn while a quota fills, or small costs would starve it


class WaitQueue:
    __slots__ = ("_by_turn", "_lanes", "_lines", "_longest", "_sizes", "size")

    def __init__(self) -> None:
        self.size = 0
        self._sizes = [0] * len(Priority)
        self._lanes: dict[Hashable, _Lane] = {}
        self._lines: dict[int, dict[Hashable, _Line]] = {}  # by priority, highest first
        self._longest: _Lane | None = None
        # After a wait for a quota, lanes take turns: slots were not what was short.
        self._by_turn = False

    def push(self, ticket: Ticket) -> None:
        if (lane := self._lanes.get(key := _lane_of(ticket))) is None:
            lane = self._lanes[key] = _Lane()
            lane.turn = next(_turns)
            self._join(lane, ticket, _ANY_KIND)
        lane[ticket] = None
        if self._longest is None or len(lane) > len(self._longest):
            self._longest = lane
        self.size += 1
        self._sizes[ticket.priority] += 1

    def remove(self, ticket: Ticket, served: bool = False) -> None:
        lane = self._lanes[key := _lane_of(ticket)]
        line = lane.line
        del lane[ticket]
        self.size -= 1
        self._sizes[ticket.priority] -= 1
        if served:
            self._by_turn = line.front is ticket and self.size > 0
        if line.front is ticket:
            line.front = None
        if served and len(self._lanes) > 1:
            lane.turn = next(_turns)
            line.move_to_end(ticket.tenant)
            line[ticket.tenant].move_to_end(ticket.kind)
        if not lane:
            del self._lanes[key]
            self._leave(lane, ticket)
        if not self.size:
            # An empty dict keeps the memory of its busiest moment.
            self._lanes, self._lines, self._longest = {}, {}, None

    def heads(self, slots: Holdings) -> Iterator[Ticket]:
        """The next waiter of each line, in the order in which they are offered a slot."""
        if len(self._lanes) == 1:  # as is usual, and then there is nothing to choose
            (lane,) = self._lanes.values()
            yield next(iter(lane))
            return
        for lines in self._lines.values():
            if slots.kind_limits:
                for line in list(lines.values()):
                    self._set_full_kinds_aside(line, slots)
            heads = [self._head(line, slots) for line in lines.values()]
            if len(heads) > 1:
                heads.sort(key=lambda head: self._rank(head, slots))
            yield from heads

    def keep_turn(self, ticket: Ticket, keep: bool) -> None:
        self._lanes[_lane_of(ticket)].line.front = ticket if keep else None

    def ahead_of(self, ticket: Ticket) -> int:
        """About how many waiters would be served before this newcomer."""
        lane = self._lanes.get(_lane_of(ticket))
        in_turns = (len(lane) + 1) * len(self._lanes) - 1 if lane else len(self._lanes)
        return sum(self._sizes[ticket.priority + 1 :]) + min(self._sizes[ticket.priority], in_turns)

    def to_displace(self, ticket: Ticket) -> Ticket | None:
        """Who leaves a full queue for this newcomer: a lower priority, or a far longer lane."""
        for priority, lines in reversed(self._lines.items()):
            if priority < ticket.priority:
                for line in lines.values():
                    for lanes in reversed(line.values()):
                        for lane in lanes.values():
                            if newest := _newest(lane):
                                return newest
        own = self._lanes.get(_lane_of(ticket), ())
        if self._longest and len(self._longest) > len(own) + 1:
            newest = _newest(self._longest)
            if newest and newest.priority == ticket.priority:
                return newest
        return None

    def _set_full_kinds_aside(self, line: _Line, slots: Holdings) -> None:
        while line and line.key[0] is _ANY_KIND:
            if not slots.kind_is_full((head := self._head(line, slots)).kind):
                return
            lane, line.front = self._lanes[_lane_of(head)], None
            self._leave(lane, head)
            self._join(lane, head, head.kind)

    def _head(self, line: _Line, slots: Holdings) -> Ticket:
        if line.front is not None:
            return line.front
        if self._by_turn:
            lane = next(iter(next(iter(line.values())).values()))
        else:
            lanes = _fewest(line, slots.tenants, slots.in_flight)
            lane = _fewest(lanes, slots.kinds, slots.in_flight)
        return next(iter(lane))

    def _rank(self, head: Ticket, slots: Holdings) -> tuple[int, ...]:
        lane = self._lanes[_lane_of(head)]
        if lane.line.front is head:
            return -1, lane.turn
        if self._by_turn:
            return 0, lane.turn
        by_tenant = slots.tenants.held(head.tenant, slots.in_flight)
        return by_tenant, slots.kinds.held(head.kind, slots.in_flight), lane.turn

    def _join(self, lane: _Lane, member: Ticket, kind: object) -> None:
        if member.priority not in self._lines:
            lines = {**self._lines, member.priority: {}}
            self._lines = {priority: lines[priority] for priority in sorted(lines, reverse=True)}
        if (line := self._lines[member.priority].get(key := (kind, member.constraint))) is None:
            line = self._lines[member.priority][key] = _Line()
            line.key, line.front = key, None
        line.setdefault(member.tenant, OrderedDict())[member.kind] = lane
        lane.line = line

    def _leave(self, lane: _Lane, member: Ticket) -> None:
        line = lane.line
        del line[member.tenant][member.kind]
        if not line[member.tenant]:
            del line[member.tenant]
        if not line:
            del self._lines[member.priority][line.key]


def _lane_of(ticket: Ticket) -> Hashable:
    return ticket.priority, ticket.tenant, ticket.kind, ticket.constraint


def _newest(lane: _Lane) -> Ticket | None:
    return next((ticket for ticket in reversed(lane) if not ticket.patient), None)


def _fewest(choices: OrderedDict[Hashable, T], holders: Holders, in_flight: int) -> T:
    """The first choice among those that hold the fewest. It looks at `in_flight` + 1 at most."""
    if len(choices) == 1:
        return next(iter(choices.values()))
    fewest = in_flight + 1
    for holder, choice in choices.items():
        if (held := holders.held(holder, in_flight)) < fewest:
            fewest, chosen = held, choice
            if not held:
                break
    return chosen
