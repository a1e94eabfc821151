"""Users' names and values, as they are compared and as messages show them."""

import json
import re
import unicodedata
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any


def folded(name: str) -> str:
    """A column's name without the case, spacing and joiners that differ from one export to the next."""
    return _folded(name[:512])


@lru_cache(maxsize=4096)
def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, date):
        return value.isoformat()
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 64 else text[:60] + "..."


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(shown, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def setting(**fields: Any) -> str:
    """Fields of a spec, to be copied from a message as they stand."""
    return json.dumps(fields, ensure_ascii=False)
