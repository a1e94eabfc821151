"""The short cut for a few rows, and the blocks of a large file, read as the usual way does."""

import gzip
import io

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.formats import delimited, files, read_blocks, read_file
from bptt_engine.tables.ordering import sorted_for_upload
from tests.engine.tables.reading import read

ROWS = pl.DataFrame(
    {
        "time": [f"2024-01-01T{row // 120:02}:{row // 2 % 60:02}:00Z" for row in range(900)],
        "stream": ["a", "b", "a"] * 300,
        "y": [row + 0.5 for row in range(900)],
        "kind": ["x", 'two\n"lines"', None, "z"] * 225,
    }
)
SPEC = ModelSpec(targets=["y", "kind"], interval="event")


def parquet(rows):
    rows.write_parquet(sink := io.BytesIO())
    return sink.getvalue()


WRITERS = {
    "csv": lambda rows: rows.write_csv().encode(),
    "gzip": lambda rows: gzip.compress(b"# exported\n" + rows.write_csv(separator=";").encode()),
    "ndjson": lambda rows: rows.write_ndjson().encode(),
    "parquet": parquet,
}


@pytest.fixture
def upload(monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 5000)

    def in_blocks(body):
        first, *rest = read_blocks(io.BytesIO(body))
        assert len(rest) > 1
        return sorted_for_upload(first, SPEC, rest)

    return in_blocks


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("rows", [ROWS, ROWS.reverse(), ROWS.sort("stream", maintain_order=True), ROWS.drop("time")])
def test_a_file_reads_the_same_in_blocks(upload, write, rows):
    def by_stream(result):
        _, frame = result
        assert "time" not in frame.columns or frame["time"].is_sorted()
        return frame.sort("stream", maintain_order=True)

    assert_frame_equal(
        by_stream(upload(write(rows))), by_stream(sorted_for_upload(read_file(io.BytesIO(write(rows))), SPEC))
    )


@pytest.mark.parametrize(("kind", "place"), [("csv", "Line 802"), ("ndjson", "Row 801"), ("parquet", "Row 801")])
def test_a_bad_cell_in_a_later_block_is_named_by_its_place_in_the_file(upload, kind, place):
    rows = ROWS.with_columns(ROWS["y"].cast(pl.String).scatter(800, "oops"), kind=pl.lit("x"))
    with pytest.raises(DataError, match=f"{place}, column 'y', has 'oops'"):
        upload(WRITERS[kind](rows))


CELLS = st.sampled_from(["1", "2.5", "1,234", "-3", "007", "7 kWh", "a", "Total", "NA", "#x", " 4", "", "2024-01-01"])


@given(
    st.sampled_from(["y", "time,y", "y,key", "key,y", "stream,y", ",y", "y,"]),
    st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
@settings(deadline=None, max_examples=60)
def test_a_few_rows_read_as_many_do(header, rows, separator, line_end):
    names = header.split(",")
    text = "".join(separator.join(cells[: len(names)]) + line_end for cells in [names, *rows])

    def outcome():
        try:
            reading = read(text, stream=None if "stream" in names else "s")
        except DataError as error:
            return str(error)
        return reading.spec, reading.names, reading.description

    with pytest.MonkeyPatch.context() as patch:
        short_cut = outcome()
        patch.setattr(delimited, "_FEW_CHARACTERS", 0)
        assert outcome() == short_cut
