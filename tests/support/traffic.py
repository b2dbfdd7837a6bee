"""Traffic in the shapes of real services and jobs, for `replay.play`."""

import csv
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain, pairwise
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import NamedTuple


class Request(NamedTuple):
    at: float
    route: str  # requests of one route share its workers, if it has any, and are scored together
    path: str
    seconds: float  # with no queue
    body: int = 0  # bytes; a request with a body is a POST
    streamed: bool = False  # the headers come at once, and the first chunk once a worker has it


@dataclass(frozen=True)
class Case:
    name: str
    requests: Callable[[Random], Iterable[Request]]
    workers: Mapping[str, int] = field(default_factory=dict)  # other routes never queue
    thrash: float = 0.0  # as in `Scenario`
    timeout: float = 3600
    job: bool = False  # its requests wait their turn; those of a service fail fast
    kinds: bool = True  # if not, the limiter is not told one path from another


Curve = Callable[[float], float]


def line(*points: tuple[float, float]) -> Curve:
    """Straight lines through (second, value) points, and level after the last."""

    def value(at: float) -> float:
        for (start, low), (end, high) in pairwise(points):
            if at < end:
                return low + (high - low) * (at - start) / (end - start)
        return points[-1][1]

    return value


def arrivals(rng: Random, seconds: float, rate: float | Curve) -> Iterator[float]:
    at = 0.0
    while (at := at + rng.expovariate(rate(at) if callable(rate) else rate)) < seconds:
        yield at


def around(rng: Random, mean: float, sigma: float = 0.35) -> float:
    return rng.lognormvariate(math.log(mean) - sigma * sigma / 2, sigma)


def endpoint(
    rng: Random, seconds: float, path: str, rate: float | Curve, mean: float | Curve, route=""
) -> Iterator[Request]:
    for at in arrivals(rng, seconds, rate):
        work = around(rng, mean(at) if callable(mean) else mean)
        yield Request(at, route or path, path.format(rng.randrange(10**6)), work)


def completion(at: float, tokens_in: float, tokens_out: float) -> Request:
    """A model that takes 50 ms, reads 10,000 tokens a second and writes 40."""
    seconds = 0.05 + tokens_in / 10_000 + tokens_out / 40
    return Request(at, "model", "/v1/chat/completions", seconds, body=4 * round(tokens_in) + 60)


def drifting_completions(rng: Random) -> Iterator[Request]:
    """Prompts and replies grow threefold and shrink again, out of step, as the rate wanders."""
    prompt = line((0, 500), (250, 1500), (700, 500), (900, 1200))
    reply = line((0, 90), (60, 90), (350, 270), (500, 270), (650, 90), (900, 270))
    for at in arrivals(rng, 900, line((0, 4), (400, 10), (600, 5), (900, 9))):
        yield completion(at, around(rng, prompt(at), 0.9), around(rng, reply(at), 0.8))


def streamed_completions(rng: Random) -> Iterator[Request]:
    return (request._replace(streamed=True) for request in drifting_completions(rng))


def slow_calls_grow(rng: Random) -> Iterator[Request]:
    return chain(
        endpoint(rng, 100, "/accounts/{}", 40, 0.01),
        endpoint(rng, 100, "/invoices/{}/render", line((0, 1), (40, 1), (45, 40)), 4),
    )


def one_route_slows(rng: Random) -> Iterator[Request]:
    slowing = line((0, 0.12), (25, 0.12), (26, 1.2), (95, 1.2), (96, 0.12))
    return chain(
        endpoint(rng, 110, "/accounts/{}", 25, 0.02),
        endpoint(rng, 110, "/baskets/{}", 25, 0.1),
        endpoint(rng, 110, "/suggest", 40, slowing),
    )


def one_bottleneck(rng: Random) -> Iterator[Request]:
    rate = line((0, 8), (20, 8), (25, 30))
    means = {"/accounts/{}": 0.1, "/baskets/{}": 0.25, "/suggest": 0.65}
    for path, mean in means.items():
        yield from endpoint(rng, 120, path, rate, mean, route="database")


def beside_streams(rng: Random) -> Iterator[Request]:
    for at in arrivals(rng, 20, 6):
        yield Request(at, "feeds", f"/feeds/{rng.randrange(10**6)}", 140 - at, streamed=True)
    yield from endpoint(rng, 140, "/accounts/{}", line((0, 20), (35, 20), (40, 80)), 0.25)


def crawl(rng: Random) -> Iterator[Request]:
    """No path comes twice, and none looks like an id."""
    for _ in range(6000):
        words = ("".join(rng.choices(ascii_lowercase, k=7)) for _ in range(rng.randint(1, 4)))
        yield Request(0, "site", "/" + "/".join(words), around(rng, 0.3, 0.6))


def small_job(rng: Random) -> Iterator[Request]:
    return (Request(0, "site", f"/records/{n}", around(rng, 0.2)) for n in range(800))


def two_long_calls(rng: Random) -> Iterator[Request]:
    """Nothing in their requests tells them from the others."""
    yield from (Request(at, "long", "/accounts/1", 600) for at in (0, 0.05))
    yield from endpoint(rng, 100, "/accounts/{}", line((0, 30), (15, 30), (20, 100)), 0.3)


def read_trace(path: Path, speed: float = 1) -> list[Request]:
    """A CSV file with a header, and in each row an ISO timestamp, tokens in and tokens out."""
    with path.open(newline="") as file:
        try:
            rows = sorted(
                (datetime.fromisoformat(at), int(tokens_in), int(tokens_out))
                for at, tokens_in, tokens_out in filter(None, list(csv.reader(file))[1:])
            )
        except ValueError as error:
            raise ValueError(f"{path} is not timestamp, tokens in, tokens out: {error}") from None
    if len(rows) < 2 or rows[0][0] == rows[-1][0]:
        raise ValueError(f"{path} needs requests at two or more times")
    return [completion((at - rows[0][0]).total_seconds() / speed, *rest) for at, *rest in rows]


def trace_cases(path: Path) -> list[Case]:
    """Healthy at two speeds, and then with half the workers that it needs on average."""
    requests = read_trace(path)
    workers = {"model": max(1, round(sum(r.seconds for r in requests) / requests[-1].at / 2))}
    return [
        Case("healthy", lambda rng: requests),
        Case("healthy, five times as fast", lambda rng: read_trace(path, 5)),
        Case("overloaded", lambda rng: requests, workers, timeout=300),
        Case(
            "overloaded, headers first",
            lambda rng: [request._replace(streamed=True) for request in requests],
            workers,
            timeout=300,
        ),
    ]


_DRIFT = Case("healthy, sizes drift threefold", drifting_completions)
_GROWTH = Case("healthy, slow calls grow from 1 to 40 a second", slow_calls_grow)
CASES = (
    _DRIFT,
    replace(_DRIFT, name="healthy, streams drift threefold", requests=streamed_completions),
    _GROWTH,
    replace(_GROWTH, name="healthy, the same with no kinds", kinds=False),
    Case("one route slows", one_route_slows, {"/suggest": 16}, timeout=30),
    Case("routes share one bottleneck", one_bottleneck, {"database": 15}, timeout=30),
    Case("headers first, queue afterwards", streamed_completions, {"model": 20}, timeout=300),
    Case("long streams beside short calls", beside_streams, {"/accounts/{}": 10}),
    Case("two long calls among the first", two_long_calls, {"/accounts/{}": 15}),
    Case("a crawl of distinct paths", crawl, {"site": 24}, thrash=0.1, job=True),
    Case("a small job at a knee", small_job, {"site": 12}, thrash=0.1, job=True),
)
