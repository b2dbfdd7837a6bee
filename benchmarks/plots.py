"""Limit, goodput and latency over time, for several limiters."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from tests.support.limiters import UNLIMITED

COLOURS = {
    "no limit": "#444444",
    "fixed at 20": "#8c564b",
    "fixed at 100": "#e69f00",
    "AIMD": "#009e73",
    "PID": "#cc79a7",
    "gentlify": "#d55e00",
    "Auto": "#0050c8",
}


def plot(title: str, timelines: Mapping[str, Sequence[tuple]], path: Path) -> None:
    """Each timeline has rows of second, limit, calls served a second, and mean latency."""
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    limit, goodput, latency = figure.subplots(3, sharex=True)
    for name, rows in timelines.items():
        seconds, limits, rates, latencies = zip(*rows, strict=True)
        style = {"color": COLOURS[name], "linewidth": 2.2 if name == "Auto" else 1}
        if limits[0] < UNLIMITED:
            limit.plot(seconds, limits, **style)
        goodput.plot(seconds, rates, label=name, **style)
        latency.plot(seconds, [1000 * each for each in latencies], **style)
    limit.set(title=title, ylabel="limit", ylim=(0, None))
    goodput.set(ylabel="calls served a second", ylim=(0, None))
    latency.set(ylabel="mean latency, ms", xlabel="seconds", yscale="log")
    latency.yaxis.set_major_formatter(ScalarFormatter())
    figure.legend(loc="outside lower center", ncols=len(timelines), frameon=False)
    figure.savefig(path, dpi=100)
