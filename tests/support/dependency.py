"""A simulated dependency: a pool of workers behind a queue."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .scenarios import Scenario, Stage


class Throttled(Exception):
    status = 429


@dataclass(slots=True)
class Job:
    work: float
    on_headers: Callable[[], None]
    reply: asyncio.Future[None]


class Dependency:
    """It does not know when a caller has given up, and does that caller's work all the same."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._stage = scenario, scenario.stages[0]
        self._later = asyncio.get_running_loop().call_later
        self._queue: deque[Job] = deque()
        self._working = 0
        self._paid_until = 0.0  # the quota's bucket is full when this is in the past

    def change(self, stage: Stage) -> None:
        self._stage = stage
        self._start_jobs()

    async def call(self, work: float, on_headers: Callable[[], None]) -> None:
        if not self._has_room():
            await asyncio.sleep(self._stage.work / 20)
            raise Throttled
        job = Job(work, on_headers, asyncio.Future())
        if self._stage.workers:
            self._queue.append(job)
            self._start_jobs()
        await job.reply

    def _has_room(self) -> bool:
        if not (quota := self._scenario.quota):
            return self._working + len(self._queue) < self._stage.workers + self._scenario.queue
        now = time.monotonic()
        if (paid_until := max(self._paid_until, now) + 1 / quota) > now + 1:
            return False
        self._paid_until = paid_until
        return True

    def _start_jobs(self) -> None:
        scenario, workers = self._scenario, self._stage.workers
        while workers and self._queue and (self._working < workers or scenario.time_shared):
            job = self._queue.popleft()
            self._working += 1
            crowding = max(1, self._working / workers) if scenario.time_shared else 1
            thrashing = 1 + scenario.thrash * min(10, len(self._queue) / workers)
            seconds = job.work * crowding * thrashing
            self._later(seconds, self._end_job, job)
            if scenario.headers_at:
                self._later(seconds * scenario.headers_at, job.on_headers)

    def _end_job(self, job: Job) -> None:
        self._working -= 1
        self._start_jobs()
        self._later(self._stage.transit, lambda: job.reply.done() or job.reply.set_result(None))
