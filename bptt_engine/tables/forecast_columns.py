"""The columns of a forecast as a table, for one stream or for all. The client uses this too, so it imports nothing."""

from collections.abc import Callable, Mapping
from typing import Any


def forecast_columns(
    position: Mapping[str, Any],
    columns: Mapping[str, Mapping[str, Any]],
    *,
    on_every_row: Callable[[Any], Any],
    on_first_row: Callable[[Any], Any],
) -> dict[str, Any]:
    """Name the parts of a forecast's `columns`, after those that give a row's `position`.

    A number gives `NAME` (the median), `NAME_q0.9` and so on. A category gives `NAME` (the likeliest) and
    `NAME_probability`, on the first row, where an outcome's also stand.
    Then come each number's `NAME_mean`, `NAME_total` and `NAME_total_q0.9`.
    """
    table: dict[str, Any] = {}

    def add(name: str, cells: Any) -> str:
        """Where a user's column has one of our names, ours takes an underscore."""
        while name in columns or name in table:
            name = f"_{name}"
        table[name] = cells
        return name

    for name, cells in position.items():
        add(name, cells)
    for name, column in columns.items():
        if "next" in column or "classes" in column:
            choices = column["next"] if "next" in column else column["classes"]
            likeliest = choices[0] if choices else {"value": None, "probability": None}
            table[name] = on_first_row(likeliest["value"])
            add(f"{name}_probability", on_first_row(likeliest["probability"]))
        elif "value" in column:
            table[name] = on_first_row(column["value"])
            for level, value in column["quantiles"].items():
                add(f"{name}_q{level}", on_first_row(value))
        else:
            table[name] = column["median"]
            for level, path in column["quantiles"].items():
                add(f"{name}_q{level}", path)
    for name, column in columns.items():
        if "mean" not in column:
            continue
        add(f"{name}_mean", column["mean"])
        total_name = add(f"{name}_total", on_every_row(column["total"]["mean"]))
        for level, total in column["total"]["quantiles"].items():
            add(f"{total_name}_q{level}", on_every_row(total))
    return table
