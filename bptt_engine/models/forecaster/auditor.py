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
FEW_GROWTH, MANY_GROWTH, CROWD_GROWTH = 32, 2, 1
"""Steps of age for each step of the stride."""
JITTER_STEPS = 3
LEAST_TICKS, MOST_TICKS, STEPS_A_TICK = 2, 64, 10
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
            jitter = (JITTER_STEPS * uniform_draws(ticks, 0 * ticks, 1)[:, 0]).astype(np.int64)
            cache.audits.edit(streams).next_tick[streams] = ticks + self._strides(ages) + jitter
        return tally

    def _lanes_of(self, streams: np.ndarray) -> np.ndarray:
        return (streams[:, None] * self._lanes + np.arange(self._lanes)).ravel()

    def _strides(self, ages: np.ndarray) -> np.ndarray:
        lanes = self._progress.open_sequences * self._spec.shards * self._lanes
        if lanes <= FEW_LANES:
            return np.clip(ages // FEW_GROWTH, LEAST_STRIDE, USUAL_STRIDE)
        if lanes <= CROWD_LANES:
            return np.clip(ages // MANY_GROWTH, LEAST_STRIDE, MOST_STRIDE)
        return np.clip(ages // CROWD_GROWTH, CROWD_STRIDE, MOST_STRIDE)

    def _tick(self, streams: np.ndarray, history: History, newest: Newest) -> np.ndarray:
        lanes, records = self._lanes_of(streams), self._cache.audits.edit(streams)
        in_flight, steps = by_lane(records.in_flight).take(lanes, axis=0), history.lanes["stop"] - 1
        has_plans = len(self._columns.known.columns) > 0
        due = self._with_plans(lanes, in_flight, history, newest.targets) if has_plans else in_flight
        rows, columns = history.lanes["row"][:, None], history.lanes["column"][:, None]
        settled = audits.settle(due, steps, history.ring[rows, columns, due["due"] % history.ring.shape[2]])
        self._note(streams, steps, settled)

        horizons = self._draw_horizons(steps, newest.targets)
        places = in_flight[:, : horizons.shape[1]]
        if has_plans:
            idle = ~in_flight["due"].any(axis=1)
            places["due"][idle], places["horizon"][idle] = steps[idle, None] + horizons[idle], horizons[idle]
            by_lane(records.readouts)[lanes[idle]] = newest.readouts[idle]
            by_lane(records.numbers)[lanes[idle]] = newest.numbers[idle]
        else:
            self._issue(lanes, places, history, steps, horizons, newest)
        by_lane(records.in_flight)[lanes] = in_flight
        return settled.tallies.sum(axis=0)

    def _with_plans(self, lanes: np.ndarray, waiting: np.ndarray, history: History, targets: np.ndarray) -> np.ndarray:
        """Take the audits that are due out of `waiting`, and forecast them with their steps' covariates as plans.

        What was planned at the time would depend on how rows were chunked, and a backfill has no plans at all.
        """
        passed = (waiting["due"] > 0) & (waiting["due"] < history.lanes["stop"][:, None])
        origins = np.where(passed, waiting["due"] - waiting["horizon"], -1).max(axis=1)
        waiting["due"][passed] = 0
        due, history = np.zeros_like(waiting), history._replace(lanes=history.lanes.copy())
        # The ring holds a lookback from the tick, and not always one from the origin.
        history.lanes["start"] = np.maximum(history.lanes["start"], history.lanes["stop"] - history.lookback)
        if len(some := np.flatnonzero(origins >= history.lanes["start"])):
            records, issued = self._cache.audits.view, due[some]
            readouts, numbers = (by_lane(kept)[lanes[some]] for kept in (records.readouts, records.numbers))
            left = Newest(readouts, targets[some], numbers, band=np.zeros((len(some), 3)))
            horizons = np.maximum(waiting["horizon"][some], 1).astype(np.int64)
            self._issue(lanes[some], issued, history._replace(lanes=history.lanes[some]), origins[some], horizons, left)
            due[some] = issued
        due["due"] *= passed
        return due

    def _note(self, streams: np.ndarray, steps: np.ndarray, settled: audits.Settled) -> None:
        """Add to the lanes' errors, and calibrate."""
        cache, progress, lanes = self._cache, self._progress, self._lanes_of(streams)
        ages = steps - cache.position.view.sequence_start[streams].repeat(self._lanes)
        ticks = np.minimum(LEAST_TICKS + ages / STEPS_A_TICK, MOST_TICKS)
        tallies, summary = by_lane(cache.forecast_errors.edit(streams).tallies), cache.forecast_quality.edit(streams)
        tallies[lanes] = tallies[lanes] * (1 - 1 / ticks)[:, None, None] + settled.tallies
        by_lane(summary.errors)[lanes] = overall_errors(tallies[lanes], self._spec.horizon)
        if self._spec.learning:
            own = by_lane(summary.stretches)
            own[lanes] = audits.calibrate_own(own[lanes], settled)
            shared = audits.calibrate_shared(np.array(progress.stretches or 0.0), progress.audited, settled)
            progress.stretches, progress.audited = shared.tolist(), progress.audited + int(settled.counts.sum())

    def _draw_horizons(self, steps: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if (horizon := self._spec.horizon) <= AUDITS_IN_FLIGHT:
            return np.tile(np.arange(1, horizon + 1), (len(steps), 1))
        return draw_horizons(uniform_draws(steps, 1 + targets, AUDITS_IN_FLIGHT), horizon)

    def _issue(
        self,
        lanes: np.ndarray,
        places: np.ndarray,
        history: History,
        steps: np.ndarray,
        horizons: np.ndarray,
        newest: Newest,
    ) -> None:
        issued, naive = forecaster.forecast(self._weights, self._columns, history, steps, horizons, newest)
        own = by_lane(self._cache.forecast_quality.view.stretches)[lanes]
        audits.issue(places, steps, horizons, issued.stretched(audits.factors(self._progress.stretches, own)), naive)
