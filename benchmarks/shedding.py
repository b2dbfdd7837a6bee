"""Priorities and `shed_early`, on virtual time.

The bulkhead has a fixed limit of 100, and a call takes 100 ms on average (log-normal, sigma 0.5),
so 1,000 calls a second can be served. Callers arrive at random (Poisson) for 20 s, of which the
first 5 are left out. Goodput is the calls served, as a part of that capacity. A burst is 800 calls
at once, on top of steady traffic at half the capacity.
"""

import logging

from aiobulkhead import Priority
from tests.support import virtual_time
from tests.support.shedding import A_TENTH_CRITICAL, ALL_FOUR, bulkhead, offer

from .report import table


def main() -> None:
    logging.disable(logging.WARNING)
    rows: list[tuple[str, ...]] = []
    for traffic, mix in (("10% CRITICAL", A_TENTH_CRITICAL), ("10/10/30/50%", ALL_FOUR)):
        for max_wait in (0, 1):
            result = virtual_time.run(offer(bulkhead(max_wait=max_wait), 3, mix))
            served = (f"{result.served(p):.1%}" if p in mix else "" for p in reversed(Priority))
            rows.append((traffic, f"{max_wait} s", *served, f"{result.goodput:.1%}"))
    names = (f"{priority.name} served" for priority in reversed(Priority))
    table("priorities", ("3x overload", "max_wait", *names, "goodput"), rows)

    rows = []
    for traffic, load, burst in (
        ("3x", 3, 0),
        ("1.2x", 1.2, 0),
        ("0.9x", 0.9, 0),
        ("burst", 0.5, 800),
    ):
        for shed_early in (False, True):
            limiter = bulkhead(max_wait=1, shed_early=shed_early)
            result = virtual_time.run(offer(limiter, load, burst=burst))
            waits = result.wait(True, 0.5), result.wait(True, 0.99), result.wait(False, 0.99)
            shares = f"{result.served():.1%}", f"{result.goodput:.1%}"
            rows.append((traffic, str(shed_early), *shares, *(f"{w * 1000:.0f} ms" for w in waits)))
    header = "served", "goodput", "wait, median", "wait, p99", "wait to be refused, p99"
    table("shed_early", ("load, max_wait=1", "shed_early", *header), rows)


if __name__ == "__main__":
    main()
