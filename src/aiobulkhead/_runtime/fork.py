"""A child process inherits locks and slots whose holders it does not have."""

import os
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def forked(self) -> None:
        """Start afresh: this is the child, and only the thread that forked is left."""


_watched: WeakSet[Forkable] = WeakSet()


def after_fork(item: Forkable) -> None:
    _watched.add(item)


def _in_child() -> None:
    for item in list(_watched):
        item.forked()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_in_child)
