"""Take streams through the audits that fall within their new steps."""

from collections.abc import Callable

import numpy as np

from bptt_engine.forecasting import audits, forecaster
from bptt_engine.forecasting.columns import Columns
from bptt_engine.forecasting.features.history import History
from bptt_engine.forecasting.forecaster import Newest, Weights
from bptt_engine.forecasting.sampling import draw_horizons, uniform_draws
from bptt_engine.models.task import Span
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache, by_lane
from bptt_engine.state.layout import AUDITS_IN_FLIGHT, Progress
from bptt_engine.state.tallies import BUCKETS, TALLY_SUMS, overall_errors

FEW_LANES, CROWD_LANES = 64, 1024
LEAST_STRIDE, CROWD_STRIDE, USUAL_STRIDE, MOST_STRIDE = 5, 30, 30, 500
"""Steps between a stream's ticks. They grow with its age, and further in a model of many lanes, where audits would
cost more than learning does."""
FEW_GROWTH, MANY_GROWTH = 32, 2
"""Steps of age for each step of the stride."""
MOST_TICKS, STEPS_A_TICK = 64, 10
"""A stream's errors fade over at most so many ticks. A young stream's fade faster, as it changes more."""


class Auditor:
    def __init__(
        self, spec: ModelSpec, columns: Columns, weights: Weights, cache: StreamCache, progress: Progress
    ) -> None:
        self._spec, self._columns, self._weights = spec, columns, weights
        self._cache, self._progress, self._lanes = cache, progress, len(columns.targets)

    def go_through(
        self, span: Span, history: History, newest: Callable[[np.ndarray, np.ndarray], Newest]
    ) -> np.ndarray:
        """Return a tally of what was settled. `newest(rows, lanes)` is what lanes left after so many steps."""
        cache, tally = self._cache, np.zeros((len(BUCKETS), TALLY_SUMS))
        if len(new := span.streams[cache.audits.view.next_tick[span.streams] == 0]):
            least = self._strides(np.zeros_like(new))
            first_ticks = cache.position.view.sequence_start[new] + least + cache.slots[new] % least  # In turns.
            cache.audits.edit(new).next_tick[new] = first_ticks
        while len(due := np.flatnonzero(cache.audits.view.next_tick[span.streams] < span.first + span.counts)):
            streams, places = span.streams[due], self._lanes_of(due)
            ticks = cache.audits.view.next_tick[streams]
            lanes = history.lanes.take(places)
            lanes["stop"] = ticks.repeat(self._lanes) + 1
            rows = (ticks + 1 - span.first[due]).repeat(self._lanes)
            tally += self._tick(streams, history._replace(lanes=lanes), newest(rows, places))
            ages = ticks - cache.position.view.sequence_start[streams]
            # An uneven stride starts forecasts from every phase of a season.
            jitter = (3 * uniform_draws(ticks, 0 * ticks, 1)[:, 0]).astype(np.int64)
            cache.audits.edit(streams).next_tick[streams] = ticks + self._strides(ages) + jitter
        return tally

    def _lanes_of(self, streams: np.ndarray) -> np.ndarray:
        return (streams[:, None] * self._lanes + np.arange(self._lanes)).ravel()

    def _strides(self, ages: np.ndarray) -> np.ndarray:
        lanes = self._progress.open_sequences * self._lanes
        if lanes <= FEW_LANES:
            return np.clip(ages // FEW_GROWTH, LEAST_STRIDE, USUAL_STRIDE)
        return np.clip(ages // MANY_GROWTH, LEAST_STRIDE if lanes <= CROWD_LANES else CROWD_STRIDE, MOST_STRIDE)

    def _tick(self, streams: np.ndarray, history: History, newest: Newest) -> np.ndarray:
        cache, progress, lanes = self._cache, self._progress, self._lanes_of(streams)
        stored, errors = by_lane(cache.audits.edit(streams).in_flight), cache.forecast_errors.edit(streams)
        in_flight, steps = stored.take(lanes, axis=0), history.lanes["stop"] - 1
        rows, columns = history.lanes["row"][:, None], history.lanes["column"][:, None]
        settled = audits.settle(in_flight, steps, history.ring[rows, columns, in_flight["due"] % history.ring.shape[2]])

        ticks = np.minimum(
            2 + (steps - cache.position.view.sequence_start[streams].repeat(self._lanes)) / STEPS_A_TICK, MOST_TICKS
        )
        tallies, summary = by_lane(errors.tallies), cache.forecast_quality.edit(streams)
        tallies[lanes] = tallies[lanes] * (1 - 1 / ticks)[:, None, None] + settled.tallies
        by_lane(summary.errors)[lanes] = overall_errors(tallies[lanes], self._spec.horizon)
        own = by_lane(summary.stretches)
        # An audit has no plans, so its errors say nothing of the bands of forecasts that have.
        if self._spec.learning and not self._spec.future_covariates:
            own[lanes] = audits.calibrate_own(own[lanes], settled)
            shared = audits.calibrate_shared(np.array(progress.stretches or 0.0), progress.audited, settled)
            progress.stretches, progress.audited = shared.tolist(), progress.audited + int(settled.counts.sum())

        horizon = self._spec.horizon
        if horizon <= AUDITS_IN_FLIGHT:
            horizons = np.tile(np.arange(1, horizon + 1), (len(lanes), 1))
        else:
            horizons = draw_horizons(uniform_draws(steps, 1 + newest.targets, AUDITS_IN_FLIGHT), horizon)
        issued, naive = forecaster.forecast(self._weights, self._columns, history, steps, horizons, newest)
        issued = issued.stretched(audits.factors(progress.stretches, own[lanes]))
        audits.issue(in_flight[:, : horizons.shape[1]], steps, horizons, issued, naive)
        stored[lanes] = in_flight
        return settled.tallies.sum(axis=0)
