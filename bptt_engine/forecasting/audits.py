"""Check a sample of forecasts against what then happened: for skill and coverage, and to calibrate the quantiles.

A lane keeps a few forecasts in flight, each for one horizon. At every *tick* it settles those whose step has passed,
and issues others in their place.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.distribution import Distributions
from bptt_engine.forecasting.knots import HIGH, KNOTS, LOW, MEDIAN, laplace_quantiles
from bptt_engine.state.layout import AUDIT
from bptt_engine.state.tallies import BUCKETS, TALLY_SUMS

ERROR_BOUND = 100.0
"""In the forecast's units, and more further ahead: one wild value must not decide a stream's skill."""

SHARED_PRIOR, SHARED_MEMORY, OWN_MEMORY = 200, 1500, 400
"""In checked forecasts: the evidence that a new model's calibration counts as, and how far each looks back."""
MOST_LOG_STRETCH = 2.0

_LARGEST_DISTANCE = 1e30
_SIDES, _TAILS = np.sign(KNOTS - 0.5), np.minimum(KNOTS, 1 - KNOTS)
_GAINS = np.abs(_SIDES) / (_TAILS * np.maximum(np.abs(laplace_quantiles(KNOTS)), 1))
"""Newton's step in a knot's log stretch for a surplus of outcomes beyond it, if tails are exponential."""


class Settled(NamedTuple):
    tallies: np.ndarray
    """(lanes, BUCKETS, TALLY_SUMS)"""
    surplus: np.ndarray
    """(lanes, KNOTS): outcomes beyond each knot, less those expected, as a step in its log stretch."""
    counts: np.ndarray
    """(lanes,)"""


def issue(
    audits: np.ndarray, steps: np.ndarray, horizons: np.ndarray, issued: Distributions, naive: np.ndarray
) -> None:
    """Fill the free places of (lanes, in flight) audits with forecasts from `steps`."""
    free = (audits["due"] == 0) & (issued.unit > 0)
    values, units = issued.values(issued.knots)[free], issued.unit[free]
    fresh = np.zeros(len(values), AUDIT)
    fresh["due"], fresh["horizon"] = (steps[:, None] + horizons)[free], horizons[free]
    fresh["median"], fresh["unit"] = values[:, MEDIAN], units
    fresh["knots"] = _distances(values, fresh["median"][:, None], units[:, None])
    fresh["naive"] = _distances(naive[free], fresh["median"], units)
    floors, ceilings = issued.limits[np.nonzero(free)[0]].T[..., None]
    fresh["held"] = (values <= floors) | (values >= ceilings)
    audits[free] = fresh


def _distances(values: np.ndarray, medians: np.ndarray, units: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return ((values - medians) / units).clip(-_LARGEST_DISTANCE, _LARGEST_DISTANCE).astype(np.float32)


def settle(audits: np.ndarray, steps: np.ndarray, actual: np.ndarray) -> Settled:
    """Judge and free the audits that are due by `steps`, given the (lanes, in flight) values at their steps."""
    passed = (audits["due"] > 0) & (audits["due"] <= steps[:, None])
    judged = passed & ~np.isnan(actual)
    lanes, due = np.nonzero(judged)[0], audits[judged]
    audits["due"][passed] = 0

    errors, bound = _distances(actual[judged], due["median"], due["unit"]), ERROR_BOUND * np.sqrt(due["horizon"])
    covered = (due["knots"][:, LOW] <= errors) & (errors <= due["knots"][:, HIGH])
    own, naive = (np.minimum(np.abs(misses), bound) for misses in (errors, errors - due["naive"]))
    sums = np.stack([own, naive, covered, np.ones(len(due))], axis=1)
    tallies, surplus = np.zeros((len(audits), len(BUCKETS), TALLY_SUMS)), np.zeros((len(audits), len(KNOTS)))
    np.add.at(tallies, (lanes, np.searchsorted(BUCKETS, due["horizon"], side="right") - 1), sums)
    beyond = _SIDES * (errors[:, None] - due["knots"]) > 0
    np.add.at(surplus, lanes, (beyond - _TAILS * ~due["held"]) * _GAINS)
    return Settled(tallies, surplus, judged.sum(axis=1))


def calibrate_shared(stretches: np.ndarray, checked: float, settled: Settled) -> np.ndarray:
    """The model's log stretch of each knot, after `checked` earlier forecasts and these."""
    evidence = min(SHARED_PRIOR + checked, SHARED_MEMORY) + settled.counts.sum()
    return (stretches + settled.surplus.sum(axis=0) / evidence).clip(-MOST_LOG_STRETCH, MOST_LOG_STRETCH)


def calibrate_own(stretches: np.ndarray, settled: Settled) -> np.ndarray:
    """Each lane's further log stretch below and above the median, (lanes, 2)."""
    return (stretches + settled.surplus[:, [LOW, HIGH]] / OWN_MEMORY).clip(-MOST_LOG_STRETCH, MOST_LOG_STRETCH)


def factors(shared: list[float], own: np.ndarray) -> np.ndarray:
    """(lanes, KNOTS), for `Distributions.stretched`."""
    return np.exp(np.array(shared or 0.0) + own[:, (KNOTS > 0.5).astype(np.int64)])
