"""One process's part in prometheus_client's multiprocess mode.

A scrape reaches one worker, which cannot ask the others. So each has a thread that writes its
gauges, and removes those of the workers that have died.
"""

import atexit
import fcntl
import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import prometheus_client
from prometheus_client.multiprocess import mark_process_dead

from .._journal import logger
from .catalog import GAUGES, Gauge
from .files import FileStore
from .prometheus import Series, gauge_labels, gauge_name
from .roster import Roster

PERIOD = 0.25  # seconds by which a gauge may lag
MOST_BUSY = 0.02  # of the time; thousands of bulkheads lengthen the period instead


class Worker:
    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise ValueError(f"PROMETHEUS_MULTIPROC_DIR is not a directory: {str(directory)!r}")
        self._store = FileStore(directory, self._on_use)
        self.roster = Roster(partial(Series, self._store))
        self._gauges = {gauge: _ClientGauge(gauge) for gauge in GAUGES}
        self._directory = directory
        self._lock_file: BinaryIO | None = None
        self._thread: threading.Thread | None = None
        self._has_served = self._has_failed = False
        # Held over a fork, or the child could inherit the client's own lock in mid-write.
        self._lock = threading.RLock()
        self._starting = threading.Lock()
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
            after_in_parent=self._after_fork_in_parent,
            after_in_child=self._after_fork_in_child,
        )
        atexit.register(lambda: self._bury(os.getpid()))

    def start(self) -> None:
        self._start_thread()
        self._publish()

    def _on_use(self) -> None:
        self._has_served = True
        self._start_thread()

    def _start_thread(self) -> None:
        # Called under a bulkhead's lock too, so it waits for none of ours.
        if self._starting.acquire(blocking=False):
            self._thread = threading.Thread(target=self._run, name="aiobulkhead", daemon=True)
            self._thread.start()

    def _after_fork_in_parent(self) -> None:
        """One that has made no call is a server's master, whose limits are nobody's."""
        try:
            if not self._has_served:
                self._thread, self._starting = None, threading.Lock()
                with suppress(OSError):
                    for gauge in self._gauges.values():
                        gauge.write({})
        finally:
            self._lock.release()

    def _after_fork_in_child(self) -> None:
        """A master's child is a worker. A worker's child counts only if it makes a call."""
        is_worker = not self._has_served
        self._lock, self._starting = threading.RLock(), threading.Lock()
        self._thread = self._lock_file = None
        self._has_served = False
        self._store.start_afresh()
        for series in self.roster.series().values():
            series.detach()
            if is_worker:
                series.tallies[-1].attach()
        if is_worker:
            self._start_thread()

    def _run(self) -> None:
        while True:
            began = time.thread_time()
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                self._publish()
            time.sleep(max(PERIOD, (time.thread_time() - began) / MOST_BUSY))

    def _publish(self) -> None:
        with self._lock:
            try:
                self._lock_file = self._lock_file or self._lock_own_file()
                for gauge, written in self._gauges.items():
                    written.write(self.roster.read(gauge))
                self._bury_the_dead()
            except Exception:
                if not self._has_failed:
                    self._has_failed = True
                    logger.exception("cannot write gauges to PROMETHEUS_MULTIPROC_DIR")

    def _lock_own_file(self) -> BinaryIO:
        """The system frees this lock however the process ends, and no child inherits it."""
        path = self._directory / f"aiobulkhead_{os.getpid()}.new"
        file = path.open("wb")
        fcntl.lockf(file, fcntl.LOCK_EX)
        path.replace(path.with_suffix(".lock"))
        return file

    def _bury_the_dead(self) -> None:
        for path in self._directory.glob("aiobulkhead_*.lock"):
            pid = path.stem.partition("_")[2]
            if pid != str(os.getpid()):  # closing our own file would free its lock
                # It is locked, or another worker was here first.
                with suppress(OSError), path.open("r+b") as file:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._bury(pid)

    def _bury(self, pid: int | str) -> None:
        with suppress(OSError):
            mark_process_dead(pid, self._directory)  # type: ignore[no-untyped-call]
            (self._directory / f"aiobulkhead_{pid}.lock").unlink()


class _ClientGauge:
    """The client's own gauge, so that `mark_process_dead` knows its file."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = prometheus_client.Gauge(
            gauge_name(gauge),
            gauge.text,
            gauge_labels(gauge),
            registry=None,
            multiprocess_mode="livemax" if gauge.merge is max else "livesum",
        )
        self._written: set[tuple[str, ...]] = set()

    def write(self, values: dict[tuple[str, ...], float]) -> None:
        # A series cannot be taken out of the client's file, so one that has ended reads 0.
        for labels in (*values, *(self._written - values.keys())):
            self._gauge.labels(*labels).set(values.get(labels, 0))
        self._written = set(values)
