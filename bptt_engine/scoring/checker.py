"""Compare predictions with what came, before that is learned: metrics, skill, and the spread of outcomes' errors."""

from typing import NamedTuple

import numpy as np

from bptt_engine.jit import inlined, kernel
from bptt_engine.models.columns import INPUT_BOUND, LARGEST
from bptt_engine.models.task import Predictions
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import ERROR_BINS, OUTCOMES_FILE, EventErrors, LastKnown
from bptt_engine.state.measures import decode_measures
from bptt_engine.state.outcomes import ERROR_EDGES, LEVEL_EDGES, decode_outcomes
from bptt_engine.state.report import Report
from bptt_engine.state.storage import Changes
from bptt_engine.training.model import Model

NUMERIC_TARGET, CATEGORICAL_TARGET, CATEGORICAL_OUTCOME, NUMERIC_OUTCOME = range(4)
STREAM_MEMORY, MODEL_MEMORY = 500, 5000
"""About how many values recent errors look back over."""
YOUNG_SHARE = 0.25
"""Until then it is this share of all, or the errors of a model's first hours would long hide what it can do now."""
MEDIAN_PACE = 2.0
"""The running median moves by so many units over the number of labels."""
MOST_UNIT_DRIFT = 4.0
"""An outcome's error bins begin again once its unit is so many times more or less than theirs."""


class _Columns(NamedTuple):
    """For each predicted column."""

    positions: np.ndarray
    kinds: np.ndarray
    centres: np.ndarray
    units: np.ndarray
    share: float
    """Of all values so far, those that count as recent."""


class _Records(NamedTuple):
    """What a check changes: the model's, then the streams'."""

    measures: np.ndarray
    outcomes: np.ndarray
    errors: EventErrors
    last_known: LastKnown


class Checker:
    def __init__(self, model: Model, cache: StreamCache, report: Report, stored_outcomes: bytes) -> None:
        self._model, self._cache, self._report = model, cache, report
        layout = cache.layout
        groups = (
            layout.numeric_targets,
            layout.categorical_targets,
            layout.categorical_outcomes,
            layout.numeric_outcomes,
        )
        self._kinds = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        self._measures = decode_measures(report.measures, len(layout.predicted))
        self._outcomes = decode_outcomes(stored_outcomes, len(model.spec.outcomes))
        self._exported = self._outcomes.tobytes()

    def begin_test(self, columns: np.ndarray) -> None:
        """Forget the errors of the chosen predicted columns: those that follow are of other weights."""
        self._measures[columns] = 0
        self._outcomes["labels"][columns[len(columns) - len(self._outcomes) :]] = 0

    def check(
        self, cache: StreamCache, streams: np.ndarray, counts: np.ndarray, actual: np.ndarray, predictions: Predictions
    ) -> None:
        """`counts` steps of each stream in turn, with all their columns. In a scratch cache, they are a test's."""
        layout, share = cache.layout, YOUNG_SHARE if cache is self._cache else 1.0
        centres, units = np.zeros((2, len(layout.predicted)))
        if numeric := len(layout.numeric_outcomes):
            centres[-numeric:], units[-numeric:] = self._model.stats.units(layout.numeric_outcomes)
        edited = streams if len(layout.predicted) > layout.lanes else streams[:0]
        columns = _Columns(layout.predicted, self._kinds, centres, units, share)
        records = _Records(
            self._measures, self._outcomes, cache.event_errors.edit(edited), cache.last_known.edit(edited)
        )
        _check(streams.repeat(counts), actual, predictions, columns, records)
        self._report.note_measures(self._measures, has_forecasts=layout.lanes > 0)

    def check_late_labels(self, streams: np.ndarray, steps: np.ndarray, positions: np.ndarray) -> None:
        """Compare values that have just reached the history with what was expected of those steps at the time."""
        cache, layout = self._cache, self._cache.layout
        first_outcome = len(layout.columns) - len(self._model.spec.outcomes)
        chosen = (positions >= first_outcome) & (positions < len(layout.columns))
        if not chosen.any():
            return
        streams, steps, positions = streams[chosen], steps[chosen], positions[chosen]
        stored = cache.history.read(cache.slots[streams], steps, np.ones_like(steps)).steps
        actual = np.where(np.arange(layout.width) == positions[:, None], stored["actual"], np.nan)
        predictions = Predictions(stored["expected"].copy(), self._late_surprises(streams, steps, actual))
        self.check(cache, streams, np.ones_like(steps), actual, predictions)

    def _late_surprises(self, streams: np.ndarray, steps: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Probabilities are kept only for a stream's newest step, and there only for the likeliest classes."""
        cache, layout = self._cache, self._cache.layout
        targets, listed = len(layout.categorical_targets), cache.choices.view
        labels = actual[:, layout.categorical_outcomes, None]
        ids, probabilities = listed.ids[streams, targets:], listed.probabilities[streams, targets:]
        given = np.where(ids == labels, probabilities, 0).sum(axis=2)
        given = np.where(given > 0, given, np.where(ids > 0, probabilities, 1).min(axis=2, initial=1))
        is_newest = cache.newest_outcomes.view.stop[streams] == steps + 1
        surprises = np.full((len(steps), len(layout.predicted)), np.nan)
        found = np.where(is_newest[:, None], -np.log(np.maximum(given, np.finfo(np.float32).tiny)), np.nan)
        surprises[:, self._kinds == CATEGORICAL_OUTCOME] = found
        return surprises

    def restore(self, stored_outcomes: bytes) -> None:
        self._outcomes = decode_outcomes(stored_outcomes, len(self._outcomes))

    def export(self, changes: Changes) -> None:
        if (outcomes := self._outcomes.tobytes()) != self._exported:
            changes.replace(OUTCOMES_FILE, outcomes)
            self._exported = outcomes


@inlined
def _rate(count: float, share: float) -> float:
    """The weight of the newest of so many values."""
    return 1 / min(max(1.0, share * count), MODEL_MEMORY)


@inlined
def _measure(measure: np.void, error: float, surprise: float, share: float) -> None:
    measure["count"] += 1
    rate, scale = _rate(measure["count"], share), max(error, measure["root_square"])
    measure["absolute"] += rate * (error - measure["absolute"])
    if scale > 0:  # The squares themselves could overflow.
        old, new = measure["root_square"] / scale, error / scale
        measure["root_square"] = scale * np.sqrt((1 - rate) * old * old + rate * new * new)
    if not np.isnan(surprise):
        measure["surprises"] += 1
        measure["log_loss"] += _rate(measure["surprises"], share) * (surprise - measure["log_loss"])


@inlined
def _commonest_then_count(outcome: np.void, label: float) -> float:
    """A new class takes the place of the rarest, so a few counters find the commonest of any number."""
    classes, counts = outcome["classes"], outcome["class_counts"]
    commonest = rarest = 0
    place = -1
    for at in range(len(classes)):
        counts[at] *= 1 - 1 / MODEL_MEMORY
        commonest = at if counts[at] > counts[commonest] else commonest
        rarest = at if counts[at] < counts[rarest] else rarest
        place = at if classes[at] == label else place
    guess = classes[commonest] if counts[commonest] > 0 else np.nan
    place = rarest if place < 0 else place
    classes[place] = label
    counts[place] += 1
    return guess


@inlined
def _median_then_count(outcome: np.void, label: float, centre: float, unit: float) -> float:
    reach = INPUT_BOUND * unit
    guess = min(max(outcome["median"], centre - reach), centre + reach) if outcome["count"] else centre
    outcome["count"] += 1
    pace = max(MEDIAN_PACE / (outcome["count"] + 1), 1 / MODEL_MEMORY)
    outcome["median"] = guess + np.sign(label - guess) * unit * pace
    return guess


@inlined
def _count_error(outcome: np.void, label: float, expected: float, centre: float, unit: float, share: float) -> None:
    labels = outcome["labels"]
    if not (labels.sum() and unit / MOST_UNIT_DRIFT < outcome["unit"] < unit * MOST_UNIT_DRIFT):
        outcome["centre"], outcome["unit"] = centre, unit
        for level in range(len(labels)):
            labels[level] = 0
    level = np.searchsorted(LEVEL_EDGES, (expected - outcome["centre"]) / outcome["unit"])
    labels[level] += 1
    rate, shares = _rate(labels[level], share), outcome["errors"][level]
    for at in range(ERROR_BINS):
        shares[at] *= 1 - rate
    place = np.searchsorted(ERROR_EDGES, (label - expected) / outcome["unit"]) - 1
    shares[min(max(place, 0), ERROR_BINS - 1)] += rate


@inlined
def _scaled_error(value: float, guess: float, unit: float) -> float:
    """A unit of zero marks categories: right or wrong."""
    return min(abs(value - guess) / unit, 2 * INPUT_BOUND) if unit else 1.0 * (value != guess)


@kernel
def _check(
    owners: np.ndarray, actual: np.ndarray, predictions: Predictions, columns: _Columns, records: _Records
) -> None:
    """A categorical target is held against its last value, and an outcome against the best constant."""
    measures, outcomes, errors, last_known = records
    lanes = len(measures) - errors.own.shape[1]
    first_outcome = len(measures) - len(outcomes)
    share = columns.share
    for column, kind in enumerate(columns.kinds):
        measure, unit = measures[column], columns.units[column]
        is_category = kind in (CATEGORICAL_TARGET, CATEGORICAL_OUTCOME)
        for at, stream in enumerate(owners):
            value, expected = actual[at, columns.positions[column]], predictions.expected[at, column]
            if np.isnan(value) or np.isnan(expected):
                continue
            if is_category:
                _measure(measure, 1.0 * (value != expected), predictions.deviation[at, column], share)
            else:
                _measure(measure, min(abs(value - expected), LARGEST), np.nan, share)

            if kind == NUMERIC_TARGET:
                continue
            if kind == CATEGORICAL_TARGET:
                naive = last_known.values[stream, column - lanes] or np.nan
                last_known.values[stream, column - lanes] = value
            elif kind == CATEGORICAL_OUTCOME:
                naive = _commonest_then_count(outcomes[column - first_outcome], value)
            else:
                outcome, centre = outcomes[column - first_outcome], columns.centres[column]
                naive = _median_then_count(outcome, value, centre, unit)
                _count_error(outcome, value, expected, centre, unit, share)
            if np.isnan(naive):
                continue
            own_error, naive_error = _scaled_error(value, expected, unit), _scaled_error(value, naive, unit)
            errors.own[stream, column - lanes] += own_error - errors.own[stream, column - lanes] / STREAM_MEMORY
            errors.naive[stream, column - lanes] += naive_error - errors.naive[stream, column - lanes] / STREAM_MEMORY
            rate = _rate(measure["count"], share)
            measure["own"] += rate * (own_error - measure["own"])
            measure["naive"] += rate * (naive_error - measure["naive"])
