"""The lines of the log about an endpoint that is down."""

import logging
import math
from collections.abc import Callable
from functools import partial

from .journal import REPEAT_SECONDS, logger


class OutageJournal:
    def __init__(self, name: str, outbox: list[Callable[[], object]]) -> None:
        """Lines go to the `outbox`, to be written once the engine's lock is free."""
        self._name, self._outbox = name, outbox
        self._warned_at, self._shown_as_down = -math.inf, False

    def down(self, cause: str, now: float) -> None:
        if not self._shown_as_down and now - self._warned_at >= REPEAT_SECONDS:
            self._warned_at, self._shown_as_down = now, True
            message = "endpoint %r %s, and gets only probes while another endpoint is up"
            self._outbox.append(partial(logger.log, logging.WARNING, message, self._name, cause))

    def up(self, seconds: float) -> None:
        if self._shown_as_down:
            self._shown_as_down = False
            message = "endpoint %r is back in use, after %.0f s"
            self._outbox.append(partial(logger.log, logging.INFO, message, self._name, seconds))
