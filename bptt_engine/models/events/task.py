"""Streams' steps for the event network. A step's features are its raw values, and a window's lead with one more."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bptt_engine.events import starts
from bptt_engine.models.columns import ColumnStats
from bptt_engine.models.events.network import OPENING_STATE, EventNetwork, EventOutputs, EventSizes, EventWindow
from bptt_engine.models.task import Excerpts, Predictions, Span, Task, on_device
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.gaps import gap_positions
from bptt_engine.state.layout import GAP_BINS, NEXT_CHOICES, Layout, Progress
from bptt_engine.state.vocabulary import END, FIRST_LABEL, MISSING, OTHER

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
        self.width = len(layout.columns) + layout.has_gaps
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
            gap_bins=GAP_BINS * self.layout.has_gaps,
        )
        return EventNetwork(self.spec, sizes, generator, core)

    def replay_rate(self, streams: int) -> float:
        return min(MOST_REPLAYED, REPLAYED_IN_ALL / streams**0.5)

    def labelled_share(self, fresh: Excerpts) -> float:
        labels = fresh.features[:, 1:, self.layout.predicted[self.layout.lanes :]]
        return np.count_nonzero(~np.isnan(labels).all(axis=2)) / fresh.lengths.sum()

    def _excerpts(self, cache: StreamCache, span: Span, skips: np.ndarray) -> Excerpts:
        streams, first, counts = span
        steps = first[:, None] + np.arange(-1, counts.max())
        values = cache.ring[streams[:, None], : self.width, steps % cache.layout.ring_steps]
        outside = (steps < cache.position.view.sequence_start[streams, None]) | (steps >= (first + counts)[:, None])
        values[outside] = np.nan
        return Excerpts(np.ascontiguousarray(values), counts, skips, np.zeros((len(counts), 0), self.origin_type))

    def excerpts(
        self, cache: StreamCache, span: Span, skips: np.ndarray, strides: np.ndarray, crowd: int, updates: int = 0
    ) -> Excerpts:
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
        gaps = gap_positions(np.diff(values[..., -1], axis=0)) if self.layout.has_gaps else None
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
            gaps=None if gaps is None else on_device(gaps, device, torch.float32),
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
    ) -> tuple[Tensor, None]:
        excerpts = self._excerpts(cache, span, np.zeros_like(span.counts))
        window = self.window(excerpts, state.device)
        outputs, final = network(window, state)
        served = Served(span, excerpts, window, outputs, final)
        self._predict(network, served, predictions)
        if network.targets:
            self._list_next(network, cache, served)
        if self.spec.outcomes:
            self._keep_outcomes(network, cache, served, predictions)
        return final, None

    def _predict(self, network: EventNetwork, served: Served, predictions: Predictions) -> None:
        layout, window, outputs = self.layout, served.window, served.outputs
        real = np.arange(window.steps) < window.lengths[:, None]

        def by_step(tensor: torch.Tensor) -> np.ndarray:
            return tensor.numpy(force=True).swapaxes(0, 1)[real]

        expected, deviation = (array[:, layout.lanes :] for array in predictions)
        actual = served.excerpts.features[:, 1:][real].take(layout.predicted[layout.lanes :], axis=1)
        for index, surprise in enumerate(network.surprises(outputs, window)):
            expected[:, index] = by_step(outputs.log_probabilities[index].argmax(2)) + END
            deviation[:, index] = by_step(surprise.where(window.classes[..., index] >= 0, torch.nan))
            if index >= network.targets and window.known[index] == FIRST_LABEL:  # No label has been learned.
                expected[:, index] = np.nan
        if outputs.outcomes is not None:
            numeric = np.s_[len(self.classified) :]
            centre, unit = self.stats.units(layout.numeric_outcomes)
            expected[:, numeric] = centre + unit * by_step(outputs.outcomes)
            with np.errstate(over="ignore"):  # The anomaly detector bounds what it reads.
                deviation[:, numeric] = (actual[:, numeric] - expected[:, numeric]) / unit

    def _keep_outcomes(
        self, network: EventNetwork, cache: StreamCache, served: Served, predictions: Predictions
    ) -> None:
        """Those of each stream's newest step, unless that is the step of an end."""
        span, lanes = served.span, np.arange(len(served.span.streams))
        newest = span.counts - 1
        if network.targets:
            newest = newest - (served.excerpts.features[lanes, span.counts, self.classified[0]] == END)
        lanes = lanes[newest >= 0]
        streams, newest = span.streams[lanes], newest[lanes]
        kept = cache.newest_outcomes.edit(streams)
        kept.stop[streams] = span.first[lanes] + newest + 1
        first_numeric = self.layout.lanes + len(self.classified)
        kept.values[streams] = predictions.expected[starts(span.counts)[lanes] + newest, first_numeric:]
        for index in range(network.targets, len(self.classified)):
            if served.window.known[index] == FIRST_LABEL:
                continue
            log_probabilities = served.outputs.log_probabilities[index][newest, lanes]
            _keep_choices(cache, streams, index, log_probabilities[:, OTHER - END :].log_softmax(1), OTHER)

    def _list_next(self, network: EventNetwork, cache: StreamCache, served: Served) -> None:
        """Keep the likeliest next categories, and when. After an end, they are the ones that open a sequence."""
        streams, window = served.span.streams, served.window
        newest = window.lengths - 1, np.arange(len(streams))
        hidden = network.core.hidden(served.final)
        ended = window.classes[..., 0][newest][:, None] == 0
        hidden = hidden.where(~ended, OPENING_STATE)
        inputs = hidden
        if network.mealy:  # An ending step has no values but its `END`, and nothing is read before an opening.
            inputs = network.embeddings(window.numbers[newest], window.categories[newest].where(~ended, MISSING))
        for index in range(network.targets):
            _keep_choices(cache, streams, index, network.classify(index, window.known[index], hidden, inputs), END)
        if network.gap_readout:
            probabilities = network.next_gap(hidden, inputs).exp().nan_to_num().where(~ended, 0)
            cache.next_gap.edit(streams).probabilities[streams] = probabilities.numpy(force=True)


def _keep_choices(
    cache: StreamCache, streams: np.ndarray, index: int, log_probabilities: Tensor, first_id: int
) -> None:
    choices = cache.choices.edit(streams)
    likeliest = log_probabilities.exp().nan_to_num().topk(min(NEXT_CHOICES, log_probabilities.shape[1]))
    listed = np.s_[: likeliest.indices.shape[1]]
    choices.ids[streams, index] = MISSING
    choices.ids[streams, index, listed] = likeliest.indices.numpy(force=True) + first_id
    choices.probabilities[streams, index, listed] = likeliest.values.numpy(force=True)
