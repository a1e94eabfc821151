"""Streams' steps for the event network. A step's features are its raw values, and a window's lead with one more."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bptt_engine.jit import kernel
from bptt_engine.models.columns import INPUT_BOUND, ColumnStats
from bptt_engine.models.events.network import OPENING_STATE, EventNetwork, EventOutputs, EventSizes, EventWindow
from bptt_engine.models.task import Excerpts, Predictions, Span, Task, on_device
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import NEXT_CHOICES, EventErrors, LastKnown, Layout, Progress
from bptt_engine.state.tallies import one_step_tallies
from bptt_engine.state.vocabulary import END, MISSING

ERROR_RATE = 1 / 500
"""How fast a stream's recent errors fade."""
MOST_REPLAYED, REPLAYED_IN_ALL = 8, 32


class Served(NamedTuple):
    """One pass of the averaged network over new steps."""

    span: Span
    excerpts: Excerpts
    window: EventWindow
    outputs: EventOutputs
    final: Tensor


class EventTask(Task):
    name = "events"
    lanes = 1
    margin = 1

    def __init__(self, spec: ModelSpec, layout: Layout, stats: ColumnStats) -> None:
        super().__init__(spec, layout, stats)
        self.width = len(layout.columns)
        self.classified = np.concatenate([layout.categorical_targets, layout.categorical_outcomes])
        self._numbers = np.concatenate([layout.numeric_targets, layout.numeric_covariates])
        self._embedded = np.concatenate([layout.categorical_targets, layout.categorical_covariates])

    def build(self, generator: torch.Generator, core: CoreFactory | None) -> EventNetwork:
        sizes = EventSizes(
            numbers=2 * len(self._numbers),  # Each comes with whether it is missing.
            embedded=self.stats.capacities(self._embedded),
            targets=self.stats.capacities(self.layout.categorical_targets),
            labels=self.stats.capacities(self.layout.categorical_outcomes),
            numeric_outcomes=len(self.layout.numeric_outcomes),
        )
        return EventNetwork(self.spec, sizes, generator, core)

    def replay_rate(self, streams: int) -> float:
        return min(MOST_REPLAYED, REPLAYED_IN_ALL / streams**0.5)

    def _excerpts(self, cache: StreamCache, span: Span, skips: np.ndarray) -> Excerpts:
        streams, first, counts = span
        steps = first[:, None] + np.arange(-1, counts.max())
        values = cache.ring[streams[:, None], : self.width, steps % self.layout.ring_steps]
        outside = (steps < cache.position.view.sequence_start[streams, None]) | (steps >= (first + counts)[:, None])
        values[outside] = np.nan
        return Excerpts(np.ascontiguousarray(values), counts, skips, np.zeros((len(counts), 0), self.origin_type))

    def excerpts(self, cache: StreamCache, span: Span, skips: np.ndarray, strides: np.ndarray, crowd: int) -> Excerpts:
        return self._excerpts(cache, span, skips)

    def note(self, fresh: Excerpts) -> None:
        for column in (*self._numbers.tolist(), *self.layout.numeric_outcomes.tolist()):
            self.stats.note(column, fresh.features[:, 1:, column])

    def window(self, excerpts: Excerpts, device: torch.device) -> EventWindow:
        values = excerpts.features.swapaxes(0, 1)
        numbers = self._scaled(values, self._numbers)
        missing = np.isnan(numbers)
        inputs = on_device(np.concatenate([np.where(missing, 0, numbers), missing], axis=2), device, torch.float32)
        categories = on_device(self._ids(values, self._embedded), device)
        return EventWindow(
            numbers=inputs[1:],
            categories=categories[1:],
            lengths=excerpts.lengths,
            skips=excerpts.skips,
            previous_numbers=inputs[:-1],
            previous_categories=categories[:-1],
            classes=on_device(self._ids(values[1:], self.classified) - END, device),
            outcomes=on_device(self._scaled(values[1:], self.layout.numeric_outcomes), device, torch.float32),
            known=tuple(self.stats.known[self.classified].tolist()),
        )

    def _scaled(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        chosen = values.take(columns, axis=2)
        return self.stats.standardized(chosen, columns) if len(columns) else chosen

    def _ids(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        chosen = values.take(columns, axis=2)
        return self.stats.ids(chosen, columns) if len(columns) else chosen.astype(np.int64)

    def serve(
        self,
        network: EventNetwork,
        cache: StreamCache,
        progress: Progress,
        span: Span,
        state: Tensor,
        predictions: Predictions,
    ) -> tuple[Tensor, np.ndarray]:
        excerpts = self._excerpts(cache, span, np.zeros_like(span.counts))
        window = self.window(excerpts, state.device)
        outputs, final = network(window, state)
        errors = self._predict(network, cache, Served(span, excerpts, window, outputs, final), predictions)
        return final, one_step_tallies(*errors)

    def _predict(
        self, network: EventNetwork, cache: StreamCache, served: Served, predictions: Predictions
    ) -> np.ndarray:
        layout, window, outputs = self.layout, served.window, served.outputs
        real = np.arange(window.steps) < window.lengths[:, None]

        def by_step(tensor: torch.Tensor) -> np.ndarray:
            return tensor.numpy(force=True).swapaxes(0, 1)[real]

        expected, deviation = (array[:, layout.lanes :] for array in predictions)
        actual = served.excerpts.features[:, 1:][real].take(layout.predicted[layout.lanes :], axis=1)
        for index, surprise in enumerate(network.surprises(outputs, window)):
            expected[:, index] = by_step(outputs.log_probabilities[index].argmax(2)) + END
            deviation[:, index] = by_step(surprise.where(window.classes[..., index] >= 0, torch.nan))
        units = np.zeros(actual.shape[1])
        if outputs.outcomes is not None:
            numeric = np.s_[len(self.classified) :]
            centre, units[numeric] = self.stats.units(layout.numeric_outcomes)
            expected[:, numeric] = centre + units[numeric] * by_step(outputs.outcomes)
            with np.errstate(over="ignore"):  # The anomaly detector bounds what it reads.
                deviation[:, numeric] = (actual[:, numeric] - expected[:, numeric]) / units[numeric]

        if network.targets:
            self._list_next(network, cache, served)
        streams = served.span.streams
        errors, last_known = cache.event_errors.edit(streams), cache.last_known.edit(streams)
        return _tally_errors(served.span, actual, expected.copy(), units, last_known, errors)

    def _list_next(self, network: EventNetwork, cache: StreamCache, served: Served) -> None:
        """Keep the likeliest next categories. After an end, those are the ones that open a sequence."""
        streams, window = served.span.streams, served.window
        newest = window.lengths - 1, np.arange(len(streams))
        hidden = network.core.hidden(served.final)
        ended = window.classes[..., 0][newest][:, None] == 0
        hidden = hidden.where(~ended, OPENING_STATE)
        inputs = hidden
        if network.mealy:  # An ending step has no values but its `END`, and nothing is read before an opening.
            inputs = network.embeddings(window.numbers[newest], window.categories[newest].where(~ended, MISSING))
        following = cache.next_categories.edit(streams)
        for index in range(network.targets):
            probabilities = network.classify(index, window.known[index], hidden, inputs).exp().nan_to_num()
            likeliest = probabilities.topk(min(NEXT_CHOICES, probabilities.shape[1]))
            listed = np.s_[: likeliest.indices.shape[1]]
            following.ids[streams, index] = MISSING
            following.ids[streams, index, listed] = likeliest.indices.numpy(force=True) + END
            following.probabilities[streams, index, listed] = likeliest.values.numpy(force=True)


@kernel
def _error(value: float, guess: float, unit: float) -> float:
    """A unit of zero marks categories: right or wrong."""
    return min(abs(value - guess) / unit, 2 * INPUT_BOUND) if unit else 1.0 * (value != guess)


@kernel
def _tally_errors(
    span: Span, actual: np.ndarray, expected: np.ndarray, units: np.ndarray, last_known: LastKnown, errors: EventErrors
) -> np.ndarray:
    """Compare predictions with repeating the last known value."""
    own_sum = naive_sum = 0.0
    at = 0
    for index, stream in enumerate(span.streams):
        for _ in range(span.counts[index]):
            for column, unit in enumerate(units):
                value = actual[at, column]
                if np.isnan(value):
                    continue
                if errors.started[stream] and not np.isnan(expected[at, column]):
                    own = _error(value, expected[at, column], unit)
                    naive = _error(value, last_known.values[stream, column], unit)
                    errors.own[stream] += own - ERROR_RATE * errors.own[stream]
                    errors.naive[stream] += naive - ERROR_RATE * errors.naive[stream]
                    own_sum += own
                    naive_sum += naive
                last_known.values[stream, column] = value
            errors.started[stream] = 1
            at += 1
    return np.array([own_sum, naive_sum])
