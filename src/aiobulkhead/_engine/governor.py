"""Who sets the limit: the policy, within its bounds, unless an operator has stepped in."""

import math
from collections.abc import Iterator

from .. import _checks
from .._policies.detail import DetailedController, DetailedLoad
from .._policies.protocol import Policy
from .._types import ADVICE, Adjustment, Outcome, Reason
from .._window import Window, quantile
from .events import Log
from .semaphore import Semaphore
from .ticket import Clock, Ticket

DEFAULT_LIMIT = 20
WINDOW = 100  # calls behind the quantiles and the error rate of stats()
LONGEST_INTERVAL = 1.0  # seconds between ticks, whatever the policy asks, for the log's sake
# For the warning's advice, a dependency struggles if latency is this many times the usual, this
# part of the calls fail, or the policy has cut the limit in this many seconds.
SLOW, FAILING, RECENT_CUT = 1.5, 0.05, 60.0

_SUCCESS = Outcome.SUCCESS  # a global is quicker to look up than an enum's member


def check_bounds(min_limit: int, max_limit: int) -> None:
    if _checks.whole("min_limit", min_limit) > _checks.whole("max_limit", max_limit):
        raise ValueError(f"min_limit ({min_limit}) must not be over max_limit ({max_limit})")


class Governor:
    """Feeds the policy, and keeps the semaphore's size at what it decides."""

    __slots__ = (
        *("_cut_at", "_detailed", "_max_step", "_ticked_at", "_unpinned", "blocked"),
        *("blocked_by_kind", "clock", "controller", "due", "log", "max_limit", "min_limit"),
        *("overridden", "pinned", "slots", "window"),
    )

    def __init__(
        self,
        policy: Policy,
        initial_limit: int | None,
        min_limit: int,
        max_limit: int,
        max_step: int | None,
        log: Log,
        clock: Clock,
    ) -> None:
        check_bounds(min_limit, max_limit)
        self.min_limit, self.max_limit = min_limit, max_limit
        if initial_limit is None:
            initial_limit = self._bounded(DEFAULT_LIMIT)
        elif self._bounded(_checks.whole("initial_limit", initial_limit)) != initial_limit:
            raise ValueError(
                f"initial_limit must be from min_limit ({min_limit}) to max_limit ({max_limit}),"
                f" not {initial_limit}"
            )
        self._max_step = None if max_step is None else _checks.whole("max_step", max_step)
        if isinstance(policy, type) or not callable(getattr(policy, "start", None)):
            raise TypeError(f"policy must be a policy object such as AIMD(), not {policy!r}")
        self.log, self.clock = log, clock
        self.slots, self.window = Semaphore(), Window(WINDOW, compact=True)
        self.controller = policy.start()
        self._detailed = (
            self.controller if isinstance(self.controller, DetailedController) else None
        )
        self.slots.size = self._unpinned = initial_limit
        self.pinned: int | None = None
        self.due = self._ticked_at = self._cut_at = -math.inf
        # Since the last tick.
        self.blocked = 0
        self.blocked_by_kind: dict[str | None, int] = {}
        self.overridden = False

    @property
    def baseline(self) -> float | None:
        return None if self._detailed is None else self._detailed.baseline

    def record(self, ticket: Ticket, latency: float, held: float, outcome: Outcome) -> None:
        self.window.record(latency, outcome is not _SUCCESS)
        try:
            if self._detailed is not None:
                self._detailed.observe(ticket, latency, held, outcome)
            else:
                self.controller.record(ticket.began, latency, held, outcome)
            # A 429 returns at once, and its slot must not be reused before the policy has seen it.
            if outcome is not _SUCCESS:
                soon = 0.0 if outcome is Outcome.OVERLOAD else self.controller.interval
                self.due = min(self.due, self._ticked_at + soon if soon else -math.inf)
        except Exception:
            self.log.policy_failed(ticket.began + held)

    def tick(self, now: float, waiting: int) -> None:
        self._ticked_at, self.due = now, now + LONGEST_INTERVAL
        self.log.tick(now)
        if self.pinned is not None:
            return
        slots, old = self.slots, self._unpinned
        load = DetailedLoad(
            now=now,
            wall=self.clock.time(),
            limit=old,
            min_limit=self.min_limit,
            max_limit=self.max_limit,
            in_flight=len(self.slots.running),
            peak=slots.peak,
            waiting=waiting,
            blocked=self.blocked,
            overridden=self.overridden,
            running=lambda: [(call.began, call.latency) for call in self._calls()],
            calls=self._calls,
            in_flight_by_kind=slots.kinds.everyone(slots.in_flight),
            blocked_by_kind=self.blocked_by_kind,
        )
        slots.peak, self.blocked, self.blocked_by_kind = len(self.slots.running), 0, {}
        self.overridden = False
        try:
            if (decision := self.controller.tick(load)) is not None:
                step = int(decision.limit) - old
                if self._max_step is not None:
                    step = max(-self._max_step, min(self._max_step, step))
                self._unpinned = self._bounded(old + step)
                if self._unpinned < old and not decision.routine:
                    self._cut_at = now
                self._apply(decision.reason, decision.routine)
            if self._detailed is not None:
                slots.kind_limits = self._detailed.kind_limits
            self.due = now + min(LONGEST_INTERVAL, self.controller.interval)
        except Exception:
            self.log.policy_failed(now)

    def resize(self, limit: int) -> None:
        self._unpinned, self.overridden = self._bounded(limit), True
        self._apply("set by resize()")

    def pin(self, limit: int | None) -> None:
        if limit != self.pinned:
            self.pinned, self.overridden, self.slots.kind_limits = limit, True, {}
            self._apply("released by unpin()" if limit is None else "held by pin()")

    def bound(self, min_limit: int, max_limit: int) -> None:
        self.min_limit, self.max_limit = min_limit, max_limit
        if (limit := self._bounded(self._unpinned)) != self._unpinned:
            self._unpinned, self.overridden = limit, True
            self._apply("moved inside min_limit and max_limit")

    def advice(self, reason: Reason, now: float) -> str:
        """What to do about refusals. Under overload, a longer wait would make things worse."""
        queued = reason in (Reason.TIMEOUT, Reason.QUEUE_FULL, Reason.SHED)
        if not queued and reason not in (Reason.FULL, Reason.RESERVED):
            return ADVICE[reason]
        if self.pinned is not None:
            return "the limit is pinned; pin it higher, or call unpin()"
        if self._struggling(now):
            # Not "the dependency": the limit may be a server's own.
            return "what it guards is overloaded and refusing helps it; send less or add capacity"
        if not len(self.window):
            return "no call has finished yet; if this is a burst at start-up, raise initial_limit="
        if self._unpinned == self.max_limit:
            return "calls look healthy and the limit is at its bound; raise max_limit"
        if queued:
            return (
                "calls arrive faster than they finish; send less or add capacity,"
                " and raise the limit only if latency is normal"
            )
        return "calls look healthy so far; for bursts, pass max_wait= or raise initial_limit="

    def _struggling(self, now: float) -> bool:
        latencies = self.window.latencies()
        ages = sorted(now - call.began for call in self._calls() if call.latency is None)
        return (
            now - self._cut_at < RECENT_CUT
            or bool(self.slots.kind_limits)
            or self.window.error_rate > FAILING
            or quantile(latencies, 0.5) > SLOW * (self.baseline or math.inf)
            or quantile(ages, 0.5) > SLOW * (quantile(latencies, 0.95) or math.inf)
        )

    def _calls(self) -> Iterator[Ticket]:
        return (ticket for ticket in self.slots.running if not ticket.on_hold)

    def _bounded(self, limit: int) -> int:
        return max(self.min_limit, min(self.max_limit, limit))

    def _apply(self, reason: str, routine: bool = False) -> None:
        old, new = self.slots.size, self._unpinned if self.pinned is None else self.pinned
        if new != old:
            self.slots.size, window = new, self.window
            figures = len(window), window.figures(0.95)[0], window.error_rate
            change = Adjustment(
                old, new, reason, self.clock.time(), len(self.slots.running), *figures
            )
            self.log.adjusted(change, routine)
