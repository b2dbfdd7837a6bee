"""The one form of whatever makes a request wait."""

from collections.abc import Callable, Hashable

from ..._policies.pacing import Backoff
from ..._types import Reason
from .request import Request

# A *scout* is a request that goes alone, to see whether there is room for those behind it. They
# wait this many seconds at most for its answer. A refusal comes sooner; a slow success need not.
SCOUT_WAIT = 1.0
# Seconds between first requests of unseen routes that are let past a presumed quota, after the
# first, which goes at once. It grows fourfold each time that the presumption proves right.
FIRST_SCOUT_GAP, LONGEST_SCOUT_GAP = 8.0, 900.0


class Hold:
    """A quota, a pause or a pace. Lines of waiters that it delays sleep until it wakes them."""

    reason = Reason.QUOTA

    def __init__(self, label: str) -> None:
        self.label = label
        self._sleepers: dict[Hashable, Callable[[], None]] = {}
        self._scouts: dict[int, Backoff] = {}

    def wait(self, request: Request, now: float, patient: bool) -> float:
        """Seconds until `request` may go. Only a `patient` caller waits for a scout."""
        raise NotImplementedError

    def least_wait(self, request: Request, now: float, max_wait: float) -> float:
        """Seconds that a newcomer should expect to wait at least, or 0 if that is unsure."""
        return self.wait(request, now, patient=False)

    def spend(self, request: Request, now: float) -> None:
        """`request` goes out."""

    def adopt(self, request: Request, now: float) -> None:
        """`request` went out before it was known that this applies to it."""

    def refund(self, request: Request) -> None:
        """`request` was never sent, or turned out not to count here."""

    def answered(self, request: Request) -> None:
        """`request` has been answered, or never will be."""

    def ended(self, request: Request) -> None:
        """`request` has given up its slot."""

    def scouts(self, depth: int) -> Backoff:
        """Spaces the requests that are let past where a group of this depth only presumes it."""
        if depth not in self._scouts:
            self._scouts[depth] = Backoff(FIRST_SCOUT_GAP, LONGEST_SCOUT_GAP, growth=4)
        return self._scouts[depth]

    def watch(self, line: Hashable, wake: Callable[[], None]) -> None:
        self._sleepers[line] = wake

    def wake(self) -> None:
        """Call this when a wait may have become shorter."""
        if self._sleepers:
            sleepers, self._sleepers = self._sleepers, {}
            for wake in sleepers.values():
                wake()
