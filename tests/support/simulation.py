"""One limiter in one scenario, on virtual time. The cold start and every transition count."""

import asyncio
import logging
import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from aiobulkhead import BulkheadFull, Outcome

from . import virtual_time
from .dependency import Dependency, Throttled
from .limiters import Factory
from .scenarios import BATCH, Scenario

BATCH_CALLERS = 1200
POINTS = 120  # in a timeline
MOST_LATENCY, MOST_WASTE, LEAST_FAIRNESS = 1.5, 0.05, 0.9


@dataclass
class Totals:
    offered: float = 0.0  # seconds of work that callers brought, and that could have succeeded
    done: float = 0.0
    taken: float = 0.0  # seconds that admitted calls took
    unloaded: float = 0.0  # and would have taken with no other call


@dataclass
class Score:
    goodput: float  # work done, over the most that any limiter could get
    latency: float  # time that admitted calls took, over their unloaded time
    waste: float  # share of admitted calls that load made the dependency refuse or time out
    fairness: float  # Jain's index over the processes' late successes; 0 if one is starved
    refused_late: int  # by the limiter, in the last two thirds
    timeline: list[tuple[float, int, float, float]]  # second, limit, calls a second, latency

    def meets(self, scenario: Scenario) -> bool:
        return (
            self.goodput >= scenario.min_goodput
            and self.latency <= MOST_LATENCY
            and self.waste <= MOST_WASTE
            and self.fairness >= LEAST_FAIRNESS
        )


class Simulation:
    def __init__(self, scenario: Scenario, make: Factory, seed: int) -> None:
        self.scenario, self.rng = scenario, random.Random(seed)
        first = scenario.stages[0]
        self.batch, self.stage, self.stopped = first.rate == BATCH, 0, False
        settings = None if self.batch else 0, first.work + first.transit, scenario.initial_limit
        self.limiters = [make(*settings) for _ in range(scenario.processes)]
        self.clocks = [(self.rng.random() - 0.5) * scenario.skew for _ in self.limiters]
        self.totals = [Totals() for _ in scenario.stages]
        self.late_successes = [0] * scenario.processes
        self.admitted = self.wasted = self.refused_late = 0
        self.successes, self.latencies, self.timeline = 0, [], []

    @property
    def progress(self) -> float:
        return (time.monotonic() - self.start) / self.scenario.seconds

    async def run(self) -> Score:
        self.start, self.dependency = time.monotonic(), Dependency(self.scenario)
        async with asyncio.TaskGroup() as self.tasks:
            self.tasks.create_task(self.draw_timeline())
            for caller in range(BATCH_CALLERS * self.batch):
                self.tasks.create_task(self.keep_calling(caller % self.scenario.processes))
            for index, stage in enumerate(self.scenario.stages):
                self.stage = index
                self.dependency.change(stage)
                with suppress(TimeoutError):
                    async with asyncio.timeout(stage.seconds):
                        await (asyncio.Future() if self.batch else self.arrive(stage.rate))
            self.stopped = True
        return self.score()

    async def arrive(self, rate: float) -> None:
        processes, burst = self.scenario.processes, self.scenario.burst
        while True:
            await asyncio.sleep(self.rng.expovariate(rate / burst))
            process = self.rng.randrange(min(processes, 1 + int(3 * self.progress * processes)))
            for _ in range(burst):
                self.tasks.create_task(self.call(process))

    async def keep_calling(self, process: int) -> None:
        while not self.stopped:
            await self.call(process)

    def draw_work(self) -> float:
        scenario, mean = self.scenario, self.scenario.stages[self.stage].work
        work = mean * self.rng.lognormvariate(-(scenario.spread**2) / 2, scenario.spread)
        return work / (1 - 0.99 * scenario.hits) / (100 if self.rng.random() < scenario.hits else 1)

    async def call(self, process: int) -> None:
        scenario = self.scenario
        virtual_time.wall_clock_error.set(self.clocks[process])
        work, fate = self.draw_work(), self.rng.random()
        doomed = fate < scenario.stray_errors + scenario.stray_429s + scenario.stray_hangs
        self.totals[self.stage].offered += 0 if doomed else work
        try:
            async with self.limiters[process].acquire() as permit:
                if not self.stopped:
                    self.admitted += 1
                    work = self.draw_work() if self.batch else work  # it may have waited a stage
                    await (self.go_astray(fate) if doomed else self.send(process, work, permit))
        except BulkheadFull:
            self.refused_late += self.progress > 1 / 3
        except Throttled:
            if self.batch:  # with no limit, callers who came straight back would spin
                await asyncio.sleep(scenario.stages[self.stage].work)
        except (TimeoutError, ConnectionError):
            pass

    async def go_astray(self, fate: float) -> None:
        scenario = self.scenario
        if fate < scenario.stray_hangs:
            await asyncio.sleep(scenario.timeout)
            raise TimeoutError
        await asyncio.sleep(scenario.stages[self.stage].work / 20)
        raise Throttled if fate < scenario.stray_hangs + scenario.stray_429s else ConnectionError

    async def send(self, process: int, work: float, permit) -> None:
        stage, totals = self.scenario.stages[self.stage], self.totals[self.stage]
        began, late, waiting = time.monotonic(), self.progress > 2 / 3, True

        def on_headers() -> None:
            if waiting and permit:
                permit.report(Outcome.SUCCESS)

        def note_time() -> None:
            self.latencies.append(time.monotonic() - began)
            totals.taken += self.latencies[-1]
            totals.unloaded += work + stage.transit

        try:
            async with asyncio.timeout(self.scenario.timeout):
                await self.dependency.call(work, on_headers)
        except Throttled:
            self.wasted += 1
            raise
        except TimeoutError:
            self.wasted, waiting = self.wasted + 1, False
            note_time()
            raise
        note_time()
        totals.done += work
        self.successes += 1
        self.late_successes[process] += late

    async def draw_timeline(self) -> None:
        step = self.scenario.seconds / POINTS
        for point in range(1, POINTS + 1):
            await asyncio.sleep(step)
            limit = sum(limiter.limit for limiter in self.limiters)
            latency = sum(self.latencies) / len(self.latencies) if self.latencies else math.nan
            self.timeline.append((point * step, limit, self.successes / step, latency))
            self.successes, self.latencies = 0, []

    def score(self) -> Score:
        scenario, wins = self.scenario, self.late_successes
        up = [pair for pair in zip(scenario.stages, self.totals, strict=True) if pair[0].workers]
        goodput = 0.0
        for stage, totals in up:
            most = stage.seconds * min(stage.workers, scenario.quota * stage.work or math.inf)
            most = most if self.batch else min(most, totals.offered)
            goodput += stage.seconds * (min(1, totals.done / most) if most else 1)
        starved = min(wins) * 4 * len(wins) <= sum(wins)
        return Score(
            goodput=goodput / sum(stage.seconds for stage, _ in up),
            latency=sum(t.taken for _, t in up) / sum(t.unloaded for _, t in up),
            waste=self.wasted / self.admitted,
            fairness=0 if starved else sum(wins) ** 2 / len(wins) / sum(n * n for n in wins),
            refused_late=self.refused_late,
            timeline=self.timeline,
        )


def simulate(scenario: Scenario, make: Factory, seed: int = 1) -> Score:
    logging.disable(logging.WARNING)
    try:
        return virtual_time.run(Simulation(scenario, make, seed).run(), 100 + 13.7 * seed)
    finally:
        logging.disable(logging.NOTSET)
