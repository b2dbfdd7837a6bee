"""Run every benchmark, or those named, one at a time. Tables and plots are saved in out/."""

import subprocess
import sys

from tqdm import tqdm

BENCHMARKS = (
    *("policies", "generated", "real_time", "overhead", "transport"),
    *("shedding", "batches", "asgi", "fleet_cap"),
)

if __name__ == "__main__":
    for name in (progress := tqdm(sys.argv[1:] or BENCHMARKS, unit="benchmark")):
        progress.set_description(name)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
