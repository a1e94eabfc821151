"""Many streams' forecasts as one table."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from bptt_engine.results import Results, each_array
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.forecast_columns import forecast_columns

CELLS_AT_ONCE = 2**19


def streams_at_once(spec: ModelSpec) -> int:
    """How many streams make a table of a few megabytes."""
    columns = len([*(spec.targets or []), *spec.outcomes]) * (3 + 2 * len(spec.quantiles))
    return max(1, CELLS_AT_ONCE // max(1, columns * spec.horizon))


def forecast_table(results: Results, names: Sequence[str], slots: np.ndarray) -> pl.DataFrame:
    """A row for each stream and step. A stream that has had only plans, or no event yet, has none."""
    spec, issued = results.spec, results.issue(slots)
    rows_each = spec.horizon if results.layout.lanes else 1
    owners, ahead = np.divmod(np.arange(len(issued.first_steps) * rows_each), max(1, rows_each))
    position = {
        "stream": pl.Series(names, dtype=pl.String).filter(issued.exists).gather(owners),
        "step": issued.first_steps[owners] + ahead,
    }
    if spec.on_grid:
        times = pl.Series(issued.upcoming.times[owners, ahead]).set(pl.Series(~issued.upcoming.has_times[owners]), None)
        position["time"] = times.cast(pl.Datetime("us", spec.timezone))

    columns = each_array(issued.numbers, lambda part: np.where(np.isfinite(part), part, np.nan).ravel())
    for name, (texts, probabilities) in issued.choices.items():
        likeliest = np.arange(len(texts)), probabilities.argmax(axis=1)
        value, unknown = pl.Series(texts[likeliest].tolist(), dtype=pl.String), probabilities[likeliest] == 0
        probability = pl.Series(probabilities[likeliest].round(6)).set(pl.Series(unknown), None)
        columns[name] = {"next": [{"value": value.set(pl.Series(unknown), None), "probability": probability}]}
    first_rows = pl.Series(owners).set(pl.Series(ahead > 0), None)
    table = forecast_columns(
        position,
        columns,
        on_every_row=lambda totals: totals[owners],
        on_first_row=lambda cells: pl.Series(cells, nan_to_null=True)[first_rows],
    )
    return pl.DataFrame(table, nan_to_null=True)
