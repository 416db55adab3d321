"""Prints tables in plain columns, so that a terminal's width never cuts a path or a figure short."""

import re
from collections.abc import Sequence
from pathlib import Path

_STYLE = re.compile(r"\x1b\[\d+m")


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row of cells. A cell may be coloured by `typer.style`."""
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        padded = [cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def from_here(path: str | Path) -> str:
    """Shorten a path that lies below the working folder."""
    return str(path).removeprefix(f"{Path.cwd()}/")


def _width(cell: str) -> int:
    return len(_STYLE.sub("", cell))
