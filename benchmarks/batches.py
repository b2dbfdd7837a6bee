"""A long batch through `Bulkhead.map` with the default policy, on virtual time.

There are 50,000 calls, of 10 s on average (uniform from 5 to 15), with `retries=10`. The
dependency answers 429 after 50 ms to a call beyond its limit. The ideal time is what a client
that knew the limit would take. Further tables show an outage, a dead host, and a sorted crawl.
"""

import logging

from aiobulkhead import Bulkhead, Quota
from tests.support import virtual_time
from tests.support.batch_crawls import Hosts, crawl, host_of, pages, polite_crawl
from tests.support.batches import DEPENDENCIES, run_batch, slowdown_by_one_pause

from .report import table


def main() -> None:
    logging.disable(logging.WARNING)
    rows = []
    cases = [(name, dependency, []) for name, dependency in DEPENDENCIES.items()]
    stated = [Quota(600, per=60, burst=10)]
    cases.append(
        ("600 a minute, stated as a `Quota`", DEPENDENCIES["600 a minute, without"], stated)
    )
    for name, dependency, quotas in cases:
        for ordered in (True, False):
            result = virtual_time.run(run_batch(dependency(), ordered, quotas))
            figures = result.lost, f"{result.refused:.1%}", f"{result.slowdown:.2f}x"
            rows.append((name, ordered, *figures))
    table("batches", ("dependency", "ordered", "lost", "requests refused", "time, to ideal"), rows)

    pauses = []
    for limit, seconds, pause in [(200, 10, 300), (10, 0.1, 60), (10, 0.1, 300)]:
        slowdown = virtual_time.run(slowdown_by_one_pause(limit, seconds, pause))
        pauses.append((f"{limit / seconds:.0f}", f"{pause} s", f"{slowdown:.2f}x"))
    table("batch-pause", ("calls a second", "Retry-After", "time, to ideal"), pauses)
    outages()
    dead_hosts()
    sorted_crawls()


def outages() -> None:
    """6,000 calls of 0.1 s at a limit of up to 20, and 30 s of refused connections."""
    rows = []
    for name, items, tenant in [
        ("one dependency", pages(1, 6000), None),
        ("30 tenants, mixed", pages(30, 200), host_of),
        ("30 tenants, sorted", pages(30, 200, "sorted"), host_of),
    ]:
        for retries in (0, 1):
            hosts, bulkhead = Hosts(start=5, seconds=30), Bulkhead("batch", max_limit=20)
            job = crawl(bulkhead, hosts.fetch, items, tenant=tenant, retries=retries)
            lost = len(virtual_time.run(job).lost)
            rows.append(
                (name, retries, hosts.refused.total(), lost, f"{hosts.resumed_after():.1f} s")
            )
    table("batch-outage", ("items", "retries", "attempts refused", "lost", "resumed after"), rows)


def dead_hosts() -> None:
    """10 hosts of 200 pages each, of which the fifth never connects."""
    rows = []
    for order in ("shuffled", "sorted"):
        for tenant in (host_of, None):
            seconds = []
            for down in (range(0), range(4, 5)):
                fetch, bulkhead = Hosts(start=0, down=down).fetch, Bulkhead("batch", max_limit=20)
                job = crawl(bulkhead, fetch, pages(10, 200, order), tenant=tenant)
                seconds.append(f"{virtual_time.run(job).seconds:.1f} s")
            rows.append((order, "yes" if tenant else "no", *seconds))
    table("batch-dead-host", ("order", "hosts told apart", "all alive", "one dead"), rows)


def sorted_crawls() -> None:
    """30 hosts of 60 pages each, through a transport that allows each host one a second."""
    rows = []
    for order, lookahead in [("shuffled", 0), ("sorted", 0), ("sorted", 600), ("sorted", 10_000)]:
        jobs = (
            polite_crawl(pages(30, 60, order), lookahead=lookahead, ordered=ordered)
            for ordered in (True, False)
        )
        rows.append((order, lookahead, *(f"{virtual_time.run(job).seconds:.0f} s" for job in jobs)))
    table("batch-lookahead", ("source", "`lookahead`", "ordered", "unordered"), rows)


if __name__ == "__main__":
    main()
