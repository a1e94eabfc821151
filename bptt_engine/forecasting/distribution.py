"""From the decoder's answer to what planners ask for: any quantiles, a mean, and a total with its band."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.decoder import KNOTS, MASSES, MEDIAN, laplace_quantiles

LOW, HIGH = np.searchsorted(KNOTS, (0.1, 0.9))
"""The knots of the band whose coverage is reported."""
LARGEST_VALUE = np.finfo(np.float64).max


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
        """The mean, (lanes,), and the quantiles, (lanes, levels), of the sum over horizons 1, 2, 3 and so on.

        Its spread follows from the predicted correlations. Its shape is that of the steps as far as they move together,
        and normal as far as they cancel.
        """
        size = self.unit.max(axis=1, keepdims=True)  # Squares of values would overflow.
        size = np.where(size > 0, size, 1)
        means = self.means()
        distances = (self.values(self.knots) - means[..., None]) / size[..., None]
        spreads = np.sqrt((np.square(distances) * MASSES).sum(axis=-1))
        earlier = spreads.cumsum(axis=1) - spreads
        spread = np.sqrt((spreads * (spreads + 2 * np.maximum(self.coherence, 0) * earlier)).sum(axis=1, keepdims=True))
        together = spread / np.maximum(spreads.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        in_step = ((self.quantiles(levels) - means[..., None]) / size[..., None]).sum(axis=1) * together
        normal = spread * np.array([NormalDist().inv_cdf(level) for level in levels.tolist()])
        with np.errstate(over="ignore"):
            mean, (floor, ceiling) = means.sum(axis=1), means.shape[1] * self.limits.T[..., None]
            quantiles = mean[:, None] + size * (together * in_step + (1 - together) * normal)
        return mean, np.minimum(np.maximum(quantiles, floor), ceiling)
