"""The handle with which an adapter tells the engine what becomes of one call."""

from __future__ import annotations

import time
from types import TracebackType
from typing import Self

from .._engine.balancing.health import ErrorMeaning
from .._engine.balancing.options import BalancedTicket
from .._engine.constraint import Constraint
from .._engine.ticket import FREE, RUNNING, Ticket
from .._engine.total import Total
from .._permit import Cost
from .._types import Outcome
from .balanced import BalancedRuntime
from .loops import EventLoop
from .runtime import Runtime
from .waiters import ThreadWaiter


class Call:
    """It is admitted, perhaps answered, and ended. A `with` block admits it and ends it."""

    __slots__ = ("_bulkhead", "_runtime", "_ticket")

    def __init__(self, bulkhead: object, runtime: Runtime, ticket: Ticket) -> None:
        self._bulkhead = bulkhead  # so that its group does not forget it
        self._runtime, self._ticket = runtime, ticket

    # Before it is admitted.

    def needs(self, constraint: Constraint | None, total: Total, lender: Call | None) -> None:
        """Besides a slot: a constraint of its own and a share of the total, or else a loan."""
        lent = None if lender is None else lender._ticket  # noqa: SLF001
        self._ticket.needs(constraint, total, lent)

    def shorten_wait(self, seconds: float) -> None:
        self._ticket.shorten_wait(seconds)

    def be_patient(self) -> None:
        """It is never refused, and never displaced from the queue."""
        self._ticket.be_patient()

    def try_admit(self) -> bool:
        """For a task. If it fails, `wait` must follow."""
        return self._runtime.try_acquire(self._ticket)

    async def wait(self) -> None:
        await self._runtime.wait(self._ticket)

    async def admit(self) -> None:
        """Return once it may be made, or raise `BulkheadFull`."""
        if not self._runtime.try_acquire(self._ticket):
            await self._runtime.wait(self._ticket)

    def admit_blocking(self, waiter: ThreadWaiter | None = None) -> None:
        self._runtime.acquire_blocking(self._ticket, waiter)

    def check_can_end(self, loop: EventLoop, thread: int) -> None:
        """Raise if its wait might never end while `thread`, which runs `loop`, is blocked."""
        self._runtime.check_can_end(self._ticket, loop, thread)

    # While it runs.

    @property
    def is_running(self) -> bool:
        return self._ticket.state is RUNNING

    @property
    def can_lend(self) -> bool:
        return self._ticket.can_lend

    @property
    def outcome(self) -> Outcome | None:
        return self._ticket.outcome

    @property
    def unreachable(self) -> bool:
        """Whether it failed because no connection could be made."""
        return self._ticket.unreachable

    def answered(self, outcome: Outcome | None = None) -> None:
        """The first answer stops the latency clock. A later outcome replaces an earlier one."""
        self._ticket.stop_clock(time.monotonic())
        if outcome is not None:
            self._ticket.judge(outcome)

    def failed(self, exc: BaseException) -> None:
        """Judge it by this exception, whatever was said before."""
        self._runtime.classify(self._ticket, exc)

    def waited_on_caller(self, seconds: float) -> None:
        """That much of its time was its own caller's doing, and is not latency."""
        self._ticket.waited_on_caller(seconds)

    def restart_clock(self) -> None:
        """All of its time so far was."""
        self._ticket.waited_on_caller(self._ticket.elapsed(time.monotonic()))

    def start_stream(self) -> None:
        """The answer was a stream's headers, so its latency runs on to the first chunk."""
        self._ticket.start_stream()

    def await_first_chunk(self) -> None:
        """A chunk is due, so let the policy see the call as one that hangs until it comes."""
        self._ticket.await_first_chunk()

    def first_chunk(self) -> None:
        self._ticket.first_chunk(time.monotonic())

    def charge(self, cost: Cost) -> None:
        self._runtime.charge(self._ticket, cost)

    # Its end. Each is safe on any thread and in a finalizer, and twice is the same as once.

    def end(self, exc: BaseException | None = None) -> None:
        """`exc` gives its outcome, unless it has one already."""
        self._runtime.release(self._ticket, exc)

    def abandon(self) -> None:
        """End it for a reason that says nothing of the dependency."""
        self._ticket.judge(self._ticket.outcome or Outcome.IGNORE)
        self._runtime.release(self._ticket)

    def cancel(self) -> None:
        """It was admitted and is not going to be made, so it pays nothing."""
        self._runtime.cancel(self._ticket)

    def __enter__(self) -> Self:
        self.admit_blocking()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self.end(exc)

    async def __aenter__(self) -> Self:
        await self.admit()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, exc: BaseException | None, tb: TracebackType | None
    ) -> None:
        self.end(exc)


class BalancedCall:
    """A call that any one of several bulkheads may take. It is admitted, and is then a `Call`."""

    __slots__ = ("_calls", "_runtime", "_ticket")

    def __init__(self, runtime: BalancedRuntime, like: Call, exempt: bool) -> None:
        """Its priority, kind, tenant and `max_wait` are `like`'s. If `exempt`, it never waits."""
        self._runtime, self._ticket = runtime, BalancedTicket(like._ticket, exempt)  # noqa: SLF001
        self._calls: list[tuple[object, Runtime]] = []

    def add_option(
        self,
        bulkhead: object,
        runtime: Runtime,
        cost: Cost | None,
        constraint: Constraint | None,
        total: Total,
        lender: Call | None,
    ) -> None:
        """Raises ValueError, and adds nothing, if the cost could never fit that bulkhead."""
        amounts = FREE if cost is None else runtime.limiter.checked_cost(cost)
        lent = None if lender is None else lender._ticket  # noqa: SLF001
        self._runtime.add_option(self._ticket, runtime).needs(amounts, constraint, total, lent)
        self._calls.append((bulkhead, runtime))

    async def admit(self) -> None:
        if not self._runtime.try_acquire(self._ticket):
            await self._runtime.wait(self._ticket)

    def admit_blocking(self) -> None:
        self._runtime.acquire_blocking(self._ticket)

    def chosen(self) -> tuple[int, Call]:
        """Once it is admitted: which option took it, and the call that it is there."""
        ticket = self._ticket
        # None took it if a finalizer made it in the middle of the engine's work.
        index = 0 if ticket.chosen is None else ticket.options.index(ticket.chosen)
        return index, Call(*self._calls[index], ticket)

    def judge_answer(self, verdict: ErrorMeaning) -> None:
        self._ticket.judge_answer(verdict)
