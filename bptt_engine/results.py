"""Forecasts, scores and stream status, read from a model's files as the API answers them."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bptt_engine.forecasting.lanes import periods_of
from bptt_engine.forecasting.reading import DIGEST_BYTES, Forecasts, Standing, read_forecasts
from bptt_engine.spec import ModelSpec
from bptt_engine.standings import Standings
from bptt_engine.state import history
from bptt_engine.state.gaps import gap_quantiles
from bptt_engine.state.layout import (
    FORECASTER_FILE,
    OUTCOMES_FILE,
    PROGRESS_FILE,
    REPORT_FILE,
    SCORE_STEPS,
    VOCABULARY_FILE,
    Layout,
    Progress,
)
from bptt_engine.state.outcomes import decode_outcomes, outcome_quantiles
from bptt_engine.state.plans import decode_plans, plan_ranges
from bptt_engine.state.records import Fields, Record
from bptt_engine.state.report import Report
from bptt_engine.state.storage import Range, Storage
from bptt_engine.state.tallies import one_step_tallies, quality, skills
from bptt_engine.state.thresholds import thresholds_at
from bptt_engine.state.vocabulary import END, OTHER, Vocabulary
from bptt_engine.timeline import grid
from bptt_engine.timeline.moments import time_texts
from bptt_engine.timeline.plans import plans_ahead
from bptt_engine.timeline.upcoming import Upcoming, upcoming_steps

READY_AFTER_STEPS = 16
FORECAST_STEPS_AT_ONCE, HISTORY_COST_STEPS = 4096, 16
"""Forecasts are made in blocks of about this many steps, where a lane's history counts as some more."""


class _Reading(NamedTuple):
    files: dict[str, np.ndarray]
    more: list[bytes]

    def record(self, record: Record[Fields]) -> Fields:
        return record.within(self.files[record.file.name])

    def of(self, streams: np.ndarray) -> "_Reading":
        return _Reading({name: stored.take(streams) for name, stored in self.files.items()}, self.more)


class Issued(NamedTuple):
    """Some streams' forecasts. Every array but the first is led by those streams that have one."""

    exists: np.ndarray
    first_steps: np.ndarray
    statuses: list[str]
    upcoming: Upcoming
    numbers: dict[str, Any]
    """The numeric targets and outcomes, nested as in an answer."""
    choices: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each categorical target and outcome, texts and probabilities, the likeliest first. Zero is no choice."""
    gaps: np.ndarray
    """The probabilities of `NextGap`."""


def each_array(nested: dict[str, Any], change: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    return {name: each_array(part, change) if isinstance(part, dict) else change(part) for name, part in nested.items()}


def numbers(values: np.ndarray) -> list[float | None]:
    """JSON has no NaN."""
    listed = values.tolist()
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        listed[index] = None
    return listed


def _zone_of_times(spec: ModelSpec) -> dict[str, str]:
    """Offsets alone do not tell a client which zone to give its frames."""
    return {"timezone": spec.timezone} if spec.time_column and spec.timezone != "UTC" else {}


def shown_scores(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The surprises and the anomaly scores of stored steps. Both are NaN where a step was not judged."""
    surprises = stored["surprise"].astype(np.float64)
    return surprises.round(4), np.where(np.isnan(surprises), np.nan, (stored["score"] - 1.0) / SCORE_STEPS).round(5)


def describe_steps(
    spec: ModelSpec,
    layout: Layout,
    vocabulary: Vocabulary,
    clock: np.void,
    steps: np.ndarray,
    stored: np.ndarray,
    thresholds: np.ndarray | None = None,
) -> dict[str, Any]:
    """One stream's stored steps as a page of scores. `thresholds` are theirs, if not the spec's."""

    def shown(position: int, values: np.ndarray) -> list[Any]:
        name = layout.columns[position]
        return vocabulary.texts(name, values) if name in vocabulary.labels else numbers(values)

    times: list[Any] | None = None
    if layout.stores_times:
        times = time_texts(spec, stored["actual"][:, -1])
    elif spec.on_grid:
        times = grid.format_times(grid.step_times(spec, clock, steps), spec.timezone) if len(steps) else []

    surprises, scores = shown_scores(stored)
    flagged = (scores >= (spec.anomaly_threshold if thresholds is None else thresholds)).tolist()
    culprits = layout.predicted[stored["culprit"].sum(axis=1)].tolist()
    columns = {name: {"actual": shown(index, stored["actual"][:, index])} for index, name in enumerate(layout.columns)}
    for index, position in enumerate(layout.predicted.tolist()):
        columns[layout.columns[position]]["expected"] = shown(position, stored["expected"][:, index])
    return {
        "step": steps.tolist(),
        "time": times,
        **_zone_of_times(spec),
        "surprise": numbers(surprises),
        "anomaly_score": numbers(scores),
        "is_anomaly": flagged,
        "anomaly_column": [layout.columns[at] if flag else None for at, flag in zip(culprits, flagged, strict=True)],
        **({"is_muted": history.are_muted(stored).tolist()} if spec.mutes else {}),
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

    def _statuses(self, report: Report, reading: _Reading) -> list[str]:
        """A forecast is ready once its own stream has been through a season. Other predictions need a trained model."""
        layout, position = self.layout, reading.record(self.layout.position)
        ready = position.clock["held"] == 0
        if layout.lanes:
            season = periods_of(self.spec, reading.record(layout.seasons).periods)[:, 0]
            ready &= position.steps - position.sequence_start >= np.maximum(season, READY_AFTER_STEPS)
        if len(layout.predicted) > layout.lanes:
            ready &= (position.steps > 1) & (report.status == "ready")
        return np.where(ready, "ready", "warming_up").tolist()

    def _errors(self, reading: _Reading) -> np.ndarray:
        """(streams, parts, 2): one part for each numeric target, or else one for each other predicted column."""
        if self.layout.lanes:
            return reading.record(self.layout.forecast_quality).errors
        return np.stack(reading.record(self.layout.event_errors), axis=2)

    def skills(self, slots: np.ndarray) -> np.ndarray:
        """Each stream's `skill`, or NaN where it has none."""
        layout = self.layout
        reading = self._read(slots, [layout.forecast_quality if layout.lanes else layout.event_errors])
        return skills(self._errors(reading).sum(axis=1))

    def standings(self, slots: np.ndarray) -> Standings:
        return self._standings(self._read(slots, [self.layout.verdicts]))

    def _standings(self, reading: _Reading) -> Standings:
        layout = self.layout
        return Standings.of(self.spec, layout, reading.record(layout.position), reading.record(layout.verdicts))

    def streams(self, slots: np.ndarray) -> list[dict[str, Any]]:
        layout = self.layout
        reading = self._read(slots, [layout.position, layout.seasons, layout.forecast_errors], [(REPORT_FILE, 0, None)])
        position, errors = reading.record(layout.position), self._errors(reading)
        statuses = self._statuses(Report.decode(reading.more[0]), reading)
        norms, seasons = (
            numbers(reading.record(layout.hidden_norm).norm),
            periods_of(self.spec, reading.record(layout.seasons).periods),
        )
        names, events = [layout.columns[column] for column in layout.predicted], reading.record(layout.event_errors)
        by_column = np.full((len(slots), len(names)), np.nan)
        if layout.lanes:
            by_column[:, : layout.lanes] = skills(errors)
            tallies, horizon = (
                reading.record(layout.forecast_errors).tallies.sum(axis=1, dtype=float),
                self.spec.horizon,
            )
        else:
            tallies, horizon = one_step_tallies(events.own.sum(axis=1), events.naive.sum(axis=1)), 1
        by_column[:, layout.lanes :] = skills(np.stack(events, axis=2))
        overall, standings = numbers(skills(errors.sum(axis=1))), self._standings(reading)
        last_events = time_texts(self.spec, standings.last_events)
        return [
            {
                "status": statuses[index],
                "steps": int(position.steps[index] or clock["held"]),
                "interval": grid.describe_interval(self.spec, clock),
                "last_event": last_events[index],
                "incident_open": bool(standings.in_incident[index].any()),
                "seasons": [season for season in seasons[index].tolist() if season],
                "hidden_norm": norms[index],
                **quality(tallies[index], horizon),
                "skill": overall[index],
                "skill_by_column": dict(zip(names, numbers(by_column[index]), strict=True)),
            }
            for index, clock in enumerate(position.clock)
        ]

    def _read_newest(self, slots: np.ndarray) -> _Reading:
        """All that a forecast starts from. Its `more` is the report, the vocabulary, the progress, the outcomes,
        a digest, and each stream's plans if the model takes any.
        """
        layout = self.layout
        whole: list[Range] = [(name, 0, None) for name in (REPORT_FILE, VOCABULARY_FILE, PROGRESS_FILE, OUTCOMES_FILE)]
        more = [
            *whole,
            (FORECASTER_FILE, 0, DIGEST_BYTES),
            *(plan_ranges(slots) if self.spec.future_covariates else ()),
        ]
        return self._read(slots, [layout.position, layout.held_rows, layout.seasons], more)

    def _waiting(self, reading: _Reading) -> tuple[np.ndarray, np.ndarray]:
        """Each stream's rows that have no step yet, and how many they are. An open step counts if it is the first."""
        layout, position = self.layout, reading.record(self.layout.position)
        rows, counts = reading.record(layout.held_rows).values.copy(), position.clock["held"].copy()
        open_step = reading.record(layout.open_step)
        if (first := (position.steps == 0) & (counts == 0) & (open_step.stop > 0)).any():
            rows[first, 0], counts[first] = open_step.values[first], 1
        return rows, counts

    def _forecasts(self, slots: np.ndarray, reading: _Reading, plans: np.ndarray | None) -> Forecasts:
        layout, (_, _, progress, _, digest, *_) = self.layout, reading.more
        standing = Standing(
            slots,
            reading.record(layout.outlook),
            reading.record(layout.serving_trackers),
            reading.record(layout.seasons),
            reading.record(layout.forecast_quality).stretches,
            Progress.decode(progress).stretches,
            digest,
            *self._waiting(reading),
        )
        return read_forecasts(self.spec, layout, self.storage, standing, plans)

    def issue(self, slots: np.ndarray) -> Issued:
        """The forecasts of any number of streams, from one commit's records and plans."""
        reading = self._read_newest(slots)
        exists = (reading.record(self.layout.position).steps > 0) | (self._waiting(reading)[1] > 0)
        streams = np.flatnonzero(exists)
        reading, (report, labels, _, outcomes, _, *plan_files) = reading.of(streams), reading.more
        position = reading.record(self.layout.position)
        upcoming = upcoming_steps(self.spec, position.clock, position.steps)
        plans = None
        if plan_files:
            stored = decode_plans(self.spec, [plan_files[stream] for stream in streams.tolist()])
            plans = plans_ahead(self.spec, self.layout, stored, upcoming)
        targets = self._numeric_columns(slots[streams], reading, plans) if self.layout.lanes else {}
        return Issued(
            exists=exists,
            first_steps=position.steps + position.clock["held"],
            statuses=self._statuses(Report.decode(report), reading),
            upcoming=upcoming,
            numbers=targets | self._numeric_outcomes(reading, outcomes),
            choices=self._choices(reading, Vocabulary(self.spec, labels)),
            gaps=reading.record(self.layout.next_gap).probabilities,
        )

    def forecast(self, slot: int) -> dict[str, Any] | None:
        return self.forecast_each(np.array([slot])).get(slot)

    def forecast_each(self, slots: np.ndarray) -> dict[int, dict[str, Any]]:
        """By slot, the forecasts of those streams that have one."""
        issued = self.issue(slots)
        return {slot: self._answer(issued, stream) for stream, slot in enumerate(slots[issued.exists].tolist())}

    def _answer(self, issued: Issued, stream: int) -> dict[str, Any]:
        def own(part: np.ndarray) -> Any:
            return numbers(part[stream]) if part.ndim > 1 else numbers(part[stream, None])[0]

        columns = each_array(issued.numbers, own)
        for name, (texts, probabilities) in issued.choices.items():
            pairs = zip(texts[stream].tolist(), probabilities[stream].tolist(), strict=True)
            choices = [{"value": text, "probability": round(p, 6)} for text, p in pairs if p > 0]
            if name in self.spec.outcomes:
                # Format 1 kept the likeliest class without its probability.
                columns[name] = {"value": texts[stream, 0] if probabilities[stream, 0] else None, "classes": choices}
            else:
                columns[name] = {"next": choices}
        has_times = self.spec.on_grid and issued.upcoming.has_times[stream]
        return {
            "first_step": int(issued.first_steps[stream]),
            "status": issued.statuses[stream],
            "time": grid.format_times(issued.upcoming.times[stream], self.spec.timezone) if has_times else None,
            **_zone_of_times(self.spec),
            "columns": columns,
            **({"next_event": self._next_event(issued.gaps[stream])} if issued.gaps.shape[1] else {}),
        }

    def _next_event(self, probabilities: np.ndarray) -> dict[str, Any] | None:
        if not probabilities.any():
            return None
        median, *quantiles = gap_quantiles(probabilities, [0.5, *self.spec.quantiles]).tolist()
        return {"seconds": median, "quantiles": dict(zip(map(str, self.spec.quantiles), quantiles, strict=True))}

    def _numeric_outcomes(self, reading: _Reading, stored: bytes) -> dict[str, Any]:
        layout, levels, columns = self.layout, self.spec.quantiles, {}
        newest = reading.record(layout.newest_outcomes)
        outcomes = decode_outcomes(stored, len(self.spec.outcomes))[len(layout.categorical_outcomes) :]
        for column, outcome, kept in zip(layout.numeric_outcomes, outcomes, newest.values.T, strict=True):
            values = np.where(newest.stop > 0, kept, np.nan)
            quantiles = dict(zip(map(str, levels), outcome_quantiles(outcome, values, levels).T, strict=True))
            columns[layout.columns[column]] = {"value": values, "quantiles": quantiles}
        return columns

    def _numeric_columns(self, slots: np.ndarray, reading: _Reading, plans: np.ndarray | None) -> dict[str, Any]:
        layout, horizon, levels = self.layout, self.spec.horizon, [str(level) for level in self.spec.quantiles]
        shapes = (horizon,), (horizon,), (horizon, len(levels)), (), (len(levels),)
        made = Forecasts(*(np.empty((len(slots), layout.lanes, *shape)) for shape in shapes))
        size = max(1, FORECAST_STEPS_AT_ONCE // (layout.lanes * (horizon + HISTORY_COST_STEPS)))
        for start in range(0, len(slots), size):
            block = np.arange(start, min(start + size, len(slots)))
            parts = self._forecasts(slots[block], reading.of(block), None if plans is None else plans[block])
            for whole, part in zip(made, parts, strict=True):
                whole[block] = part
        return {
            layout.columns[column]: {
                "median": made.median[:, lane],
                "mean": made.mean[:, lane],
                "quantiles": {level: made.quantiles[:, lane, :, at] for at, level in enumerate(levels)},
                "total": {
                    "mean": made.total_mean[:, lane],
                    "quantiles": {level: made.total_quantiles[:, lane, at] for at, level in enumerate(levels)},
                },
            }
            for lane, column in enumerate(layout.numeric_targets)
        }

    def _choices(self, reading: _Reading, vocabulary: Vocabulary) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        layout = self.layout
        classified = np.concatenate([layout.categorical_targets, layout.categorical_outcomes])
        if not len(classified):
            return {}
        ids, probabilities = (field.astype(float) for field in reading.record(layout.choices))
        waiting, counts = self._waiting(reading)
        for stream in np.flatnonzero(reading.record(layout.position).steps == 0).tolist():
            newest = _newest(waiting[stream, : counts[stream]])[layout.categorical_targets]
            ids[stream, : len(newest), 0] = np.nan_to_num(newest, nan=OTHER)
            probabilities[stream, : len(newest)] = np.arange(ids.shape[2]) == 0
        probabilities[ids < END] = 0
        choices = {}
        for index, column in enumerate(classified):
            texts = np.array(vocabulary.texts(layout.columns[column], ids[:, index].ravel()), object)
            choices[layout.columns[column]] = texts.reshape(ids[:, index].shape), probabilities[:, index]
        return choices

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
        whole: list[Range] = [(VOCABULARY_FILE, 0, None), (PROGRESS_FILE, 0, None)]
        later = self._read(slots, [layout.position, layout.thresholds], [*whole, *ranges])
        labels, progress, *pages = later.more
        vocabulary = Vocabulary(self.spec, labels)
        if not position.steps[0]:
            return self._held_scores(vocabulary, clock, reading.record(layout.held_rows).values[0], steps)
        if any(later.record(layout.position).clock[name] != clock[name] for name in ("shift", "size")):
            return self.scores(slot, from_step, limit)  # A commit in between has renumbered the steps.
        kept = steps >= later.record(layout.position).kept_from  # A commit in between may have dropped old pages.
        stored = history.decode(history.join_pages(layout, ranges, pages)).steps
        first_threshold = Progress.decode(progress).first_threshold or self.spec.anomaly_threshold
        thresholds = thresholds_at(later.record(layout.thresholds), 0, steps[kept], first_threshold)
        return describe_steps(self.spec, layout, vocabulary, clock, steps[kept], stored[kept], thresholds)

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
        times = grid.format_times(clock["held_times"][steps], self.spec.timezone)
        return page | {"time": times if self.spec.time_column else None}


def _newest(rows: np.ndarray) -> np.ndarray:
    """Each column's last value that is not missing."""
    last = len(rows) - 1 - np.argmax(~np.isnan(rows[::-1]), axis=0)
    return rows[last, np.arange(rows.shape[1])]
