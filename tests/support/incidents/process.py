"""One process's bulkhead, cut down to what a policy can see of it."""

import math
from dataclasses import dataclass

from aiobulkhead._policies.detail import DetailedController, DetailedLoad
from aiobulkhead._types import Outcome

INITIAL_LIMIT, MAX_LIMIT = 20, 1000  # a bulkhead's defaults
EPOCH = 1_800_000_000.0


@dataclass(eq=False)
class Attempt:
    """An admitted call."""

    process: "Process"
    work: float
    first_tried: float
    retries: int
    began: float
    concurrency: int
    detour: float = 0.0  # seconds added to it, whatever the load
    unloaded: float = 0.0  # seconds that it, or a mean call if that is longer, would take alone
    kind: None = None
    latency: float | None = None
    streamed: bool = False
    unreachable: bool = False


class Process:
    """With no controller, the limit is fixed."""

    def __init__(self, controller: DetailedController | None, limit: int = INITIAL_LIMIT) -> None:
        self.controller, self.limit = controller, limit
        self.running: dict[Attempt, None] = {}
        self.waiting = self.served = 0
        self._peak = self._blocked = 0
        self._due = -math.inf

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.limit

    def arrive(self, now: float) -> bool:
        """Whether a new caller may go."""
        self._tick(now)
        may_go = self.has_room and not self.waiting
        self._blocked += not may_go
        return may_go

    def admit(self, work: float, first_tried: float, retries: int, now: float) -> Attempt:
        attempt = Attempt(self, work, first_tried, retries, now, len(self.running) + 1)
        self.running[attempt] = None
        self._peak = max(self._peak, attempt.concurrency)
        return attempt

    def release(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        del self.running[attempt]
        if self.controller is None:
            return
        held = now - attempt.began
        latency = held if attempt.latency is None else attempt.latency
        self.controller.observe(attempt, latency, held, outcome)
        if outcome is not Outcome.SUCCESS:
            self._due = now
        self._tick(now, ending=1)

    def _tick(self, now: float, ending: int = 0) -> None:
        """A call that is `ending` still holds its slot, but is no longer listed."""
        if self.controller is None or now < self._due:
            return
        in_flight = len(self.running) + ending
        load = DetailedLoad(
            now=now,
            wall=EPOCH + now,
            limit=self.limit,
            min_limit=1,
            max_limit=MAX_LIMIT,
            in_flight=in_flight,
            peak=self._peak,
            waiting=self.waiting,
            blocked=self._blocked,
            overridden=False,
            running=lambda: [(call.began, call.latency) for call in self.running],
            calls=self.running.keys,
            in_flight_by_kind={None: in_flight},
            blocked_by_kind={},
        )
        self._peak, self._blocked = in_flight, 0
        if decision := self.controller.tick(load):
            self.limit = max(1, min(MAX_LIMIT, decision.limit))
        self._due = now + min(1.0, self.controller.interval)
