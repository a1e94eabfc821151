"""Predicting categories and outcomes: one lane a stream, which reads all its targets and covariates."""

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.jit import kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import NEXT_CHOICES, Layout
from bptt_engine.state.vocabulary import END, MISSING
from bptt_engine.streams.cache import StreamCache
from bptt_engine.towers.base import (
    ColumnStats,
    Embeddings,
    Field,
    Loss,
    Predictions,
    Readout,
    Tower,
    TowerNetwork,
    Windows,
)
from bptt_engine.towers.series.features import INPUT_BOUND
from bptt_engine.towers.series.rows import LARGEST, SMALLEST

MOMENTS_MEMORY = 100_000
ERROR_RATE = 1 / 500
OPENING_STATE = 0.5
"""What a readout sees before a sequence's first step. From zeros, only its bias could learn how sequences open."""


class EventNetwork(TowerNetwork):
    """A window's rows are its steps' raw values, led by those of the step before."""

    margin = 1
    weight_decay = 0.05

    def __init__(self, spec: ModelSpec, layout: Layout, stats: ColumnStats, generator: torch.Generator) -> None:
        numbers = np.concatenate([layout.numeric_targets, layout.numeric_covariates])
        categories = [*layout.categorical_targets.tolist(), *layout.categorical_covariates.tolist()]
        embeddings = Embeddings(stats, categories, max(16, spec.network.hidden_size // 4), generator)
        super().__init__(spec, embeddings, 2 * len(numbers), generator)
        self.layout, self.stats, self.numbers = layout, stats, numbers
        self.classified = [*layout.categorical_targets.tolist(), *layout.categorical_outcomes.tolist()]
        self.classifiers = nn.ModuleList(Readout(spec, self.input_size, stats.capacity(at)) for at in self.classified)
        outcomes = len(layout.numeric_outcomes)
        self.regressor = Readout(spec, self.input_size, outcomes) if outcomes else None

    def units(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Centre and scale. They are the model's, not a stream's: here a level means the same in every stream."""
        count, mean, spread = self.stats.moments[columns].T
        scale = np.where(spread > 0, spread, np.abs(mean) * 1e-6)
        return np.where(count > 0, mean, np.nan), np.maximum(scale, SMALLEST)

    def standardized(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        centre, scale = self.units(columns)
        values = np.clip(rows[..., columns].transpose(1, 0, 2), -LARGEST, LARGEST)
        return np.clip(values - centre, -INPUT_BOUND * scale, INPUT_BOUND * scale) / scale

    def _embed(self, rows: np.ndarray) -> Tensor:
        dense = np.empty((rows.shape[1], len(rows), 0))
        if len(self.numbers):
            values = self.standardized(rows, self.numbers)
            missing = np.isnan(values)
            dense = np.concatenate([np.where(missing, 0, values), missing], axis=2)
        return self.embeddings.beside(dense, rows[..., self.embeddings.columns], self.dtype)

    def read(self, rows: np.ndarray) -> Tensor:
        return self._embed(rows[:, 1:])

    def log_probabilities(self, index: int, hidden: Tensor, inputs: Tensor) -> Tensor:
        """Over a classified column's ids from `END` on: `MISSING` is no class."""
        known = self.stats.known[self.classified[index]]
        return self.classifiers[index](hidden, inputs)[..., END:known].log_softmax(-1)

    def classify(
        self, rows: np.ndarray, inputs: Tensor, initial: Tensor, outputs: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """For each classified column: log-probabilities at each step, and the class that came, or -1."""
        targets = len(self.layout.categorical_targets)
        readings = [(outputs, inputs)] * len(self.classified)
        if targets:  # A target is predicted before it is read; an outcome is never read.
            before = self.core.hidden(initial)
            hidden = torch.cat([(before + OPENING_STATE * ~before.any(1, keepdim=True))[None], outputs[:-1]])
            readings[:targets] = [(hidden, torch.cat([self._embed(rows[:, :1]), inputs[:-1]]))] * targets
        return [
            (
                self.log_probabilities(index, *readings[index]),
                torch.from_numpy(self.stats.ids(rows[:, 1:, at].T, at) - 1),
            )
            for index, at in enumerate(self.classified)
        ]

    def loss(self, windows: Windows, inputs: Tensor, initial: Tensor, outputs: Tensor) -> Loss:
        steps = np.arange(len(inputs))[:, None]
        counted = torch.from_numpy((steps >= windows.skips) & (steps < windows.lengths))
        terms = [
            (-predicted.gather(2, actual.clamp(min=0)[..., None])[..., 0], counted & (actual >= 0))
            for predicted, actual in self.classify(windows.rows, inputs, initial, outputs)
        ]
        if self.regressor is not None:
            guesses = self.regressor(outputs, inputs)
            actual = torch.from_numpy(self.standardized(windows.rows[:, 1:], self.layout.numeric_outcomes)).to(guesses)
            errors = nn.functional.smooth_l1_loss(guesses, actual.nan_to_num(), reduction="none")
            terms += zip(errors.unbind(2), (counted[..., None] & ~actual.isnan()).unbind(2), strict=True)
        by_lane = sum(loss.where(known, 0).sum(0) for loss, known in terms)
        assert isinstance(by_lane, Tensor)
        return Loss(by_lane.sum(), by_lane.detach().numpy(), np.sum([known.numpy() for _, known in terms], axis=(0, 1)))


class EventTower(Tower):
    name = "events"
    lanes = 1

    def build(self, stats: ColumnStats, generator: torch.Generator) -> EventNetwork:
        return EventNetwork(self.spec, self.layout, stats, generator)

    def replay_rate(self, streams: int) -> float:
        return min(8, 32 / streams**0.5)

    def serving_fields(self) -> list[Field]:
        return [("last_known", "f8", (len(self.layout.predicted) - self.layout.lanes,))]

    def encode(
        self, cache: StreamCache, side: str, rows: np.ndarray, first: np.ndarray, lengths: np.ndarray, keep: np.ndarray
    ) -> np.ndarray:
        steps = first[:, None] + np.arange(-1, lengths.max())
        values = cache["ring"][rows[:, None], : len(self.layout.columns), steps % self.layout.ring_steps]
        values[(steps < cache["sequence_start"][rows, None]) | (steps >= (first + lengths)[:, None])] = np.nan
        return np.ascontiguousarray(values)

    def note(self, stats: ColumnStats, windows: Windows) -> None:
        """Move the numeric columns' means and spreads towards these windows'."""
        for column in set(range(len(stats.moments))) - set(stats.categorical.tolist()):
            values = windows.rows[:, 1:, column]
            if not len(values := np.clip(values[~np.isnan(values)], -LARGEST, LARGEST)):
                continue
            count, mean, spread = stats.moments[column]
            if spread == 0:  # Until there is a scale to clip by, only medians are safe from a wild value.
                mean = np.median(values) if count == 0 else mean
                spread = np.median(np.abs(values - mean)) or np.abs(values - mean).mean()
            distances = np.clip(values - mean, -2 * INPUT_BOUND * spread, 2 * INPUT_BOUND * spread)
            count = min(count, MOMENTS_MEMORY) + len(values)
            rate = len(values) / count
            stats.moments[column] = (
                count,
                mean + rate * distances.mean(),
                spread + rate * (np.abs(distances).mean() - spread),
            )

    def predict(
        self,
        network: EventNetwork,
        cache: StreamCache,
        rows: np.ndarray,
        first: np.ndarray,
        windows: Windows,
        inputs: Tensor,
        outputs: Tensor,
        predictions: Predictions,
    ) -> np.ndarray:
        layout, lengths = self.layout, windows.lengths
        real = np.arange(len(inputs)) < lengths[:, None]
        expected, deviation = (array[:, layout.lanes :] for array in predictions)
        actual = windows.rows[:, 1:][real][:, layout.predicted[layout.lanes :]]
        classified = network.classify(windows.rows, inputs, torch.from_numpy(windows.state), outputs)
        for index, (predicted, came) in enumerate(classified):
            surprise = -predicted.gather(2, came.clamp(min=0)[..., None])[..., 0]
            expected[:, index] = predicted.argmax(2).numpy().T[real] + 1
            deviation[:, index] = surprise.where(came >= 0, torch.nan).numpy().T[real]
        units = np.zeros(actual.shape[1])
        if network.regressor is not None:
            outcomes = np.s_[len(classified) :]
            centre, units[outcomes] = network.units(layout.numeric_outcomes)
            expected[:, outcomes] = (
                centre + units[outcomes] * network.regressor(outputs, inputs).numpy().swapaxes(0, 1)[real]
            )
            with np.errstate(over="ignore"):  # The anomaly detector bounds what it reads.
                deviation[:, outcomes] = (actual[:, outcomes] - expected[:, outcomes]) / units[outcomes]

        if len(layout.categorical_targets):
            self._list_next(network, cache, rows, windows, inputs, outputs)
        actual, expected = np.ascontiguousarray(actual), expected.copy()
        return _tally_errors(rows, lengths, actual, expected, units, cache["last_known"], cache["event_errors"])

    def _list_next(
        self,
        network: EventNetwork,
        cache: StreamCache,
        rows: np.ndarray,
        windows: Windows,
        inputs: Tensor,
        outputs: Tensor,
    ) -> None:
        """Keep the likeliest next categories. After an end, those are the ones that open a sequence."""
        targets, lanes = self.layout.categorical_targets, np.arange(len(rows))
        hidden, newest = outputs[windows.lengths - 1, lanes], inputs[windows.lengths - 1, lanes]
        if (ended := windows.rows[lanes, windows.lengths, targets[0]] == END).any():
            hidden[ended] = OPENING_STATE
            newest[ended] = network.read(np.full((1, 2, windows.rows.shape[2]), np.nan))[0]
        for index in range(len(targets)):
            following = network.log_probabilities(index, hidden, newest).exp().nan_to_num()
            likeliest = following.topk(min(NEXT_CHOICES, following.shape[1]))
            cache["next_ids"][rows, index], listed = MISSING, np.s_[: likeliest.indices.shape[1]]
            cache["next_ids"][rows, index, listed] = likeliest.indices.numpy() + 1
            cache["next_probabilities"][rows, index, listed] = likeliest.values.numpy()


@kernel
def _tally_errors(
    rows: np.ndarray,
    lengths: np.ndarray,
    actual: np.ndarray,
    expected: np.ndarray,
    units: np.ndarray,
    last_known: np.ndarray,
    recent: np.ndarray,
) -> np.ndarray:
    """Compare predictions with repeating the last known value. A unit of zero marks categories: right or wrong."""
    tally, at = np.zeros(4), 0
    for stream, row in enumerate(rows):
        for _ in range(lengths[stream]):
            for column, unit in enumerate(units):
                value = actual[at, column]
                if np.isnan(value):
                    continue
                if recent[row, 2] and not np.isnan(expected[at, column]):
                    for rival, guess in enumerate((expected[at, column], last_known[row, column])):
                        error = min(abs(value - guess) / unit, 2 * INPUT_BOUND) if unit else 1.0 * (value != guess)
                        recent[row, rival] += error - ERROR_RATE * recent[row, rival]
                        tally[rival] += error
                last_known[row, column] = value
            recent[row, 2], at = 1, at + 1
    return tally
