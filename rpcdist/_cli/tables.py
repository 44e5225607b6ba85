"""Columns for a terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Indented lines, with every column as wide as its widest cell."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
