"""Run every benchmark, or those named, one at a time, and write their results into the docs.

A benchmark is a module of this package that can be run as a script. What it saves in out/ replaces
the table of the same name in docs/benchmarks.md, or the picture of the same name in docs/.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.support.servers import ROOT

from .report import OUT, replace_table

PAGE = ROOT / "docs" / "benchmarks.md"
RUN_BY_NAME_ONLY = {"demo", "soak"}


def scripts() -> list[str]:
    modules = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [path.stem for path in modules if 'if __name__ == "__main__":' in path.read_text()]


def saved() -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in OUT.glob("*")}


def publish(result: Path) -> None:
    if result.suffix == ".md":
        try:
            PAGE.write_text(replace_table(PAGE.read_text(), result.stem, result.read_text()))
        except LookupError as error:
            print(f"{error}, so that table is only in {result}", file=sys.stderr)
    elif (picture := PAGE.with_name(result.name)).exists():
        shutil.copyfile(result, picture)


def run(name: str) -> bool:
    print(f"== {name}", flush=True)
    before, began = saved(), time.monotonic()
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT).returncode:
        return False
    for result, _ in sorted(saved() - before):
        publish(result)
    print(f"== {name} took {time.monotonic() - began:.0f} s", flush=True)
    return True


def main() -> None:
    known = scripts()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(known))
    names = parser.parse_args().names or [name for name in known if name not in RUN_BY_NAME_ONLY]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]}; there are {', '.join(known)}")
    if failed := [name for name in names if not run(name)]:
        sys.exit(f"failed, and left as they were in the docs: {', '.join(failed)}")


if __name__ == "__main__":
    main()
