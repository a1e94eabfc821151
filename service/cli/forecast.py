"""`bptt forecast`: a table, CSV or a plot."""

import csv
import io
import itertools
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from bptt_client import Client, Forecast, Scores
from service.cli import plots
from service.cli.terminal import RETRY_SECONDS, CommandError, aligned, print_columns, print_table, printable
from service.spreadsheets import inert

ALIGNED_ROWS = 10_000
"""A longer table is printed in parts, each under its own header."""
LEAST_PLOTTED_STEPS, PLOTTED_HORIZONS = 100, 7


def run(model: str, stream: str | None, url: str | None, *, as_csv: bool, plot: Path | None) -> None:
    plots.check_path(plot)
    with Client(url, retry_seconds=RETRY_SECONDS) as client:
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
            past = client.scores(model, stream, limit=max(LEAST_PLOTTED_STEPS, PLOTTED_HORIZONS * len(rows)))
            _draw(forecast, past, f"{model} / {stream}", plot)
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
        label, positions = _positions(forecast)
        rows = zip(positions, column["median"], *bands.values(), column["mean"], strict=True)
        totals = column["total"]["quantiles"]
        total = ["total", totals.get("0.5"), *(totals[level] for level in totals if level != "0.5")]
        print_table([label, name, *bands, "mean"], [*rows, [*total, column["total"]["mean"]]])


def _choices(column: dict[str, Any]) -> list[tuple[str, float]]:
    listed = column["next"] if "next" in column else column["classes"]
    return [("(end)" if each["value"] is None else each["value"], each["probability"]) for each in listed]


def _positions(document: Forecast | Scores) -> tuple[str, list[Any]]:
    """`time` and the rows' times or, if they have none, `step` and their steps."""
    unit = "time" if document["time"] else "step"
    columns = document.to_columns()
    return unit, columns[f"_{unit}" if unit in document["columns"] else unit]


def _draw(forecast: Forecast, scores: Scores, title: str, path: Path) -> None:
    drawn = [name for name, column in forecast["columns"].items() if "value" not in column]
    if not drawn:
        raise CommandError("This model has no targets, so there is no forecast to draw.")
    (unit, future), (past_unit, past) = _positions(forecast), _positions(scores)
    with plots.panels(title, drawn, path) as panels:
        for name, axes in panels.items():
            column = forecast["columns"][name]
            if "median" not in column:
                choices = _choices(column)[::-1]
                axes.barh([printable(text) for text, _ in choices], [probability for _, probability in choices])
                axes.set_xlabel("probability of coming next")
                continue
            if past and past_unit == unit:
                plots.draw_actual(axes, past, scores["columns"][name]["actual"], scores["is_anomaly"])
            plots.draw_forecast(axes, future, column, sorted(column["quantiles"], key=float))
