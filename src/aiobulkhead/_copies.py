"""Pickling as settings: how all the copies of an object in one process are the same object.

A bulkhead, a group, an adapter or a shared limit is registered under a random identity when it is
made. Its pickle holds that identity and its settings. Unpickling looks the identity up, and builds
an object only if this process has none. A forked child inherits the registry, and so finds the
objects that it inherited.
"""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

from ._runtime.fork import on_fork

T = TypeVar("T", bound="OnePerProcess")

# Nothing refers to a worker's copy between two tasks, so the ones received last are kept alive.
# With fewer, a job with many bulkheads would give each task a fresh limit and a full quota.
MOST_KEPT = 1000


class OnePerProcess:
    """Notes the constructor's arguments, from which another process can build its own copy."""

    _identity: str
    _is_copy: bool  # it was unpickled here, or inherited through a fork
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._identity, self._is_copy = os.urandom(12).hex(), False
        # A list, such as that of the quotas, may be changed once the constructor has read it.
        self._arguments = args, {k: v.copy() if type(v) is list else v for k, v in kwargs.items()}
        _registry.objects[self._identity] = self
        return self

    def _recipe(self) -> "Recipe[Self]":
        return Recipe(self._identity, type(self), *self._arguments)

    def _become_copy(self) -> None:
        """This is not the process that it was made in."""
        self._is_copy = True

    # Like a logger, it is its own copy. Copying a configuration must not double a limit in it.

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


class Recipe(NamedTuple, Generic[T]):
    """What is pickled: which object is meant, and how to build it."""

    identity: str
    build: Callable[..., T]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def receive(recipe: Recipe[T]) -> T:
    """This process's object of that identity, which is built if there is none."""
    identity, objects, kept = recipe.identity, _registry.objects, _registry.kept
    with _registry.lock:  # a worker's threads may unpickle their first tasks at the same moment
        found: T | None = objects.get(identity)
        if found is None:
            found = objects[identity] = kept[identity] = recipe.build(*recipe.args, **recipe.kwargs)
            objects.pop(found._identity)  # noqa: SLF001
            found._identity = identity  # noqa: SLF001
            mark_as_copy(found)
            if len(kept) > MOST_KEPT:
                kept.popitem(last=False)
        elif identity in kept:
            kept.move_to_end(identity)
        return found


def mark_as_copy(item: OnePerProcess) -> None:
    if not item._is_copy:  # noqa: SLF001
        item._become_copy()  # noqa: SLF001


class _Registry:
    def __init__(self) -> None:
        self.objects: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self.kept: OrderedDict[str, object] = OrderedDict()  # least recently received first
        self.lock = threading.RLock()

    def forked(self) -> None:
        self.lock = threading.RLock()
        for item in list(self.objects.values()):
            mark_as_copy(item)


_registry = _Registry()
on_fork(_registry.forked)


class Assignment(NamedTuple):
    """A value given to a live setting. Where two copies meet, the later assignment wins."""

    value: Any
    at: float  # on the wall clock, which processes have in common

    @classmethod
    def after(cls, previous: "Assignment | None", value: object) -> Self:
        """One made now. It is later than `previous` even if the clock has stepped back."""
        return cls(value, time.time() if previous is None else max(time.time(), previous.at + 1e-6))


Assignments = dict[str, Assignment]  # by the setting's name


def later_ones(received: Assignments, own: Assignments) -> list[tuple[str, Assignment]]:
    """The received assignments that replace a copy's own, in the order that they were made."""
    later = [(key, new) for key, new in received.items() if key not in own or new.at > own[key].at]
    return sorted(later, key=lambda item: item[1].at)
