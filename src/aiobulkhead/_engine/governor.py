"""Who sets the limit: the policy, within its bounds, unless an operator has stepped in."""

import math
from collections.abc import Iterator

from .. import _checks
from .._policies.detail import DetailedController, DetailedLoad, GapController
from .._policies.protocol import Decision, Policy
from .._types import Adjustment, Outcome, Reason
from .._window import Window, quantile
from .advice import Circumstances, Health, advice_for
from .events import Log
from .gaps import Gaps
from .semaphore import Semaphore
from .ticket import ENDED, Clock, Ticket

DEFAULT_LIMIT = 20
WINDOW = 100  # calls behind the quantiles and the error rate of stats()
LONGEST_INTERVAL = 1.0  # seconds between ticks, whatever the policy asks, for the log's sake
STUCK_CALLS = 20  # that run one at a time before the log says that this does not help

_SUCCESS = Outcome.SUCCESS  # a global is quicker to look up than an enum's member


def check_bounds(min_limit: int, max_limit: int) -> None:
    if _checks.whole("min_limit", min_limit, minimum=0) > _checks.whole("max_limit", max_limit):
        raise ValueError(f"min_limit ({min_limit}) must not be over max_limit ({max_limit})")


class Governor:
    """Feeds the policy, and keeps the semaphore's size at what it decides.

    A policy's limit is never below 1. With `min_limit=0`, `Gaps` go below that on its behalf.
    """

    __slots__ = (
        "__weakref__",
        "_alone_since",
        "_detailed",
        "_gap_controller",
        "_gaps",
        "_health",
        "_max_step",
        "_remembered",
        "_ticked_at",
        "_unpinned",
        "blocked",
        "blocked_by_kind",
        "clock",
        "controller",
        "due",
        "log",
        "max_limit",
        "min_limit",
        "overridden",
        "pinned",
        "slots",
        "window",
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
        self.slots, self.window = Semaphore(), Window(WINDOW)
        self.controller = controller = policy.start()
        self._detailed = controller if isinstance(controller, DetailedController) else None
        self._gap_controller = controller if isinstance(controller, GapController) else None
        self._gaps: Gaps | None = None
        self._health = Health(self.window)
        self.slots.size = self._unpinned = self._remembered = initial_limit
        self.pinned: int | None = None
        self.due = self._ticked_at = -math.inf
        self._alone_since = 0  # the window's count of calls, since when they have run one at a time
        # Since the last tick.
        self.blocked = 0
        self.blocked_by_kind: dict[str | None, int] = {}
        self.overridden = False
        self.bound(min_limit, max_limit)
        log.started(self.state, initial_limit)

    @property
    def state(self) -> str:
        if self.pinned is not None:
            return "pinned"
        gaps = self._gaps  # read once, since this needs no lock
        return "pacing" if gaps is not None and gaps.holding else self.controller.state

    @property
    def baseline(self) -> float | None:
        return None if self._detailed is None else self._detailed.baseline

    @property
    def can_leave_gaps(self) -> bool:
        """Whether its policy can use `min_limit=0`."""
        return self._gap_controller is not None

    def record(self, ticket: Ticket, latency: float, held: float, outcome: Outcome) -> None:
        self.window.record(latency, outcome is not _SUCCESS)
        if self._gaps is not None and self.pinned is None:
            self._gaps.record(ticket, latency, held, outcome)
        try:
            if self._detailed is not None:
                self._detailed.observe(ticket, latency, held, outcome)
            else:
                self.controller.record(ticket.began, latency, held, outcome)
            # A refusal returns at once, and its slot must not be reused before the policy has seen
            # it. A detailed policy takes some failures for refusals, as when a server hangs up.
            if outcome is not _SUCCESS:
                urgent = outcome is Outcome.OVERLOAD or self._detailed is not None
                soon = 0.0 if urgent else self.controller.interval
                self.due = min(self.due, self._ticked_at + soon if soon else -math.inf)
        except Exception:
            self.log.policy_failed(ticket.began + held)

    def tick(self, now: float, waiting: int) -> None:
        self._ticked_at, self.due = now, now + LONGEST_INTERVAL
        self.log.tick(now)
        self._health.tick(now)
        if self.pinned is not None:
            return
        load = self._take_load(now, waiting)
        try:
            if (decision := self.controller.tick(load)) is not None:
                self._follow(decision, now)
            if self._detailed is not None:
                self.slots.kind_limits = self._detailed.kind_limits
            self._look_below_one(decision, load.peak, now)
            self.log.observed(self.state, self.slots.size, now)
            self.due = now + min(LONGEST_INTERVAL, self.controller.interval)
        except Exception:
            self.log.policy_failed(now)

    # Undoing the cuts that an outage caused, for whoever can tell that there was one.

    def remember_limit(self) -> None:
        self._remembered = self._unpinned

    def restore_limit(self, reason: str) -> None:
        """Go back up to the limit that was remembered, or that an operator has set since."""
        if (limit := self._bounded(self._remembered)) > self._unpinned:
            self._unpinned = limit
            self._override(reason)

    # The operator's controls.

    def resize(self, limit: int) -> None:
        self._unpinned = self._remembered = self._bounded(limit)
        self._override("set by resize()")

    def pin(self, limit: int | None) -> None:
        if limit != self.pinned:
            self.pinned, self.slots.kind_limits = limit, {}
            self._override("released by unpin()" if limit is None else "held by pin()")

    def bound(self, min_limit: int, max_limit: int) -> None:
        if min_limit == 0 and not self.can_leave_gaps:
            raise ValueError("min_limit=0 needs policy=Auto(): no other policy goes below 1")
        self.min_limit, self.max_limit = min_limit, max_limit
        if min_limit == 0 and self._gaps is None:
            self._gaps = Gaps()
            self.slots.add(self._gaps)
        elif min_limit > 0 and self._gaps is not None:
            self.slots.drop(self._gaps)
            self._gaps = None
        if (limit := self._bounded(self._unpinned)) != self._unpinned:
            self._unpinned = limit
            self._override("moved inside min_limit and max_limit")

    def advice(self, reason: Reason, now: float) -> str:
        """What to do about refusals."""
        calls = list(self._calls())
        ages = [now - call.began for call in calls if call.latency is None]
        struggling = self._health.is_struggling(now, self.baseline, ages)
        facts = Circumstances(
            pinned=self.pinned is not None,
            struggling=struggling or bool(self.slots.kind_limits),
            any_finished=len(self.window) > 0,
            at_max_limit=self._unpinned == self.max_limit,
            on_threads=any(call.loop is None for call in calls),
        )
        return advice_for(reason, facts)

    def _take_load(self, now: float, waiting: int) -> DetailedLoad:
        """The load since the last tick, from which the next one counts."""
        slots = self.slots
        load = DetailedLoad(
            now=now,
            wall=self.clock.time(),
            limit=self._unpinned,
            min_limit=max(1, self.min_limit),
            max_limit=self.max_limit,
            in_flight=len(slots.running),
            peak=slots.peak,
            waiting=waiting,
            blocked=self.blocked,
            overridden=self.overridden,
            running=lambda: [(call.began, call.latency) for call in self._calls()],
            calls=self._calls,
            in_flight_by_kind=slots.kinds.everyone(slots.in_flight),
            blocked_by_kind=self.blocked_by_kind,
        )
        slots.peak, self.blocked, self.blocked_by_kind = len(slots.running), 0, {}
        self.overridden = False
        return load

    def _follow(self, decision: Decision, now: float) -> None:
        old = self._unpinned
        step = int(decision.limit) - old
        if self._max_step is not None:
            step = max(-self._max_step, min(self._max_step, step))
        self._unpinned = self._bounded(old + step)
        if self._unpinned < old and not decision.routine:
            self._health.note_cut(now)
        self._apply(decision.reason, decision.routine)

    def _look_below_one(self, decision: Decision | None, peak: int, now: float) -> None:
        """Leave gaps if one call at a time is too many, or else tell the operator that it is."""
        at_one = self._unpinned == 1
        if self._gap_controller is not None:
            wants_fewer = at_one and self._gap_controller.wants_fewer
        else:
            wants_fewer = decision is not None and decision.limit < 1
        if self._gaps is not None:
            self._gaps.steer(wants_fewer)
        elif peak > 1:
            self._alone_since = self.window.recorded
        elif wants_fewer and self.window.recorded - self._alone_since >= STUCK_CALLS:
            self._alone_since = self.window.recorded
            if self._health.is_failing_or_slow(self.baseline):
                self.log.stuck_at_one(self.can_leave_gaps, now)

    def _override(self, reason: str) -> None:
        self.overridden = True
        if self._gaps is not None:
            self._gaps.close()
        self._apply(reason)
        self.log.observed(self.state, self.slots.size, self.clock.monotonic())

    def _calls(self) -> Iterator[Ticket]:
        """Those in flight. One that has just ended still has its slot during its own tick."""
        return (ticket for ticket in self.slots.running if ticket.state is not ENDED)

    def _bounded(self, limit: int) -> int:
        return max(1, self.min_limit, min(self.max_limit, limit))

    def _apply(self, reason: str, routine: bool = False) -> None:
        old, new = self.slots.size, self._unpinned if self.pinned is None else self.pinned
        if new == old:
            return
        self.slots.size = new
        change = Adjustment(
            old=old,
            new=new,
            reason=reason,
            time=self.clock.time(),
            in_flight=len(self.slots.running),
            samples=len(self.window),
            p95=quantile(self.window.latencies(), 0.95),
            error_rate=self.window.error_rate,
        )
        self.log.adjusted(change, routine)
