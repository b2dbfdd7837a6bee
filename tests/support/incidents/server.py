"""A clock that jumps from event to event, and a server that runs on it."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable

from .incident import SERVERS, Incident


class Agenda:
    def __init__(self, now: float) -> None:
        self.now = now
        self._events: list[tuple] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[..., object], *args: object) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def run(self, seconds: float) -> None:
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            self.now, _, action, args = heapq.heappop(events)
            action(*args)
        self.now = end


class Server:
    """The calls that it runs all advance at one speed. It cannot tell that a caller has left,
    but it drops a call that has outlasted the timeout in its queue."""

    def __init__(
        self, incident: Incident, agenda: Agenda, on_start: Callable, on_finish: Callable
    ) -> None:
        self._incident, self._agenda = incident, agenda
        self._on_start, self._on_finish = on_start, on_finish
        self.workers, self.health = incident.workers, 1.0  # health multiplies its speed
        self._queue: deque[tuple[float, float, object]] = deque()
        self._running: list[tuple[float, int, object]] = []  # by the progress at which each ends
        self._progress, self._speed, self._updated_at = 0.0, 0.0, agenda.now
        self._order, self._version = itertools.count(), 0

    @property
    def full(self) -> bool:
        return len(self._running) >= SERVERS[self._incident.server][0] * self.workers

    @property
    def refuses(self) -> bool:
        return self._incident.server == "cap" and self.full

    def submit(self, work: float, call: object) -> None:
        self._queue.append((self._agenda.now + self._incident.timeout, work, call))
        self.update()

    def crash(self) -> None:
        self._queue.clear()
        self._running.clear()

    def update(self) -> None:
        """Catch up with the clock, and with any change to `workers` or `health`."""
        now, running = self._agenda.now, self._running
        self._progress += self._speed * (now - self._updated_at)
        while running and running[0][0] <= self._progress + 1e-7 * self._incident.work:
            self._on_finish(heapq.heappop(running)[2])
        while self._queue and not self.full:
            deadline, work, call = self._queue.popleft()
            if now < deadline:
                heapq.heappush(running, (self._progress + work, next(self._order), call))
                self._on_start(call)
        self._updated_at, self._speed = now, self.health / self._slowdown()
        self._version += 1
        if running and self._speed:
            left = (running[0][0] - self._progress) / self._speed
            self._agenda.after(left, self._wake, self._version)

    def _wake(self, version: int) -> None:
        if version == self._version:
            self.update()

    def _slowdown(self) -> float:
        load, sort = len(self._running) / self.workers, self._incident.server
        if sort == "time-shared":
            return max(1.0, load)
        if sort == "contended":
            return 1 + load * load
        return 1 + load if sort == "batching" else 1.0
