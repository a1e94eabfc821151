"""Plans over HTTP, and every stream's forecast as one table."""

import io

import polars as pl
import pytest

from bptt_engine import Learner, forecast_table
from service.routes import forecasts
from tests.engine.test_planning import SHOP, shop
from tests.service.harness import ok, refused

NAMES = ["north", "=1+1", 'a,"b"', "-5", "süd"]


def table(http, name):
    answer = http.get("/v1/models/m/forecasts", params={"format": name})
    assert answer.status_code == 200, answer.text
    return {"json": pl.read_json, "csv": pl.read_csv, "parquet": pl.read_parquet}[name](io.BytesIO(answer.content))


def test_plans_give_the_librarys_receipt_and_bits_however_they_are_sent(http, trainer):
    learner, rows = Learner(SHOP), shop()
    receipt = learner.observe("s", rows)
    for model in ("whole", "chunks", "streamed"):
        ok(http.put(f"/v1/models/{model}", json=SHOP))
    assert http.learn("whole", "s", rows.write_csv()) | {"read": None} == receipt | {"read": None}
    for start in range(0, len(rows), 61):
        assert http.learn("chunks", "s", rows[start : start + 61].write_csv(), offset=start)["late"] == 0
    assert http.learn("streamed", "s", rows.write_csv(), streaming=True)["plans"] == 4
    for model in ("whole", "chunks", "streamed"):
        assert http.read(f"{model}/streams/s/forecast") == learner.forecast("s")


def test_each_format_has_the_same_table(http, trainer, monkeypatch):
    monkeypatch.setattr(forecast_table, "CELLS_AT_ONCE", 2 * 4 * 13)
    refused(http.get("/v1/models/m/forecasts"), 404, "no model")
    ok(http.put("/v1/models/m", json=SHOP | {"timezone": "Asia/Tokyo"}))
    refused(http.get("/v1/models/m/forecasts?format=xlsx"), 422, "parquet")
    assert [len(table(http, name)) for name in ("json", "csv", "parquet")] == [0, 0, 0]
    parts = [shop(20 + number).with_columns(stream=pl.lit(name)) for number, name in enumerate(NAMES)]
    http.learn("m", None, pl.concat([shop(0).with_columns(stream=pl.lit("new")), *parts]).write_csv())

    listed, text, typed = (table(http, name) for name in ("json", "csv", "parquet"))
    assert listed["stream"].unique(maintain_order=True).to_list() == NAMES
    assert text["stream"].unique(maintain_order=True).to_list() == ["north", "'=1+1", 'a,"b"', "'-5", "süd"]
    assert listed.drop("stream").equals(text.drop("stream"))
    assert listed.drop("time").equals(typed.drop("time"))
    assert listed["time"].to_list() == [time.isoformat() for time in typed["time"]]
    north = http.read("m/streams/north/forecast")
    assert listed["time"][:4].to_list() == north["time"]
    assert listed["sales_mean"][:4].to_list() == pytest.approx(north["columns"]["sales"]["mean"])


def test_a_stream_that_is_replaced_while_the_table_is_made_lends_no_one_its_name(http, trainer, monkeypatch):
    http.learn("m", None, {"stream": ["a", "b"], "y": [1, 2]})

    def replace_first(*arguments):
        ok(http.delete("/v1/models/m/streams/a"))
        http.learn("m", "b", {"y": 2})
        http.learn("m", "c", {"y": 3})
        return forecast_table.forecast_table(*arguments)

    monkeypatch.setattr(forecasts, "forecast_table", replace_first)
    assert table(http, "json")["stream"].unique().to_list() == ["b"]
