"""An incident is drawn from a seed: a server, who calls it, and what happens to them."""

import math
from dataclasses import dataclass
from random import Random

# For each sort of server, in multiples of its workers: the calls that it runs at once, and the
# most work that it does in a second.
SERVERS = {
    "queue": (1, 1),  # a pool of workers behind a queue
    "cap": (1, 1),  # the same, with a 429 in place of the queue
    "time-shared": (30, 1),  # processors, shared by every call
    "contended": (6, 0.5),  # locks: beyond its workers, more calls get less done
    "batching": (3, 0.75),  # a GPU: more calls are each slower, but get more done
}
# No limit helps in these, so a service must lose nothing to one.
HARMLESS = (
    *("nothing", "longer route", "slow replica", "wandering latency", "growth"),
    *("bursts", "cache goes cold", "stray 429s"),
)
OVERLOADS = ("surge", "ramp", "deploy in a surge", "overloaded from the start")
FAULTS = (
    *("slowdown", "creeping slowdown", "lost workers", "noisy neighbour"),
    *("hang", "some calls hang", "stalls", "restart"),
)
NEEDS_ARRIVALS = ("growth", "bursts", *OVERLOADS)  # a job has a backlog in place of arrivals


@dataclass(frozen=True)
class Incident:
    """The event begins a third of the way through, and most events last for a third."""

    server: str = "queue"
    event: str = "nothing"
    callers: str = "service"  # which fails fast, "retrying service", or "job", which waits
    processes: int = 1
    workers: int = 16
    work: float = 0.1  # mean seconds that a call takes on an idle server
    spread: float = 0.4  # sigma of the log-normal work
    load: float = 0.4  # a service's usual traffic, as a part of the capacity
    severity: float = 0.5  # from 0 to 1
    timeout: float = 5.0
    seconds: float = 60.0
    streams: bool = False  # a first chunk comes soon after the server has begun the call
    seed: int = 0

    @property
    def capacity(self) -> float:
        """Calls a second."""
        return self.workers * SERVERS[self.server][1] / self.work

    @property
    def harmless(self) -> bool:
        return self.event in HARMLESS and self.callers != "job"


def draw(seed: int) -> Incident:
    rng = Random(f"incident {seed}")

    def log_uniform(low: float, high: float) -> float:
        return low * math.exp(rng.random() * math.log(high / low))

    callers = rng.choice(("service", "retrying service", "job"))
    events = [*HARMLESS, *OVERLOADS, *FAULTS]
    if callers == "job":
        events = [event for event in events if event not in NEEDS_ARRIVALS]
    server, processes = rng.choice(list(SERVERS)), rng.choice((1, 1, 1, 3, 8, 32))
    workers = round(log_uniform(max(3, processes), 64))
    work = log_uniform(0.01, 10)
    return Incident(
        server=server,
        event=rng.choice(events),
        callers=callers,
        processes=processes,
        workers=workers,
        work=work,
        spread=rng.uniform(0.15, 1.0),
        load=rng.uniform(0.25, 0.6),
        severity=rng.random(),
        timeout=work * log_uniform(25, 120),
        seconds=work * max(500, 6000 / workers),
        streams=server in ("queue", "batching") and rng.random() < 0.3,
        seed=seed,
    )
