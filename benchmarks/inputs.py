"""CPU time from a body's bytes to admitted events, and how it grows with the body.

Run as `python benchmarks/inputs.py`.
"""

import json
import time
from collections.abc import Callable

import numpy as np
import polars as pl

from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events, warm_up
from bptt_engine.tables.formats import decode
from bptt_engine.timeline.admission import admit, ledger_dtype

ROWS = 20_000
ARROW = "application/vnd.apache.arrow.stream"


def series(rows: int) -> pl.DataFrame:
    times = np.datetime64("2020-01-01", "ms") + np.arange(rows) * np.timedelta64(1, "m")
    return pl.DataFrame({"time": times, "load": np.random.default_rng(0).normal(500, 100, rows).round(2)})


def with_text_times(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col("time").dt.to_string("%FT%TZ"))


def german_csv(frame: pl.DataFrame) -> bytes:
    return frame.write_csv(separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M").encode()


WRITERS: dict[str, tuple[str, Callable[[pl.DataFrame], bytes]]] = {
    "Arrow": (ARROW, lambda frame: frame.write_ipc_stream(None).getvalue()),
    "CSV": ("text/csv", lambda frame: with_text_times(frame).write_csv().encode()),
    "CSV, local spellings": ("text/csv", german_csv),
    "JSON columns": (
        "application/json",
        lambda frame: json.dumps(with_text_times(frame).to_dict(as_series=False)).encode(),
    ),
    "NDJSON": ("application/x-ndjson", lambda frame: with_text_times(frame).write_ndjson().encode()),
}


def seconds(body: bytes, content_type: str, repeats: int) -> float:
    """The quickest of some readings, after the one that settles the spec."""
    spec, taken = ModelSpec(), []
    for _ in range(1 + repeats):
        start = time.process_time()
        reading = read_events(decode(body, content_type, max_decoded_bytes=2**30), spec, stream="only")
        spec = reading.spec
        admit(spec, np.zeros(1, ledger_dtype(spec)), reading.names, reading.events)
        taken.append(time.process_time() - start)
    return min(taken[1:])


def main() -> None:
    warm_up()
    print(f"{'body':22}{'1 row, us':>12}{'ns a row':>12}{f'{10 * ROWS:,} rows over {ROWS:,}':>28}")
    for name, (content_type, write) in WRITERS.items():
        one, small, large = (
            seconds(write(series(rows)), content_type, repeats)
            for rows, repeats in ((1, 200), (ROWS, 10), (10 * ROWS, 4))
        )
        print(f"{name:22}{one * 1e6:12.0f}{large / (10 * ROWS) * 1e9:12.0f}{large / small:28.1f}")


if __name__ == "__main__":
    main()
