"""One incident, played out under one limiter."""

import math
from collections import deque
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from aiobulkhead._types import Outcome

from .events import SCRIPTS, Script
from .incident import Incident
from .process import Attempt, Process
from .server import Agenda, Server

IN_TIME = 5  # a service's answer is of use within this many times its unloaded latency
BACKLOG = 20  # a job has this many callers for each of the server's workers
QUICK = 0.05  # the part of a call's time that a refusal, a cache hit or a first chunk takes


class Result(NamedTuple):
    served: int  # calls that were answered; for a service, in time
    delay: float  # seconds spent in calls, whatever came of them, for each that was served
    waste: float  # the part of the calls sent that got a 429 or timed out
    starved: bool  # one of a job's processes got less than a fifth of an even share


class World:
    def __init__(self, incident: Incident, new_process: Callable[[], Process]) -> None:
        self.incident, self.new_process, self.third = incident, new_process, incident.seconds / 3
        self.agenda = Agenda(1000 + 37.7 * (incident.seed % 97))
        self.server = Server(incident, self.agenda, self._started, self._finished)
        self.processes = [new_process() for _ in range(incident.processes)]
        # What events change.
        self.traffic, self.burst, self.detour, self.down = 1.0, 1, 0.0, False
        self.detoured = self.hung = self.strays = self.cache_hits = 0.0  # shares of the calls
        # Arrivals have their own generator, so that every limiter meets the same ones.
        self._arrivals, self._chance = Random(incident.seed), Random(-incident.seed - 1)
        self._began, self._job = self.agenda.now, incident.callers == "job"
        self._served = self._sent = self._wasted = 0
        self._spent = 0.0
        self._deadlines: deque[Attempt] = deque()

    def play(self) -> Result:
        incident, starved = self.incident, False
        self._follow(SCRIPTS[incident.event](self))
        if self._job:
            starved = self._play_job()
        else:
            self._arrive()
            self.agenda.run(incident.seconds + 4 * incident.timeout)
        delay, waste = self._spent / max(1, self._served), self._wasted / max(1, self._sent)
        return Result(self._served, delay, waste, starved)

    def draw_work(self, rng: Random) -> float:
        spread = self.incident.spread
        return self.incident.work * rng.lognormvariate(-spread * spread / 2, spread)

    def go_down(self) -> None:
        self.server.crash()
        self.down = True
        for attempt in [attempt for process in self.processes for attempt in process.running]:
            self._end(attempt, Outcome.FAILURE)

    def _follow(self, script: Script) -> None:
        if (seconds := next(script, None)) is not None:
            self.agenda.after(seconds, self._follow, script)
        self.server.update()

    def _play_job(self) -> bool:
        """Nothing is known when the first wave goes out, so the first third is not scored."""
        each = math.ceil(BACKLOG * self.incident.workers / len(self.processes))
        for process in self.processes * each:
            self._work_on(process)
        self.agenda.run(self.third)
        self._served = self._sent = self._wasted = self._spent = 0
        for process in self.processes:
            process.served = 0
        self.agenda.run(2 * self.third)
        return 5 * len(self.processes) * min(p.served for p in self.processes) < self._served

    def _work_on(self, process: Process) -> None:
        process.arrive(self.agenda.now)
        process.waiting += 1
        self._serve_waiters(process)

    def _serve_waiters(self, process: Process) -> None:
        while process.waiting and process.has_room:
            process.waiting -= 1
            self._send(process, self.draw_work(self._arrivals), self.agenda.now, 0)

    def _arrive(self) -> None:
        incident, rng, now = self.incident, self._arrivals, self.agenda.now
        if (progress := (now - self._began) / incident.seconds) >= 1:
            return
        process, retries = rng.choice(self.processes), 2 * (incident.callers != "service")
        for _ in range(self.burst):
            self._request(process, self.draw_work(rng), now, retries)
        tide = 1 + 0.3 * math.sin(4 * math.pi * progress)
        rate = incident.capacity * incident.load * tide * self.traffic / self.burst
        self.agenda.after(rng.expovariate(rate), self._arrive)

    def _request(self, process: Process, work: float, first_tried: float, retries: int) -> None:
        if process.arrive(self.agenda.now):
            self._send(process, work, first_tried, retries)
        else:
            self._retry(process, work, first_tried, retries)

    def _retry(self, process: Process, work: float, first_tried: float, retries: int) -> None:
        if retries:
            pause = self.incident.work * (3 - retries) * self._chance.random()
            self.agenda.after(pause, self._request, process, work, first_tried, retries - 1)

    def _send(self, process: Process, work: float, first_tried: float, retries: int) -> None:
        incident, after, chance = self.incident, self.agenda.after, self._chance.random
        attempt = process.admit(work, first_tried, retries, self.agenda.now)
        attempt.detour = self.detour if chance() < self.detoured else 0.0
        attempt.unloaded = max(work, incident.work) / (self.server.health or 1) + attempt.detour
        self._sent += 1
        if self.down:
            attempt.unreachable = True
            after(QUICK * incident.work, self._end, attempt, Outcome.FAILURE)
        elif self.server.refuses or chance() < self.strays:
            after(QUICK * incident.work, self._end, attempt, Outcome.OVERLOAD)
        else:
            if not self._deadlines:
                after(incident.timeout, self._time_out)
            self._deadlines.append(attempt)
            if chance() >= self.hung:
                self.server.submit(work * (QUICK if chance() < self.cache_hits else 1), attempt)

    def _time_out(self) -> None:
        """One timer serves every call, since they time out in the order in which they began."""
        deadlines = self._deadlines
        self._end(deadlines[0], Outcome.OVERLOAD)
        while deadlines and deadlines[0] not in deadlines[0].process.running:
            deadlines.popleft()
        if deadlines:
            left = deadlines[0].began + self.incident.timeout - self.agenda.now
            self.agenda.after(max(0.0, left), self._time_out)

    def _started(self, attempt: Attempt | None) -> None:
        if attempt and self.incident.streams:
            soon = min(attempt.work, QUICK * self.incident.work) / (self.server.health or 0.01)
            self.agenda.after(soon + attempt.detour, self._first_chunk, attempt)

    def _first_chunk(self, attempt: Attempt) -> None:
        attempt.latency, attempt.streamed = self.agenda.now - attempt.began, True

    def _finished(self, attempt: Attempt | None) -> None:
        if attempt:
            self.agenda.after(attempt.detour, self._end, attempt, Outcome.SUCCESS)

    def _end(self, attempt: Attempt, outcome: Outcome) -> None:
        process, now = attempt.process, self.agenda.now
        if attempt not in process.running:
            return
        # A stream's first chunk has been reported as its success.
        process.release(attempt, Outcome.SUCCESS if attempt.streamed else outcome, now)
        self._spent += now - attempt.began
        self._wasted += outcome is Outcome.OVERLOAD
        self._serve_waiters(process)
        if outcome is Outcome.SUCCESS:
            process.served += 1
            self._served += self._job or now - attempt.first_tried <= IN_TIME * attempt.unloaded
            if self._job:
                self._work_on(process)
        elif self._job:
            pause = self.incident.work * self._chance.uniform(1, 3)
            self.agenda.after(pause, self._work_on, process)
        else:
            self._retry(process, attempt.work, attempt.first_tried, attempt.retries)
