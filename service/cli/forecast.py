"""`bptt forecast`: a table, CSV or a plot."""

import csv
import io
import itertools
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from bptt_client import Client, Forecast, Scores
from service.cli import plots
from service.cli.terminal import CommandError, aligned, print_columns, print_table, printable
from service.spreadsheets import inert

ALIGNED_ROWS = 10_000
"""A longer table is printed in parts, each under its own header."""


def run(model: str, stream: str | None, url: str | None, *, as_csv: bool, plot: Path | None) -> None:
    plots.check_path(plot)
    with Client(url, retry_seconds=5) as client:
        if stream is None:
            names = [each["name"] for each in itertools.islice(client.streams(model), 2)]
            if not names:
                raise CommandError(f"Model {model!r} has no streams yet.")
            if names[1:] and plot:
                raise CommandError(f"A plot shows one stream. Name one, such as {names[0]!r}.")
            if names[1:]:
                _print_all(client, model, as_csv)
                return
            stream = names[0]
        forecast = client.forecast(model, stream)
        columns = forecast.to_columns()
        rows = list(zip(*columns.values(), strict=True))
        if plot:
            _draw(forecast, client.scores(model, stream, limit=max(100, 7 * len(rows))), f"{model} / {stream}", plot)
            print(f"Wrote {printable(str(plot))}.", file=sys.stderr)
    if as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([spreadsheet_cell(value) for value in row] for row in [columns, *rows])
    elif not plot:
        _print(forecast)
    if forecast["status"] != "ready":
        print("This stream is still warming up; its forecasts improve as more events arrive.", file=sys.stderr)


def spreadsheet_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe; numbers stay numbers."""
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return inert(printable(value)) if isinstance(value, str) else value


def _print_all(client: Client, model: str, as_csv: bool) -> None:
    """Through a file, so that a download can be tried again before anything is printed."""
    with tempfile.TemporaryFile() as file:
        client.write_forecasts(model, file, format="csv" if as_csv else "parquet")
        file.seek(0)
        if as_csv:
            lines = io.TextIOWrapper(file, encoding="utf-8", newline="\n")
            sys.stdout.writelines(printable(line.removesuffix("\n")) + "\n" for line in lines)
            return
        from pyarrow.parquet import ParquetFile

        for part in ParquetFile(file).iter_batches(ALIGNED_ROWS):
            print_columns(list(map(_aligned_once, part.column_names, part.columns)))


def _aligned_once(name: str, column: Any) -> list[str]:
    """Names, times and totals repeat, and formatting is most of the command's work."""
    encoded = column.dictionary_encode(null_encoding="encode")
    header, *texts = aligned(name, encoded.dictionary.to_pylist())
    return [header, *map(texts.__getitem__, encoded.indices.to_numpy().tolist())]


def _print(forecast: Forecast) -> None:
    for index, (name, column) in enumerate(forecast["columns"].items()):
        if index:
            print()
        if "quantiles" not in column:
            print_table([f"next {name}" if "next" in column else name, "probability"], _choices(column))
            continue
        bands = {f"{100 * float(level):g}%": path for level, path in column["quantiles"].items() if float(level) != 0.5}
        if "value" in column:
            print_table([name, *bands], [[column["value"], *bands.values()]])
            continue
        label, positions = _positions(forecast, forecast["first_step"], len(column["median"]))
        rows = zip(positions, column["median"], *bands.values(), column["mean"], strict=True)
        totals = column["total"]["quantiles"]
        total = ["total", totals.get("0.5"), *(totals[level] for level in totals if level != "0.5")]
        print_table([label, name, *bands, "mean"], [*rows, [*total, column["total"]["mean"]]])


def _choices(column: dict[str, Any]) -> list[tuple[str, float]]:
    listed = column["next"] if "next" in column else column["classes"]
    return [("(end)" if each["value"] is None else each["value"], each["probability"]) for each in listed]


def _zone(document: dict[str, Any]) -> ZoneInfo:
    return ZoneInfo(document.get("timezone", "UTC"))


def _positions(document: dict[str, Any], first_step: int, count: int) -> tuple[str, list[Any]]:
    if document["time"]:
        return "time", [datetime.fromisoformat(time).astimezone(_zone(document)) for time in document["time"][:count]]
    return "step", list(range(first_step, first_step + count))


def _draw(forecast: Forecast, scores: Scores, title: str, path: Path) -> None:
    import numpy as np

    drawn = [name for name, column in forecast["columns"].items() if "value" not in column]
    if not drawn:
        raise CommandError("This model has no targets, so there is no forecast to draw.")
    with plots.panels(title, drawn, path) as panels:
        for name, axes in panels.items():
            column = forecast["columns"][name]
            if "median" not in column:
                choices = _choices(column)[::-1]
                axes.barh([printable(text) for text, _ in choices], [probability for _, probability in choices])
                axes.set_xlabel("probability of coming next")
                continue
            unit, future = _positions(forecast, forecast["first_step"], len(column["median"]))
            if scores["step"] and (past := _positions(scores, scores["step"][0], len(scores["step"])))[0] == unit:
                actual = np.array(scores["columns"][name]["actual"], dtype=float)
                axes.plot(past[1], actual, color="0.2", linewidth=1, label="actual")
                if any(scores["is_anomaly"]):
                    odd = np.where(np.array(scores["is_anomaly"], dtype=bool), actual, np.nan)
                    axes.plot(past[1], odd, "o", color="C3", label="anomaly")
            axes.plot(future, np.array(column["median"], dtype=float), ".-", color="C0", markersize=3, label="forecast")
            levels = sorted(column["quantiles"], key=float)
            for low, high in zip(levels[: len(levels) // 2], reversed(levels), strict=False):
                bottom, top = (np.array(column["quantiles"][level], dtype=float) for level in (low, high))
                label = f"{100 * float(low):g}% to {100 * float(high):g}%"
                axes.fill_between(future, bottom, top, color="C0", alpha=0.18, linewidth=0, label=label)
