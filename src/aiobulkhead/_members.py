"""Which bulkheads a group holds, and which it lets go of when there are too many."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, ref

from ._bulkhead import Bulkhead, runtime_of
from ._engine.readings import is_forgettable
from ._runtime.adjuster import Adjuster
from ._runtime.fork import after_fork
from ._warnings import Warnings

# Bulkheads that one clean-up may pass over, so that a group that is all in use stays O(1).
MOST_SKIPPED = 100


class Members:
    def __init__(self, max_size: int, defaults: dict[str, Any]) -> None:
        self.defaults = defaults  # the settings of those that the group makes
        self.lock = threading.RLock()
        self.adjuster = Adjuster()
        self.warnings = Warnings()
        self.on_join: list[Callable[[Bulkhead], None]] = []
        self._max_size = max_size
        self._added: dict[str, Bulkhead] = {}
        self._created: OrderedDict[str, Bulkhead] = OrderedDict()  # least recently used first
        # Idle ones that were let go. While a user still holds one, its name must not get a second.
        self._released: WeakValueDictionary[str, Bulkhead] = WeakValueDictionary()
        after_fork(self)

    def __len__(self) -> int:
        return len(self._added) + len(self._created) + len(self._released)

    def all(self) -> dict[str, Bulkhead]:
        with self.lock:
            return {**self._added, **self._created, **dict(self._released.items())}

    def added(self) -> list[Bulkhead]:
        with self.lock:
            return list(self._added.values())

    def get(self, name: str) -> Bulkhead | None:
        with self.lock:
            return self._created.get(name) or self._added.get(name) or self._released.get(name)

    def use(self, name: str) -> Bulkhead | None:
        """Like `get`, and the member is now the last to be let go."""
        with self.lock:
            if (member := self._created.get(name)) is not None:
                self._created.move_to_end(name)
                return member
            return self._added.get(name) or self._take_back(name)

    def add(self, bulkhead: Bulkhead, for_good: bool) -> None:
        name = bulkhead.name
        with self.lock:
            is_new = self.use(name) is None
            if for_good:
                self._added[name] = bulkhead
                self._created.pop(name, None)
            else:
                self.trim(room=1)
                self._created[name] = bulkhead
            if is_new:
                limiter = runtime_of(bulkhead).limiter
                limiter.on_tick.append(partial(_ticked, ref(self), name))
                self.adjuster.watch(limiter)
                for callback in self.on_join:
                    callback(bulkhead)

    def trim(self, room: int = 0) -> None:
        with self.lock:
            # Those let go may only be waiting for the collector, so they never crowd out the rest.
            size = len(self._created) + min(len(self._released), self._max_size // 2)
            excess, now = size + room - self._max_size, time.monotonic()
            skips = min(MOST_SKIPPED, len(self._created))
            while excess > 0 and skips and self._created:
                name = next(iter(self._created))
                if not is_forgettable(runtime_of(self._created[name]).limiter, now):
                    self._created.move_to_end(name)
                    skips -= 1
                else:
                    self._released[name] = self._created.pop(name)
                    excess -= 1

    def ticked(self, name: str) -> None:
        with self.lock:
            member = self._take_back(name) or self.get(name)
        if member is not None:
            self.adjuster.watch(runtime_of(member).limiter)

    def forked(self) -> None:
        self.lock = threading.RLock()

    def _take_back(self, name: str) -> Bulkhead | None:
        if (member := self._released.pop(name, None)) is not None:
            self._created[name] = member
        return member


def _ticked(members: ref[Members], name: str) -> None:
    # Weakly, or every member would be in a cycle and outlive its release.
    if (alive := members()) is not None:
        alive.ticked(name)
