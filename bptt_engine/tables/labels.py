"""Columns of categories and of stream names, as codes into a list of texts."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import count

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.errors import DataError
from bptt_engine.tables.table import Table, as_text, shown, spelled

MAX_LABEL_LENGTH = 256
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_NAME_RULE = f"a stream's name has 1 to {MAX_LABEL_LENGTH} characters, none of them a control character"


def read_categories(table: Table, name: str, missing_values: Sequence[str | float]) -> tuple[np.ndarray, list[str]]:
    """Codes as floats, NaN where missing. `NA` and `?` are categories like any other: a country, a character."""
    codes, texts = _coded(table, name)
    missing = {"", *map(spelled, missing_values)}
    labels = [None if text is None or text in missing else _category(text) for text in texts]
    codes, known = _merged(codes, labels)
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
    if isinstance(column, list) and _are_names(column) and len(set(column)) == len(column):
        return None, column
    codes, names = _merged(*_coded(table, name))
    if codes.min() < 0 or not _are_names(names):
        faulty = [code for code, text in enumerate(names) if not _are_names([text])]
        raise table.refusal(name, int(np.isin(codes, [-1, *faulty]).argmax()), f"but {_NAME_RULE}.")
    return codes, names


def check_stream_name(name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_LABEL_LENGTH or _CONTROL.search(name):
        raise DataError(f"{shown(name)} cannot name a stream: {_NAME_RULE}.")


def _are_names(cells: list) -> bool:
    try:
        joined = "".join(cells)
    except TypeError:
        return False
    short = len(joined) <= MAX_LABEL_LENGTH or max(map(len, cells)) <= MAX_LABEL_LENGTH
    return short and all(cells) and (joined.isprintable() or not _CONTROL.search(joined))


def _coded(table: Table, name: str) -> tuple[np.ndarray, list[str | None]]:
    """A code for each row, and texts that may repeat or be null."""
    column = table.columns[name]
    if isinstance(column, list) and set(map(type, column)) <= {str, type(None)}:
        positions = dict(zip(dict.fromkeys(column), count()))
        return np.fromiter(map(positions.__getitem__, column), np.intp, len(column)), list(positions)
    if not isinstance(column, pa.DictionaryArray):
        column = as_text(table, name).to_arrow(compat_level=pl.CompatLevel.oldest()).dictionary_encode()
    size, indices = len(column.dictionary), column.indices
    # Not by pyarrow's own `to_numpy`, which first imports pandas.
    codes = np.from_dlpack(indices.cast(pa.int64()).fill_null(size) if indices.null_count else indices).astype(np.intp)
    used = np.zeros(size + 1, bool)
    used[codes] = True
    dictionary = column.dictionary
    if not used[:size].all():
        codes, dictionary = (np.cumsum(used) - 1)[codes], dictionary.cast(pa.large_string()).filter(used[:size])
    texts = dictionary.to_pylist()
    if table.separator:
        texts = [text.strip() or text for text in texts]
    return codes, [*texts, None] if used[size] else texts


def _merged(codes: np.ndarray, texts: list[str | None]) -> tuple[np.ndarray, list[str]]:
    """Give equal texts one code, and null the code -1."""
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    if len(distinct) < len(texts):
        positions = dict(zip([None, *distinct], count(-1)))
        codes = np.array([positions[text] for text in texts], np.intp)[codes]
    return codes, distinct
