"""A circuit breaker for calls that cannot connect. It is told the time, and reads no clock."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from enum import Enum, auto
from itertools import groupby

from .._policies.pacing import Backoff
from .jobs import Job

# Calls in a row that must fail to connect for an outage. With fewer, dead hosts that are mixed in
# with live ones open the circuit by chance; with more, an outage costs more attempts.
FAILURES_IN_A_ROW = 8
# Seconds between probes: at first, and at most. The second is how late a job may resume.
FIRST_GAP, LONGEST_GAP = 0.1, 2.0
# Seconds of outage after which jobs are no longer held. A deploy or a fail-over should fit.
LONGEST_OUTAGE = 300.0
# A probe is taken to have connected once it has run for these seconds, plus this many times the
# slowest failure. Waiting for its answer would delay a job of slow calls by a whole call.
CONNECT_SECONDS, CONNECT_MARGIN = 1.0, 2.0

_IN_FLIGHT = object()


class CircuitState(Enum):
    CLOSED = auto()  # jobs go freely
    OPEN = auto()  # jobs are held, and one at a time is sent as a probe
    GAVE_UP = auto()  # still no connection, but jobs go freely so that they can fail


class Circuit:
    """Opens when calls that were *started* one after another have all failed to connect.

    The order in which calls end would mislead: a refused connection fails at once, so a dead
    host's failures come in a bunch while the calls to live hosts are still in flight.

    Args:
        fewest_destinations: How many different destinations those calls must have had.
    """

    def __init__(self, fewest_destinations: int = 1) -> None:
        self.state = CircuitState.CLOSED
        self.has_connected = False
        self.held: list[Job] = []
        self.probe: Job | None = None  # from when it is chosen until its attempt ends
        self._fewest_destinations = fewest_destinations
        # The calls started since the last that connected, by serial number. A value is
        # `_IN_FLIGHT`, or the destination of a call that failed.
        self._calls: OrderedDict[int, Hashable] = OrderedDict()
        self._backoff = Backoff(FIRST_GAP, LONGEST_GAP)
        self._slowest_failure = 0.0
        self._give_up_at = self._probe_connected_at = math.inf

    @property
    def is_open(self) -> bool:
        return self.state is CircuitState.OPEN

    @property
    def is_idle(self) -> bool:
        return not self.held and self.probe is None and _IN_FLIGHT not in self._calls.values()

    # Calls.

    def sent(self, job: Job) -> None:
        self._calls[job.serial] = _IN_FLIGHT
        if job is self.probe:
            self._backoff.sent(job.sent_at)
            patience = CONNECT_SECONDS + CONNECT_MARGIN * self._slowest_failure
            self._probe_connected_at = job.sent_at + patience

    def connected(self, job: Job) -> None:
        self.has_connected = True
        if job.serial in self._calls:  # or it began before the outage, and says nothing of its end
            self._forget_up_to(job.serial)
            self._close()

    def failed(self, job: Job, now: float) -> None:
        """The job could not connect."""
        self._slowest_failure = max(self._slowest_failure, now - job.sent_at)
        if self.is_open:
            self._backoff.failed(job.sent_at, now)
        # A job that has failed before is likely to again, even while all others connect.
        if self.state is not CircuitState.CLOSED or job.connect_failures > 1:
            self.ignore(job)
        elif job.serial in self._calls:
            self._calls[job.serial] = job.destination
            if (serial := self._end_of_failures_in_a_row()) is not None:
                self.open(serial, now)

    def ignore(self, job: Job) -> None:
        """The job's call has ended, and is no evidence either way."""
        self._calls.pop(job.serial, None)

    # While it is open.

    def open(self, serial: int, now: float) -> None:
        """Only a call that was started after the one with `serial` can close it again."""
        self.state, self._give_up_at = CircuitState.OPEN, now + LONGEST_OUTAGE
        self._forget_up_to(serial)
        self._backoff.failed(now, now)

    def wait(self, now: float) -> float:
        """Seconds until a probe may go or `update` has something to do. 0 unless it is open."""
        if not self.is_open:
            return 0.0
        wait = self._backoff.wait(now) if self.probe is None else self._probe_connected_at - now
        return min(wait, self._give_up_at - now)

    def update(self, now: float) -> None:
        """Make the changes of state that time alone brings."""
        if self.is_open and now >= self._probe_connected_at:
            self._close()
        elif self.is_open and now >= self._give_up_at:
            self.give_up()

    def end_probe(self) -> None:
        self.probe, self._probe_connected_at = None, math.inf

    def give_up(self) -> None:
        self.state = CircuitState.GAVE_UP
        self.end_probe()

    def _close(self) -> None:
        self.state, self._slowest_failure = CircuitState.CLOSED, 0.0
        self._backoff.reset()
        self.end_probe()

    def _forget_up_to(self, serial: int) -> None:
        while self._calls and next(iter(self._calls)) <= serial:
            self._calls.popitem(last=False)

    def _end_of_failures_in_a_row(self) -> int | None:
        """The serial number of the last of enough failures in a row, if there are such."""
        for in_flight, calls in groupby(self._calls.items(), lambda call: call[1] is _IN_FLIGHT):
            failures = {} if in_flight else dict(calls)
            varied = len(set(failures.values())) >= self._fewest_destinations
            if len(failures) >= FAILURES_IN_A_ROW and varied:
                return max(failures)
        return None
