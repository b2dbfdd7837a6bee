"""Counters and histograms in files that prometheus_client's multiprocess mode sums.

The files are mapped into memory, so a count is still one addition, and outlives a killed process.
"""

import mmap
import os
import secrets
import threading
from collections.abc import Callable, MutableSequence, Sequence
from pathlib import Path
from typing import cast

from prometheus_client.mmap_dict import MmapedDict, mmap_key

from .._journal import logger
from .prometheus import SUM, Cells, Family, Store

NUMBER_SIZE = 8  # bytes


class FileStore(Store):
    """The files of one process."""

    def __init__(self, directory: Path, on_use: Callable[[], None]) -> None:
        self._directory, self._on_use = directory, on_use
        self.start_afresh()

    def start_afresh(self) -> None:
        self._owner = f"aiobulkhead-{os.getpid()}-{secrets.token_hex(4)}"  # pids are reused
        self._files: dict[str, _File] = {}
        self._lock = threading.RLock()
        self._has_failed = False

    def used(self) -> None:
        self._on_use()

    def cells(self, family: Family, label: str, values: Sequence[str], shared: bool) -> Cells:
        name = f"{family.type}_{self._owner}{'-shared' if shared else ''}.db"
        try:
            with self._lock:
                if name not in self._files:
                    self._files[name] = _File(self._directory / name)
                return self._files[name].cells([_key(family, label, value) for value in values])
        except OSError:
            if not self._has_failed:
                self._has_failed = True
                logger.exception("cannot write to PROMETHEUS_MULTIPROC_DIR; counts will be missing")
            return super().cells(family, label, values, shared)


def _key(family: Family, label: str, value: str) -> str:
    labels = {"bulkhead": label, family.detail: str(value)}
    if family.type == "counter":
        suffix = "_total"
    elif value == SUM:
        suffix, labels = "_sum", {"bulkhead": label}
    else:
        suffix = "_bucket"
    return mmap_key(family.name, family.name + suffix, [*labels], [*labels.values()], family.text)


class _File:
    """The client lays the file out, and says where in it each number is."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._layout = MmapedDict(str(path))  # type: ignore[no-untyped-call]
        self._numbers: MutableSequence[float] = []

    def cells(self, keys: list[str]) -> Cells:
        for key in keys:
            self._layout.read_value(key)  # type: ignore[no-untyped-call]  # adds it if it is new
        entries = MmapedDict.read_all_values_from_file(self._path)  # type: ignore[no-untyped-call]
        offsets = {key: offset for key, _, _, offset in entries}
        places = tuple(offsets[key] // NUMBER_SIZE for key in keys)
        if max(places) >= len(self._numbers):  # it has grown; the older mappings stay valid
            with self._path.open("r+b") as file:
                view = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
            self._numbers = cast("MutableSequence[float]", view)
        return Cells(self._numbers, places)
