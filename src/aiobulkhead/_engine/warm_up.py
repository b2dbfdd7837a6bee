"""Extra time to wait, for the calls that arrive while something they need is still starting."""

from collections.abc import Callable

from .constraint import Constraint
from .ticket import WAITING, Ticket


class WarmUp(Constraint):
    """Holds no call back. It keeps blocked calls from being refused until it ends.

    It begins with the first call that is blocked, and lasts at most `longest` seconds.
    `on_wait(now)` is told of each call that it makes wait.
    """

    def __init__(self, longest: float, on_wait: Callable[[float], None]) -> None:
        self._longest, self._on_wait = longest, on_wait
        self.forked()

    def forked(self) -> None:
        self.is_over = self.has_admitted = False
        self._deadline: float | None = None
        self._own_waits: dict[Ticket, float] = {}  # each call's max_wait, as its caller gave it

    def blocked(self, ticket: Ticket, now: float) -> None:
        if self.is_over or ticket.max_wait is None:
            return
        if self._deadline is None:
            self._deadline = now + self._longest
        if now < self._deadline:
            self._own_waits[ticket] = ticket.max_wait
            ticket.max_wait += self._deadline - now
            self._on_wait(now)

    def admitted(self, ticket: Ticket, now: float) -> None:
        self.has_admitted = True

    def end(self, now: float) -> None:
        """Each call that still waits has its own `max_wait` from now."""
        self.is_over = True
        for ticket, own_wait in self._own_waits.items():
            if ticket.state is WAITING and ticket.waiter is not None:
                ticket.max_wait = own_wait + now - ticket.arrived if own_wait else 0
                ticket.waiter.wake()
        self._own_waits.clear()

    def restart(self) -> None:
        """The next call that is blocked begins another."""
        self.is_over, self.has_admitted, self._deadline = False, False, None
