"""The forecasting network, and the state of its lanes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import BAND, Layout
from bptt_engine.streams.cache import StreamCache
from bptt_engine.timeline import grid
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
from bptt_engine.towers.series import audit, features, forecast, head, seasons

EMBEDDING_SIZE = 8
FIRST_SEARCH, SEARCH_EVERY = 64, 2048
"""Seasons are looked for at this many steps, each time that doubles, and then at this interval."""


class _Pinball(torch.autograd.Function):
    """The kernel finds the gradients along with the loss."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, weights: Tensor, windows: Windows) -> tuple[Tensor, Any, Any]:
        losses, targets, *gradients = head.loss_and_gradients(
            outputs.detach().numpy(), weights.detach().numpy(), windows.rows, windows.lengths, windows.skips
        )
        context.save_for_backward(*map(torch.from_numpy, gradients))
        return outputs.new_tensor(losses.sum()), losses, targets

    @staticmethod
    def backward(context: Any, upstream: Tensor, *_: None) -> tuple[Tensor, Tensor, None]:
        d_outputs, d_weights = context.saved_tensors
        return d_outputs * upstream, d_weights * upstream, None


class SeriesNetwork(TowerNetwork):
    weight_decay = 0.7  # A series offers few independent days, which replay would let the network learn by heart.

    def __init__(self, spec: ModelSpec, layout: Layout, stats: ColumnStats, generator: torch.Generator) -> None:
        slots, covariates = layout.season_slots, len(layout.numeric_covariates)
        dense = features.BASE_INPUTS + features.SEASON_INPUTS * slots + features.COVARIATE_INPUTS * covariates
        embeddings = Embeddings(stats, layout.categorical_covariates.tolist(), EMBEDDING_SIZE, generator)
        super().__init__(spec, embeddings, dense, generator)
        self.margin, self.season_slots, self.covariates = spec.horizon, slots, covariates
        self.head = Readout(spec, self.input_size, head.output_count(slots, spec.horizon))
        self.paths = nn.Parameter(torch.zeros(head.path_count(slots), spec.horizon))

    def read(self, rows: np.ndarray) -> Tensor:
        steps = rows.shape[1] - self.margin
        dense = features.network_inputs(rows, steps, self.season_slots, self.covariates)
        return self.embeddings.beside(
            dense, rows[:, :steps, rows.shape[2] - len(self.embeddings.columns) :], self.dtype
        )

    def loss(self, windows: Windows, inputs: Tensor, initial: Tensor, outputs: Tensor) -> Loss:
        return Loss(*_Pinball.apply(self.head(outputs, inputs), self.paths, windows))


class SeriesTower(Tower):
    name = "series"

    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        super().__init__(spec, layout)
        self.lanes = layout.lanes
        self._zone = np.stack(grid.utc_offsets(spec.timezone))
        self._stride = audit.audit_stride(spec.horizon)
        self._band = np.searchsorted(layout.levels, BAND)

    def build(self, stats: ColumnStats, generator: torch.Generator) -> SeriesNetwork:
        return SeriesNetwork(self.spec, self.layout, stats, generator)

    def replay_rate(self, streams: int) -> float:
        return 32 / self.lanes / streams**0.5

    def carried_fields(self) -> list[Field]:
        size = features.TRACKER + features.COVARIATE_TRACKER * len(self.layout.numeric_covariates)
        return [("tracker", "f8", (self.lanes, size))]

    def periodic_fields(self) -> list[Field]:
        return [
            ("audit", "f4", (self.lanes, audit.AUDIT_PATHS, self.spec.horizon)),
            ("audit_notes", "f8", (self.lanes, audit.AUDIT_NOTES)),
            ("calendar", "i8", (3,)),  # Step 0's place in the calendar, its time, and the interval if under a day.
        ]

    def start(self, cache: StreamCache, rows: np.ndarray) -> None:
        spec, clocks = self.spec, cache["clock"].take(rows)
        calendar = [grid.calendar_origins(spec, clocks), *grid.sub_day_grid(spec, clocks)]
        cache["calendar"][rows], cache["next_search"][rows] = np.stack(calendar, axis=1), 0
        new = rows[cache["calibration"][rows, 0, 0, 0] == 0]
        cache["calibration"][new] = audit.prior_quantiles(self.layout.levels)[:, None]
        cache["seasons"][new] = self._calendar_seasons(cache, new) if spec.seasons is None else spec.seasons
        cache.touch_periodic(rows)

    def review(self, cache: StreamCache, rows: np.ndarray) -> None:
        """Look for seasons in the streams that have grown enough since the last look."""
        ages = cache["steps"][rows] - cache["sequence_start"][rows]
        due = ages >= np.maximum(cache["next_search"][rows], FIRST_SEARCH)
        if self.spec.seasons is not None or not due.any():
            return
        rows, ages = rows[due], ages[due]
        cache["next_search"][rows] = ages + np.minimum(ages, SEARCH_EVERY)
        spans = np.minimum(ages, self.layout.lookback) // 32 * 32
        for span in np.unique(spans).tolist():
            alike = rows[spans == span]
            for some in np.array_split(alike, min(len(alike), -(-len(alike) * self.lanes * span // 2**17))):
                steps = (cache["steps"][some, None] - np.arange(span, 0, -1)) % self.layout.ring_steps
                values = cache["ring"][some[:, None, None], self.layout.numeric_targets[:, None], steps[:, None]]
                found = seasons.choose(seasons.autocorrelations(values), self._calendar_seasons(cache, some))
                # What the audits said of the seasonal forecasts was about another season.
                cache["audit_notes"][some[found[:, 0] != cache["seasons"][some, 0]], :, audit.AUDITS] = 0
                cache["seasons"][some] = found
        cache.touch_periodic(rows)

    def _calendar_seasons(self, cache: StreamCache, rows: np.ndarray) -> np.ndarray:
        return grid.calendar_seasons(self.spec, cache["clock"].take(rows))

    def encode(
        self, cache: StreamCache, side: str, rows: np.ndarray, first: np.ndarray, lengths: np.ndarray, keep: np.ndarray
    ) -> np.ndarray:
        layout = self.layout
        known_until = np.maximum(cache["steps"][rows], first + lengths)
        return features.encode(
            cache["ring"], rows, first, lengths, keep, self.spec.horizon, known_until, cache["sequence_start"],
            cache["seasons"], cache["calendar"], self._zone, layout.lookback, cache[f"{side}.{self.name}.tracker"],
            layout.numeric_targets, layout.numeric_covariates, layout.categorical_covariates,
        )  # fmt: skip

    def predict(
        self,
        network: SeriesNetwork,
        cache: StreamCache,
        rows: np.ndarray,
        first: np.ndarray,
        windows: Windows,
        inputs: Tensor,
        outputs: Tensor,
        predictions: Predictions,
    ) -> np.ndarray:
        by_lane = cache.by_lane
        tally, audited = forecast.issue(
            network.head(outputs, inputs).numpy(), network.paths.detach().numpy(), windows.rows, windows.lengths,
            self.lanes_of(rows), cache["ring"], self.layout.numeric_targets, cache["slot"], first,
            cache["sequence_start"], self._stride, self.layout.levels, self._band, by_lane("origin"),
            by_lane("forecast"), by_lane("audit"), by_lane("audit_notes"), by_lane("calibration"), by_lane("record"),
            predictions.expected, predictions.deviation,
        )  # fmt: skip
        cache.touch_periodic(rows[np.flatnonzero(audited) // self.lanes])
        return tally
