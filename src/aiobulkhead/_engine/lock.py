"""The lock under which the engine decides, and the work that is put off until it is free.

All bulkheads share it, because one admission can depend on several of them, as it does under a
total over all hosts. A lock for each would have to be taken in a fixed order, which a finalizer,
since it can run anywhere, would break. Nothing blocks under this lock, so no bulkhead waits
for another.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

Subject = TypeVar("Subject")
T = TypeVar("T")


class EngineLock:
    __slots__ = ("_busy", "_delivering", "_mutex", "outbox")

    def __init__(self) -> None:
        # Log lines and callbacks, which may block or use a bulkhead. Append only under the lock.
        self.outbox: list[Callable[[], object]] = []
        self.forked()

    def forked(self) -> None:
        """Start afresh in a child process, where whoever held the lock is gone."""
        self._mutex, self._busy = threading.RLock(), False
        self._delivering: list[int] = []  # the threads that are running something from the outbox
        self.outbox.clear()

    def run(self, action: Callable[[Subject, float], T], subject: Subject, now: float) -> T | None:
        """Run `action(subject, now)` under the lock, and then whatever it has put in the outbox.

        A finalizer or a signal handler can call this in the middle of another action, on the same
        thread. Its own action is then put off until that one has ended, and None is returned.
        """
        # Every call passes here twice, and `with self._mutex` would double the cost of the lock.
        try:
            self._mutex.acquire()
            if self._busy:
                self.outbox.append(partial(self.run, action, subject, now))
                return None
            try:
                self._busy = True
                result = action(subject, now)
            finally:
                self._busy = False
            if not self.outbox:
                return result
            errands = self.outbox.copy()
            del self.outbox[: len(errands)]
        finally:
            try:  # noqa: SIM105
                self._mutex.release()
            except RuntimeError:  # Ctrl-C came while it waited for the lock
                pass
        self._deliver(errands)
        return result

    def is_deciding(self) -> bool:
        """Whether this thread is in the middle of an action, as only a finalizer can find it."""
        with self._mutex:
            return self._busy

    def outside(self, errand: Callable[[], object]) -> None:
        """Run what takes another lock: now, or first thing after this thread's action.

        That lock's holder may be running a finalizer, which waits for this one.
        """
        if self.is_deciding():
            self.outbox.insert(0, errand)
        else:
            errand()

    def is_delivering(self) -> bool:
        """Whether this thread is inside one of the engine's log lines or callbacks."""
        return threading.get_ident() in self._delivering

    def _deliver(self, errands: list[Callable[[], object]]) -> None:
        delivering, thread = self._delivering, threading.get_ident()
        delivering.append(thread)
        try:
            while errands:
                errands.pop(0)()
        finally:
            delivering.remove(thread)
            if errands:  # one of them raised, and the rest may include a release
                with self._mutex:
                    self.outbox += errands


lock = EngineLock()
