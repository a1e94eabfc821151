"""Forecasts, scores and stream status, read from a model's files as the API answers them."""

from typing import Any

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import SCORE_STEPS, VOCABULARY_FILE, Layout
from bptt_engine.state.report import REPORT_FILE, Report, quality
from bptt_engine.state.storage import Range, RecordFile, Storage
from bptt_engine.state.vocabulary import END, OTHER, Vocabulary
from bptt_engine.timeline import grid


def numbers(values: np.ndarray) -> list[float | None]:
    """JSON has no NaN."""
    listed = values.tolist()
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        listed[index] = None
    return listed


def describe_steps(
    spec: ModelSpec, layout: Layout, vocabulary: Vocabulary, clock: np.void, steps: np.ndarray, records: np.ndarray
) -> dict[str, Any]:
    """One stream's history records as a page of scores."""

    def shown(position: int, values: np.ndarray) -> list[Any]:
        name = layout.columns[position]
        return vocabulary.texts(name, values) if name in vocabulary.labels else numbers(values)

    times: list[Any] | None = None
    if layout.stores_times:
        moments = records["actual"][:, -1]
        texts = grid.format_times(np.nan_to_num(moments).astype(np.int64))
        times = [None if absent else text for absent, text in zip(np.isnan(moments).tolist(), texts, strict=True)]
    elif spec.on_grid:
        times = grid.format_times(grid.step_times(spec, clock, steps)) if len(steps) else []

    surprise = records["surprise"].astype(np.float64)
    scores = np.where(np.isnan(surprise), np.nan, (records["score"] - 1.0) / SCORE_STEPS).round(5)
    flagged = (scores >= spec.anomaly_threshold).tolist()
    culprits = layout.predicted[records["culprit"].sum(axis=1)].tolist()
    columns = {name: {"actual": shown(index, records["actual"][:, index])} for index, name in enumerate(layout.columns)}
    for index, position in enumerate(layout.predicted.tolist()):
        columns[layout.columns[position]]["expected"] = shown(position, records["expected"][:, index])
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

    def _read(
        self, slots: np.ndarray, files: list[RecordFile], more: list[Range]
    ) -> tuple[list[np.ndarray], list[bytes]]:
        """Records and further ranges, all as of one commit."""
        wanted = [file.ranges(slots) for file in files]
        parts = iter(self.storage.read([*(part for ranges in wanted for part in ranges), *more]))
        records = [
            file.decode(slots, [next(parts) for _ in ranges]) for file, ranges in zip(files, wanted, strict=True)
        ]
        return records, list(parts)

    def _status(self, report: Report, head: np.void) -> str:
        steps = head["steps"] - head["sequence_start"] if self.layout.lanes else head["steps"]
        return report.status if steps > 1 and not head["clock"]["held"] else "warming_up"

    def streams(self, slots: np.ndarray) -> list[dict[str, Any]]:
        layout = self.layout
        (heads, qualities), (report,) = self._read(slots, [layout.head, layout.quality], [(REPORT_FILE, 0, None)])
        model = Report.decode(report)
        return [
            {
                "status": self._status(model, head),
                "steps": int(head["steps"] or head["clock"]["held"]),
                "interval": grid.describe_interval(self.spec, head["clock"]),
                "seasons": [season for season in checked["seasons"].tolist() if season],
                "hidden_norm": numbers(head["hidden_norm"][None])[0],
                **quality(
                    checked["record"].sum(axis=0) if layout.lanes else np.append(head["event_errors"][:2], [0, 0])
                ),
            }
            for head, checked in zip(heads, qualities, strict=True)
        ]

    def forecast(self, slot: int) -> dict[str, Any] | None:
        layout, spec = self.layout, self.spec
        whole: list[Range] = [(REPORT_FILE, 0, None), (VOCABULARY_FILE, 0, None)]
        records, (report, labels) = self._read(np.array([slot]), [layout.head, layout.held, layout.quality], whole)
        head, held, checked = (record[0] for record in records)
        steps, waiting = int(head["steps"]), int(head["clock"]["held"])
        if not (steps or waiting or head["open_step"]):
            return None

        level, unit, floor = head["origin"].T[:3, :, None]
        medians, widths = level + unit * head["forecast"][:, 0], unit * head["forecast"][:, 1]
        offsets = np.sort(checked["calibration"], axis=1) * widths[:, None]
        ids, probabilities = head["next_ids"], head["next_probabilities"]
        if waiting or not steps:
            # These rows have no step yet, so the network has not seen them: repeat the newest.
            newest = _newest(held["held_values"][:waiting] if waiting else head["open_values"][None])
            repeated = newest[layout.numeric_targets, None]
            medians = np.where(np.isnan(repeated) & (steps > 0), medians, repeated)
            floor = np.minimum(floor, medians)
            if not steps:
                ids = np.nan_to_num(newest[layout.categorical_targets, None], nan=OTHER)
                probabilities = np.ones_like(ids)
        quantiles = np.maximum(medians[:, None] + offsets, floor[:, None])

        columns: dict[str, Any] = {}
        levels = layout.levels.tolist()
        for lane, position in enumerate(layout.numeric_targets):
            columns[layout.columns[position]] = {
                "median": numbers(np.maximum(medians[lane], floor[lane])),
                "quantiles": {str(level): numbers(quantiles[lane, levels.index(level)]) for level in spec.quantiles},
            }
        vocabulary = Vocabulary(spec, labels)
        for index, position in enumerate(layout.categorical_targets):
            name = layout.columns[position]
            choices = zip(vocabulary.texts(name, ids[index]), probabilities[index].tolist(), ids[index], strict=True)
            columns[name] = {
                "next": [
                    {"value": text, "probability": round(p, 6)} for text, p, id_ in choices if id_ >= END and p > 0
                ]
            }
        return {
            "first_step": steps + waiting,
            "status": self._status(Report.decode(report), head),
            "time": self._future_times(head),
            "columns": columns,
        }

    def _future_times(self, head: np.void) -> list[str] | None:
        if not self.spec.on_grid:
            return None
        clock, horizon = head["clock"], self.spec.horizon
        if clock["held"]:
            times = grid.times_after_held(self.spec, clock, horizon)
        else:
            times = grid.step_times(self.spec, clock, head["steps"] + np.arange(horizon))
        return None if times is None else grid.format_times(times)

    def scores(self, slot: int, from_step: int | None = 0, limit: int = 1000) -> dict[str, Any]:
        """Per-step results from `from_step` on, or the newest if that is None."""
        layout, slots = self.layout, np.array([slot])
        (heads, held), _ = self._read(slots, [layout.head, layout.held], [])
        head = heads[0]
        end = int(head["steps"] or head["clock"]["held"])
        first = min(end, max(int(head["kept_from"]), end - limit if from_step is None else from_step))
        stop = min(end, first + limit)
        ranges = layout.history_ranges(slot, first, stop)
        (heads,), (labels, *pages) = self._read(slots, [layout.head], [(VOCABULARY_FILE, 0, None), *ranges])
        steps, vocabulary = np.arange(first, stop), Vocabulary(self.spec, labels)
        if not head["steps"]:
            return self._held_scores(vocabulary, head["clock"], held[0]["held_values"], steps)
        kept = steps >= heads[0]["kept_from"]  # A commit between the two reads may have dropped old pages.
        records = layout.decode_history(ranges, pages)
        return describe_steps(self.spec, layout, vocabulary, head["clock"], steps[kept], records[kept])

    def _held_scores(
        self, vocabulary: Vocabulary, clock: np.void, held: np.ndarray, steps: np.ndarray
    ) -> dict[str, Any]:
        """Rows that wait for their interval to be known, each expected to repeat the one before."""
        records = np.zeros(len(steps), self.layout.step)
        records["actual"], records["score"] = held[steps], 1
        records["expected"] = np.where(steps[:, None] > 0, held[steps - 1][:, self.layout.predicted], np.nan)
        records["expected"][:, self.layout.lanes + len(self.layout.categorical_targets) :] = np.nan
        page = describe_steps(
            self.spec.model_copy(update={"interval": "event"}), self.layout, vocabulary, clock, steps, records
        )
        return page | {"time": grid.format_times(clock["held_times"][steps]) if self.spec.time_column else None}


def _newest(rows: np.ndarray) -> np.ndarray:
    """Each column's last value that is not missing."""
    last = len(rows) - 1 - np.argmax(~np.isnan(rows[::-1]), axis=0)
    return rows[last, np.arange(rows.shape[1])]
