"""A long batch through `Bulkhead.map` with the default policy, on virtual time.

There are 50,000 calls, of 10 s on average (uniform from 5 to 15), with `retries=10`. The
dependency answers 429 after 50 ms to a call beyond its limit. The ideal time is what a client
that knew the limit would take.
"""

import logging

from aiobulkhead import Quota
from tests.support import virtual_time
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


if __name__ == "__main__":
    main()
