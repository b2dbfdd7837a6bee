"""What the engine tells the world. Both kinds of listener are called under the limiter's lock."""

from collections.abc import Callable
from typing import Protocol

from .._types import Adjustment, Outcome, Reason


class Observer(Protocol):
    """A metrics back end."""

    def admitted(self, waited: float) -> None: ...

    def refused(self, reason: Reason, enforced: bool) -> None: ...

    def ended(self, outcome: Outcome, latency: float) -> None: ...


class Log(Protocol):
    """The operator's log and history."""

    refusals: dict[Reason, int]
    episode: int  # refusals since the warning, until they stop

    def started(self, state: str, limit: int) -> None: ...

    def adjusted(self, change: Adjustment, routine: bool) -> None: ...

    def observed(self, state: str, limit: int, now: float) -> None:
        """The state and the limit after a tick or an operator's change, whether new or not."""

    def stuck_at_one(self, can_leave_gaps: bool, now: float) -> None: ...

    def refused(
        self, reason: Reason, limit: int, now: float, advise: Callable[[Reason, float], str]
    ) -> None: ...

    def held_by_quota(self, label: str, seconds: float, now: float) -> None: ...

    def policy_failed(self, now: float) -> None: ...

    def tick(self, now: float) -> None: ...
