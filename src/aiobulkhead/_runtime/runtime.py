"""One limiter, driven from tasks and threads."""

import time
from collections.abc import Hashable

from .. import _checks
from .._engine.governor import Governor
from .._engine.limiter import Limiter
from .._engine.lock import lock
from .._engine.ticket import FREE, RUNNING, WAITING, Ticket
from .._journal import Journal
from .._outcomes.classifier import Classifier, Classify, ExceptionTypes
from .._outcomes.defaults import is_unreachable
from .._permit import Cost
from .._policies.protocol import Policy
from .._types import Outcome, Priority
from .._warnings import NO_QUOTA_HAS_A_UNIT, Warnings
from .admitter import Admitter
from .blocks import Blocks
from .loops import EventLoop


class Runtime(Admitter):
    def __init__(
        self, limiter: Limiter, journal: Journal, classifier: Classifier, shed_early: bool
    ) -> None:
        self.limiter, self.journal, self._classifier = limiter, journal, classifier
        self.blocks, self.warnings = Blocks(), Warnings()
        super().__init__(limiter.admit_if_free, limiter.admission, shed_early)

    def ticket(
        self,
        max_wait: float | None,
        priority: Priority,
        kind: str | None,
        tenant: Hashable,
        cost: Cost | None = None,
    ) -> Ticket:
        """A ticket from a user's arguments, which are checked."""
        if not isinstance(priority, Priority):
            raise TypeError(f"priority must be a Priority, not {priority!r}")
        if kind is not None and not isinstance(kind, str):
            raise TypeError(f"kind must be a str or None, not {kind!r}")
        if tenant is not None:
            _checks.hashable("tenant", tenant)
        ticket = Ticket(max_wait, priority, kind, tenant)
        if cost is not None:
            self.set_cost(ticket, cost)
        return ticket

    def set_cost(self, ticket: Ticket, cost: Cost) -> None:
        """Before the call arrives."""
        ticket.costs(self.limiter.checked_cost(cost))
        self._check_cost_counts()

    def charge(self, ticket: Ticket, cost: Cost) -> None:
        self.limiter.charge(ticket, cost)
        self._check_cost_counts()

    # A wait that blocks an event loop.

    def check_can_end(self, ticket: Ticket, loop: EventLoop, thread: int) -> None:
        calls = lock.run(self.limiter.admission.awaited_calls, ticket, time.monotonic()) or []
        if (error := self.deadlock(calls, loop, thread)) is not None and ticket.state is WAITING:
            raise error

    def deadlock(self, calls: list[Ticket], loop: EventLoop, thread: int) -> RuntimeError | None:
        """The error for a wait on those calls that blocks `thread`, if it might never end."""
        limiter = self.limiter
        if limiter.governor.pinned == 0:
            cause = "it is pinned at 0"
        elif any(call.loop is loop or (not call.loop and call.owner == thread) for call in calls):
            cause = "a task of that loop holds the slot"
        elif any(constraint.needs_thread(thread) for constraint in limiter.constraints):
            cause = "that loop renews its shared limit"
        else:
            return None
        return RuntimeError(
            f"bulkhead {limiter.name!r} would block this thread's event loop, perhaps for"
            f" ever, since {cause}; use `async with`, or make the call in another thread"
        )

    # The end of a call.

    def release(self, ticket: Ticket, exc: BaseException | None = None) -> None:
        """End a call. What it raised gives its outcome, unless it has one already."""
        now = time.monotonic()
        try:
            if exc is not None and ticket.outcome is None and ticket.state is RUNNING:
                self.classify(ticket, exc)
        finally:
            lock.run(self.limiter.release, ticket, now)
        if self.limiter.slots.units and ticket.cost is FREE and ticket.outcome is Outcome.SUCCESS:
            self._warn_of_free_call()

    def classify(self, ticket: Ticket, exc: BaseException) -> None:
        """Give the call the outcome that `exc` stands for."""
        latency = ticket.elapsed(time.monotonic()) if ticket.latency is None else ticket.latency
        ticket.fail(self._classifier.outcome(exc, latency), is_unreachable(exc))

    # Settings that would otherwise do nothing, in silence.

    def _check_cost_counts(self) -> None:
        if not self.limiter.slots.units:
            self.warnings.once(
                "no unit",
                f"bulkhead %r: a call's cost counts for nothing, since {NO_QUOTA_HAS_A_UNIT}",
                self.limiter.name,
            )

    def _warn_of_free_call(self) -> None:
        self.warnings.once(
            "no cost",
            "bulkhead %r: a call passed its quota of %s for free; pass cost= to acquire() or map()"
            " (0 if it is free), or call permit.charge()",
            *(self.limiter.name, " and ".join(map(repr, self.limiter.slots.units))),
        )

    def check_shedding(self, first_to_wait: Ticket) -> None:
        if not first_to_wait.max_wait:
            self.warnings.once(
                "shed_early",
                "bulkhead %r: shed_early does nothing for a call whose max_wait is %s;"
                " give max_wait in seconds",
                *(self.limiter.name, first_to_wait.max_wait),
            )

    # Ticks, loops that end, and forks.

    def _tick(self, now: float) -> None:
        self.limiter.tick(now)

    def _moved_to(self, loop: EventLoop) -> None:
        self.limiter.tick_at_next_call()  # whatever timer ticked it may be gone

    def has_calls_on(self, loop: EventLoop) -> bool:
        return bool(loop.waiting) or any(call.loop is loop for call in self.limiter.running)

    def abandon(self, loop: EventLoop) -> None:
        if self._latest_loop is loop:
            self._latest_loop = None
        if self.has_calls_on(loop):
            self.limiter.abandon(lambda ticket: ticket.loop is loop)
            self.blocks.retire_abandoned()

    def forked(self) -> None:
        self._latest_loop = None
        self.limiter.forked()
        self.blocks.forked()


def new_runtime(
    name: str,
    *,
    policy: Policy,
    initial_limit: int | None,
    min_limit: int,
    max_limit: int,
    max_step: int | None,
    max_waiting: int,
    overload_on: ExceptionTypes,
    classify: Classify | None,
    shed_early: bool,
) -> Runtime:
    """The options are `Bulkhead`'s."""
    journal = Journal(name, lock.outbox)
    governor = Governor(policy, initial_limit, min_limit, max_limit, max_step, journal, time)
    limiter = Limiter(name, governor, max_waiting, shed_early)
    return Runtime(limiter, journal, Classifier(overload_on, classify, governor.window), shed_early)
