"""Whether the code that leaves a batch's block can safely wait for its calls to end."""

import sys
import weakref
from collections.abc import Callable

from .._engine.lock import lock


class ExitGuard:
    """A block inside a dropped generator is left by the garbage collector.

    The collector runs on any thread, at any point, perhaps under a lock that the calls need in
    order to end. It clears its weak references to garbage before it runs a finalizer (PEP 442),
    which is how a batch knows.

    Args:
        batch: What the user holds.
        on_dropped: Called when that is freed. It must take no lock.
    """

    def __init__(self, batch: object, on_dropped: Callable[[], object]) -> None:
        self._batch = weakref.ref(batch, lambda _: on_dropped())

    def may_wait(self) -> bool:
        if self._batch() is None or sys.is_finalizing():  # at exit, daemon threads never run again
            return False
        # The generator may be garbage while the batch is not.
        return not (lock.is_delivering() or lock.is_deciding())
