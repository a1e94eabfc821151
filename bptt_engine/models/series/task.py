"""Streams' steps for the forecasting network, and the state of its lanes."""

import numpy as np
import torch

from bptt_engine.models.columns import ColumnStats
from bptt_engine.models.series import audit, features, forecast, rows, seasons
from bptt_engine.models.series.network import SeriesNetwork, SeriesSizes, SeriesWindow
from bptt_engine.models.task import Excerpts, Predictions, Served, Span, Task, on_device
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache, by_lane
from bptt_engine.state.layout import BAND, Layout, Trackers
from bptt_engine.timeline import grid

FIRST_SEARCH, SEARCH_EVERY = 64, 2048
"""Seasons are looked for at this many steps, each time that doubles, and then at this interval."""
REPLAYED_IN_ALL = 32


class SeriesTask(Task):
    name = "series"

    def __init__(self, spec: ModelSpec, layout: Layout, stats: ColumnStats) -> None:
        super().__init__(spec, layout, stats)
        self.lanes, self.margin = layout.lanes, spec.horizon
        self.width = rows.own_features(layout.season_slots) + len(spec.all_covariates)
        self._zone = np.stack(grid.utc_offsets(spec.timezone))
        self._stride = audit.audit_stride(spec.horizon)
        self._band = np.searchsorted(layout.levels, BAND)

    def build(self, generator: torch.Generator, core: CoreFactory | None) -> SeriesNetwork:
        slots, covariates = self.layout.season_slots, len(self.layout.numeric_covariates)
        numbers = features.BASE_INPUTS + features.SEASON_INPUTS * slots + features.COVARIATE_INPUTS * covariates
        sizes = SeriesSizes(numbers, self.stats.capacities(self.layout.categorical_covariates), slots)
        return SeriesNetwork(self.spec, sizes, generator, core)

    def replay_rate(self, streams: int) -> float:
        return REPLAYED_IN_ALL / self.lanes / streams**0.5

    def start(self, cache: StreamCache, streams: np.ndarray) -> None:
        spec, clocks = self.spec, cache.position.view.clock.take(streams)
        audits = cache.audits.edit(streams)
        calendar = [grid.calendar_origins(spec, clocks), *grid.sub_day_grid(spec, clocks)]
        audits.calendar[streams] = np.stack(calendar, axis=1)
        audits.next_search[streams] = 0
        new = streams[cache.calibration.view.quantiles[streams, 0, 0, 0] == 0]
        cache.calibration.edit(new).quantiles[new] = audit.prior_quantiles(self.layout.levels)[:, None]
        periods = self._calendar_seasons(cache, new) if spec.seasons is None else spec.seasons
        cache.seasons.edit(new).periods[new] = periods

    def review(self, cache: StreamCache, streams: np.ndarray) -> None:
        """Look for seasons in the streams that have grown enough since the last look."""
        position = cache.position.view
        ages = position.steps[streams] - position.sequence_start[streams]
        due = ages >= np.maximum(cache.audits.view.next_search[streams], FIRST_SEARCH)
        if self.spec.seasons is not None or not due.any():
            return
        streams, ages = streams[due], ages[due]
        audits, periods = cache.audits.edit(streams), cache.seasons.edit(streams).periods
        audits.next_search[streams] = ages + np.minimum(ages, SEARCH_EVERY)
        spans = np.minimum(ages, self.layout.lookback) // 32 * 32
        for span in np.unique(spans).tolist():
            alike = streams[spans == span]
            for some in np.array_split(alike, min(len(alike), -(-len(alike) * self.lanes * span // 2**17))):
                steps = (position.steps[some, None] - np.arange(span, 0, -1)) % self.layout.ring_steps
                values = cache.ring[some[:, None, None], self.layout.numeric_targets[:, None], steps[:, None]]
                found = seasons.choose(seasons.autocorrelations(values), self._calendar_seasons(cache, some))
                # What the audits said of the seasonal forecasts was about another season.
                audits.notes[some[found[:, 0] != periods[some, 0]], :, audit.AUDITS] = 0
                periods[some] = found

    def _calendar_seasons(self, cache: StreamCache, streams: np.ndarray) -> np.ndarray:
        return grid.calendar_seasons(self.spec, cache.position.view.clock.take(streams))

    def skip(self, cache: StreamCache, streams: np.ndarray) -> None:
        cache.training_trackers.copy(streams, cache.serving_trackers, streams)

    def serving_features(self, cache: StreamCache, span: Span) -> np.ndarray:
        return self._encode(cache, span, span.counts, cache.serving_trackers.edit(span.streams))

    def training_features(self, cache: StreamCache, span: Span, strides: np.ndarray) -> np.ndarray:
        return self._encode(cache, span, strides, cache.training_trackers.edit(span.streams))

    def _encode(self, cache: StreamCache, span: Span, strides: np.ndarray, trackers: Trackers) -> np.ndarray:
        layout, position = self.layout, cache.position.view
        known_until = np.maximum(position.steps[span.streams], span.first + span.counts)
        return features.encode(
            cache.ring, *span, strides, self.margin, known_until, position.sequence_start,
            cache.seasons.view.periods, cache.audits.view.calendar, self._zone, layout.lookback, trackers.averages,
            layout.numeric_targets, layout.numeric_covariates, layout.categorical_covariates,
        )  # fmt: skip

    def window(self, excerpts: Excerpts, device: torch.device) -> SeriesWindow:
        layout, steps = self.layout, excerpts.features.shape[1] - self.margin
        numbers = features.network_inputs(excerpts.features, steps, layout.season_slots, len(layout.numeric_covariates))
        by_step = excerpts.features.swapaxes(0, 1)
        labels = by_step[:steps, :, self.width - len(layout.categorical_covariates) :]
        ids = self.stats.ids(labels, layout.categorical_covariates) if labels.size else labels.astype(np.int64)
        return SeriesWindow(
            numbers=on_device(numbers, device, torch.float32),
            categories=on_device(ids, device),
            lengths=excerpts.lengths,
            skips=excerpts.skips,
            features=on_device(by_step, device),
        )

    def predict(
        self, network: SeriesNetwork, cache: StreamCache, served: Served, predictions: Predictions
    ) -> np.ndarray:
        streams, first, _ = served.span
        issued, audits = cache.forecast.edit(streams), cache.audits.unmarked
        corrections, path_weights = (tensor.numpy(force=True) for tensor in served.outputs)
        tally, audited = forecast.issue(
            corrections, path_weights, served.excerpts.features, served.excerpts.lengths,
            self.lanes_of(streams), cache.ring, self.layout.numeric_targets, cache.slots, first,
            cache.position.view.sequence_start, self._stride, self.layout.levels, self._band, by_lane(issued.origin),
            by_lane(issued.paths), by_lane(audits.paths), by_lane(audits.notes),
            by_lane(cache.calibration.unmarked.quantiles), by_lane(cache.forecast_errors.unmarked.tallies),
            predictions.expected, predictions.deviation,
        )  # fmt: skip
        for cached in (cache.audits, cache.calibration, cache.forecast_errors):
            cached.edit(streams[np.flatnonzero(audited) // self.lanes])
        return tally
