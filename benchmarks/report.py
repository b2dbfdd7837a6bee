"""Where benchmarks put their results."""

from collections.abc import Iterable, Sequence
from pathlib import Path

OUT = Path(__file__).parent.parent / "out"


def output(name: str) -> Path:
    OUT.mkdir(exist_ok=True)
    return OUT / name


def table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, and save it as out/NAME.md."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in cells)
    text = "".join(lines)
    print(f"\n{text}")
    output(f"{name}.md").write_text(text)
