"""From the decoder's answer to what planners ask for: any quantiles, a mean, and a total with its band."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.arrays import Array
from bptt_engine.forecasting.knots import KNOTS, MASSES, MEDIAN, laplace_quantiles

LARGEST_VALUE = np.finfo(np.float64).max
MOST_SKEW = 2.5
"""Beyond it, the approximation of a total's shape fails."""
_TINY = 1e-100


class Distributions(NamedTuple):
    """Of each lane's value at each of some horizons. A value is `centre + unit * number`, held within the limits."""

    knots: np.ndarray
    """(lanes, horizons, KNOTS)"""
    mean: np.ndarray
    """(lanes, horizons), as are the next three."""
    coherence: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    limits: np.ndarray
    """(lanes, 2)"""

    def stretched(self, factors: np.ndarray) -> "Distributions":
        """With each knot's distance from the median multiplied by (lanes, KNOTS) factors."""
        median = self.knots[..., MEDIAN, None]
        return self._replace(knots=np.sort(median + (self.knots - median) * factors[:, None], axis=-1))

    def values(self, numbers: np.ndarray) -> np.ndarray:
        """Of (lanes, horizons, any) numbers."""
        floor, ceiling = np.clip(self.limits, -LARGEST_VALUE, LARGEST_VALUE).T[..., None, None]
        with np.errstate(over="ignore"):
            return np.minimum(np.maximum(self.centre[..., None] + self.unit[..., None] * numbers, floor), ceiling)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """(lanes, horizons, levels). Between knots, and beyond them, the tails are exponential."""
        places, wanted = laplace_quantiles(KNOTS), laplace_quantiles(levels)
        below = np.clip(np.searchsorted(places, wanted, side="right") - 1, 0, len(KNOTS) - 2)
        shares = (wanted - places[below]) / (places[below + 1] - places[below])
        lower, upper = self.knots[..., below], self.knots[..., below + 1]
        numbers = lower + shares * (upper - lower)
        return self.values(np.where(shares < 1, np.minimum(numbers, upper), numbers))

    def means(self) -> np.ndarray:
        return self.values(self.mean[..., None])[..., 0]

    def total(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean, (lanes,), and the quantiles, (lanes, levels), of the sum over horizons 1, 2, 3 and so on."""
        size = self.unit.max(axis=1, keepdims=True)  # Squares of values would overflow.
        size = np.where(size > 0, size, 1)
        means = self.means()
        distances = (self.values(self.knots) - means[..., None]) / size[..., None]
        variances = (np.square(distances) * MASSES).sum(axis=-1) + _TINY
        skew = (distances**3 * MASSES).sum(axis=(1, 2)) / variances.sum(axis=1) ** 1.5
        in_step = (self.quantiles(levels) - means[..., None]) / size[..., None]
        reaches = reaches_of_totals(np.sqrt(variances), self.coherence, in_step, _gamma_quantiles(levels, skew))
        with np.errstate(over="ignore"):
            mean, (floor, ceiling) = means.sum(axis=1), means.shape[1] * self.limits.T[..., None]
            quantiles = mean[:, None] + size * reaches[:, -1]
        return mean, np.minimum(np.maximum(quantiles, floor), ceiling)


def _gamma_quantiles(levels: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """(lanes, 1, levels), with mean zero and variance one, by Wilson and Hilferty's cube."""
    bend = skew.clip(-MOST_SKEW, MOST_SKEW)[:, None, None] / 6
    normal = np.array([NormalDist().inv_cdf(level) for level in levels.tolist()]) - bend
    return normal + bend * normal**2 + bend**2 * normal**3 / 3


def reaches_of_totals(deviations: Array, coherence: Array, in_step: Array, cancelled: Array) -> Array:
    """(lanes, horizons, levels): how far the quantiles of the sum up to each horizon lie from its mean.

    A sum has the shape of its steps as far as they move together, and the `cancelled` shape as far as they do not.

    deviations, coherence: (lanes, horizons), the first being standard ones and positive
    in_step: (lanes, horizons, levels), the distances of the steps' own quantiles from their means
    cancelled: (..., levels), quantiles at a variance of one
    """
    widest = deviations.cumsum(1)
    independent = (deviations**2).cumsum(1) / widest**2
    shared = (independent + (1 - independent) * coherence)[..., None]
    return shared**0.5 * (shared * in_step.cumsum(1) + (1 - shared) * widest[..., None] * cancelled)
