"""What the commands share: their error, and ways to print users' text so that it stays text."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

RETRY_SECONDS = 5
"""For commands that only ask: someone is waiting at the terminal."""
_EXPONENTS = range(-4, 15)
_POWERS_OF_TEN = [float(f"1e{exponent}") for exponent in (*_EXPONENTS, _EXPONENTS.stop)]
_FORMATS = [".4g", *(f",.{max(0, 3 - exponent)}f" for exponent in _EXPONENTS), ".4g"]
"""Four digits or all whole ones, for the numbers below each power of ten and for those past the last."""


class CommandError(Exception):
    """A mistake on the command line; the message says how to mend it."""


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return format(value, _FORMATS[bisect_right(_POWERS_OF_TEN, abs(value))])
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return value.isoformat(sep=" ").replace("+00:00", "Z")
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns, numbers to the right. Nothing is wrapped or cut, whatever the terminal's width."""
    print_columns([aligned(name, values) for name, *values in zip(header, *rows, strict=True)])


def aligned(name: str, values: Sequence[Any]) -> list[str]:
    """A column's name and values, as texts of one width."""
    from rich.cells import cell_len

    texts = [cell(name), *map(cell, values)]
    lengths = [len(text) if text.isascii() else cell_len(text) for text in texts]
    pad = str.ljust if any(issubclass(kind, str | datetime) for kind in set(map(type, values))) else str.rjust
    width = max(lengths)
    return [pad(text, width + len(text) - length) for text, length in zip(texts, lengths, strict=True)]


def print_columns(columns: Sequence[Sequence[str]]) -> None:
    print("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))
