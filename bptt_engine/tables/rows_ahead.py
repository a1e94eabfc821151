"""Rows that lie after a stream's last known value: how far ahead they may be, and what to say if they are no plans."""

import time

import numpy as np

from bptt_engine.errors import DataError
from bptt_engine.events import Events, starts
from bptt_engine.intervals import DAY
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.table import Table
from bptt_engine.tables.words import listed, setting, shown
from bptt_engine.timeline.grid import plan_like

_MOST_YEARS_AHEAD = 50
_YEAR = 366 * DAY
_YEAR_1000 = int(np.datetime64("1000-01-01", "us").astype(np.int64))


def check_reach(table: Table, name: str, spec: ModelSpec, values: np.ndarray, times: np.ndarray) -> None:
    """Refuse a time in column `name` that cannot be meant. Only a plan may lie well ahead."""
    now = time.time_ns() // 1000
    earliest, latest = (times[0], times[0]) if len(times) == 1 else (times.min(), times.max())
    if earliest < _YEAR_1000:
        raise table.refusal(name, int(times.argmin()), "which is before the year 1000. Correct it.")
    if latest <= now + DAY:
        return
    is_plan = plan_like(spec, values)
    excess = times - now - np.where(is_plan, _MOST_YEARS_AHEAD * _YEAR, DAY)
    if excess[row := int(excess.argmax())] > 0:
        ahead = f"{_MOST_YEARS_AHEAD} years" if is_plan[row] else "a day"
        fix = "Correct it, or check time_format."
        if not is_plan[row] and np.isnan(values[row, : len(spec.targets or [])]).any():
            fix += " Only a plan may lie further ahead: a row with a value in one of future_covariates, and no target."
        raise table.refusal(
            name, row, f"which as {spec.time_format or 'a time'} is more than {ahead} in the future. {fix}"
        )


def check_plans_are_marked(spec: ModelSpec, sources: dict[str, str]) -> None:
    """Counted events need no target, so without its column they would look just like plans."""
    sent = [name for name in spec.future_covariates if name in sources]
    if sent and (target := (spec.targets or [""])[0]) not in sources:
        raise DataError(
            f"Rows with {listed(sent)} could be events to count, or plans. Add a column {shown(target)}, with 1 for "
            "an event and null for a plan."
        )


def note_trailing_rows(spec: ModelSpec, events: Events, unused: list[str], *, chose_targets: bool) -> list[str]:
    """For rows that look like plans and are not. `chose_targets` says that these events made columns targets."""
    if not spec.on_grid or not (targets := spec.targets):
        return []
    if spec.future_covariates:
        return _note_blank_rows(spec, events)
    missing = np.isnan(events.values[np.cumsum(events.counts) - 1])
    if not missing.any():
        return []
    lacking = missing[:, : len(targets)]
    trailing = lacking.any(axis=1) if chose_targets else lacking.all(axis=1)
    others = [name for name, absent in zip(spec.columns, missing[trailing].all(axis=0), strict=True) if not absent]
    if not trailing.any() or not (others := others + unused):
        return []
    lacked = targets[int(lacking[trailing].any(axis=0).argmax())]
    return [
        f"The last rows have no {shown(lacked)}, so they count as missing steps and the forecast starts after them. If "
        f"they hold what is known ahead, name those columns in the spec, as in {setting(future_covariates=others[:1])}."
    ]


def _note_blank_rows(spec: ModelSpec, events: Events) -> list[str]:
    if not plan_like(spec, events.values).any():
        return []
    missing, rows = np.isnan(events.values), np.arange(len(events))
    no_target = missing[:, : len(spec.targets or [])].all(axis=1)
    last_targets = np.maximum.reduceat(np.where(no_target, -1, rows), starts(events.counts))
    if not (missing.all(axis=1) & (rows > last_targets.repeat(events.counts))).any():
        return []
    return [
        "Some rows among the plans have no value at all, so they count as missing steps and the forecast starts after "
        f'them. Leave such rows out, or give {listed(spec.future_covariates)} a value such as 0 or "none".'
    ]
