"""Who sets the limit: the policy, within its bounds, unless an operator has stepped in."""

import math
import time

from . import _checks
from ._journal import Adjustment, Journal
from ._permit import OpenPermits
from ._policies.protocol import Load, Policy
from ._semaphore import Semaphore
from ._window import Window, quantile

DEFAULT_LIMIT = 20
LONGEST_INTERVAL = 1.0  # seconds between ticks, whatever the policy asks, for the log's sake


class Governor:
    def __init__(
        self,
        policy: Policy,
        initial_limit: int | None,
        min_limit: int,
        max_limit: int,
        max_step: int | None,
        slots: Semaphore,
        window: Window,
        journal: Journal,
    ) -> None:
        self._min = _checks.whole("min_limit", min_limit)
        self._max = _checks.whole("max_limit", max_limit)
        if min_limit > max_limit:
            raise ValueError(f"min_limit ({min_limit}) must not be over max_limit ({max_limit})")
        if initial_limit is None:
            initial_limit = self._bounded(DEFAULT_LIMIT)
        elif self._bounded(_checks.whole("initial_limit", initial_limit)) != initial_limit:
            raise ValueError(
                f"initial_limit must be from min_limit ({min_limit}) to max_limit ({max_limit}),"
                f" not {initial_limit}"
            )
        self._max_step = max_limit if max_step is None else _checks.whole("max_step", max_step)
        if isinstance(policy, type) or not callable(getattr(policy, "start", None)):
            raise TypeError(f"policy must be a policy object such as AIMD(), not {policy!r}")
        self._slots, self._window, self._journal = slots, window, journal
        self._unpinned = initial_limit
        self.controller = policy.start()
        self.pinned: int | None = None
        self.blocked, self.overridden = 0, False  # since the last tick
        self.due = -math.inf

    @property
    def limit(self) -> int:
        return self._unpinned if self.pinned is None else self.pinned

    def resize(self, limit: int) -> None:
        old, self._unpinned = self.limit, self._bounded(limit)
        self.overridden = True
        self._note(old, "set by resize()")

    def pin(self, limit: int | None) -> None:
        if limit != self.pinned:
            old, self.pinned = self.limit, limit
            self.overridden = True
            self._note(old, "released by unpin()" if limit is None else "held by pin()")

    def tick(self, now: float, permits: OpenPermits) -> None:
        self.due = now + LONGEST_INTERVAL
        if self.pinned is not None:
            return
        slots, old = self._slots, self._unpinned
        load = Load(
            now=now,
            wall=time.time(),
            limit=old,
            min_limit=self._min,
            max_limit=self._max,
            in_flight=slots.in_flight,
            peak=slots.peak,
            waiting=slots.waiting,
            blocked=self.blocked,
            overridden=self.overridden,
            running=lambda: [(permit._began, permit._latency) for permit in permits.values()],
        )
        slots.peak, self.blocked, self.overridden = slots.in_flight, 0, False
        try:
            if (decision := self.controller.tick(load)) is not None:
                step = max(-self._max_step, min(self._max_step, int(decision.limit) - old))
                self._unpinned = self._bounded(old + step)
                self._note(old, decision.reason, decision.routine)
            self.due = now + min(LONGEST_INTERVAL, self.controller.interval)
        except Exception:
            self._journal.policy_failed(now)

    def _bounded(self, limit: int) -> int:
        return max(self._min, min(self._max, limit))

    def _note(self, old: int, reason: str, routine: bool = False) -> None:
        if self.limit != old:
            window = self._window
            figures = len(window), quantile(window.latencies(), 0.95), window.error_rate
            change = Adjustment(
                old, self.limit, reason, time.time(), self._slots.in_flight, *figures
            )
            self._journal.adjusted(change, routine)
