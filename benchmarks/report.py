"""Where benchmarks put their results."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

OUT = Path(__file__).parent.parent / "out"


def output(name: str) -> Path:
    OUT.mkdir(exist_ok=True)
    return OUT / name


def table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, and save it as out/NAME.md, where `make bench` finds it."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    cells.insert(1, ["---"] * len(header))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print("\n" + _markdown(map(str.ljust, row, widths) for row in cells), flush=True)
    output(f"{name}.md").write_text(_markdown(cells))


def replace_table(page: str, name: str, text: str) -> str:
    """`page`, with `text` between `<!-- table NAME -->` and the next `<!-- end -->`."""
    before, opening, rest = page.partition(f"<!-- table {name} -->")
    old, closing, after = rest.partition("<!-- end -->")
    if not closing or "<!--" in old:
        raise LookupError(f"the page has no <!-- table {name} --> with its own <!-- end -->")
    text = re.sub(r"(?<=\d)x\b", "\N{MULTIPLICATION SIGN}", text)
    return f"{before}{opening}\n\n{text}\n{closing}{after}"


def _markdown(rows: Iterable[Iterable[str]]) -> str:
    return "".join("| " + " | ".join(row) + " |\n" for row in rows)
