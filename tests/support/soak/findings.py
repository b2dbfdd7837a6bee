"""What a soak has seen."""

import asyncio
import gc
import logging
import threading
from collections import Counter
from collections.abc import Callable


class Findings(logging.Handler):
    """Also a log handler, since an exception that is only logged would otherwise pass."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.endings: Counter[tuple[str, str]] = Counter()  # by who called and how it ended
        self.faults: list[str] = []
        self.memory: list[int] = []  # allocated blocks after each round
        self._counting = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.faults.append(self.format(record))

    def count(self, caller: str, ending: str) -> None:
        with self._counting:
            self.endings[caller, ending] += 1

    async def expect(self, what: str, expected: int, measure: Callable[[], int]) -> None:
        for _ in range(100):
            gc.collect()
            if (found := measure()) == expected:
                return
            await asyncio.sleep(0.1)
        self.faults.append(f"{what}: {found}, not {expected}")
