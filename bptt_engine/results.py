"""Forecasts, scores and stream status, read from a model's files as the API answers them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state import history
from bptt_engine.state.layout import REPORT_FILE, SCORE_STEPS, VOCABULARY_FILE, EventErrors, Layout, Position
from bptt_engine.state.records import Fields, Record
from bptt_engine.state.report import Report, quality, skills
from bptt_engine.state.storage import Range, Storage
from bptt_engine.state.vocabulary import END, OTHER, Vocabulary
from bptt_engine.timeline import grid


class _Reading(NamedTuple):
    files: dict[str, np.ndarray]
    more: list[bytes]

    def record(self, record: Record[Fields]) -> Fields:
        return record.within(self.files[record.file.name])


def numbers(values: np.ndarray) -> list[float | None]:
    """JSON has no NaN."""
    listed = values.tolist()
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        listed[index] = None
    return listed


def describe_steps(
    spec: ModelSpec, layout: Layout, vocabulary: Vocabulary, clock: np.void, steps: np.ndarray, stored: np.ndarray
) -> dict[str, Any]:
    """One stream's stored steps as a page of scores."""

    def shown(position: int, values: np.ndarray) -> list[Any]:
        name = layout.columns[position]
        return vocabulary.texts(name, values) if name in vocabulary.labels else numbers(values)

    times: list[Any] | None = None
    if layout.stores_times:
        moments = stored["actual"][:, -1]
        texts = grid.format_times(np.nan_to_num(moments).astype(np.int64))
        times = [None if absent else text for absent, text in zip(np.isnan(moments).tolist(), texts, strict=True)]
    elif spec.on_grid:
        times = grid.format_times(grid.step_times(spec, clock, steps)) if len(steps) else []

    surprise = stored["surprise"].astype(np.float64)
    scores = np.where(np.isnan(surprise), np.nan, (stored["score"] - 1.0) / SCORE_STEPS).round(5)
    flagged = (scores >= spec.anomaly_threshold).tolist()
    culprits = layout.predicted[stored["culprit"].sum(axis=1)].tolist()
    columns = {name: {"actual": shown(index, stored["actual"][:, index])} for index, name in enumerate(layout.columns)}
    for index, position in enumerate(layout.predicted.tolist()):
        columns[layout.columns[position]]["expected"] = shown(position, stored["expected"][:, index])
    return {
        "step": steps.tolist(),
        "time": times,
        "surprise": numbers(surprise.round(4)),
        "anomaly_score": numbers(scores),
        "is_anomaly": flagged,
        "anomaly_column": [layout.columns[at] if flag else None for at, flag in zip(culprits, flagged, strict=True)],
        "columns": columns,
    }


class Results:
    def __init__(self, spec: ModelSpec, storage: Storage) -> None:
        self.spec, self.storage, self.layout = spec, storage, Layout(spec)

    def _read(self, slots: np.ndarray, records: Sequence[Record], more: Sequence[Range] = ()) -> _Reading:
        """The files of these records, and further ranges, all as of one commit."""
        files = {record.file.name: record.file for record in records}
        wanted = {name: file.ranges(slots) for name, file in files.items()}
        parts = iter(self.storage.read([*chain(*wanted.values()), *more]))
        stored = {name: files[name].decode(slots, [next(parts) for _ in ranges]) for name, ranges in wanted.items()}
        return _Reading(stored, list(parts))

    def _statuses(self, report: Report, position: Position) -> list[str]:
        steps = position.steps - position.sequence_start if self.layout.lanes else position.steps
        return np.where((steps > 1) & (position.clock["held"] == 0), report.status, "warming_up").tolist()

    def _tallies(self, reading: _Reading) -> np.ndarray:
        """(streams, parts, tally): one part for each numeric target, or else one for all other predicted columns."""
        if self.layout.lanes:
            return reading.record(self.layout.forecast_errors).tallies
        return _event_tallies(reading.record(self.layout.event_errors))[:, None]

    def skills(self, slots: np.ndarray) -> np.ndarray:
        """Each stream's `skill`, or NaN where it has none."""
        layout = self.layout
        reading = self._read(slots, [layout.forecast_errors if layout.lanes else layout.event_errors])
        return skills(self._tallies(reading).sum(axis=1))

    def streams(self, slots: np.ndarray) -> list[dict[str, Any]]:
        layout = self.layout
        reading = self._read(slots, [layout.position, layout.forecast_errors], [(REPORT_FILE, 0, None)])
        position, tallies = reading.record(layout.position), self._tallies(reading)
        statuses = self._statuses(Report.decode(reading.more[0]), position)
        norms, seasons = numbers(reading.record(layout.hidden_norm).norm), reading.record(layout.seasons).periods
        names = [layout.columns[column] for column in layout.predicted]
        by_column = np.full((len(slots), len(names)), np.nan)
        if layout.lanes:
            by_column[:, : layout.lanes] = skills(tallies)
        if len(names) == layout.lanes + 1:  # Categories and outcomes share one tally.
            by_column[:, -1] = skills(_event_tallies(reading.record(layout.event_errors)))
        return [
            {
                "status": statuses[index],
                "steps": int(position.steps[index] or clock["held"]),
                "interval": grid.describe_interval(self.spec, clock),
                "seasons": [season for season in seasons[index].tolist() if season],
                "hidden_norm": norms[index],
                **quality(tallies[index].sum(axis=0)),
                "skill_by_column": dict(zip(names, numbers(by_column[index]), strict=True)),
            }
            for index, clock in enumerate(position.clock)
        ]

    def forecast(self, slot: int) -> dict[str, Any] | None:
        layout = self.layout
        whole: list[Range] = [(REPORT_FILE, 0, None), (VOCABULARY_FILE, 0, None)]
        reading = self._read(np.array([slot]), [layout.position, layout.held_rows, layout.calibration], whole)
        position, open_step = reading.record(layout.position), reading.record(layout.open_step)
        steps, held = int(position.steps[0]), int(position.clock["held"][0])
        if not (steps or held or open_step.stop[0]):
            return None
        waiting = None
        if held or not steps:  # These rows have no step yet, so the network has not seen them.
            waiting = _newest(reading.record(layout.held_rows).values[0, :held] if held else open_step.values)
        report, labels = reading.more
        vocabulary = Vocabulary(self.spec, labels)
        return {
            "first_step": steps + held,
            "status": self._statuses(Report.decode(report), position)[0],
            "time": self._future_times(position.clock[0], steps),
            "columns": self._numeric_columns(reading, waiting, steps)
            | self._next_categories(reading, vocabulary, None if steps else waiting),
        }

    def _numeric_columns(self, reading: _Reading, waiting: np.ndarray | None, steps: int) -> dict[str, Any]:
        layout, issued = self.layout, reading.record(self.layout.forecast)
        level, unit, floor = issued.origin[0].T[:3, :, None]
        medians, widths = level + unit * issued.paths[0, :, 0], unit * issued.paths[0, :, 1]
        offsets = np.sort(reading.record(layout.calibration).quantiles[0], axis=1) * widths[:, None]
        if waiting is not None:
            repeated = waiting[layout.numeric_targets, None]
            medians = np.where(np.isnan(repeated) & (steps > 0), medians, repeated)
            floor = np.minimum(floor, medians)
        quantiles, levels = np.maximum(medians[:, None] + offsets, floor[:, None]), layout.levels.tolist()
        return {
            layout.columns[column]: {
                "median": numbers(np.maximum(medians[lane], floor[lane])),
                "quantiles": {str(q): numbers(quantiles[lane, levels.index(q)]) for q in self.spec.quantiles},
            }
            for lane, column in enumerate(layout.numeric_targets)
        }

    def _next_categories(self, reading: _Reading, vocabulary: Vocabulary, waiting: np.ndarray | None) -> dict[str, Any]:
        layout = self.layout
        ids, probabilities = (field[0] for field in reading.record(layout.next_categories))
        if waiting is not None:
            ids = np.nan_to_num(waiting[layout.categorical_targets, None], nan=OTHER)
            probabilities = np.ones_like(ids)
        columns = {}
        for index, column in enumerate(layout.categorical_targets):
            name, listed = layout.columns[column], (ids[index] >= END) & (probabilities[index] > 0)
            choices = zip(
                vocabulary.texts(name, ids[index, listed]), probabilities[index, listed].tolist(), strict=True
            )
            columns[name] = {"next": [{"value": text, "probability": round(share, 6)} for text, share in choices]}
        return columns

    def _future_times(self, clock: np.void, steps: int) -> list[str] | None:
        if not self.spec.on_grid:
            return None
        if clock["held"]:
            times = grid.times_after_held(self.spec, clock, self.spec.horizon)
        else:
            times = grid.step_times(self.spec, clock, steps + np.arange(self.spec.horizon))
        return None if times is None else grid.format_times(times)

    def scores(self, slot: int, from_step: int | None = 0, limit: int = 1000) -> dict[str, Any]:
        """Per-step results from `from_step` on, or the newest if that is None."""
        layout, slots = self.layout, np.array([slot])
        reading = self._read(slots, [layout.position, layout.held_rows])
        position = reading.record(layout.position)
        clock = position.clock[0]
        end = int(position.steps[0] or clock["held"])
        first = min(end, max(int(position.kept_from[0]), end - limit if from_step is None else from_step))
        steps = np.arange(first, min(end, first + limit))
        ranges = history.page_ranges(layout, slot, first, first + len(steps))
        later = self._read(slots, [layout.position], [(VOCABULARY_FILE, 0, None), *ranges])
        labels, *pages = later.more
        vocabulary = Vocabulary(self.spec, labels)
        if not position.steps[0]:
            return self._held_scores(vocabulary, clock, reading.record(layout.held_rows).values[0], steps)
        kept = steps >= later.record(layout.position).kept_from  # A commit in between may have dropped old pages.
        stored = history.decode(history.join_pages(layout, ranges, pages)).steps
        return describe_steps(self.spec, layout, vocabulary, clock, steps[kept], stored[kept])

    def _held_scores(
        self, vocabulary: Vocabulary, clock: np.void, held: np.ndarray, steps: np.ndarray
    ) -> dict[str, Any]:
        """Rows that wait for their interval to be known, each expected to repeat the one before."""
        stored = np.zeros(len(steps), self.layout.step)
        stored["actual"], stored["score"] = held[steps], 1
        stored["expected"] = np.where(steps[:, None] > 0, held[steps - 1][:, self.layout.predicted], np.nan)
        stored["expected"][:, self.layout.lanes + len(self.layout.categorical_targets) :] = np.nan
        page = describe_steps(
            self.spec.model_copy(update={"interval": "event"}), self.layout, vocabulary, clock, steps, stored
        )
        return page | {"time": grid.format_times(clock["held_times"][steps]) if self.spec.time_column else None}


def _event_tallies(errors: EventErrors) -> np.ndarray:
    return np.column_stack([errors.own, errors.naive, np.zeros((len(errors.own), 2))])


def _newest(rows: np.ndarray) -> np.ndarray:
    """Each column's last value that is not missing."""
    last = len(rows) - 1 - np.argmax(~np.isnan(rows[::-1]), axis=0)
    return rows[last, np.arange(rows.shape[1])]
