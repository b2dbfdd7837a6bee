"""A child process inherits locks and slots whose holders it does not have."""

import os
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

from .._engine.lock import lock


class Forkable(Protocol):
    def forked(self) -> None:
        """Start afresh: this is the child, and only the thread that forked is left."""


_watched: WeakSet[Forkable] = WeakSet()


def after_fork(item: Forkable) -> None:
    """Call its `forked` in each child, for as long as it lives."""
    _watched.add(item)


def on_fork(callback: Callable[[], object]) -> None:
    """Call back in each child, for good."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=callback)


def _in_child() -> None:
    lock.forked()  # first, since the others may take it
    for item in list(_watched):
        item.forked()


on_fork(_in_child)
