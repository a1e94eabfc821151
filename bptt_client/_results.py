"""Answers from the service. Forecasts and scores are their JSON documents, and also turn into frames."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from bptt_engine.tables.forecast_columns import forecast_columns


@dataclass(frozen=True)
class Receipt:
    accepted: int = 0
    duplicates: int = 0
    late: int = 0
    next_offset: int | None = None
    """Null for a request with many streams."""
    read: dict[str, Any] | None = None
    """How the body was read: given on a dry run, and when these events settled the model's columns."""
    ignored_columns: list[str] = field(default_factory=list)
    """Columns that were sent and that the model does not read."""
    absent_columns: list[str] = field(default_factory=list)
    """Columns that the model reads and that were not sent; they count as missing."""
    dropped: int = 0
    """Rows that could not be used."""
    notes: list[str] = field(default_factory=list)
    """Why rows were dropped, and what else was skipped or assumed."""
    plans: int = 0
    """Accepted rows that are plans for steps to come."""

    def __add__(self, later: "Receipt") -> "Receipt":
        return Receipt(
            accepted=self.accepted + later.accepted,
            duplicates=self.duplicates + later.duplicates,
            late=self.late + later.late,
            next_offset=later.next_offset,
            read=self.read or later.read,
            ignored_columns=self.ignored_columns or later.ignored_columns,
            absent_columns=self.absent_columns or later.absent_columns,
            dropped=self.dropped + later.dropped,
            notes=list(dict.fromkeys([*self.notes, *later.notes])),
            plans=self.plans + later.plans,
        )


class _Document(dict[str, Any]):
    def to_columns(self) -> dict[str, list[Any]]:
        raise NotImplementedError

    def to_pandas(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.to_columns())

    def to_polars(self) -> Any:
        import polars as pl

        return pl.DataFrame(self.to_columns(), strict=False)

    def _position(self, steps: list[int]) -> dict[str, list[Any]]:
        if not self.get("time"):
            return {"step": steps}
        # A frame's column has one zone, and offsets change with the seasons.
        zone = ZoneInfo(self["timezone"]) if "timezone" in self else UTC
        return {
            "step": steps,
            "time": [time and datetime.fromisoformat(time).astimezone(zone) for time in self["time"]],
        }


class Forecast(_Document):
    def to_columns(self) -> dict[str, list[Any]]:
        """One row a step. A number gives `NAME` (the median), `NAME_q0.9` and so on, `NAME_mean` and `NAME_total`.

        A category gives `NAME` (the likeliest) and `NAME_probability`, for the next step only.
        """
        rows = max((len(column.get("median", [None])) for column in self["columns"].values()), default=0)
        position = self._position(list(range(self["first_step"], self["first_step"] + rows)))
        return forecast_columns(
            {name: cells[:rows] for name, cells in position.items()},
            self["columns"],
            on_every_row=lambda total: [total] * rows,
            on_first_row=lambda cell: [cell] + [None] * (rows - 1),
        )


class Scores(_Document):
    def to_columns(self) -> dict[str, list[Any]]:
        """One row a step, with `NAME` (the actual value) and `NAME_expected` for each column."""
        values = {
            name if part == "actual" else f"{name}_{part}": cells
            for name, column in self["columns"].items()
            for part, cells in column.items()
        }
        scores = {name: self[name] for name in ("surprise", "anomaly_score", "is_anomaly", "anomaly_column")}
        ours = self._position(self["step"]) | scores
        # Where a user's column has one of our names, ours takes an underscore.
        return {f"_{name}" if name in values else name: cells for name, cells in ours.items()} | values
