"""The order of the waiters: by priority, then whoever holds the fewest slots, then by arrival.

A *lane* is the waiters of one priority, tenant and kind, first come, first served. A *line* is the
lanes that stand or go together. There is one for each priority, and one more for each constraint of
a call's own and each kind at its limit, so that those hold up nobody else. A line that cannot go is
*parked*, and costs nothing until it is woken.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import count, islice
from typing import Protocol, TypeVar

from .ticket import Ticket

T = TypeVar("T")

# Lines that compete for one slot, of those that were served longest ago. More makes each admission
# cost more; fewer makes the lines take turns, whatever their tenants hold.
MOST_COMPARED = 16

_ANY_KIND = object()
_turns = count()


class SlotCounts(Protocol):
    def held(self, holder: Hashable, in_flight: int) -> int: ...


class Holdings(Protocol):
    @property
    def in_flight(self) -> int: ...

    @property
    def kinds(self) -> SlotCounts: ...

    @property
    def tenants(self) -> SlotCounts: ...


class WaitLane:
    __slots__ = ("key", "line", "tickets", "turn")

    def __init__(self, key: Hashable, line: Line) -> None:
        self.key, self.line = key, line
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()  # a deque cannot drop any in O(1)
        self.turn = next(_turns)  # rises each time that it is served


class Line:
    __slots__ = ("front", "key", "lanes", "level", "size")

    def __init__(self, key: tuple[object, object], level: _Level) -> None:
        self.key, self.level, self.size = key, level, 0
        # By tenant and then by kind, those served longest ago first.
        self.lanes: OrderedDict[Hashable, OrderedDict[Hashable, WaitLane]] = OrderedDict()
        # The waiter that keeps its turn while a quota refills, or small costs would starve it.
        self.front: Ticket | None = None

    def park(self) -> None:
        del self.level.ready[self]
        self.level.parked += self.size

    def wake(self) -> None:
        if self.size and self not in self.level.ready:
            self.level.ready[self] = None
            self.level.parked -= self.size


class _Level:
    """The waiters of one priority."""

    __slots__ = ("lines", "parked", "ready", "size")

    def __init__(self) -> None:
        self.lines: dict[Hashable, Line] = {}
        self.ready: OrderedDict[Line, None] = OrderedDict()  # those served longest ago first
        self.size = self.parked = 0  # waiters


class WaitQueue:
    __slots__ = ("_by_turn", "_lanes", "_levels", "_longest", "size")

    def __init__(self) -> None:
        self.size = 0
        self._lanes: dict[Hashable, WaitLane] = {}
        self._levels: dict[int, _Level] = {}  # by priority, highest first
        self._longest: WaitLane | None = None
        # After a wait for a quota, lanes take turns: slots were not what was short.
        self._by_turn = False

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for lane in self._lanes.values() for ticket in lane.tickets)

    @property
    def parked(self) -> int:
        """The waiters in parked lines."""
        return sum(level.parked for level in self._levels.values())

    def push(self, ticket: Ticket) -> None:
        if (lane := self._lanes.get(key := _lane_key(ticket))) is None:
            lane = self._lanes[key] = WaitLane(key, self._line_for(ticket, _ANY_KIND))
            _attach(lane, ticket)
        line = lane.line
        if line.level.parked:
            line.wake()  # the newcomer may have to be told what holds the line
        ticket.lane = lane
        lane.tickets[ticket] = None
        line.size += 1
        line.level.size += 1
        self.size += 1
        longest = self._longest
        if longest is not lane and (longest is None or len(lane.tickets) > len(longest.tickets)):
            self._longest = lane

    def remove(self, ticket: Ticket, served: bool = False) -> None:
        lane, ticket.lane = _lane_of(ticket), None
        line = lane.line
        if line.level.parked:
            line.wake()  # it may be this waiter's alarm that the line is parked for
        del lane.tickets[ticket]
        line.size -= 1
        line.level.size -= 1
        self.size -= 1
        if served:
            self._by_turn = line.front is ticket and self.size > 0
        if line.front is ticket:
            line.front = None
        if served and len(self._lanes) > 1:
            lane.turn = next(_turns)
            line.level.ready.move_to_end(line)
            line.lanes.move_to_end(ticket.tenant)
            line.lanes[ticket.tenant].move_to_end(ticket.kind)
        if not lane.tickets:
            del self._lanes[lane.key]
            _detach(lane, ticket)
        if not self.size:
            # An empty dict keeps the memory of its busiest moment.
            self._lanes, self._levels, self._longest = {}, {}, None

    def first(self, slots: Holdings) -> Ticket | None:
        """The waiter who is next to be offered a slot, of those whose lines are not parked."""
        for level in self._levels.values():
            if len(level.ready) == 1:
                return self._head(next(iter(level.ready)), slots)
            if level.ready:
                heads = (self._head(line, slots) for line in islice(level.ready, MOST_COMPARED))
                return min(heads, key=lambda head: self._rank(head, slots))
        return None

    def wake_all(self) -> None:
        for level in self._levels.values():
            for line in level.lines.values():
                line.wake()

    def line_of(self, ticket: Ticket) -> Line:
        return _lane_of(ticket).line

    def separate_kind(self, ticket: Ticket) -> Line:
        """Move its lane to a line of its kind alone, which is returned, awake."""
        lane = _lane_of(ticket)
        old = lane.line
        if old.key[0] is not _ANY_KIND:
            return old
        new = self._line_for(ticket, ticket.kind)
        new.wake()
        old.size, old.front = old.size - len(lane.tickets), None
        _detach(lane, ticket)
        lane.line = new
        new.size += len(lane.tickets)
        _attach(lane, ticket)
        return new

    def ahead_of(self, ticket: Ticket) -> int:
        """About how many waiters would be served before this newcomer."""
        lane = self._lanes.get(_lane_key(ticket))
        in_turns = (len(lane.tickets) + 1) * len(self._lanes) - 1 if lane else len(self._lanes)
        return sum(
            level.size if priority > ticket.priority else min(level.size, in_turns)
            for priority, level in self._levels.items()
            if priority >= ticket.priority
        )

    def to_displace(self, ticket: Ticket) -> Ticket | None:
        """Who leaves a full queue for this newcomer: a lower priority, or a far longer lane."""
        for priority, level in reversed(self._levels.items()):
            if priority < ticket.priority:
                for line in level.lines.values():
                    for lanes in reversed(line.lanes.values()):
                        for lane in lanes.values():
                            if newest := _newest(lane):
                                return newest
        own = self._lanes.get(_lane_key(ticket))
        if self._longest and len(self._longest.tickets) > (len(own.tickets) if own else 0) + 1:
            newest = _newest(self._longest)
            if newest and newest.priority == ticket.priority:
                return newest
        return None

    def _head(self, line: Line, slots: Holdings) -> Ticket:
        if line.front is not None:
            return line.front
        if len(self._lanes) == 1:  # as is usual, and then there is nothing to choose
            (lane,) = self._lanes.values()
        elif self._by_turn:
            lane = next(iter(next(iter(line.lanes.values())).values()))
        else:
            lanes = _fewest(line.lanes, slots.tenants, slots.in_flight)
            lane = _fewest(lanes, slots.kinds, slots.in_flight)
        return next(iter(lane.tickets))

    def _rank(self, head: Ticket, slots: Holdings) -> tuple[int, ...]:
        lane = _lane_of(head)
        if lane.line.front is head:
            return -1, lane.turn
        if self._by_turn:
            return 0, lane.turn
        by_tenant = slots.tenants.held(head.tenant, slots.in_flight)
        return by_tenant, slots.kinds.held(head.kind, slots.in_flight), lane.turn

    def _line_for(self, ticket: Ticket, kind: object) -> Line:
        if (level := self._levels.get(ticket.priority)) is None:
            levels = {**self._levels, ticket.priority: (level := _Level())}
            self._levels = {priority: levels[priority] for priority in sorted(levels, reverse=True)}
        if (line := level.lines.get(key := (kind, ticket.constraint))) is None:
            line = level.lines[key] = Line(key, level)
            level.ready[line] = None
        return line


def _lane_key(ticket: Ticket) -> Hashable:
    return ticket.priority, ticket.tenant, ticket.kind, ticket.constraint


def _lane_of(ticket: Ticket) -> WaitLane:
    assert ticket.lane is not None
    return ticket.lane


def _attach(lane: WaitLane, member: Ticket) -> None:
    lane.line.lanes.setdefault(member.tenant, OrderedDict())[member.kind] = lane


def _detach(lane: WaitLane, member: Ticket) -> None:
    line = lane.line
    del line.lanes[member.tenant][member.kind]
    if not line.lanes[member.tenant]:
        del line.lanes[member.tenant]
    if not line.lanes:
        del line.level.lines[line.key], line.level.ready[line]


def _newest(lane: WaitLane) -> Ticket | None:
    return next((ticket for ticket in reversed(lane.tickets) if not ticket.patient), None)


def _fewest(choices: OrderedDict[Hashable, T], holders: SlotCounts, in_flight: int) -> T:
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
