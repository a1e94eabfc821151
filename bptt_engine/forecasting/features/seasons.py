"""Find cycles in a stream's own values."""

import numpy as np

from bptt_engine.forecasting.features.history import LARGEST, SMALLEST
from bptt_engine.jit import inner_per_row, kernel

CHANCE = 1.5
"""How far a wandering series seems to repeat by chance, over the root of the number of cycles."""
LEAST_PROMINENCE = 0.08
CLEARLY_BETTER = 0.4
"""How much more a cycle in the data must stand out, to replace those of the calendar."""
WILD_SHARE = 0.002
MULTIPLES, NEARLY_BEST = 4, 0.7
PEAK_PARTS, DRIFT_PARTS = 8, 50
"""A peak is the highest within one part in so many of its lag, and a period may be off by one part in so many."""
LEAST_RISE, LONGER_RISE = 0.01, 1.25
"""A long season's correlation rises so far above that of the short ones before it, and a longer one's by this more."""


def autocorrelations(values: np.ndarray) -> np.ndarray:
    """(streams, columns, steps) to (streams, steps // 2), robust to holes, wild values and trends."""
    steps, values = values.shape[2], np.clip(values, -LARGEST, LARGEST)
    ordered = np.sort(values, axis=2)  # NaN sorts last.
    present = np.count_nonzero(~np.isnan(values), axis=2, keepdims=True)
    low, middle, high = (
        np.take_along_axis(ordered, np.round((present - 1) * share).astype(np.int64), 2)
        for share in (WILD_SHARE, 0.5, 1 - WILD_SHARE)
    )
    second_low, second_high = ordered[..., 1:2], np.take_along_axis(ordered, np.maximum(present - 2, 0), 2)
    centred = np.nan_to_num(np.clip(values, np.maximum(low, second_low), np.minimum(high, second_high)) - middle)
    centred /= np.abs(centred).max(axis=2, keepdims=True) + SMALLEST
    ramp = np.linspace(-1, 1, steps)
    slopes = np.einsum("sct,t->sc", centred, ramp) / (ramp @ ramp)
    centred -= centred.mean(axis=2, keepdims=True) + slopes[..., None] * ramp
    power = np.abs(np.fft.rfft(centred, 2 * steps)) ** 2
    covariance = np.fft.irfft(power)[..., : steps // 2] / np.arange(steps, steps - steps // 2, -1)
    return np.ascontiguousarray((covariance / (covariance[..., :1] + 1e-12)).mean(axis=1))


@inner_per_row
def _highest(values: np.ndarray) -> float:
    """This and the next compile in a fraction of the time that numpy's do."""
    highest = -np.inf
    for value in values:
        highest = max(highest, value)
    return highest


@inner_per_row
def _mean_at_multiples(correlation: np.ndarray, period: int) -> float:
    total = 0.0
    for lag in range(period, len(correlation), period):
        total += correlation[lag]
    return total / ((len(correlation) - 1) // period)


@inner_per_row
def _prominence(correlation: np.ndarray, period: int) -> float:
    """How far the correlation at this lag's first multiples stands above that half a period to either side."""
    total, multiples = 0.0, min(MULTIPLES, (len(correlation) - 1) // period)
    for lag in range(period, multiples * period + 1, period):
        before = correlation[lag - period // 2]
        after = correlation[lag + period // 2] if lag + period // 2 < len(correlation) else before
        total += correlation[lag] - (before + after) / 2
    return total / multiples


@kernel
def choose(correlations: np.ndarray, calendar: np.ndarray) -> np.ndarray:
    """(streams, 2): the calendar's seasons, unless the data clearly have others."""
    seasons = calendar.copy()
    for stream, correlation in enumerate(correlations):
        longest = 2 * len(correlation) // 3
        prominences = np.zeros(longest + 1)
        for period in range(2, longest + 1):
            nearby = correlation[period - max(1, period // PEAK_PARTS) : period + max(1, period // PEAK_PARTS) + 1]
            if correlation[period] >= _highest(nearby):
                by_chance = CHANCE * np.sqrt(period / (2 * len(correlation)))
                prominences[period] = _prominence(correlation, period) - by_chance
        bar = LEAST_PROMINENCE
        for period in calendar[stream]:
            if period:
                bar = max(bar, CLEARLY_BETTER + (2 * _prominence(correlation, period) if period <= longest else 0))
        best = _highest(prominences)
        if best < bar:
            continue
        # Multiples of a cycle stand out as much as it does, so take the shortest that comes close.
        short = 2
        while prominences[short] < NEARLY_BEST * best:
            short += 1
        drift = 1 + short // DRIFT_PARTS
        for period in range(max(2, short - drift), min(short + drift, longest) + 1):
            if _mean_at_multiples(correlation, period) > _mean_at_multiples(correlation, short):
                short = period
        if short in (calendar[stream, 0], calendar[stream, 1]):
            continue
        long, rise, lowest = 0, LEAST_RISE, correlation[short]
        for lag in range(2 * short, len(correlation), short):
            if correlation[lag] - lowest > LONGER_RISE * rise:
                long, rise = lag, correlation[lag] - lowest
            lowest = min(lowest, correlation[lag])
        seasons[stream, 0], seasons[stream, 1] = short, long
    return seasons
