"""Replay a table through a learner, asking for each forecast before the rows that it is about."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from bptt_engine.epoch_trial import try_epochs
from bptt_engine.errors import DataError
from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, HOUR, MICROSECONDS, MONTHS, parse_interval
from bptt_engine.learner import Learner
from bptt_engine.spec import MAX_HISTORY_STEPS, ModelSpec
from bptt_engine.state.layout import BAND
from bptt_engine.tables.ordering import sorted_for_upload

LONE_STREAM = "stream"
WARM_UP_SHARE = 0.25
MOST_ORIGINS, MOST_STREAMS, MOST_SEQUENCES = 500, 50, 2000
"""Every row is learned from, but only so many forecasts of so many streams are checked; more without numeric
targets, which need no forecasts."""
SHORT_STREAM_STEPS, MIDDLING_STREAM_STEPS = 200, 2000
MIDDLING_STRIDE, LEAST_LONG_STRIDE = 5, 29
"""Steps between the forecasts of a stream that is not short."""
LEAST_HISTORY_STEPS, HISTORY_STEPS_A_ROW = 100_000, 10
"""Gaps take steps too, and a long one must not cost gigabytes."""
_LONGEST_UNITS = {MICROSECONDS: 1, DAYS: DAY + HOUR, BUSINESS_DAYS: 3 * DAY + HOUR, MONTHS: 31 * DAY + HOUR}


class Score(NamedTuple):
    """Mean absolute errors; for a categorical column, shares of wrong guesses."""

    column: str
    model: float
    last_value: float
    """For an outcome, whose last value is never read, this is the best constant."""
    last_season: float | None = None
    coverage: float | None = None
    """Of the 80% band."""

    @property
    def skill(self) -> float | None:
        """Against the better naive forecast."""
        naive = min(self.last_value, self.last_value if self.last_season is None else self.last_season)
        return 1 - self.model / naive if naive > 0 else None


@dataclass
class Track:
    """One stream: the forecasts as they were issued, and then what happened."""

    forecasts: list[dict[str, Any]]
    scores: dict[str, Any]
    first_checked_step: int
    season: int


@dataclass
class Backtest:
    spec: ModelSpec
    rows: int
    streams: int
    tracks: dict[str, Track]
    scores: list[Score]
    by_epochs: dict[int, dict[str, float]]
    notes: list[str]
    """What was skipped, assumed or dropped."""


class _Planner:
    """Hands out the future covariates of the checked streams' coming rows, a horizon before those rows."""

    def __init__(self, spec: ModelSpec, table: pl.DataFrame, streams: pl.Series, checked: pl.Series) -> None:
        if spec.aggregate and spec.interval:
            unit, size = parse_interval(spec.interval)
            times = table[spec.time_columns[0]].to_physical().to_numpy()
            due = np.searchsorted(times, times - float(spec.horizon + 1) * size * _LONGEST_UNITS[unit])
        else:
            earlier = pl.col("index").shift(spec.horizon, fill_value=0).over("stream")
            due = pl.DataFrame({"stream": streams}).with_row_index().select(earlier).to_series().to_numpy()
        has_plan = table.select(pl.any_horizontal(table[name].is_not_null() for name in spec.future_covariates))
        rows = (has_plan.to_series() & streams.is_in(checked.implode())).arg_true().to_numpy()
        self._rows = rows[np.argsort(due[rows], kind="stable")]
        self._due, self._handed_out = due[self._rows], 0
        unknown = set(spec.columns) - set(spec.future_covariates)
        self._plans = table.with_columns(pl.lit(None, table[name].dtype).alias(name) for name in unknown)

    def after(self, rows_seen: int) -> pl.DataFrame:
        first, self._handed_out = self._handed_out, int(np.searchsorted(self._due, rows_seen))
        rows = self._rows[first : self._handed_out]
        return self._plans[np.sort(rows[rows >= rows_seen])]


def backtest(
    data: Any, spec: ModelSpec, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> Backtest:
    """The first quarter of the rows only trains. Each forecast has the future covariates of its steps as plans.

    `on_progress` gets the rows done and the rows in all.
    """
    notes: list[str] = []
    spec, table = sorted_for_upload(data, spec, on_block=lambda reading: notes.extend(reading.notes))
    history_steps = min(MAX_HISTORY_STEPS, LEAST_HISTORY_STEPS + HISTORY_STEPS_A_ROW * len(table))
    spec = spec.model_copy(update={"quantiles": sorted({*spec.quantiles, *BAND}), "history_steps": history_steps})
    forecasting, is_many = bool(spec.numeric_targets), _has_stream_column(spec, table)
    streams = table[spec.stream_column] if is_many else pl.repeat(LONE_STREAM, len(table), eager=True)
    if not forecasting and spec.time_column is None:  # One after another, so that early ones teach later ones.
        _, first_rows, members = np.unique(streams.rank("dense").to_numpy(), return_index=True, return_inverse=True)
        order = np.argsort(first_rows[members], kind="stable")
        table, streams = table[order], streams[order]
    tracks = _replay(spec, table, streams, on_progress, notes)
    predicted = [*(spec.targets or []), *spec.outcomes]
    scores = [score for name in predicted if (score := _score(spec, name, list(tracks.values())))]
    if not scores:
        raise DataError(f"No forecast could be checked against these {len(table)} rows. Use a longer file.")
    unchecked = sorted(set(predicted) - {score.column for score in scores})
    notes.extend(f"Column {name!r} has no value to check a forecast against." for name in unchecked)
    by_epochs = {} if forecasting else try_epochs(spec, table)
    return Backtest(spec, len(table), streams.n_unique(), tracks, scores, by_epochs, notes)


def _has_stream_column(spec: ModelSpec, table: pl.DataFrame) -> bool:
    return spec.stream_column in table.columns and spec.stream_column not in spec.columns


def _replay(
    spec: ModelSpec, table: pl.DataFrame, streams: pl.Series, on_progress: Callable[[int, int], None], notes: list[str]
) -> dict[str, Track]:
    """Feed the table to a learner, and follow the streams that are checked."""
    forecasting, only_stream = bool(spec.numeric_targets), None if _has_stream_column(spec, table) else LONE_STREAM
    finishing, warm_up = streams.is_last_distinct().to_numpy(), int(WARM_UP_SHARE * len(table))
    checked = streams[warm_up:].unique(maintain_order=True)[: MOST_STREAMS if forecasting else MOST_SEQUENCES]
    forecasts: dict[str, list[dict[str, Any]]] = {name: [] for name in checked}
    learner, first_steps = Learner(spec), dict.fromkeys(forecasts, 0)
    planner = _Planner(spec, table, streams, checked) if spec.future_covariates else None
    count, dropped, why_dropped = streams.n_unique(), 0, ""
    size = count * _stride(len(table) / count) if forecasting else max(1, len(table) // MOST_ORIGINS)
    for first, stop in pairwise(sorted({*range(0, len(table), size), warm_up, len(table)})):
        part, names = table[first:stop], streams[first:stop]
        # A stream that is over has its sequence ended, or one shorter than a window would teach nothing.
        over = names.is_in(names.filter(finishing[first:stop]).implode())
        for rows, ending in ((part.filter(~over), False), (part.filter(over), True)):
            if len(rows) and (receipt := learner.observe(only_stream, rows, end_sequence=ending))["dropped"]:
                dropped, why_dropped = dropped + receipt["dropped"], receipt["notes"][-1]
        if planner and stop >= warm_up and len(plans := planner.after(stop)):
            learner.observe(only_stream, plans)
        if stop == warm_up:
            first_steps |= {name: learner.status(name)["steps"] for name in forecasts.keys() & set(streams[:stop])}
        if forecasting and stop >= warm_up:
            for name, forecast in learner.forecast_each(sorted(forecasts.keys() & set(names))).items():
                forecasts[name].append(forecast)
        on_progress(stop, len(table))

    if dropped:
        notes.append(f"{dropped:,} of the rows could not be used. The last such receipt said: {why_dropped}")
    tracks = {}
    for name, issued in forecasts.items():
        if (status := learner.status(name))["steps"]:
            season = min(status["seasons"], default=0)
            tracks[name] = Track(issued, learner.scores(name, 0, spec.history_steps), first_steps[name], season)
    return tracks


def _stride(steps: float) -> int:
    """Steps between forecasts. A prime, so that they start from every phase of a season."""
    if steps <= MIDDLING_STREAM_STEPS:
        return 1 if steps < SHORT_STREAM_STEPS else MIDDLING_STRIDE
    least = max(int(steps / MOST_ORIGINS) + 1, LEAST_LONG_STRIDE)
    return next(stride for stride in range(least, 2 * least) if all(stride % factor for factor in range(2, stride)))


def _score(spec: ModelSpec, column: str, tracks: list[Track]) -> Score | None:
    categorical = column in (spec.categorical or [])
    if categorical or column in spec.outcomes:
        errors = _step_errors(tracks, column, categorical, against_constant=column in spec.outcomes)
    else:
        errors = np.hstack([np.empty((4, 0)), *(_horizon_errors(track, column) for track in tracks)])
    errors = errors[:, ~np.isnan(errors[:2]).any(axis=0)]
    if not errors.size:
        return None
    score = Score(column, *errors.mean(axis=1).tolist())
    return score if any(track.season for track in tracks) else score._replace(last_season=None)


def _horizon_errors(track: Track, column: str) -> np.ndarray:
    """(4, forecast steps): the errors of the model and of both naive forecasts, and whether the band held."""
    actual = np.array(track.scores["columns"][column]["actual"], float)
    known = actual[np.maximum.accumulate(np.where(np.isnan(actual), 0, np.arange(len(actual))))]
    errors = [np.empty((4, 0))]
    for forecast in track.forecasts:
        start, issued = forecast["first_step"] - track.scores["step"][0], forecast["columns"][column]
        if not 0 < start < len(actual):
            continue
        paths = np.array([issued["median"], *(issued["quantiles"][str(level)] for level in BAND)], float)
        truth = actual[start : start + paths.shape[1]]
        median, low, high = paths[:, : len(truth)]
        season = track.season if 0 < track.season <= start else 1
        seasonal = known[start - season + np.arange(len(truth)) % season]
        missed = np.abs(np.stack([median, np.full_like(median, known[start - 1]), seasonal]) - truth)
        missed[2] = np.where(np.isnan(missed[2]), missed[1], missed[2])
        errors.append(np.vstack([missed, (low <= truth) & (truth <= high)]))
    return np.concatenate(errors, axis=1)


def _step_errors(tracks: list[Track], column: str, categorical: bool, *, against_constant: bool) -> np.ndarray:
    """(2, known steps), for a column predicted a step at a time. A stream's first naive guess is the previous one's."""
    known = [
        (step >= track.first_checked_step, cells["actual"][index], cells["expected"][index])
        for track, cells in ((track, track.scores["columns"][column]) for track in tracks)
        for index, step in enumerate(track.scores["step"])
        if cells["actual"][index] is not None
    ]
    checked, actual, expected = np.array(known, object).reshape(-1, 3).T
    truth, guesses = actual[1:], np.stack([expected[1:], actual[:-1]])
    if against_constant and (labels := truth[checked[1:].astype(bool)].tolist()):
        guesses[1] = statistics.mode(labels) if categorical else statistics.median(labels)
    missed = guesses != truth if categorical else np.abs(guesses.astype(float) - truth.astype(float))
    return missed[:, checked[1:].astype(bool)].astype(float)
