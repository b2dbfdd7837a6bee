"""A call that any one of several bulkheads may take."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..constraint import Constraint
from ..limiter import Limiter
from ..semaphore import Semaphore
from ..ticket import Ticket
from ..total import Total

if TYPE_CHECKING:
    from .health import ErrorMeaning, TrackRecord


class Option:
    """One bulkhead that could take a call, and what the call would need there."""

    __slots__ = ("admission", "lender", "record", "slots", "trial")

    def __init__(self, limiter: Limiter, record: TrackRecord, call: Ticket) -> None:
        self.admission, self.slots, self.record = limiter.admission, limiter.slots, record
        # Stands in for the call when the bulkhead is asked what is in the way. It never runs.
        self.trial = Ticket(call.max_wait, call.priority, call.kind, call.tenant)
        self.lender: Ticket | None = None  # an open call of the same caller's, at this bulkhead

    @property
    def is_up(self) -> bool:
        """It is neither down nor pinned at 0."""
        return not self.record.is_down and self.slots.size > 0

    def needs(
        self,
        cost: Mapping[str, float],
        constraint: Constraint | None,
        total: Total | None,
        lender: Ticket | None,
    ) -> None:
        self.trial.costs(cost)
        self.trial.needs(constraint, total, None)
        self.lender = lender


class BalancedTicket(Ticket):
    """Once it is admitted, it is an ordinary ticket of the bulkhead that was chosen."""

    __slots__ = ("chosen", "exempt", "options", "verdict")

    def __init__(self, like: Ticket, exempt: bool = False) -> None:
        super().__init__(like.max_wait, like.priority, like.kind, like.tenant)
        self.options: list[Option] = []
        self.exempt = exempt  # it goes at once, whatever the limits
        self.chosen: Option | None = None
        self.verdict: ErrorMeaning | None = None  # where its outcome would mislead

    def send_to(self, option: Option, borrows: bool) -> None:
        trial = option.trial
        self.chosen = option
        self.costs(trial.cost)
        self.needs(trial.constraint, trial.total, option.lender if borrows else None)

    def prepare_to_wait(self) -> None:
        self.chosen = None
        self.needs(AnyOf.of(self.options), None, None)

    def judge_answer(self, verdict: ErrorMeaning) -> None:
        self.verdict = verdict


@dataclass(frozen=True)
class AnyOf(Constraint):
    """What a waiter needs, as the queue sees it. Waiters with equal needs form one line."""

    needs: tuple[tuple[Semaphore, Hashable], ...]

    @classmethod
    def of(cls, options: Sequence[Option]) -> AnyOf:
        return cls(tuple((option.slots, option.trial.constraint) for option in options))
