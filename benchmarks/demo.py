"""The same traffic through plain httpx and through `BulkheadTransport(max_wait=0)`.

The dependency is a real HTTP server in its own process, with a pool of workers. It is healthy,
then slow, then healthy. Requests arrive at random, at a steady rate that it can serve only
while healthy. Each client gets a fresh server and the same arrivals.
"""

import asyncio
import logging
import math
import random
import time
from dataclasses import dataclass, field

import httpx
from matplotlib.figure import Figure

from aiobulkhead import BulkheadFull, BulkheadTransport
from tests.support.http_server import WORKERS, http_server
from tests.support.servers import free_port

from .report import output, table

RATE = 65  # requests a second
PHASES = [("healthy", 4, 0.04), ("slow", 10, 0.2), ("healthy", 5, 0.04)]  # seconds, and a call's
SECONDS = sum(seconds for _, seconds, _ in PHASES)
SLOW = PHASES[0][1], PHASES[0][1] + PHASES[1][1]
DEADLINE = 1.0  # seconds after which an answer is of no use to whoever asked


@dataclass
class Run:
    name: str
    transport: BulkheadTransport | None
    in_flight: int = 0
    calls: list[tuple[float, float, str]] = field(default_factory=list)  # ended, took, how
    gauges: list[tuple[float, float, int]] = field(default_factory=list)  # time, limit, in flight

    def now(self) -> float:
        return time.monotonic() - self.began

    def ended(self, how: str, start: float = 0, end: float = math.inf) -> list[float]:
        """How long the calls took that ended that way between those times, quickest first."""
        return sorted(took for at, took, h in self.calls if h == how and start <= at < end)

    async def call(self, client: httpx.AsyncClient, began: float) -> None:
        how = "answered"
        self.in_flight += 1
        try:
            await client.get("/work")
        except BulkheadFull:
            how = "refused"
        except httpx.TimeoutException:
            how = "timed out"
        self.in_flight -= 1
        self.calls.append((self.now(), self.now() - began, how))

    async def send(self, client: httpx.AsyncClient, tasks: asyncio.TaskGroup) -> None:
        arrivals, due = random.Random(0), 0.0
        while (due := due + arrivals.expovariate(RATE)) < SECONDS:
            # A client too busy to send on time must not slow the arrivals or hide the delay.
            if due > self.now():
                await asyncio.sleep(due - self.now())
            tasks.create_task(self.call(client, due))

    async def watch(self, control: httpx.AsyncClient) -> None:
        print(f"\n{self.name}\n time  dependency  limit  in flight  median latency  refused")
        second = 0
        for phase, seconds, work in PHASES:
            await control.get("/set-work", params={"seconds": work})
            for _ in range(seconds):
                for step in range(1, 11):
                    await asyncio.sleep(second + step / 10 - self.now())
                    hosts = self.transport.group.values() if self.transport else ()
                    limit = next((host.limit for host in hosts), math.nan)
                    self.gauges.append((self.now(), limit, self.in_flight))
                second += 1
                print(
                    f"{second:4}s  {phase:10}  {'-' if math.isnan(limit) else limit:>5}"
                    f"  {self.in_flight:9}"
                    f"  {quantile(self.ended('answered', second - 1), 0.5):>14}"
                    f"  {len(self.ended('refused', second - 1)):7}",
                    flush=True,
                )

    async def go(self, url: str) -> None:
        async with (
            httpx.AsyncClient(base_url=url, transport=self.transport, trust_env=False) as client,
            httpx.AsyncClient(base_url=url, trust_env=False, timeout=None) as control,
        ):
            await control.get("/")
            self.began = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.send(client, tasks))
                await self.watch(control)

    def summary(self) -> dict[str, object]:
        answered = self.ended("answered")
        return {
            "requests": len(self.calls),
            f"answered within {DEADLINE:g} s": sum(took <= DEADLINE for took in answered),
            "answered later": sum(took > DEADLINE for took in answered),
            "timed out": len(self.ended("timed out")),
            "refused at once": len(self.ended("refused")),
            "median latency, late in the slow phase": quantile(
                self.ended("answered", SLOW[1] - 4, SLOW[1]), 0.5
            ),
            "p95 latency": quantile(answered, 0.95),
            "most in flight": max(in_flight for _, _, in_flight in self.gauges),
        }


def quantile(ordered: list[float], q: float) -> str:
    return f"{ordered[math.ceil(len(ordered) * q) - 1] * 1000:.0f} ms" if ordered else "-"


def plot(runs: list[Run]) -> None:
    figure = Figure(figsize=(9, 8), layout="constrained")
    load, latency, useful = panels = figure.subplots(3, sharex=True)
    for run, colour in zip(runs, ("tab:red", "tab:blue"), strict=True):
        times, limits, in_flight = zip(*run.gauges, strict=True)
        load.plot(times, in_flight, color=colour, label=run.name)
        if run.transport:
            load.plot(times, limits, "--", color="black", label="its limit")
        answers = [(at, took) for at, took, how in run.calls if how == "answered"]
        latency.plot(*zip(*answers, strict=True), ".", color=colour, markersize=3)
        in_time = [
            sum(took <= DEADLINE for took in run.ended("answered", second, second + 1))
            for second in range(SECONDS)
        ]
        useful.stairs(in_time, color=colour, baseline=None, linewidth=1.5)
    labels = "calls in flight", "latency, seconds", f"answers within {DEADLINE:g} s, a second"
    for panel, label in zip(panels, labels, strict=True):
        panel.axvspan(*SLOW, color="0.92", zorder=0)
        panel.set(ylabel=label, xlim=(0, SECONDS), ylim=(0, None))
    load.set_title(
        f"{RATE} requests a second to {WORKERS} workers, which are slow in the grey span"
    )
    load.legend(loc="upper left")
    useful.set_xlabel("seconds")
    figure.savefig(output("demo.png"), dpi=110)
    print(f"The plot is in {output('demo.png')}")


def main() -> None:
    logging.getLogger("aiobulkhead").setLevel(logging.ERROR)
    runs = [
        Run("plain httpx", None),
        Run("BulkheadTransport(max_wait=0)", BulkheadTransport(max_wait=0, trust_env=False)),
    ]
    for run in runs:
        with http_server(port := free_port()):
            asyncio.run(run.go(f"http://127.0.0.1:{port}"))
    plain, limited = (run.summary() for run in runs)
    rows = [(figure, plain[figure], limited[figure]) for figure in plain]
    table("demo", ["", *(run.name for run in runs)], rows)
    plot(runs)


if __name__ == "__main__":
    main()
