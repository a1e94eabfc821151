"""Settle what a spec leaves open from the first table: which columns are times, targets or neither."""

from typing import Any

import numpy as np

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY
from bptt_engine.spec import MAX_COLUMNS, ModelSpec
from bptt_engine.tables import mistakes
from bptt_engine.tables.numerals import SWITCHES, TRUTH, only_mark
from bptt_engine.tables.profiles import Profile
from bptt_engine.tables.table import Table
from bptt_engine.tables.time_columns import check_is_not_fiscal, find_time_columns
from bptt_engine.tables.times import read_times
from bptt_engine.tables.words import listed, setting, shown
from bptt_engine.tables.zones import check_zone_column, zone_named_in
from bptt_engine.timeline import grid

COUNT_TARGET = "count"
_FEW_ROWS = 16
"""In fewer, an empty column is likelier a sensor that is silent just now than one that is never filled."""


class Survey:
    def __init__(self, table: Table, spec: ModelSpec) -> None:
        self.table, self.spec = table, spec
        self.profiles = {name: Profile(table, name, spec) for name in table.columns}
        self.notes: list[str] = []
        named = list(map(self._find, [*spec.columns, *spec.time_columns, spec.stream_column]))
        self._free = [column for column in self.profiles.values() if column not in named]

    def _find(self, name: str) -> Profile | None:
        source = self.table.find(name, self.spec.columns)
        return None if source is None else self.profiles[source]

    def settle_roles(self, *, find_times: bool) -> ModelSpec:
        """All but what needs the times to be read."""
        spec, free = self.spec, self._free
        if spec.targets is None:
            mistakes.check_time_runs_down([column.name for column in free])
        if find_times and not spec.time_columns:
            found = find_time_columns(free, self._find(spec.stream_column), self.notes)
            names = [column.name.strip() or column.name for column in found]
            spec = _with(spec, time_column=names if names[1:] else next(iter(names), None))
            free = [column for column in free if column not in found]
        targets = spec.targets
        if targets is None and spec.aggregate == "count":
            targets = [COUNT_TARGET]
        elif targets is None:
            declared = {self._find(name): name for name in spec.categorical or []}
            chosen = _choose_targets(spec, free, list(declared))
            targets = [declared.get(column) or column.name.strip() or column.name for column in chosen]
        return _with(spec, targets=targets, **self._settle_cells([*targets, *spec.outcomes]))

    def _settle_cells(self, predicted: list[str]) -> dict[str, Any]:
        spec, categorical = self.spec, self.spec.categorical
        present = {name: column for name in [*predicted, *spec.all_covariates] if (column := self._find(name))}
        if categorical is None:
            categorical = [
                name
                for name, column in present.items()
                if column.kind in ("text", "dates") or (column.kind == "true or false" and name in predicted)
            ]
        numeric = {name: column.numerals for name, column in present.items() if name not in categorical}
        proven = only_mark(found.mark for found in numeric.values())
        mark = spec.decimal_mark or proven or only_mark(found.likely_mark for found in numeric.values())
        units = {
            name: found.unit
            for name, found in numeric.items()
            if found.unit not in ("", TRUTH) and not (found.unit in SWITCHES and name in predicted)
        }
        return {"categorical": categorical, "decimal_mark": mark, "units": units | spec.units}

    def settle_steps(
        self, spec: ModelSpec, sources: list[str], streams: np.ndarray | None
    ) -> tuple[ModelSpec, np.ndarray | None]:
        """The rest of the spec, and the rows' times, which are in the columns `sources`."""
        if not sources:
            if spec.aggregate or spec.interval not in (None, "event"):
                raise DataError(
                    f"The spec sets {'aggregate' if spec.aggregate else 'an interval'}, which needs times, but no "
                    "column holds any. Add one, or create the model with time_column and time_format."
                )
            return _with(spec, interval="event"), None
        if spec.interval != "event" and self.profiles[sources[0]].kind == "dates":
            check_is_not_fiscal(self.profiles[sources[0]])
        times, time_format, is_local = read_times(self.table, sources, spec, streams)
        if is_local and spec.timezone == "UTC" and (times % DAY).any() and (zone := self._find_zone(spec)):
            self.notes.append(f"The model's timezone is {zone}, which the table names.")
            spec = _with(spec, timezone=zone)
            times = read_times(self.table, sources, spec, streams).microseconds
        interval = spec.interval if spec.on_grid else "event"
        if spec.aggregate and not interval:
            first = times if streams is None else times[streams == 0]
            if not (interval := grid.regular_interval(first, spec)):
                raise DataError(
                    "These times are too few or too irregular to show what aggregate should combine. Create the model "
                    f"with an interval too, such as {setting(interval=mistakes.round_interval(first))}."
                )
        return _with(spec, interval=interval, time_format=spec.time_format or time_format), times

    def _find_zone(self, spec: ModelSpec) -> str | None:
        for column in self._free if spec.interval != "event" else ():
            if column.holds_zones:
                check_zone_column(column.name, column.text, spec.time_columns)
        return zone_named_in(" ".join(spec.time_columns), self.table.preamble)


def _with(spec: ModelSpec, **fields: Any) -> ModelSpec:
    return ModelSpec.parse(spec.model_dump() | fields)


def _choose_targets(spec: ModelSpec, free: list[Profile], declared: list[Profile | None]) -> list[Profile]:
    def of_kind(*kinds: str) -> list[Profile]:
        return [column for column in free if column.kind in kinds and column.name.strip()]

    chosen = [column for column in free if column.is_measured]
    if chosen and len(chosen[0].table) < _FEW_ROWS:
        chosen += [column for column in of_kind("empty") if not column.why_no_target]
    targets = [column for column in free if column in chosen or column in declared]
    if len(targets) > MAX_COLUMNS:
        raise DataError(
            f"{len(targets)} columns hold numbers, but a model has at most {MAX_COLUMNS} targets. Name the ones to "
            f"forecast, as in {setting(targets=[targets[0].name])}, or send each series as a stream."
        )
    if targets or (spec.outcomes and spec.covariates):
        return targets
    texts = of_kind("text", "true or false")
    candidates = [text for text in texts if not text.is_named_id] or texts or of_kind("numbers") or of_kind("empty")
    varying = [column for column in candidates if column.variety > 1]
    if of_kind("nested") and not varying and len(free[0].table) >= _FEW_ROWS:
        candidates = []  # A name on every row is no target: the values are in the nested columns.
    if len(candidates) == 1 or len(varying) == 1:
        mistakes.check_cells_are_split((varying or candidates)[0])
        return varying or candidates
    if candidates:
        raise DataError(
            f"No column measures a number, and it is not clear which of {listed([each.name for each in candidates])} "
            f"to predict. Create the model with targets, as in {setting(targets=[candidates[0].name])}."
        )
    held = ", ".join(f"{shown(column.name)} is {column.kind}" for column in free[:4])
    counting = f" To forecast how often events come, create the model with {setting(aggregate='count', interval='1h')}."
    raise DataError(
        f"The body has nothing to predict{f' ({held})' if held else ''}. Send numbers or text in a column of their "
        f"own.{counting if spec.time_column else ''}"
    )
