"""The soak of tests/support/soak, with a table of what happened. Exits 1 if a check failed."""

import sys

from tests.support.soak.run import parse_arguments, soak

from .report import table


def main() -> None:
    arguments = parse_arguments()
    findings = soak(**vars(arguments))
    callers, endings = (sorted(set(each)) for each in zip(*findings.endings, strict=True))
    rows = [
        (caller, *(f"{findings.endings[caller, ending]:,}" for ending in endings))
        for caller in callers
    ]
    table("soak", (f"calls in {arguments.seconds:g} s", *endings), rows)
    header = "blocks allocated after the first round", "after the last", "failed checks"
    first, *_, last = findings.memory
    table("soak_memory", header, [(f"{first:,}", f"{last:,}", len(findings.faults))])
    sys.exit("\n".join(findings.faults) or None)


if __name__ == "__main__":
    main()
