"""Bulkheads by name, and their lifetime."""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from . import _checks
from ._adjuster import Adjuster
from ._bulkhead import Bulkhead
from ._errors import Reason

# Bulkheads that one clean-up may pass over, so that a group that is all in use stays O(1).
MOST_SKIPPED = 100


class BulkheadGroup(Mapping[str, Bulkhead]):
    """Creates bulkheads on demand. `defaults` are `Bulkhead`'s keyword arguments.

    `async with group` runs the task that ticks its members while their calls hang.
    """

    def __init__(self, *, max_size: int = 10_000, **defaults: Any) -> None:
        self._max_size = _checks.whole("max_size", max_size)
        unshared = dict(defaults)
        shared = unshared.pop("shared", None)
        Bulkhead("", **unshared)  # bad settings fail here, not at first use
        if shared is not None and not hasattr(shared, "_attach"):
            raise TypeError(f"shared must be a SharedLimit, not {shared!r}")
        self._defaults = defaults
        self._added: dict[str, Bulkhead] = {}
        self._created: OrderedDict[str, Bulkhead] = OrderedDict()  # least recently used first
        self._on_join: list[Callable[[Bulkhead], None]] = []
        self._adjuster = Adjuster()
        self._entered = 0

    # A Mapping would be false when empty, and equal to any other empty group.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, name: str) -> Bulkhead:
        return self._added[name] if name in self._added else self._created[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._added, *self._created])

    def __len__(self) -> int:
        return len(self._added) + len(self._created)

    def add(self, bulkhead: Bulkhead) -> Bulkhead:
        """Make `bulkhead` a member for good, and return it."""
        if not isinstance(bulkhead, Bulkhead):
            raise TypeError(f"bulkhead must be a Bulkhead, not {bulkhead!r}")
        member = self.get(bulkhead.name)
        if member is None:
            self._join(bulkhead)
        elif member is not bulkhead:
            raise ValueError(f"the group already has another bulkhead named {bulkhead.name!r}")
        self._added[bulkhead.name] = bulkhead
        self._created.pop(bulkhead.name, None)
        return bulkhead

    def bulkhead(self, name: str, **options: Any) -> Bulkhead:
        """The member of that name, made with `options` over the defaults if there is none."""
        if name in self._created:
            self._created.move_to_end(name)
        elif name not in self._added:
            settings = {**self._defaults, **options}
            # A cap among the defaults applies to each member by itself.
            shared = None if "shared" in options else settings.pop("shared", None)
            bulkhead = Bulkhead(name, **settings)
            if shared is not None:
                shared._attach(bulkhead, name)
            self._trim(room=1)
            self._created[name] = bulkhead
            self._join(bulkhead)
        return self[name]

    async def __aenter__(self) -> Self:
        if asyncio._get_running_loop() is None:
            raise RuntimeError("a BulkheadGroup needs asyncio; trio is not supported")
        if not self._adjuster.running:
            self._entered = 0  # whoever entered in a loop that has closed will never leave
            self._adjuster.start(self._trim)
        self._entered += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._entered -= 1
        if not self._entered:
            await self._adjuster.stop()

    def _join(self, bulkhead: Bulkhead) -> None:
        bulkhead._on_tick += (self._adjuster.watch,)
        self._adjuster.watch(bulkhead)
        for callback in self._on_join:
            callback(bulkhead)

    def _trim(self, room: int = 0) -> None:
        skips = min(MOST_SKIPPED, len(self._created))
        while skips and len(self._created) + room > self._max_size:
            name = next(iter(self._created))
            if _must_keep(self._created[name]):
                self._created.move_to_end(name)
            # Let go of it: if it lives on, the user still refers to it.
            elif (survivor := weakref.ref(self._created.pop(name))()) is not None:
                self._created[name] = survivor
            else:
                continue
            skips -= 1


def _must_keep(bulkhead: Bulkhead) -> bool:
    in_use = bulkhead.in_flight or bulkhead.waiting
    paused = bulkhead._tightest()[1] is Reason.PAUSED
    return bool(in_use or paused or bulkhead._governor.pinned is not None)
