"""Replay a table through a learner, asking for each forecast before the rows that it is about."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bptt_engine.data.columns import sorted_for_upload
from bptt_engine.data.errors import DataError
from bptt_engine.data.layout import BAND
from bptt_engine.data.spec import MAX_HISTORY_STEPS, ModelSpec
from bptt_engine.learner import Learner
from bptt_engine.towers.series.audit import audit_stride

WARM_UP_SHARE = 0.25
MOST_ORIGINS, MOST_STREAMS = 500, 50
"""Every row is learned from, but only so many forecasts of so many streams are checked."""


class Score(NamedTuple):
    """Mean absolute errors; for a categorical column, shares of wrong guesses."""

    column: str
    model: float
    last_value: float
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
    season: int


@dataclass
class Backtest:
    spec: ModelSpec
    rows: int
    streams: int
    tracks: dict[str, Track]
    scores: list[Score]


def backtest(
    data: Any, spec: ModelSpec, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> Backtest:
    """The first quarter of the rows only trains. `on_progress` gets the rows done and the rows in all."""
    wanted = {"quantiles": sorted({*spec.quantiles, *BAND}), "history_steps": MAX_HISTORY_STEPS}
    spec, table = sorted_for_upload(data, spec.model_copy(update=wanted))
    many = spec.stream_column in table.columns and spec.stream_column not in spec.columns
    names = table[spec.stream_column].unique(maintain_order=True).to_list() if many else ["stream"]
    steps = len(table) / len(names)
    stride = audit_stride(int(steps / MOST_ORIGINS)) if steps > 4 * MOST_ORIGINS else 1 if steps < 200 else 5

    learner = Learner(spec)
    forecasts: dict[str, list[dict[str, Any]]] = {name: [] for name in names[:MOST_STREAMS]}
    done = 0
    for part in table.iter_slices(stride * len(names)):
        learner.observe(None if many else names[0], part)
        moved = forecasts.keys() & (part[spec.stream_column].unique().to_list() if many else names)
        done += len(part)
        for name in moved if done >= WARM_UP_SHARE * len(table) else ():
            forecasts[name].append(learner.forecast(name))
        on_progress(done, len(table))

    tracks = {
        name: Track(issued, learner.scores(name, 0, MAX_HISTORY_STEPS), [*learner.status(name)["seasons"], 0][0])
        for name, issued in forecasts.items()
        if issued
    }
    predicted = [*(spec.targets or []), *spec.outcomes]
    scores = [score for name in predicted if (score := _score(spec, name, list(tracks.values())))]
    if not scores:
        raise DataError(f"No forecast could be checked against these {len(table)} rows. Use a longer file.")
    return Backtest(spec, len(table), len(names), tracks, scores)


def _score(spec: ModelSpec, column: str, tracks: list[Track]) -> Score | None:
    categorical = column in (spec.categorical or [])
    whole_horizon = not categorical and column not in spec.outcomes
    parts = [
        _horizon_errors(track, column) if whole_horizon else _step_errors(track, column, categorical)
        for track in tracks
    ]
    errors = np.concatenate([np.empty((4, 0)), *parts], axis=1)
    errors = errors[:, ~np.isnan(errors[:2]).any(axis=0)]
    if not errors.size:
        return None
    model, last_value, last_season, coverage = errors.mean(axis=1).tolist()
    if not whole_horizon:
        return Score(column, model, last_value)
    return Score(column, model, last_value, last_season if any(track.season for track in tracks) else None, coverage)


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


def _step_errors(track: Track, column: str, categorical: bool) -> np.ndarray:
    """The same rows for a column that is predicted a step at a time; the last two do not apply."""
    cells = track.scores["columns"][column]
    actual, expected = np.array(cells["actual"], object), np.array(cells["expected"], object)
    steps = np.flatnonzero([value is not None for value in cells["actual"]])
    checked = steps[1:] >= WARM_UP_SHARE * len(actual)
    truth, guesses = actual[steps[1:][checked]], np.stack([expected[steps[1:][checked]], actual[steps[:-1][checked]]])
    missed = guesses != truth if categorical else np.abs(guesses.astype(float) - truth.astype(float))
    return np.vstack([missed, np.zeros_like(missed)]).astype(float)
