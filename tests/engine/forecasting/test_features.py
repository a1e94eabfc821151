"""What the network sees follows from a lane's own past alone, to the bit, whatever its scale."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine.forecasting.features import origins, others, trackers
from bptt_engine.forecasting.features.dates import holiday_table
from bptt_engine.forecasting.features.history import LANE, History, Passage
from bptt_engine.forecasting.features.regression import NOTHING_KNOWN, Known
from bptt_engine.intervals import DAYS, HOUR, MICROSECONDS, MONTHS, UNKNOWN
from bptt_engine.state.trackers import COLUMN_TRACKER, TRACKER
from bptt_engine.timeline.clock import zone_table

STEPS = 900
KINDS = [(0, 0, 0, UNKNOWN, 0), (24, 168, 0, MICROSECONDS, HOUR), (7, 365, 0, DAYS, 1), (2, 12, 30, MONTHS, 1)]
KNOWN = Known(np.array([1]), np.array([False]))
HORIZONS = np.array([[1, 2, 30, 1024]])
kinds, seeds = st.sampled_from(KINDS), st.integers(0, 999)


def rough_columns(seed):
    random = np.random.default_rng(seed)
    cause = random.normal(size=STEPS)
    values = 20 + 5 * np.sin(np.arange(STEPS) * np.pi / 12) + cause + random.standard_t(2, STEPS)
    values[random.random(STEPS) < 0.05] = np.nan
    values[random.integers(STEPS) :] *= random.choice([1, 1, 0, 1e-9, 1e9])
    values[random.integers(STEPS, size=2)] = random.choice([1e200, -1e200, np.nan], 2)
    return np.stack([values, cause])


def history_of(columns, kind, stop=STEPS):
    ring = np.full((1, len(columns), 1024), 7.0)
    ring[0, :, : columns.shape[1]] = columns
    lanes = np.array([(0, 0, 0, stop, *kind[:3], 19_000 * (24 if kind[4] == HOUR else 1), *kind[3:])], LANE)
    return History(ring, lanes, 800, zone_table("Europe/Berlin"), holiday_table("DE"))


def tracked(columns, kind, edges):
    """Each part is told no more than a serving engine would know by then."""
    lane, column, parts = np.zeros(1, TRACKER), np.zeros((1, 2), COLUMN_TRACKER), []
    for first, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        history, span = history_of(columns[:, :stop], kind, stop), np.array([[first], [stop - first], [stop - first]])
        steps = trackers.track(history, Passage(*span), lane)
        read = others.read_columns(history, np.arange(2), np.zeros(2, bool), Passage(*span), column)
        parts.append([array[:-1] for array in (*steps, read)])
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


@settings(max_examples=25, deadline=None)
@given(seeds, kinds, st.sets(st.integers(1, STEPS - 1), max_size=30))
def test_steps_are_described_alike_however_they_are_cut(seed, kind, cuts):
    columns = rough_columns(seed)
    whole = tracked(columns, kind, [0, STEPS])
    np.testing.assert_equal(tracked(columns, kind, [0, *sorted(cuts), STEPS]), whole)
    assert np.isfinite(whole[0]).all() and np.isfinite(whole[-1]).all()


@settings(max_examples=60, deadline=None)
@given(seeds, kinds, st.integers(0, STEPS - 1) | st.integers(0, 40), st.sampled_from([NOTHING_KNOWN, KNOWN]))
def test_an_origin_is_described_in_finite_numbers_and_without_its_future(seed, kind, origin, known):
    columns = rough_columns(seed)
    changed = columns.copy()
    changed[0, origin + 1 :] = -3
    first, second = (
        origins.describe(history_of(c, kind), known, np.array([origin]), HORIZONS) for c in (columns, changed)
    )
    np.testing.assert_equal(first[0]._replace(truth=0), second[0]._replace(truth=0))
    np.testing.assert_equal(first[1], second[1])
    assert all(np.isfinite(part).all() for part in first[0]._replace(truth=0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [2.0**-900, 2.0**960])
def test_features_do_not_depend_on_the_scale(kind, scale):
    random = np.random.default_rng(0)
    columns = np.stack([np.sin(np.arange(STEPS) * np.pi / 12) + random.normal(size=STEPS), random.normal(size=STEPS)])

    def features(factor):
        described, _ = origins.describe(history_of(columns * factor, kind), KNOWN, np.array([850]), HORIZONS)
        inputs, *_, read = tracked(columns * factor, kind, [0, STEPS])
        return [*described, inputs, read]

    for scaled, plain in zip(features(scale), features(1), strict=True):
        np.testing.assert_allclose(scaled, plain, rtol=1e-3, atol=1e-3)
