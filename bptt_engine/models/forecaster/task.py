"""Streams' steps for the forecaster: windows to learn from, and what is expected of each new step."""

import math

import numpy as np
import torch
from torch import Tensor

from bptt_engine.forecasting import forecaster
from bptt_engine.forecasting.columns import Columns, Seen, Tracked, see
from bptt_engine.forecasting.features import origins
from bptt_engine.forecasting.features.history import History, Passage
from bptt_engine.forecasting.forecaster import Newest, Weights
from bptt_engine.forecasting.lanes import Held, history_of, periods_of
from bptt_engine.forecasting.sampling import HORIZONS, draw_horizons, uniform_draws
from bptt_engine.models.columns import ColumnStats
from bptt_engine.models.forecaster import seasons
from bptt_engine.models.forecaster.auditor import CROWD_LANES, Auditor
from bptt_engine.models.forecaster.expected import judge
from bptt_engine.models.forecaster.network import Forecaster, Sizes
from bptt_engine.models.forecaster.windows import ForecasterWindow, Packing
from bptt_engine.models.task import Appetite, Excerpts, Predictions, Span, Task, on_device
from bptt_engine.network.cores import CoreFactory
from bptt_engine.network.linear import linear
from bptt_engine.sizes import STEPS_AN_ORIGIN
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import Cached, StreamCache, by_lane
from bptt_engine.state.layout import Layout, Progress, Trackers

REPLAYED_IN_ALL = 16
MATURE_SHARE = 1 / 4
"""On long public series, more replay gained nothing on average. The effects of plans are slower to learn."""
MOST_ORIGINS = 32
THINNED_LANES, MOST_THINNING = 16, 4
"""With more lanes, updates are larger and more, so each window needs fewer origins. Fewer lanes need all of theirs."""
CROWD_SHARE, CROWD_ORIGINS = 1 / 8, 2
"""A crowd has plenty of origins, and the decoder's cost is mostly fixed. So only this share of its updates have any."""
UNPLANNED_SHARE = 0.125
"""Of the origins, those that are learned as if no plans had been sent."""


class ForecasterTask(Task):
    name = "series"
    margin = 0
    feature_type = np.dtype("f4")

    def __init__(self, spec: ModelSpec, layout: Layout, stats: ColumnStats) -> None:
        super().__init__(spec, layout, stats)
        self.lanes, self._columns = layout.lanes, Columns.of(spec)
        # It is trained already, and its updates are dear.
        mature_share = 1 if spec.future_covariates else MATURE_SHARE
        self.appetite = Appetite(REPLAYED_IN_ALL, youth_boost=1, mature_share=mature_share)
        self._packing = Packing(self._columns)
        self.width, self.origin_type = self._packing.width, self._packing.origin
        steps = spec.training.max_sequence_steps if spec.training.method == "full" else spec.training.window_steps
        self.origins = min(-(-steps // STEPS_AN_ORIGIN), MOST_ORIGINS)

    def build(self, generator: torch.Generator, core: CoreFactory | None) -> Forecaster:
        columns, names = self._columns, self.layout.columns
        labels = zip(columns.labels, columns.labels_ahead.tolist(), self.stats.capacities(columns.labels), strict=True)
        sizes = Sizes(
            targets=self.lanes,
            numbers=[names[column] for column in columns.numbers],
            planned=[names[column] for column in columns.known.columns],
            labels=[(names[column], ahead, count) for column, ahead, count in labels],
        )
        return Forecaster(self.spec, sizes, generator, core)

    def replay_rate(self, streams: int) -> float:
        return REPLAYED_IN_ALL / (self.lanes * streams) ** 0.5

    def weights(self, network: Forecaster) -> dict[str, np.ndarray]:
        """What forecasts are made of, in numpy."""
        weights = {name: weight.contiguous().numpy(force=True) for name, weight in network.weights().items()}
        return weights | {"label_ranges": self._label_ranges()}

    def _label_ranges(self) -> np.ndarray:
        capacities = np.array(self.stats.capacities(self._columns.labels), np.int64)
        return np.stack([capacities.cumsum() - capacities, self.stats.known[self._columns.labels]], axis=1)

    def start(self, cache: StreamCache, streams: np.ndarray) -> None:
        for cached in (cache.serving_trackers, cache.training_trackers, cache.outlook, cache.audits):
            cached.reset(streams)
        cache.outlook.unmarked.start[streams] = cache.position.view.sequence_start[streams]
        seasons.begin(self.spec, cache, streams)

    def review(self, cache: StreamCache, streams: np.ndarray) -> None:
        if self.spec.seasons is None:
            seasons.search(self.spec, cache, streams)
            return
        stored = cache.seasons.view.periods[streams]
        if ((periods := periods_of(self.spec, stored)) != stored).any():
            cache.seasons.edit(streams).periods[streams] = periods  # For the anomaly detector.

    def skip(self, cache: StreamCache, streams: np.ndarray) -> None:
        cache.training_trackers.copy(streams, cache.serving_trackers, streams)

    def _history(self, cache: StreamCache, streams: np.ndarray, stops: np.ndarray) -> History:
        starts, calendars = cache.position.view.sequence_start[streams], cache.seasons.view
        return history_of(self.spec, self.layout, cache.ring, Held(streams, starts, stops), calendars)

    def _see(self, history: History, span: Span, keep: np.ndarray, cached: Cached[Trackers]) -> Seen:
        stored = cached.edit(span.streams)
        tracked = Tracked(stored.lanes.take(span.streams, axis=0), stored.columns.take(span.streams, axis=0))
        seen = see(history, self._columns, Passage(span.first, span.counts, keep), tracked)
        stored.lanes[span.streams], stored.columns[span.streams] = tracked
        return seen

    def _targets(self, streams: int) -> np.ndarray:
        return np.tile(np.arange(self.lanes), streams)

    def excerpts(
        self, cache: StreamCache, span: Span, skips: np.ndarray, strides: np.ndarray, crowd: int, updates: int = 0
    ) -> Excerpts:
        history = self._history(cache, span.streams, cache.position.view.steps[span.streams])
        seen = self._see(history, span, strides, cache.training_trackers)
        lengths, skips = span.counts.repeat(self.lanes), skips.repeat(self.lanes)
        held = np.zeros((len(lengths), self.origins), self.origin_type)
        if count := self._origins_wanted(crowd, updates):
            self._sample_origins(history, span.first.repeat(self.lanes), lengths, skips, held[:, :count])
        return Excerpts(self._packing.steps(seen, self._targets(len(span.streams))), lengths, skips, held)

    def _origins_wanted(self, crowd: int, updates: int) -> int:
        """Of each window in the next update."""
        if self.spec.horizon == 1 and not len(self._columns.known.columns):  # The head says all.
            return 0
        if (lanes := crowd * self.lanes) <= CROWD_LANES:
            return math.ceil(self.origins / np.clip((lanes / THINNED_LANES) ** 0.5, 1, MOST_THINNING))
        draw = uniform_draws(np.array([updates]), np.zeros(1, np.int64), 1).item()  # Turns would pick the same streams.
        return CROWD_ORIGINS if draw < CROWD_SHARE else 0

    def _sample_origins(
        self, history: History, first: np.ndarray, lengths: np.ndarray, skips: np.ndarray, held: np.ndarray
    ) -> None:
        """One origin from each equal part of a lane's new steps."""
        lanes, count = held.shape
        draws = uniform_draws(first, np.arange(lanes), count * (1 + HORIZONS))
        new = (lengths - skips)[:, None]
        held["step"] = skips[:, None] + (np.arange(count) + draws[:, :count]) / count * new
        held["weight"] = new / count
        horizons = draw_horizons(draws[:, count:].reshape(-1, HORIZONS), self.spec.horizon)
        steps, repeated = (first[:, None] + held["step"]).ravel(), history.lanes.repeat(count)
        if len(self._columns.known.columns):
            unplanned = uniform_draws(steps, np.arange(len(steps)), 1)[:, 0] < UNPLANNED_SHARE
            repeated["stop"][unplanned] = steps[unplanned] + 1
        described, frame = origins.describe(history._replace(lanes=repeated), self._columns.known, steps, horizons)
        if len(self._columns.known.columns):  # Their truths were hidden with their plans.
            described.truth[:] = forecaster.truths(
                history._replace(lanes=history.lanes.repeat(count)), steps, horizons, frame
            )
        forecaster.bound(described, frame, self._columns.bounds[self._targets(lanes // self.lanes).repeat(count)])
        held["values"] = self._packing.values_of(described).reshape(lanes, count, -1)

    def window(self, excerpts: Excerpts, device: torch.device) -> ForecasterWindow:
        return self._packing.window(excerpts, self._label_ranges(), device)

    def serve(
        self,
        network: Forecaster,
        cache: StreamCache,
        progress: Progress,
        span: Span,
        state: Tensor,
        predictions: Predictions,
    ) -> tuple[Tensor, np.ndarray]:
        """A step is judged on its arrival, from what the step before it left and with the weights of that moment."""
        history = self._history(cache, span.streams, span.first + span.counts)
        seen = self._see(history, span, span.counts, cache.serving_trackers)
        weights, targets = self.weights(network), self._targets(len(span.streams))
        lanes, lengths = self.lanes_of(span.streams), span.counts.repeat(self.lanes)

        inputs = network.embeddings(*self._new_steps(seen, targets, weights, state.device))
        hidden, final = network.core.run(inputs, state, lengths)
        outlook = cache.outlook.edit(span.streams)
        earlier = on_device(by_lane(outlook.readouts)[lanes], state.device)
        later = network.readouts(inputs, hidden)
        outputs = torch.cat([linear(rows, network.head.weight, network.head.bias) for rows in (earlier[None], later)])
        bands = forecaster.next_bands(weights, seen, outputs.numpy(force=True), targets)
        readouts = later.numpy(force=True)
        last = readouts[lengths - 1, np.arange(len(lanes))]
        by_lane(outlook.readouts)[lanes] = np.where(np.isfinite(last), last, 0)
        outlook.stop[span.streams] = span.first + span.counts
        judge(history, span, seen.steps, bands, self._columns.bounds, predictions)

        def newest(rows: np.ndarray, places: np.ndarray) -> Newest:
            return Newest(readouts[rows - 1, places], targets[places], seen.numbers[rows, places], bands[rows, places])

        return final, Auditor(self.spec, self._columns, weights, cache, progress).go_through(span, history, newest)

    def _new_steps(
        self, seen: Seen, targets: np.ndarray, weights: Weights, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        numbers, labels = seen.steps.inputs[1:], seen.labels[1:]
        if seen.numbers.size:
            numbers = np.concatenate([numbers, seen.numbers[1:].reshape(*numbers.shape[:2], -1)], axis=2)
        categories = np.empty((*labels.shape[:2], 1 + labels.shape[2]), np.int64)
        categories[..., 0], categories[..., 1:] = targets, forecaster.label_rows(labels, weights["label_ranges"])
        return on_device(numbers, device), on_device(categories, device)
