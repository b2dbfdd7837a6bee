"""Slots kept free for callers who cannot wait, and so gain nothing from the queue's order."""

import math
from collections.abc import Callable, Hashable

from .._types import Priority, Reason
from .constraint import Constraint, Slots
from .holders import Holders
from .ticket import NORMAL, Ticket

# The chance that a higher priority finds its headroom used up. Lower leaves more slots idle.
PRIORITY_MISS_RATE = 0.001
# The same for a tenant or kind that holds few slots.
FAIR_MISS_RATE = 0.01
# The most of a small limit that one reserve keeps free. Higher lets it idle the dependency.
MOST_RESERVED = 0.2
# Admissions over which shares are averaged. Fewer makes a reserve jitter.
SHARE_MEMORY = 200
# A reserve lasts this many seconds, or this many hold times, after the last call that wanted it.
IN_USE_SECONDS, IN_USE_HOLDS = 5.0, 4
# A holder is light under this part of the heaviest's slots. Higher keeps a reserve among equals;
# lower lets one of two floods take more than its half.
LIGHT = 0.6


def cannot_wait(ticket: Ticket, slots: Slots) -> bool:
    return ticket.max_wait is not None and ticket.max_wait <= slots.mean_hold


def _in_use_until(slots: Slots, now: float) -> float:
    return now + max(IN_USE_SECONDS, IN_USE_HOLDS * slots.mean_hold)


def _needed(share: float, miss_rate: float) -> int:
    # Callers who take a share s of the freed slots use up r spare ones with chance s^r.
    return math.ceil(math.log(miss_rate, min(0.99, max(share, miss_rate))))


def _most(size: int) -> float:
    # Chance swings in demand go as the square root of the size, so a large limit needs less.
    return min(size * MOST_RESERVED, math.sqrt(size))


class PriorityHeadroom(Constraint):
    """Each priority leaves slots free for those above it that are in use."""

    reason = Reason.RESERVED

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._admitted, self._total = [0.0] * len(Priority), 0.0
        self._last_wanted = [-math.inf] * len(Priority)

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        size = slots.capacity(now)
        free = size - slots.in_flight
        # All the steps together never come to more than half, and three for rounding.
        if not 0 < free <= size / 2 + 3:
            return 0.0
        if free > self._kept_from(ticket.priority, size, now):
            return 0.0
        lapses = (_in_use_until(slots, last) for last in self._last_wanted[ticket.priority + 1 :])
        return min(lapse for lapse in lapses if lapse > now) - now

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._admitted[ticket.priority] += 1
        self._total += 1
        if self._total >= 2 * SHARE_MEMORY:
            self._admitted, self._total = [calls / 2 for calls in self._admitted], self._total / 2
        self.blocked(ticket, now)

    def blocked(self, ticket: Ticket, now: float) -> None:
        if cannot_wait(ticket, self._slots) or ticket.priority < NORMAL:
            self._last_wanted[ticket.priority] = now

    def expired(self, now: float) -> bool:
        # Once there are LOW calls it stays, to know of the NORMAL ones when the next flood comes.
        has_low = self._last_wanted[Priority.LOW] > -math.inf
        return not has_low and now > _in_use_until(
            self._slots, max(self._last_wanted[NORMAL + 1 :])
        )

    def _kept_from(self, lower: int, size: int, now: float) -> int:
        kept, above, most = 0, 0.0, _most(size)
        for priority in range(len(Priority) - 1, lower, -1):
            if now < _in_use_until(self._slots, self._last_wanted[priority]):
                above += self._admitted[priority] / (self._total or 1)
                # The highest in use gets the most: every step adds to the slots that stand idle.
                step = min(
                    _needed(above, PRIORITY_MISS_RATE), math.ceil(most / 2 if kept else most)
                )
                kept += max(0, min(step, size - kept - 1))
        return kept


class FairShare(Constraint):
    """The more a tenant, or a kind, holds, the more slots it leaves free for the others.

    It exists only once a light one has been refused, so it costs a healthy system nothing.
    """

    reason = Reason.RESERVED

    def __init__(
        self, slots: Slots, holders: Holders, holder_of: Callable[[Ticket], Hashable]
    ) -> None:
        self._slots, self.holders, self._holder_of = slots, holders, holder_of
        self._heaviest = holders.most(slots.in_flight)
        self._light_share = MOST_RESERVED
        # Light calls lately refused. Calls of one length end in waves, which chance does not cover.
        self._missed = 0.0
        self._priority = 0  # of the light calls: a higher one owes them nothing
        self._until = -math.inf

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        size = slots.capacity(now)
        free, most = size - slots.in_flight, min(math.ceil(_most(size)), size - 1)
        if not 0 < free <= most or ticket.priority > self._priority or now >= self._until:
            return 0.0
        self._heaviest = self.holders.most(slots.in_flight)
        kept = min(most, _needed(self._light_share, FAIR_MISS_RATE) + self._missed)
        return self._until - now if free <= round(kept * self._weight(ticket) ** 3) else 0.0

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._light_share += (self.serves(ticket, now) - self._light_share) / SHARE_MEMORY
        self._missed -= self._missed / SHARE_MEMORY

    def serves(self, ticket: Ticket, now: float) -> bool:
        """Whether the call is one of those for which slots are kept. If so, they go on being."""
        if light := self._weight(ticket) < LIGHT and cannot_wait(ticket, self._slots):
            self._priority = ticket.priority
            self._until = _in_use_until(self._slots, now)
        return light

    def blocked(self, ticket: Ticket, now: float) -> None:
        self._heaviest = self.holders.most(self._slots.in_flight)
        if self.serves(ticket, now) and cannot_wait(ticket, self._slots):
            self._missed = min(self._missed + 1, _most(self._slots.capacity(now)))

    def expired(self, now: float) -> bool:
        return now >= self._until

    def _weight(self, ticket: Ticket) -> float:
        """What its holder would have with this call, over what the heaviest would."""
        held = self.holders.held(self._holder_of(ticket), self._slots.in_flight)
        return min(1.0, (held + 1) / (min(self._heaviest, self._slots.in_flight) + 1))
