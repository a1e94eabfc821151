"""Find cycles in a stream's own values."""

import numpy as np

from bptt_engine.jit import kernel

LEAST_PROMINENCE = 0.25
CLEARLY_BETTER = 0.25
"""How much more a cycle in the data must stand out, to replace those of the calendar."""


def autocorrelations(values: np.ndarray) -> np.ndarray:
    """(streams, columns, steps) to (streams, steps // 2), robust to holes, wild values and trends."""
    steps = values.shape[2]
    ordered = np.sort(values, axis=2)  # NaN sorts last.
    present = np.count_nonzero(~np.isnan(values), axis=2, keepdims=True)
    low, middle, high = (
        np.take_along_axis(ordered, np.round((present - 1) * share).astype(np.int64), 2)
        for share in (0.002, 0.5, 0.998)
    )
    second_low, second_high = ordered[..., 1:2], np.take_along_axis(ordered, np.maximum(present - 2, 0), 2)
    centred = np.nan_to_num(np.clip(values, np.maximum(low, second_low), np.minimum(high, second_high)) - middle)
    centred /= np.abs(centred).max(axis=2, keepdims=True) + 1e-300
    ramp = np.linspace(-1, 1, steps)
    centred -= centred.mean(axis=2, keepdims=True) + np.einsum("sct,t->sc", centred, ramp)[..., None] * ramp / (
        ramp @ ramp
    )
    power = np.abs(np.fft.rfft(centred, 2 * steps)) ** 2
    covariance = np.fft.irfft(power)[..., : steps // 2] / np.arange(steps, steps - steps // 2, -1)
    return np.ascontiguousarray((covariance / (covariance[..., :1] + 1e-12)).mean(axis=1))


@kernel
def _prominence(correlation: np.ndarray, period: int) -> float:
    """How far the correlation climbs from its dip before this lag, on average over the lag's first multiples."""
    total, multiples = 0.0, min(4, (len(correlation) - 1) // period)
    for multiple in range(1, multiples + 1):
        lag = multiple * period
        total += max(correlation[lag], 0) - max(correlation[lag - period + 1 : lag].min(), -correlation[lag])
    return total / multiples


@kernel
def choose(correlations: np.ndarray, calendar: np.ndarray) -> np.ndarray:
    """(streams, 2): the calendar's seasons, unless the data clearly have others."""
    seasons = calendar.copy()
    for stream, correlation in enumerate(correlations):
        longest = 2 * len(correlation) // 3
        prominences = np.zeros(longest + 1)
        for period in range(2, longest + 1):
            nearby = correlation[period - max(1, period // 8) : period + max(1, period // 8) + 1]
            if correlation[period] >= nearby.max() and correlation[period] > 0.1:
                prominences[period] = _prominence(correlation, period)
        bar = LEAST_PROMINENCE + 3 / np.sqrt(2 * len(correlation))
        for period in calendar[stream]:
            if 0 < period <= longest:
                bar = max(bar, _prominence(correlation, period) + CLEARLY_BETTER)
            elif period == calendar[stream, 0] and period:
                bar = max(bar, 1.0)  # Too early to judge the calendar, except by a near perfect cycle.
        if prominences.max() < bar:
            continue
        # Multiples of a cycle stand out as much as it does, so take the shortest that comes close.
        short = np.argmax(prominences >= 0.7 * prominences.max())
        for period in range(max(2, short - 1 - short // 50), min(short + 2 + short // 50, longest + 1)):
            if correlation[period::period].mean() > correlation[short::short].mean():
                short = period
        if (calendar[stream] == short).any():
            continue
        long, rise = 0, 0.01
        for lag in range(2 * short, len(correlation), short):
            if correlation[lag] - correlation[short:lag:short].min() > 1.25 * rise:
                long, rise = lag, correlation[lag] - correlation[short:lag:short].min()
        seasons[stream, 0], seasons[stream, 1] = short, long
    return seasons
