"""Which of a model's columns a numeric target's lane reads, and what it sees of them at each step."""

from typing import NamedTuple, Self

import numpy as np

from bptt_engine.forecasting.features import others, trackers
from bptt_engine.forecasting.features.history import History, Passage
from bptt_engine.forecasting.features.regression import Known
from bptt_engine.spec import ModelSpec
from bptt_engine.state.vocabulary import FIRST_LABEL


class Columns(NamedTuple):
    """Places in the ring."""

    targets: np.ndarray
    numbers: np.ndarray
    """Numeric targets and covariates. A lone target has none, since its tracker already tells all."""
    numbers_ahead: np.ndarray
    """Whether each of those is known ahead."""
    labels: np.ndarray
    """Categorical covariates, and then once more those that are known ahead."""
    labels_ahead: np.ndarray
    known: Known
    bounds: np.ndarray
    """(targets, 2): NaN where the spec leaves them to the data."""

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        def places(names: list[str]) -> np.ndarray:
            return np.array([spec.columns.index(name) for name in names], np.int64)

        def flags(names: list[str], chosen: list[str]) -> np.ndarray:
            return np.array([name in chosen for name in names], np.bool_)

        targets, categorical, ahead = spec.numeric_targets, spec.categorical or [], spec.future_covariates
        numbers = targets + [name for name in spec.covariates + ahead if name not in categorical]
        numbers = numbers if len(numbers) > 1 else []
        labels = [name for name in spec.covariates + ahead if name in categorical]
        planned_labels = [name for name in ahead if name in categorical]
        bounds = np.full((len(targets), 2), np.nan)
        for target, name in enumerate(targets):
            if name in spec.bounds:
                low, high = spec.bounds[name]
                bounds[target] = -np.inf if low is None else low, np.inf if high is None else high
        return cls(
            targets=places(targets),
            numbers=places(numbers),
            numbers_ahead=flags(numbers, ahead),
            labels=places(labels + planned_labels),
            labels_ahead=np.arange(len(labels + planned_labels)) >= len(labels),
            known=Known(places(ahead), flags(ahead, categorical), FIRST_LABEL),
            bounds=bounds,
        )


class Seen(NamedTuple):
    """Row `i` of each array describes a lane after `i` of its new steps."""

    steps: trackers.Steps
    numbers: np.ndarray
    """(steps + 1, lanes, numeric columns, others.FEATURES)"""
    labels: np.ndarray
    """(steps + 1, lanes, categorical columns) float64: the newest id or, if it is known ahead, the next."""


class Tracked(NamedTuple):
    """Of some streams. `see` moves these on in place."""

    lanes: np.ndarray
    """(streams, targets) of `TRACKER`."""
    columns: np.ndarray
    """(streams, numeric columns) of `COLUMN`."""


def see(history: History, columns: Columns, passage: Passage, tracked: Tracked) -> Seen:
    """`passage` is by stream, and `history` has a lane for each target of each stream in turn."""
    lanes, first = len(columns.targets), passage.first
    steps = trackers.track(history, Passage(*(part.repeat(lanes) for part in passage)), tracked.lanes.reshape(-1))
    streams = history._replace(lanes=history.lanes[::lanes].copy())
    numbers = others.read_columns(streams, columns.numbers, columns.numbers_ahead, passage, tracked.columns)
    labels = np.zeros((len(steps.guess), len(first), 0))
    if len(columns.labels):
        wanted = np.arange(-1, len(labels) - 1)[:, None, None] + first[:, None] + columns.labels_ahead
        held = (streams.lanes["start"][:, None] <= wanted) & (wanted < streams.lanes["stop"][:, None])
        ids = history.ring[streams.lanes["row"][:, None], columns.labels, wanted % history.ring.shape[2]]
        labels = np.where(held, ids, np.nan)
    return Seen(steps, numbers.repeat(lanes, axis=1), labels.repeat(lanes, axis=1))
