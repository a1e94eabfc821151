"""Tables that could be read, but not as their sender means: a misspelt column, or several series sent as one."""

import re
from difflib import get_close_matches

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.roles import Survey
from bptt_engine.tables.table import Table, as_text, folded, is_nested, listed, shown

_SERIES_NAME = re.compile(
    r"(series|sensor|device|meter|host|hostname|instance|symbol|ticker|station|site|store|sku|entity|metric|variable)"
    r"( ?(id|name))?|(unique|item) ?id"
)


def check_absent_columns(table: Table, spec: ModelSpec, absent: list[str], unused: list[str]) -> None:
    """A column may be left out, as from a row of JSON, unless another seems to have taken its place."""
    if len(absent) == len(spec.columns):
        raise DataError(
            f"The body has none of the model's columns: it has {listed(list(table.columns))}, and the model reads "
            f"{listed(spec.columns)}. Rename them, or send this body to another model."
        )
    survey, strangers = Survey(table, spec), {folded(name): name for name in unused}
    for name in absent:
        suspects = [strangers[match] for match in get_close_matches(folded(name), strangers, 1, 0.75)]
        if not suspects and name not in spec.outcomes and name not in (spec.categorical or []):
            suspects = [
                other for other in unused if survey.kind(other) == "numbers" and not survey.why_no_target(other)
            ]
        if suspects:
            raise DataError(
                f"The body lacks the model's column {shown(name)}, and has {shown(suspects[0])}, which the model does "
                f"not read. Rename it or, if {shown(name)} is missing, send it as null."
            )


def check_series_by_name(table: Table, unused: list[str]) -> None:
    """Series whose times never coincide, or that have none, show only in what their column is called."""
    for name in unused:
        if _SERIES_NAME.fullmatch(folded(name)) and not is_nested(table.columns[name]):
            count = as_text(table, name).drop_nulls().n_unique()
            if 2 <= count <= len(table) / 2:
                raise several_series(table, name, " If they are one series, create the model with targets.")


def check_series_by_time(table: Table, candidates: list[str], times: np.ndarray, streams: np.ndarray | None) -> None:
    """Where many rows share their times, look for a column that tells them apart."""
    rows = pl.DataFrame({"time": times, "stream": np.zeros_like(times) if streams is None else streams})
    moments, best, fewest = rows.n_unique(), None, len(table)
    for name in candidates:
        if is_nested(table.columns[name]):
            continue
        labelled = rows.with_columns(label=as_text(table, name))
        labels = labelled["label"].n_unique()
        # Each series must have a good share of all the times, or this is just a value that varies.
        pairs = labelled.n_unique()
        if pairs >= 1.3 * moments and pairs >= max(2, 0.25 * moments) * labels and labels < fewest:
            best, fewest = name, labels
    if best is not None:
        raise several_series(table, best, " To combine them, create the model with aggregate.")


def several_series(table: Table, name: str, otherwise: str = "") -> DataError:
    labels = as_text(table, name).drop_nulls().unique(maintain_order=True)
    return DataError(
        f"Column {shown(name)} tells {len(labels)} series apart ({listed(labels.head(3).to_list())}), but they were "
        f"sent as one stream. Post them to the model's own /events, with stream_column {shown(name)} in its spec."
        + otherwise
    )
