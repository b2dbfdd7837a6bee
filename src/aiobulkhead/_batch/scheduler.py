"""Which job gets a task or a thread next, and which are held because they could not connect.

Each destination has a circuit, which holds its jobs while it is down, and leaves the others alone.
One more circuit is over them all, for an outage of many destinations at once. A job that waits
here costs no task, thread or slot. The scheduler is told the time, and has no lock.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Hashable
from itertools import count

from .backlog import Backlog
from .circuit import Circuit, CircuitState
from .jobs import Job, Phase

# Destinations remembered, besides those that have jobs held or in flight. One that is forgotten
# needs a new run of failures before its jobs are held again.
MOST_DESTINATIONS = 1000


class Scheduler:
    def __init__(self, fair: bool) -> None:
        self.backlog = Backlog(fair)
        self.active: set[Job] = set()  # those that have a task or a thread
        # Waiting jobs that leave their room to others, so that the batch pulls items past them.
        self.set_aside: set[Job] = set()
        self.due = math.inf  # when `next_job` may have a job, though nothing else has happened
        self.outages = self.outages_given_up = 0
        self._active_by_destination: dict[Hashable, int] = {}
        self._retries: list[tuple[float, Job]] = []  # a heap, by when each may go
        self._overall = Circuit(fewest_destinations=2)
        self._circuits: OrderedDict[Hashable, Circuit] = OrderedDict()  # least recently used first
        self._holding: dict[Circuit, None] = {}  # those with held jobs, probed longest ago first
        self._last_connected: Hashable = None
        self._serials = count(1)

    @property
    def has_queued_jobs(self) -> bool:
        return bool(self.backlog or self._holding or self._retries)

    # Jobs in and out.

    def add(self, job: Job) -> None:
        job.phase = Phase.QUEUED
        self.set_aside.discard(job)
        self.backlog.push(job)

    def retry_at(self, job: Job, when: float) -> None:
        """Take back an active job that could not connect."""
        self.remove(job)
        job.phase, self.due = Phase.QUEUED, min(self.due, when)
        self.set_aside.add(job)
        heapq.heappush(self._retries, (when, job))

    def remove(self, job: Job) -> None:
        """The job has ended, or has given up its task or thread."""
        self.set_aside.discard(job)  # it is skipped when its turn comes
        if job in self.active:
            self.active.remove(job)
            job.call = job.interrupt = None
            if others := self._active_by_destination.pop(job.destination) - 1:
                self._active_by_destination[job.destination] = others
            self._end_probe(job)

    def next_job(self, now: float) -> Job | None:
        """A job that may start now. It counts as active from here on."""
        job = None
        while job is None and (self.backlog or now >= self.due):
            job = self._next_probe(now) or self._next_from_backlog(now)
        if job is not None:
            job.phase = Phase.WAITING
            self.set_aside.discard(job)
            self.active.add(job)
            others = self._active_by_destination.get(job.destination, 0)
            self._active_by_destination[job.destination] = others + 1
        return job

    # An attempt.

    def may_send(self, job: Job) -> bool:
        """False if an outage has begun while the job waited for its slot."""
        if self._overall.state is CircuitState.GAVE_UP:
            return True
        return all(each.probe is job or not each.is_open for each in self._circuits_of(job))

    def sent(self, job: Job, now: float) -> None:
        job.serial, job.sent_at = next(self._serials), now
        for circuit in self._circuits_of(job):
            circuit.sent(job)
            if circuit.probe is job:
                self.due = -math.inf

    def connected(self, job: Job) -> None:
        self._last_connected = job.destination
        for circuit in self._circuits_of(job):
            if circuit.is_open:
                self.due = -math.inf
            circuit.connected(job)

    def failed_to_connect(self, job: Job, now: float) -> None:
        job.connect_failures += 1
        own, overall = self._circuits_of(job)
        was_up = own.state is CircuitState.CLOSED
        outage_was_known = self.state_of(job) is not CircuitState.CLOSED
        own.failed(job, now)
        if overall.is_open and own.state is CircuitState.CLOSED:
            own.open(job.serial, now)  # so that the next probe tries another destination
        if was_up or overall.is_open:
            overall.failed(job, now)
        else:  # a destination that is known to be down says nothing of the others
            overall.ignore(job)
        if was_up and own.is_open:
            self._release(overall)  # some of its jobs are now `own`'s to hold
        self.outages += not outage_was_known and (own.is_open or overall.is_open)
        self._end_probe(job)

    def inconclusive(self, job: Job) -> None:
        """The attempt ended without showing whether it could connect."""
        for circuit in self._circuits_of(job):
            circuit.ignore(job)
        self._end_probe(job)

    def state_of(self, job: Job) -> CircuitState:
        own, overall = self._circuits_of(job)
        return own.state if overall.state is CircuitState.CLOSED else overall.state

    def is_down_alone(self, job: Job) -> bool:
        """Whether the job's destination is known to be down, while others connect."""
        own, overall = self._circuits_of(job)
        others_connect = overall.has_connected and self._last_connected != job.destination
        closed = CircuitState.CLOSED
        return others_connect and overall.state is closed and own.state is not closed

    # Holding and probing.

    def give_up_on_dead_hosts(self, more_items: bool) -> bool:
        """The batch has nothing left to start but held jobs. Returns whether any were let go.

        One dead host must not delay the others' work, or the end of the job. The end is worth
        delaying for a destination that has worked before, since it is likely to come back.
        """
        if self._overall.is_open or not self._overall.has_connected:
            return False
        for circuit in list(self._holding):
            blocks_others = more_items and circuit.held[0].destination != self._last_connected
            if circuit.is_open and (blocks_others or not circuit.has_connected):
                circuit.give_up()
                self._release(circuit)
        return bool(self.backlog)

    def _next_from_backlog(self, now: float) -> Job | None:
        while self.backlog:
            if (job := self.backlog.pop(self._active_by_destination)).phase is not Phase.QUEUED:
                continue
            own, overall = self._circuits_of(job)
            if overall.state is CircuitState.GAVE_UP or not (own.is_open or overall.is_open):
                return job
            circuit = own if own.is_open else overall
            circuit.held.append(job)
            self._holding.setdefault(circuit)
            job.was_held, self.due = True, now
            # Pull past it to find other destinations, or items that have all their retries left.
            if job.connect_failures or (circuit is own and job.destination is not None):
                self.set_aside.add(job)
        return None

    def _next_probe(self, now: float) -> Job | None:
        if now < self.due:
            return None
        self._update(now)
        if self.backlog and self._overall.is_open:
            return None  # hold those jobs first, since one of them may be the best probe
        overall = self._overall
        self.due = self._retries[0][0] if self._retries else math.inf
        # The overall circuit goes first, since it holds the destinations that have not been tried.
        for circuit in sorted(self._holding, key=lambda each: each is not overall):
            if (wait := max(circuit.wait(now), overall.wait(now))) > 0:
                self.due = min(self.due, now + wait)
            elif (job := self._take_probe(circuit)) is not None:
                self.due = now
                return job
        return None

    def _update(self, now: float) -> None:
        """Return to the backlog the jobs whose retry is due, or whose circuit has let them go."""
        while self._retries and self._retries[0][0] <= now:
            if (job := heapq.heappop(self._retries)[1]).phase is Phase.QUEUED:
                self.add(job)
        for circuit in (self._overall, *self._holding):
            was_open = circuit.is_open
            circuit.update(now)
            self.outages_given_up += was_open and circuit.state is CircuitState.GAVE_UP
            if not circuit.is_open or self._overall.state is CircuitState.GAVE_UP:
                self._release(circuit)

    def _take_probe(self, circuit: Circuit) -> Job | None:
        """Jobs take turns at being the probe, so that none uses up its retries."""
        held = circuit.held = [job for job in circuit.held if job.phase is Phase.QUEUED]
        del self._holding[circuit]
        if not held:
            return None
        held.remove(job := min(held, key=lambda each: (each.connect_failures, each.index)))
        if held:
            self._holding[circuit] = None
        for each in self._circuits_of(job):
            if each.is_open:
                each.probe = job
        return job

    def _end_probe(self, job: Job) -> None:
        for circuit in self._circuits_of(job):
            if circuit.probe is job:
                circuit.end_probe()
                self.due = -math.inf

    def _release(self, circuit: Circuit) -> None:
        self._holding.pop(circuit, None)
        for job in circuit.held:
            if job.phase is Phase.QUEUED:
                self.add(job)
        circuit.held = []

    def _circuits_of(self, job: Job) -> tuple[Circuit, Circuit]:
        """The circuit of the job's destination, and the overall one."""
        circuits = self._circuits
        if (own := circuits.get(job.destination)) is None:
            self._forget_idle_destinations()
            own = circuits[job.destination] = Circuit()
        circuits.move_to_end(job.destination)
        return own, self._overall

    def _forget_idle_destinations(self) -> None:
        # Two for each new one, so that the table shrinks again after many have been busy.
        for _ in range(2):
            if len(self._circuits) >= MOST_DESTINATIONS:
                destination, oldest = self._circuits.popitem(last=False)
                if not oldest.is_idle:
                    self._circuits[destination] = oldest
