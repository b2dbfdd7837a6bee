"""Jobs against providers that state their quotas, on virtual time."""

import logging
from statistics import mean

from tests.support import virtual_time
from tests.support.quota_servers import FAMILIES, generate

from . import report

SEEDS, ITEMS = (1, 2), 1000
ONLY_RETRY_AFTER = {"respect_rate_limits": False, "respect_retry_after": True}


def figures(family: str, processes: int, **options: bool) -> str:
    cases = [generate(family, seed, ITEMS) for seed in SEEDS]
    results = [virtual_time.run(case.run(processes, **options)) for case in cases]
    served, delay, waste = (
        mean(getattr(result, name) for result in results) for name in ("served", "delay", "waste")
    )
    return f"{served:.1%}, {delay:.2f}x, {waste:.1%}" if served > 0.9 else f"{served:.1%}"


if __name__ == "__main__":
    logging.getLogger("aiobulkhead").setLevel(logging.ERROR)
    header = "provider", "one process", "four processes", "one, with only `respect_retry_after`"
    rows = [
        (family, figures(family, 1), figures(family, 4), figures(family, 1, **ONLY_RETRY_AFTER))
        for family in FAMILIES
    ]
    report.table("rate-limits", header, rows)
