"""The bulkhead as its user sees it: the settings, the ways in, and the operator's controls."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Hashable
from functools import partial
from sys import _getframe
from types import EllipsisType, TracebackType
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar
from weakref import ref

from . import _checks, _shared
from ._batch import Maps
from ._copies import Assignment, Assignments, OnePerProcess, Recipe, later_ones, receive
from ._decorator import decorate, keep_picklable
from ._engine.governor import check_bounds
from ._engine.quota import Quota, checked_quotas
from ._engine.quota_constraint import local_quotas
from ._engine.readings import stats_of
from ._engine.ticket import Ticket
from ._outcomes.classifier import Classify, ExceptionTypes
from ._permit import Cost, Permit
from ._policies.auto import Auto
from ._policies.protocol import Policy
from ._runtime.call import Call
from ._runtime.entry import CallPermit, Entry
from ._runtime.loops import reclaim
from ._runtime.runtime import Runtime, new_runtime
from ._types import Adjustment, Priority, Stats
from ._warnings import FixedSettings, warn_of_copied_quota

P = ParamSpec("P")
T = TypeVar("T")

ENFORCE_VARIABLE = "AIOBULKHEAD_ENFORCE"


class BulkheadOptions(TypedDict, total=False):
    """`Bulkhead`'s keyword arguments, for whatever passes them on."""

    initial_limit: int | None
    min_limit: int
    max_limit: int
    max_step: int | None
    max_wait: float | None
    max_waiting: int
    policy: Policy | None
    overload_on: ExceptionTypes
    classify: Classify | None
    shed_early: bool
    enforce: bool
    shared: _shared.Shared | None
    quotas: Collection[Quota]


LIVE_SETTINGS = "enforce", "max_wait", "min_limit", "max_limit", "quotas"


class Maker(Protocol):
    """The group that made a member, and the options that it was given for that member."""

    options: dict[str, Any]

    def reduce(self, member: Bulkhead) -> tuple[Any, ...]:
        """How to pickle the member."""


class Bulkhead(Maps, FixedSettings, OnePerProcess):
    """Limits concurrent calls to one dependency, and finds the limit from latency and errors.

    Enter it with `async with` or `with`, or decorate a function with it. Any number of threads
    and event loops may share one. It pickles as its settings, for worker processes, and all its
    copies in one process are the same object.

    Args:
        name: Names it in errors, the log and the metrics.
        initial_limit: The limit before the policy has moved it. By default 20, within the bounds.
        min_limit: The policy never goes below this.
        max_limit: The policy never goes above this.
        max_step: The most that one decision of the policy moves the limit. By default, no bound.
        max_wait: Seconds that a caller waits for its slot and its quotas before `BulkheadFull`.
            0 refuses at once, and None waits for ever.
        max_waiting: The most callers that wait at once.
        policy: What moves the limit. By default, `Auto()`.
        overload_on: Exception types that count as `Outcome.OVERLOAD`, besides the known ones.
        classify: A function from an exception to its `Outcome`, or to None for the default.
        shed_early: Refuse at once a caller who would wait long, and so keep the queue short.
        enforce: If false, admit every call and only count those that would be refused.
            `AIOBULKHEAD_ENFORCE=0` in the environment overrides it.
        shared: A `SharedLimit` that this bulkhead's calls also count against.
        quotas: Rates that its calls must keep to.
    """

    _fixed_settings = BulkheadOptions.__annotations__.keys() - LIVE_SETTINGS
    _live_settings = "it"

    def __init__(
        self,
        name: str,
        *,
        initial_limit: int | None = None,
        min_limit: int = 1,
        max_limit: int = 1000,
        max_step: int | None = None,
        max_wait: float | None = 0,
        max_waiting: int = 1_000_000,
        policy: Policy | None = None,
        overload_on: ExceptionTypes = (),
        classify: Classify | None = None,
        shed_early: bool = False,
        enforce: bool = True,
        shared: _shared.Shared | None = None,
        quotas: Collection[Quota] = (),
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        _shared.check(shared)
        self._assigned: Assignments = {}  # since it was made
        self._maker: Maker | None = None
        self._is_shared = shared is not None
        self.max_wait = max_wait
        self._runtime = runtime = new_runtime(
            name,
            policy=Auto() if policy is None else policy,
            initial_limit=initial_limit,
            min_limit=min_limit,
            max_limit=max_limit,
            max_step=max_step,
            max_waiting=max_waiting,
            overload_on=overload_on,
            classify=classify,
            shed_early=shed_early,
        )
        self._limiter, self._blocks = runtime.limiter, runtime.blocks
        self._governor = runtime.limiter.governor
        if checked_quotas(quotas):
            self.quotas = quotas
        self._options = BulkheadOptions(
            initial_limit=initial_limit,
            min_limit=min_limit,
            max_limit=max_limit,
            max_step=max_step,
            max_wait=self.max_wait,
            max_waiting=max_waiting,
            policy=policy,
            overload_on=overload_on,
            classify=classify,
            shed_early=shed_early,
            enforce=enforce,
            shared=shared,
            quotas=self.quotas,
        )
        if not (_checks.flag("enforce", enforce) and _environment_enforces()):
            self.enforce = False
        self._assigned.clear()
        if shared is not None:
            _shared.attach(shared, runtime, None)

    def __repr__(self) -> str:
        return f"<Bulkhead {self.name!r}: {self.in_flight} of {self.limit}, {self.waiting} waiting>"

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in LIVE_SETTINGS:
            self._assigned[name] = Assignment.after(self._assigned.get(name), getattr(self, name))

    # Other processes.

    def __reduce__(self) -> tuple[Any, ...]:
        if self._maker is not None:
            return self._maker.reduce(self)
        return _receive_bulkhead, (self._recipe(), self._assigned.copy())

    def _become_copy(self) -> None:
        super()._become_copy()
        # Not at once, since most forked children never call it. The first call brings a tick.
        if "_options" in vars(self) and not self._is_shared:  # another thread may be making it
            self._limiter.on_tick.append(partial(_warn_once_called, ref(self._runtime)))

    # The ways in.

    async def __aenter__(self) -> Permit:
        ticket = Ticket(self._max_wait)
        if not self._runtime.try_acquire(ticket):
            await self._runtime.wait(ticket)
        self._blocks.open(_getframe(1), ticket)
        return CallPermit(self._runtime, ticket)

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        if (ticket := self._blocks.close(_getframe(1), exc)) is not None:
            self._runtime.release(ticket, exc)

    def __enter__(self) -> Permit:
        ticket = Ticket(self._max_wait)
        self._runtime.acquire_blocking(ticket)
        self._blocks.open(_getframe(1), ticket)
        return CallPermit(self._runtime, ticket)

    def __exit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        if (ticket := self._blocks.close(_getframe(1), exc)) is not None:
            self._runtime.release(ticket, exc)

    def acquire(
        self,
        *,
        max_wait: float | EllipsisType | None = ...,
        priority: Priority = Priority.NORMAL,
        kind: str | None = None,
        tenant: Hashable = None,
        cost: Cost | None = None,
    ) -> Entry:
        """Enter this with `async with` or `with`, to give one call its own options.

        Args:
            max_wait: In place of the bulkhead's.
            priority: Higher ones are served first and refused last.
            kind: A class of calls that cost about the same, such as a route. Latency is compared
                only within a kind, and kinds share the slots fairly.
            tenant: On whose behalf the call is made. Tenants share the slots fairly.
            cost: What the call takes from the quotas that have a unit: one number for all of
                them, or a mapping by unit. By default, nothing.
        """
        wait = self._max_wait if max_wait is ... else _checks.wait("max_wait", max_wait)
        return Entry(self, self._runtime, self._runtime.ticket(wait, priority, kind, tenant, cost))

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        """Decorate a function or a generator function, plain or async: each call takes a slot.

        A generator takes its slot when it is first advanced, and holds it until it ends.
        """
        limited = decorate(function, lambda: Call(self, self._runtime, Ticket(self._max_wait)))
        return keep_picklable(limited, self, function)

    # Readings.

    @property
    def name(self) -> str:
        return self._limiter.name

    @property
    def limit(self) -> int:
        """How many calls may be in flight now: the capacity, not what is free."""
        return self._limiter.limit

    @property
    def in_flight(self) -> int:
        reclaim()
        return self._limiter.in_flight

    @property
    def waiting(self) -> int:
        reclaim()
        return self._limiter.waiting

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        """The latest changes of limit, oldest first."""
        return self._runtime.journal.adjustments

    def stats(self) -> Stats:
        """A snapshot."""
        reclaim()
        return stats_of(self._limiter)

    # The operator's controls.

    @property
    def enforce(self) -> bool:
        """While false, every call is admitted, and `stats().would_reject` counts the excess."""
        return self._limiter.enforce

    @enforce.setter
    def enforce(self, enforce: bool) -> None:
        _checks.flag("enforce", enforce)
        self._limiter.operate(self._limiter.admission.set_enforce, enforce, time.monotonic())

    @property
    def max_wait(self) -> float | None:
        """Assigning it affects the callers who arrive from then on."""
        return self._max_wait

    @max_wait.setter
    def max_wait(self, max_wait: float | None) -> None:
        self._max_wait = _checks.wait("max_wait", max_wait)

    @property
    def min_limit(self) -> int:
        """Assigning it raises a lower limit at once."""
        return self._governor.min_limit

    @min_limit.setter
    def min_limit(self, min_limit: int) -> None:
        self._bound(min_limit, self.max_limit)

    @property
    def max_limit(self) -> int:
        """Assigning it lowers a higher limit at once."""
        return self._governor.max_limit

    @max_limit.setter
    def max_limit(self, max_limit: int) -> None:
        self._bound(self.min_limit, max_limit)

    @property
    def quotas(self) -> tuple[Quota, ...]:
        """Assigning it also affects the callers who are waiting. What was spent stays spent."""
        return tuple(constraint.quota for constraint in local_quotas(self._limiter.slots))

    @quotas.setter
    def quotas(self, quotas: Collection[Quota]) -> None:
        limiter = self._limiter
        limiter.update(limiter.admission.replace_quotas, checked_quotas(quotas), time.monotonic())

    def resize(self, limit: int) -> None:
        """Set the limit now, within the bounds. The policy goes on from there."""
        self._limiter.operate(self._governor.resize, _checks.whole("limit", limit, minimum=0))

    def pin(self, limit: int) -> None:
        """Hold the limit, whatever the policy and the bounds, until `unpin()`. 0 closes it."""
        self._limiter.operate(self._governor.pin, _checks.whole("limit", limit, minimum=0))

    def unpin(self) -> None:
        """Hand the limit back to the policy, where the policy left it."""
        self._limiter.operate(self._governor.pin, None)

    def _bound(self, min_limit: int, max_limit: int) -> None:
        check_bounds(min_limit, max_limit)
        self._limiter.operate(self._governor.bound, min_limit, max_limit)


def runtime_of(bulkhead: Bulkhead) -> Runtime:
    """This module's door for the groups and the adapters. Users have no need of it."""
    return bulkhead._runtime  # noqa: SLF001


def options_of(bulkhead: Bulkhead) -> BulkheadOptions:
    """The arguments that it was made with. The live settings may have been assigned since."""
    return bulkhead._options  # noqa: SLF001


def assignments_of(bulkhead: Bulkhead) -> Assignments:
    """The live settings that have been assigned since it was made."""
    return bulkhead._assigned  # noqa: SLF001


def maker_of(bulkhead: Bulkhead) -> Maker | None:
    return bulkhead._maker  # noqa: SLF001


def adopt(member: Bulkhead, maker: Maker, shared: _shared.Shared | None) -> None:
    """A group has made it. `shared` is the group's, of which it gets limits under its own name."""
    member._maker = maker  # noqa: SLF001
    if shared is not None:
        member._is_shared = True  # noqa: SLF001
        _shared.attach(shared, runtime_of(member), member.name)


def assign(bulkhead: Bulkhead, setting: str, assignment: Assignment) -> None:
    """Repeat an assignment made elsewhere. A bound takes the other with it if they would cross."""
    value = assignment.value
    if setting == "min_limit" and value > bulkhead.max_limit:
        assign(bulkhead, "max_limit", assignment)
    if setting == "max_limit" and value < bulkhead.min_limit:
        assign(bulkhead, "min_limit", assignment)
    setattr(bulkhead, setting, value)
    assignments_of(bulkhead)[setting] = assignment


def catch_up(bulkhead: Bulkhead, assigned: Assignments) -> Bulkhead:
    """It has been unpickled, with the assignments that its sender had seen."""
    for setting, assignment in later_ones(assigned, assignments_of(bulkhead)):
        assign(bulkhead, setting, assignment)
    if bulkhead._is_copy and not bulkhead._is_shared:  # noqa: SLF001
        _warn_of_copied_quota(runtime_of(bulkhead))
    return bulkhead


def _receive_bulkhead(recipe: Recipe[Bulkhead], assigned: Assignments) -> Bulkhead:
    return catch_up(receive(recipe), assigned)


def _warn_once_called(alive: ref[Runtime]) -> None:
    if (runtime := alive()) is not None and runtime.limiter.slots.admitted:
        _warn_of_copied_quota(runtime)


def _warn_of_copied_quota(runtime: Runtime) -> None:
    quotas = [constraint.quota for constraint in local_quotas(runtime.limiter.slots)]
    warn_of_copied_quota(runtime.warnings, f"bulkhead {runtime.limiter.name!r}", quotas)


def _environment_enforces() -> bool:
    value = os.environ.get(ENFORCE_VARIABLE, "")
    if (word := value.strip().lower()) in ("0", "false", "no", "off"):
        return False
    if word not in ("", "1", "true", "yes", "on"):
        raise ValueError(f"{ENFORCE_VARIABLE} must be 0 or 1, not {value!r}")
    return True
