"""Whole forecasts, made when they are read: from the averaged weights, each stream's records, its history and plans."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from threading import Lock
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from bptt_engine.events import spans
from bptt_engine.forecasting import audits, forecaster, head
from bptt_engine.forecasting.columns import Columns, Tracked, see
from bptt_engine.forecasting.features import origins
from bptt_engine.forecasting.features.history import Passage
from bptt_engine.forecasting.forecaster import Weights
from bptt_engine.forecasting.lanes import Held, history_of
from bptt_engine.spec import ModelSpec
from bptt_engine.state import history
from bptt_engine.state.layout import FORECASTER_FILE, Layout, Outlook, Seasons, Trackers
from bptt_engine.state.pages import Lookup
from bptt_engine.state.storage import Storage

DIGEST_BYTES = 16
KEPT_WEIGHTS = 32
"""Readers keep so many models' weights, by their digests."""

_kept: OrderedDict[bytes, Weights] = OrderedDict()
_kept_lock = Lock()


class Standing(NamedTuple):
    """Where some streams stand, as of one commit."""

    slots: np.ndarray
    outlook: Outlook
    trackers: Trackers
    seasons: Seasons
    stretches: np.ndarray
    """(streams, targets, 2): each lane's own calibration."""
    shared_stretches: list[float]
    digest: bytes
    """The first bytes of the `FORECASTER_FILE`."""
    waiting: np.ndarray
    """(streams, rows, width): rows that have no step yet, and so have not been through the core."""
    waiting_counts: np.ndarray


class Forecasts(NamedTuple):
    """Each array is led by (streams, numeric targets). NaN where a target has had no value."""

    median: np.ndarray
    """(..., horizon)"""
    mean: np.ndarray
    quantiles: np.ndarray
    """(..., horizon, the spec's quantiles)"""
    total_mean: np.ndarray
    total_quantiles: np.ndarray
    """(..., the spec's quantiles)"""


def pack_weights(weights: Mapping[str, np.ndarray]) -> bytes:
    packed = safetensors.numpy.save(dict(weights))
    return hashlib.sha256(packed).digest()[:DIGEST_BYTES] + packed


def _weights(storage: Storage, digest: bytes) -> Weights:
    with _kept_lock:
        if digest in _kept:
            _kept.move_to_end(digest)
            return _kept[digest]
    (stored,) = storage.read([(FORECASTER_FILE, 0, None)])
    weights = safetensors.numpy.load(stored[DIGEST_BYTES:])
    with _kept_lock:
        _kept[stored[:DIGEST_BYTES]] = weights
        if len(_kept) > KEPT_WEIGHTS:
            _kept.popitem(last=False)
    return weights


def _ring(layout: Layout, storage: Storage, standing: Standing, ahead: int) -> np.ndarray:
    """The steps that a forecast reads, with room for more."""
    starts, stops = standing.outlook.start, standing.outlook.stop
    first = np.maximum(starts, stops - layout.lookback)
    stored = history.decode(Lookup(layout, standing.slots, first, stops - first).read(storage)).steps
    values = history.unmuted_values(layout, stored)
    size = 1 << (int((stops - first).max()) + ahead).bit_length()
    ring = np.full((len(first), layout.width, size), np.nan)
    ring[np.arange(len(first)).repeat(stops - first), :, spans(first, stops - first) % size] = values
    return ring


def read_forecasts(
    spec: ModelSpec, layout: Layout, storage: Storage, standing: Standing, plans: np.ndarray | None = None
) -> Forecasts:
    """plans: (streams, horizon, future covariates), NaN where there is none; categories as their ids."""
    columns, weights = Columns.of(spec), _weights(storage, standing.digest)
    outlook, counts, rows = standing.outlook, standing.waiting_counts, np.arange(len(standing.slots))
    ring = _ring(layout, storage, standing, standing.waiting.shape[1] + spec.horizon)
    size, stops = ring.shape[2], outlook.stop + counts
    is_waiting = np.arange(standing.waiting.shape[1]) < counts[:, None]
    ring[rows.repeat(counts), :, spans(outlook.stop, counts) % size] = standing.waiting[is_waiting]
    past = history_of(spec, layout, ring, Held(rows, outlook.start, stops), standing.seasons)

    tracked = Tracked(standing.trackers.lanes.copy(), standing.trackers.columns.copy())
    if counts.any():
        see(past, columns, Passage(outlook.stop.copy(), counts, counts), tracked)
    seen = see(past, columns, Passage(stops, 0 * counts, 0 * counts), tracked)
    readouts = (outlook.readouts * (counts == 0)[:, None, None]).reshape(len(past.lanes), -1)
    newest = forecaster.newest_of(weights, seen, readouts, np.tile(np.arange(layout.lanes), len(rows)))

    newest_steps = past.lanes["stop"] - 1
    if plans is not None:
        steps = stops[:, None] + np.arange(spec.horizon)
        ring[rows[:, None, None], columns.known.columns, steps[..., None] % size] = plans
        past.lanes["stop"] += spec.horizon
    horizons = np.tile(np.arange(1, spec.horizon + 1), (len(newest_steps), 1))
    issued, _ = forecaster.forecast(weights, columns, past, newest_steps, horizons, newest)
    issued = issued.stretched(audits.factors(standing.shared_stretches, standing.stretches.reshape(-1, 2)))

    levels = np.array(spec.quantiles)
    parts = issued.quantiles(np.array([0.5]))[..., 0], issued.means(), issued.quantiles(levels), *issued.total(levels)
    return Forecasts(*(part.reshape(len(rows), layout.lanes, *part.shape[1:]) for part in parts))


def warm_up() -> None:
    """Load or compile the kernels that forecasts need, so that no request waits for that."""
    spec = ModelSpec(targets=["x", "y"], categorical=[], interval="event")
    layout, columns, one = Layout(spec), Columns.of(spec), np.ones(1, np.int64)
    ring = np.zeros((1, layout.width, 2))
    past = history_of(spec, layout, ring, Held(0 * one, 0 * one, one), layout.seasons.zeros(1))
    origins.describe(past, columns.known, np.zeros(2, np.int64), np.ones((2, 1), np.int64))
    seen = see(past, columns, Passage(0 * one, one, one), Tracked(*layout.serving_trackers.zeros(1)))
    head.fill_bands(np.zeros((1, 2, head.OUTPUTS), np.float32), seen.steps, np.empty((1, 2, 3)))
