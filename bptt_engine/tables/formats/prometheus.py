"""The answer to a Prometheus range query, with its streams and its column named as remote write names them."""

from dataclasses import replace
from hashlib import blake2b
from typing import Any

import msgspec
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.intervals import SECOND
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.labels import MAX_LABEL_LENGTH
from bptt_engine.tables.table import Table, check_size
from bptt_engine.tables.words import listed

COUNTER_SUFFIXES = ("_total", "_count", "_sum", "_bucket")
"""Samples carry no type, and the metadata that does may come a minute after them, or never."""
RATE, VALUE = "rate", "value"
DIGEST_LENGTH = 16
_LEAST_WIDTH, _WIDTH_STEP = 8, 4
"""How labels are cut. Stored names depend on both."""


def spelled_label(name: str, value: str) -> str:
    def quoted(text: str) -> str:
        return msgspec.json.encode(text).decode().replace("\x7f", r"\u007f")

    return f"{name if name.isidentifier() else quoted(name)}={quoted(value)}"


def stream_name(labels: list[str]) -> str:
    """As PromQL spells a label set. One that is too long keeps the start of each label, and a digest of the whole."""
    name = f"{{{','.join(labels)}}}"
    if len(name) <= MAX_LABEL_LENGTH:
        return name
    room = MAX_LABEL_LENGTH - DIGEST_LENGTH - len("{}#")
    widths = range(room, _LEAST_WIDTH, -_WIDTH_STEP)
    fitting = (width for width in widths if sum(min(len(label), width) + 1 for label in labels) <= room)
    width = next(fitting, _LEAST_WIDTH)
    shown = ",".join(label if len(label) <= width else f"{label[: width - 1]}…" for label in labels)
    return f"{{{shown[:room]}}}#{blake2b(name.encode(), digest_size=DIGEST_LENGTH // 2).hexdigest()}"


def is_prometheus_answer(document: dict[str, Any]) -> bool:
    data = document.get("data")
    return document.keys() == {"status", "errorType", "error"} or (type(data) is dict and "resultType" in data)


def read_range_answer(document: dict[str, Any], max_bytes: int) -> Table:
    try:
        data = document["data"]
        metrics = sorted({str(series["metric"].pop("__name__", "")) for series in data["result"]})
        streams, seconds, values = [], [], []
        for series in data["result"]:
            labels = sorted(spelled_label(name, value) for name, value in series["metric"].items() if value)
            streams += [stream_name(labels)] * len(series["values"])
            seconds += [float(second) for second, _ in series["values"]]
            values += [float(value) for _, value in series["values"]]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise DataError("This answer of Prometheus is no range of numbers. Ask /api/v1/query_range for one.") from None
    if len(metrics) > 1:
        raise DataError(f"The answer has several metrics ({listed(metrics)}), and each has its own model. Query one.")
    check_size(len(values), 3, max_bytes)
    samples = pl.DataFrame([streams, seconds, values], {"stream": str, "second": float, VALUE: float}, orient="col")
    samples = samples.with_columns(pl.when(pl.col(VALUE).is_finite()).then(VALUE))
    return Table({}, len(samples), max_bytes, fit=lambda table, spec: _fit(table, spec, samples, "".join(metrics)))


def _fit(table: Table, spec: ModelSpec, samples: pl.DataFrame, metric: str) -> Table:
    """An expression such as rate(...) has no name, and gives the model's column as it stands."""
    column = RATE if spec.targets == [RATE] or (spec.targets is None and metric.endswith(COUNTER_SUFFIXES)) else VALUE
    value = pl.col(VALUE)
    if metric and column == RATE:
        total, second = (pl.when(value.is_not_null()).then(name).forward_fill().shift() for name in (VALUE, "second"))
        # As in PromQL, a fall means that the counter restarted from zero.
        increase = pl.when(value < total).then(value).otherwise(value - total)
        value = (increase / (pl.col("second") - second)).over("stream")
    times = (samples["second"] * SECOND).round().cast(pl.Datetime("us", "UTC"), strict=False)
    time_column, values = next(iter(spec.time_columns), "time"), samples.select(value).to_series()
    return replace(table, columns={spec.stream_column: samples["stream"], time_column: times, column: values})
