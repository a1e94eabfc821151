"""Columns of categories and of stream names, as codes into a list of texts."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import count

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.errors import DataError
from bptt_engine.tables.table import Table, spelled
from bptt_engine.tables.words import shown

MAX_LABEL_LENGTH = 256
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_STREAM_NAME = re.compile(rf"[^\x00-\x1f\x7f]{{1,{MAX_LABEL_LENGTH}}}")
_SPACES = re.compile(r"[^\S\x00-\x1f]+")
_NAME_RULE = f"a stream's name has 1 to {MAX_LABEL_LENGTH} characters, none of them a control character"


def read_categories(table: Table, name: str, missing_values: Sequence[str | float]) -> tuple[np.ndarray, list[str]]:
    """Codes as floats, NaN where missing. `NA` and `?` are categories like any other: a country, a character."""
    codes, texts = _coded(table, name)
    if table.lines is not None:
        texts = [text and (text.strip() or text) for text in texts]
    missing = {"", *map(spelled, missing_values)}
    codes, known = _merged(codes, [None if text is None or text in missing else _category(text) for text in texts])
    if known and len(longest := max(known, key=len)) > MAX_LABEL_LENGTH:
        row = int(np.argmax(codes == known.index(longest)))
        raise table.refusal(name, row, f"which is too long: a category has at most {MAX_LABEL_LENGTH} characters.")
    return np.where(codes < 0, np.nan, codes), known


def _category(text: str) -> str:
    """Writers disagree on 7.0, TRUE and how to store an accent, where they agree on the value."""
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else unicodedata.normalize("NFC", text)


def read_streams(table: Table, name: str) -> tuple[np.ndarray | None, list[str]]:
    """Each row's stream, and the streams' names. No codes are needed where each row has a stream of its own."""
    column = table.columns[name]
    if isinstance(column, list) and _are_tidy_names(column) and len(set(column)) == len(column):
        return None, column
    codes, names = _coded_streams(table, name)
    if codes.min() < 0:
        raise table.refusal(name, int(codes.argmin()), f"but {_NAME_RULE}.")
    return codes, names


def count_streams(table: Table, name: str) -> int:
    return len(_coded_streams(table, name)[1])


def _coded_streams(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    codes, texts = _coded(table, name)
    return _merged(codes, texts if _are_tidy_names(texts) else list(map(_stream_name, texts)))


def check_stream_name(name: str) -> None:
    if not isinstance(name, str) or not _STREAM_NAME.fullmatch(name):
        raise DataError(f"{shown(name)} cannot name a stream: {_NAME_RULE}.")


def _stream_name(text: str | None) -> str | None:
    """Cells that print alike name one stream. A Prometheus label set is exact. None if it can be no name."""
    text = (text or "").strip()
    if not text.startswith("{"):
        text = _SPACES.sub(" ", unicodedata.normalize("NFC", text))
    return text if _STREAM_NAME.fullmatch(text) else None


def _are_tidy_names(cells: list) -> bool:
    """Whether `_stream_name` would keep them all, found in a few passes over one text."""
    try:
        joined = f" {' '.join(cells)} "
    except TypeError:
        return False
    short = len(joined) <= MAX_LABEL_LENGTH or max(map(len, cells)) <= MAX_LABEL_LENGTH
    return short and joined.isprintable() and "  " not in joined and unicodedata.is_normalized("NFC", joined)


def _coded(table: Table, name: str) -> tuple[np.ndarray, list[str | None]]:
    """A code for each row, and texts that may repeat or be null."""
    column = table.columns[name]
    if isinstance(column, list) and set(map(type, column)) <= {str, type(None)}:
        positions = dict(zip(dict.fromkeys(column), count()))
        return np.fromiter(map(positions.__getitem__, column), np.intp, len(column)), list(positions)
    if not isinstance(column, pa.DictionaryArray):
        column = table.text(name).to_arrow(compat_level=pl.CompatLevel.oldest()).dictionary_encode()
    dictionary, indices, size = column.dictionary, column.indices, len(column.dictionary)
    # Not by pyarrow's own `to_numpy`, which first imports pandas.
    codes = np.from_dlpack(indices.cast(pa.int64()).fill_null(size) if indices.null_count else indices).astype(np.intp)
    used = np.zeros(size + 1, bool)
    used[codes] = True
    if not used[:size].all():
        codes, dictionary = (np.cumsum(used) - 1)[codes], dictionary.cast(pa.large_string()).filter(used[:size])
    return codes, dictionary.to_pylist() + ([None] if used[size] else [])


def _merged(codes: np.ndarray, texts: list[str | None]) -> tuple[np.ndarray, list[str]]:
    """Give equal texts one code, and null the code -1."""
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    if len(distinct) < len(texts):
        positions = dict(zip([None, *distinct], count(-1)))
        codes = np.array([positions[text] for text in texts], np.intp)[codes]
    return codes, distinct
