"""A long batch through `Bulkhead.map` with the default policy, on virtual time.

There are 50,000 calls, of 10 s on average (uniform from 5 to 15), with `retries=10`. The
dependency answers 429 after 50 ms to a call beyond its limit. The ideal time is what a client
that knew the limit would take.
"""

import logging

from tests.support import virtual_time
from tests.support.batches import DEPENDENCIES, run_batch

from .report import table


def main() -> None:
    logging.disable(logging.WARNING)
    rows = []
    for name, dependency in DEPENDENCIES.items():
        for ordered in (True, False):
            result = virtual_time.run(run_batch(dependency(), ordered))
            figures = result.lost, f"{result.refused:.1%}", f"{result.slowdown:.2f}x"
            rows.append((name, ordered, *figures))
    table("batches", ("dependency", "ordered", "lost", "requests refused", "time, to ideal"), rows)


if __name__ == "__main__":
    main()
