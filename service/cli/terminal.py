"""What the commands share: their error, and ways to print users' text so that it stays text."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any


class CommandError(Exception):
    """A mistake on the command line; the message says how to mend it."""


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return value.isoformat(sep=" ").replace("+00:00", "Z")
    if isinstance(value, float) and 1e-4 <= abs(value) < 1e15:
        return f"{value:,.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns, numbers to the right. Nothing is wrapped or cut, whatever the terminal's width."""
    from rich.cells import cell_len

    rows = list(rows)
    lines = [[cell(value) for value in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    textual = [any(isinstance(row[index], str | datetime) for row in rows) for index in range(len(header))]
    for line in lines:
        gaps = [" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)]
        padded = [text + gap if left else gap + text for text, gap, left in zip(line, gaps, textual, strict=True)]
        print("  ".join(padded).rstrip())
