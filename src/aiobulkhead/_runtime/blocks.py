"""Matching the end of a bare `with bulkhead:` to its start, since `__exit__` gets no token.

A `with` statement enters and leaves from one frame. An exit stack or a wrapper does not, and then
the match can be a guess. A guess still frees exactly one slot, but records no sample.
"""

import dis
import inspect
import threading
from collections import OrderedDict
from types import FrameType

from .._engine.ticket import RUNNING, Ticket
from .._types import Outcome
from .waiters import current_owner

MOST_RECENT = 32  # blocks that are kept with no lock, in a dict that therefore cannot be shrunk

_RETURNS = frozenset(code for name, code in dis.opmap.items() if name.startswith("RETURN"))


class Blocks:
    """Open blocks move from `_recent` to `_older`, or to an index if no `with` will end them."""

    __slots__ = ("_index", "_lock", "_older", "_recent")

    def __init__(self) -> None:
        # By the frame that entered them.
        self._recent: dict[FrameType, Ticket] = {}
        self._older: dict[FrameType, Ticket] = {}
        self._index: _Index | None = None
        self._lock = threading.RLock()

    def open(self, frame: FrameType, ticket: Ticket) -> None:
        if frame in self._recent or len(self._recent) >= MOST_RECENT:
            with self._lock:
                self._age()
        self._recent[frame] = ticket

    def close(self, frame: FrameType, exc: BaseException | None) -> Ticket | None:
        """Take out the block that is ending."""
        if (ticket := self._recent.pop(frame, None)) is not None:
            return ticket
        with self._lock:
            if (ticket := self._older.pop(frame, None)) is not None:
                if not self._older:
                    self._older.clear()  # an empty dict keeps the memory of its busiest moment
                return ticket
            self._age()
            if (index := self._index) is None or not index.has_block_of(frame):
                index = self._index_older()
            ticket = index.take(frame, exc)
            if not (index.by_frame or index.orphans):
                self._index = None
            return ticket

    def retire_abandoned(self) -> None:
        """Some calls have been ended for them. If their blocks ever end, that must free nothing."""
        with self._lock:
            self._age()
            self._index_older().retire_abandoned()

    def forked(self) -> None:
        self._lock = threading.RLock()
        self.retire_abandoned()

    def _age(self) -> None:
        for frame in self._recent.copy():
            if frame in self._older:  # a nested block, and only the index can hold both
                self._index_older()
            if (ticket := self._recent.pop(frame, None)) is None:
                continue
            if _has_returned(frame):
                self._add_to_index(frame, ticket)
            else:
                self._older[frame] = ticket

    def _index_older(self) -> "_Index":
        for frame in self._older.copy():
            if (ticket := self._older.pop(frame, None)) is not None:
                self._add_to_index(frame, ticket)
        self._older.clear()
        return self._index or _Index()

    def _add_to_index(self, frame: FrameType, ticket: Ticket) -> None:
        index = self._index or _Index()
        index.add(frame, ticket)
        self._index = index  # only now, since a finalizer's exit drops an empty index


class _Index:
    """A block is *loose* once the frame that entered it has returned: no `with` will end it."""

    def __init__(self) -> None:
        self.by_frame: dict[FrameType, list[Ticket]] = {}
        self.orphans = 0  # loose blocks that were abandoned
        self._open: OrderedDict[Ticket, FrameType] = OrderedDict()  # oldest first
        self._loose: OrderedDict[Ticket, None] = OrderedDict()
        self._loose_by_owner: dict[int, OrderedDict[Ticket, None]] = {}
        # After a guess, those that are left may be the wrong ones. None stands for every owner.
        self._doubted: set[int | None] = set()

    def add(self, frame: FrameType, ticket: Ticket) -> None:
        self.by_frame.setdefault(frame, []).append(ticket)
        self._open[ticket] = frame
        if _has_returned(frame):
            self._loose[ticket] = None
            self._loose_by_owner.setdefault(ticket.owner, OrderedDict())[ticket] = None

    def has_block_of(self, frame: FrameType) -> bool:
        """Whether it holds a block of that frame, or a loose one of this task or thread."""
        return frame in self.by_frame or self._owner() in self._loose_by_owner

    def take(self, frame: FrameType, exc: BaseException | None) -> Ticket | None:
        if frame in self.by_frame:
            return self._remove(self.by_frame[frame][-1], frame)
        if self.orphans and _is_collection(exc):
            self.orphans -= 1
            return None
        if not self._open:
            return None
        doubt: int | None = None
        if own := self._loose_by_owner.get(owner := self._owner()):
            ticket, sure, doubt = next(reversed(own)), len(own) == 1, owner
        elif len(self._loose) == 1 and None not in self._doubted:
            ticket, sure = next(iter(self._loose)), True
        elif not self._loose and (callers := self._on_the_stack(frame)):
            ticket, sure = callers[-1], len(callers) == 1
        else:
            # No block matches, so release the oldest. Its own exit will then have to guess too.
            ticket, sure = next(iter(self._open)), len(self._open) == 1
        if not sure or doubt in self._doubted:
            self._doubted.add(doubt)
            ticket.judge(Outcome.IGNORE)
        return self._remove(ticket, self._open[ticket])

    def retire_abandoned(self) -> None:
        for ticket, frame in list(self._open.items()):
            if ticket.state is not RUNNING:
                if ticket in self._loose:
                    self.orphans += 1
                    self._remove(ticket, frame)
                else:
                    del self._open[ticket]  # only its own frame can find it now

    def _owner(self) -> int:
        """A plain `with` is its thread's, even inside a task."""
        task = current_owner()
        return task if task in self._loose_by_owner else threading.get_ident()

    def _on_the_stack(self, frame: FrameType | None) -> list[Ticket]:
        """Blocks entered by hand in a function that has since called the exit stack."""
        while frame is not None and frame not in self.by_frame:
            frame = frame.f_back
        tickets = self.by_frame[frame] if frame is not None else []
        return [ticket for ticket in tickets if ticket in self._open]

    def _remove(self, ticket: Ticket, frame: FrameType) -> Ticket:
        self.by_frame[frame].remove(ticket)
        if not self.by_frame[frame]:
            del self.by_frame[frame]
        self._open.pop(ticket, None)
        if ticket in self._loose:
            del self._loose[ticket], self._loose_by_owner[ticket.owner][ticket]
            if not self._loose_by_owner[ticket.owner]:
                del self._loose_by_owner[ticket.owner]
                self._doubted.discard(ticket.owner)
        if not self._open:
            self._doubted.clear()
        return ticket


def _has_returned(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] in _RETURNS


def _is_collection(exc: BaseException | None) -> bool:
    """Whether a coroutine is being closed, which happens to no task that can still run."""
    if not isinstance(exc, GeneratorExit) or exc.__traceback__ is None:
        return False
    return bool(exc.__traceback__.tb_frame.f_code.co_flags & inspect.CO_COROUTINE)
