"""`endpoints=` beside two routers written by hand: round robin, and fewest in flight.

On virtual time. Each hand-written router sits in front of a `BulkheadTransport` with the same
settings, so it too has an adaptive limit for each host, and follows the same quotas.
"""

import logging
from collections import Counter
from functools import partial
from itertools import count

import httpx

from aiobulkhead import BulkheadTransport
from tests.support import replicas
from tests.support.replicas import FAULTS
from tests.support.virtual_time import run

from .report import table


class RoundRobin(httpx.AsyncBaseTransport):
    def __init__(self, servers: list, **options) -> None:
        self._inner = BulkheadTransport(replicas.network(servers), **options)
        self.servers, self.in_flight, self._turns = range(len(servers)), Counter(), count()

    def pick(self) -> int:
        return next(self._turns) % len(self.servers)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.url = request.url.copy_with(host=f"{(server := self.pick())}.test")
        self.in_flight[server] += 1
        try:
            return await self._inner.handle_async_request(request)
        finally:
            self.in_flight[server] -= 1


class FewestInFlight(RoundRobin):
    """Ties go round in turn."""

    def pick(self) -> int:
        first = super().pick()
        return min([*self.servers[first:], *self.servers[:first]], key=self.in_flight.__getitem__)


ROUTERS = {
    "round robin": RoundRobin,
    "fewest in flight": FewestInFlight,
    "`endpoints=`": replicas.balanced,
}


def job(router: replicas.Router, fault: str, burst: int) -> str:
    result = run(replicas.job(router, fault, burst=burst))
    ratio = result.seconds / result.least
    return f"{result.seconds:.0f} s ({ratio:.2f}x), {result.refused:.1%}, {result.lost}"


def unequal(router: replicas.Router, load: float) -> str:
    served, latency = run(replicas.unequal(router, load=load))
    return f"{served:.0%} at {latency:.2f}x"


def all_down(router: replicas.Router, fault: str) -> str:
    slowest, share, _ = run(replicas.all_down(router, fault))
    return f"{slowest:.3g} s, then {share:.2f}"


def herd(router: replicas.Router) -> str:
    return f"{run(replicas.herd(router)):.0%}"


def main() -> None:
    logging.disable(logging.CRITICAL)
    rows = []

    def row(case: str, figure: str, measure) -> None:
        rows.append([case, figure, *map(measure, ROUTERS.values())])

    for burst, saved in (1, "a second's"), (60, "a minute's"):
        for fault in (*FAULTS, "answers 503"):
            case = f"job, {saved} burst; the largest key {fault}"
            row(case, "time, refused, lost", partial(job, fault=fault, burst=burst))
    for load in 1.5, 0.7:
        case = f"5, 10 and 40 workers, offered {load}x"
        row(case, "served, at latency", partial(unequal, load=load))
    for fault in FAULTS:
        seen = {router: run(replicas.one_of_five(router, fault)) for router in ROUTERS.values()}
        during = {r: f"{each.lost:.1%}, {each.attracted:.1%}" for r, each in seen.items()}
        after = {r: f"{each.peak}, then {each.share:.2f}" for r, each in seen.items()}
        row(f"one of five {fault}", "failed, sent to it", during.get)
        row("and comes back slow", "most at once, share", after.get)
    for fault in FAULTS:
        row(f"each of five {fault}", "slowest failure, least share", partial(all_down, fault=fault))
    row("eight processes", "most to one of five", herd)
    table("endpoints", ["case", "figures", *ROUTERS], rows)


if __name__ == "__main__":
    main()
