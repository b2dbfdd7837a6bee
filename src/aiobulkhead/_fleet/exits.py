"""Calling back when this process ends, even as a worker that never runs `atexit` handlers."""

import multiprocessing.util
import os
import sys
from collections.abc import Callable
from weakref import WeakMethod

_callbacks: set[WeakMethod[Callable[[], None]]] = set()
_hooked_in: int | None = None  # a process id, since a parent's hooks do not run in its children


def at_exit(method: Callable[[], None]) -> None:
    """Call a bound method, if its object is still alive. It may be called more than once."""
    global _hooked_in
    _callbacks.add(WeakMethod(method, _callbacks.discard))
    if _hooked_in == os.getpid():
        return
    _hooked_in = os.getpid()
    # multiprocessing runs these at the end of its children, and from `atexit` in any other process.
    multiprocessing.util.Finalize(None, _call_all, exitpriority=0)
    # Celery's prefork children end with os._exit, just after this signal.
    if (celery_signals := sys.modules.get("celery.signals")) is not None:
        celery_signals.worker_process_shutdown.connect(_call_all)


def _call_all(**signal_arguments: object) -> None:
    for reference in _callbacks.copy():
        if (method := reference()) is not None:
            method()
