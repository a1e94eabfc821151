"""`bptt forecast`: a table, CSV or a plot."""

import csv
import itertools
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from bptt_client import Client, Forecast, Scores
from service.cli import plots
from service.cli.terminal import CommandError, print_table, printable


def run(model: str, stream: str | None, url: str | None, *, as_csv: bool, plot: Path | None) -> None:
    plots.check_path(plot)
    with Client(url, retry_seconds=5) as client:
        stream = _only_stream(client, model) if stream is None else stream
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
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value


def _only_stream(client: Client, model: str) -> str:
    names = [stream["name"] for stream in itertools.islice(client.streams(model), 4)]
    if len(names) != 1:
        raise CommandError(f"Name a stream, such as {names[0]!r}." if names else f"Model {model!r} has no streams yet.")
    return names[0]


def _print(forecast: Forecast) -> None:
    for index, (name, column) in enumerate(forecast["columns"].items()):
        if index:
            print()
        if "median" not in column:
            choices = [
                ("(end)" if each["value"] is None else each["value"], each["probability"]) for each in column["next"]
            ]
            print_table([f"next {name}", "probability"], choices)
            continue
        bands = {f"{100 * float(level):g}%": path for level, path in column["quantiles"].items() if float(level) != 0.5}
        label, positions = _positions(forecast, forecast["first_step"], len(column["median"]))
        print_table([label, name, *bands], zip(positions, column["median"], *bands.values(), strict=True))


def _positions(document: dict[str, Any], first_step: int, count: int) -> tuple[str, list[Any]]:
    if document["time"]:
        return "time", [datetime.fromisoformat(time) for time in document["time"][:count]]
    return "step", list(range(first_step, first_step + count))


def _draw(forecast: Forecast, scores: Scores, title: str, path: Path) -> None:
    import numpy as np

    if not forecast["columns"]:
        raise CommandError("This model has no targets, so there is no forecast to draw.")
    with plots.panels(title, list(forecast["columns"]), path) as panels:
        for name, axes in panels.items():
            column = forecast["columns"][name]
            if "median" not in column:
                labels = [
                    printable("(end)" if each["value"] is None else str(each["value"])) for each in column["next"]
                ]
                axes.barh(labels[::-1], [each["probability"] for each in column["next"]][::-1])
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
