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
from bptt_engine.state.pages import Lookup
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
    """Those of the streams' records."""
    shared: dict[str, bytes]
    """The model's own, by name."""
    more: list[bytes]

    def record(self, record: Record[Fields]) -> Fields:
        return record.within(self.files[record.file.name])

    def of(self, streams: np.ndarray) -> "_Reading":
        return self._replace(files={name: stored.take(streams) for name, stored in self.files.items()})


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


class Results:
    def __init__(self, spec: ModelSpec, storage: Storage) -> None:
        self.spec, self.storage, self.layout = spec, storage, Layout(spec)

    def _read(
        self, slots: np.ndarray, records: Sequence[Record], shared: Sequence[str] = (), more: Sequence[Range] = ()
    ) -> _Reading:
        """The files of these records, some of the model's and further ranges, all as of one commit."""
        files = {record.file.name: record.file for record in records}
        wanted = {name: file.ranges(slots) for name, file in files.items()}
        parts = iter(self.storage.read([*chain(*wanted.values()), *((name, 0, None) for name in shared), *more]))
        stored = {name: files[name].decode(slots, [next(parts) for _ in ranges]) for name, ranges in wanted.items()}
        return _Reading(stored, {name: next(parts) for name in shared}, list(parts))

    def _statuses(self, reading: _Reading) -> list[str]:
        """A forecast is ready once its own stream has been through a season. Other predictions need a trained model."""
        layout, position = self.layout, reading.record(self.layout.position)
        ready = position.clock["held"] == 0
        if layout.lanes:
            season = periods_of(self.spec, reading.record(layout.seasons).periods)[:, 0]
            ready &= position.steps - position.sequence_start >= np.maximum(season, READY_AFTER_STEPS)
        if len(layout.predicted) > layout.lanes:
            ready &= (position.steps > 1) & (Report.decode(reading.shared[REPORT_FILE]).status == "ready")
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
        reading = self._read(slots, [layout.position, layout.seasons, layout.forecast_errors], [REPORT_FILE])
        position, events = reading.record(layout.position), reading.record(layout.event_errors)
        errors, statuses, standings = self._errors(reading), self._statuses(reading), self._standings(reading)
        norms = numbers(reading.record(layout.hidden_norm).norm)
        seasons = periods_of(self.spec, reading.record(layout.seasons).periods)
        names = [layout.columns[column] for column in layout.predicted]
        by_column = np.full((len(slots), len(names)), np.nan)
        if layout.lanes:
            by_column[:, : layout.lanes] = skills(errors)
            tallies = reading.record(layout.forecast_errors).tallies.sum(axis=1, dtype=float)
        else:
            tallies = one_step_tallies(events.own.sum(axis=1), events.naive.sum(axis=1))
        by_column[:, layout.lanes :] = skills(np.stack(events, axis=2))
        horizon = self.spec.horizon if layout.lanes else 1
        overall = numbers(skills(errors.sum(axis=1)))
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
        """All that a forecast starts from. Its `more` is a digest, and each stream's plans if the model takes any."""
        layout = self.layout
        shared = REPORT_FILE, VOCABULARY_FILE, PROGRESS_FILE, OUTCOMES_FILE
        more = [(FORECASTER_FILE, 0, DIGEST_BYTES), *(plan_ranges(slots) if self.spec.future_covariates else ())]
        return self._read(slots, [layout.position, layout.held_rows, layout.seasons], shared, more)

    def _waiting(self, reading: _Reading) -> tuple[np.ndarray, np.ndarray]:
        """Each stream's rows that have no step yet, and how many they are. An open step counts if it is the first."""
        layout, position = self.layout, reading.record(self.layout.position)
        rows, counts = reading.record(layout.held_rows).values.copy(), position.clock["held"].copy()
        open_step = reading.record(layout.open_step)
        if (first := (position.steps == 0) & (counts == 0) & (open_step.stop > 0)).any():
            rows[first, 0], counts[first] = open_step.values[first], 1
        return rows, counts

    def _forecasts(self, slots: np.ndarray, reading: _Reading, plans: np.ndarray | None) -> Forecasts:
        layout, digest = self.layout, reading.more[0]
        standing = Standing(
            slots,
            reading.record(layout.outlook),
            reading.record(layout.serving_trackers),
            reading.record(layout.seasons),
            reading.record(layout.forecast_quality).stretches,
            Progress.decode(reading.shared[PROGRESS_FILE]).stretches,
            digest,
            *self._waiting(reading),
        )
        return read_forecasts(self.spec, layout, self.storage, standing, plans)

    def issue(self, slots: np.ndarray) -> Issued:
        """The forecasts of any number of streams, from one commit's records and plans."""
        reading = self._read_newest(slots)
        exists = (reading.record(self.layout.position).steps > 0) | (self._waiting(reading)[1] > 0)
        streams = np.flatnonzero(exists)
        reading = reading.of(streams)
        position = reading.record(self.layout.position)
        upcoming = upcoming_steps(self.spec, position.clock, position.steps)
        plans = None
        if plan_files := reading.more[1:]:
            stored = decode_plans(self.spec, [plan_files[stream] for stream in streams.tolist()])
            plans = plans_ahead(self.spec, self.layout, stored, upcoming)
        targets = self._numeric_columns(slots[streams], reading, plans) if self.layout.lanes else {}
        return Issued(
            exists=exists,
            first_steps=position.steps + position.clock["held"],
            statuses=self._statuses(reading),
            upcoming=upcoming,
            numbers=targets | self._numeric_outcomes(reading),
            choices=self._choices(reading),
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

    def _numeric_outcomes(self, reading: _Reading) -> dict[str, Any]:
        layout, levels, columns = self.layout, self.spec.quantiles, {}
        stored = reading.shared[OUTCOMES_FILE]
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

    def _choices(self, reading: _Reading) -> dict[str, tuple[np.ndarray, np.ndarray]]:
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
        vocabulary, choices = Vocabulary(self.spec, reading.shared[VOCABULARY_FILE]), {}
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
        lookup = Lookup(layout, slots, np.array([first]), np.array([len(steps)]))
        later = self._read(slots, [layout.position, layout.thresholds], [VOCABULARY_FILE, PROGRESS_FILE], lookup.ranges)
        vocabulary = Vocabulary(self.spec, later.shared[VOCABULARY_FILE])
        if not position.steps[0]:
            return self._held_scores(vocabulary, clock, reading.record(layout.held_rows).values[0], steps)
        if any(later.record(layout.position).clock[name] != clock[name] for name in ("shift", "size")):
            return self.scores(slot, from_step, limit)  # A commit in between has renumbered the steps.
        kept = steps >= later.record(layout.position).kept_from  # A commit in between may have dropped old pages.
        steps = steps[kept]
        stored = history.decode(lookup.steps(later.more)).steps[kept]
        first_threshold = Progress.decode(later.shared[PROGRESS_FILE]).first_threshold or self.spec.anomaly_threshold
        thresholds = thresholds_at(later.record(layout.thresholds), 0, steps, first_threshold)
        return self._page(vocabulary, steps, self._times(clock, steps, stored), stored, thresholds)

    def _times(self, clock: np.void, steps: np.ndarray, stored: np.ndarray) -> list[Any] | None:
        spec = self.spec
        if self.layout.stores_times:
            return time_texts(spec, stored["actual"][:, -1])
        if not spec.on_grid:
            return None
        return grid.format_times(grid.step_times(spec, clock, steps), spec.timezone) if len(steps) else []

    def _held_scores(
        self, vocabulary: Vocabulary, clock: np.void, held: np.ndarray, steps: np.ndarray
    ) -> dict[str, Any]:
        """Rows that wait for their interval to be known, each expected to repeat the one before."""
        spec, layout = self.spec, self.layout
        stored = np.zeros(len(steps), layout.step)
        stored["actual"], stored["score"] = held[steps], 1
        stored["expected"] = np.where(steps[:, None] > 0, held[steps - 1][:, layout.predicted], np.nan)
        stored["expected"][:, layout.lanes + len(layout.categorical_targets) :] = np.nan
        times = grid.format_times(clock["held_times"][steps], spec.timezone) if spec.time_column else None
        return self._page(vocabulary, steps, times, stored, np.full(len(steps), spec.anomaly_threshold))

    def _page(
        self,
        vocabulary: Vocabulary,
        steps: np.ndarray,
        times: list[Any] | None,
        stored: np.ndarray,
        thresholds: np.ndarray,
    ) -> dict[str, Any]:
        layout, names = self.layout, self.layout.columns

        def shown(name: str, values: np.ndarray) -> list[Any]:
            return vocabulary.texts(name, values) if name in vocabulary.labels else numbers(values)

        surprises, scores = shown_scores(stored)
        flagged = (scores >= thresholds).tolist()
        culprits = layout.predicted[stored["culprit"].sum(axis=1)].tolist()
        columns = {name: {"actual": shown(name, stored["actual"][:, index])} for index, name in enumerate(names)}
        for index, position in enumerate(layout.predicted.tolist()):
            columns[names[position]]["expected"] = shown(names[position], stored["expected"][:, index])
        return {
            "step": steps.tolist(),
            "time": times,
            **_zone_of_times(self.spec),
            "surprise": numbers(surprises),
            "anomaly_score": numbers(scores),
            "is_anomaly": flagged,
            "anomaly_column": [names[at] if flag else None for at, flag in zip(culprits, flagged, strict=True)],
            **({"is_muted": history.are_muted(stored).tolist()} if self.spec.mutes else {}),
            "columns": columns,
        }


def _newest(rows: np.ndarray) -> np.ndarray:
    """Each column's last value that is not missing."""
    last = len(rows) - 1 - np.argmax(~np.isnan(rows[::-1]), axis=0)
    return rows[last, np.arange(rows.shape[1])]
