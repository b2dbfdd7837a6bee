"""Which open response a request may borrow its slot from: one of its own task's, at its host."""

import weakref
from collections.abc import Hashable

from .._runtime.call import Call


def holder(owner: object, host: str) -> Hashable:
    """A task or a thread, at a host. Weak, or a task whose result is a response would never go."""
    return weakref.ref(owner), host


class Lenders:
    """Threads need no lock: only a holder's own thread adds to its entry."""

    def __init__(self) -> None:
        self.forked()

    def forked(self) -> None:
        self._open: dict[Hashable, dict[Call, None]] = {}

    def offer(self, holder: Hashable, call: Call) -> None:
        self._open.setdefault(holder, {})[call] = None

    def withdraw(self, holder: Hashable, call: Call) -> None:
        if (offered := self._open.get(holder)) is not None:
            offered.pop(call, None)
            if not offered:
                self._open.pop(holder, None)

    def find(self, holder: Hashable) -> Call | None:
        if (offered := self._open.get(holder)) is None:
            return None
        return next((call for call in offered.copy() if call.can_lend), None)
