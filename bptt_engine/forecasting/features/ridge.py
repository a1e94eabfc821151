"""Ridge regression that outliers do not sway, for kernels."""

import numpy as np

from bptt_engine.jit import inlined, inner, inner_per_row

REWEIGHTINGS, OUTLIER_ERRORS = 2, 1.2
LEAST_POWER, LEAST_ERROR_SHARE = 0.1, 0.01
"""A penalty grows with its feature's power and with the error that is left, from these."""
DIAGONAL_GAIN = 1.0001
"""Beyond the rounding of float32, for columns that copy each other."""


@inlined
def _weighted_product(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(weights)):
        total += first[index] * second[index] * weights[index]
    return float(total)


@inner_per_row
def _solve(system: np.ndarray) -> None:
    """Gauss-Jordan on a positive definite matrix with one more column, which becomes the solution."""
    size = len(system)
    for pivot in range(size):
        for column in range(size, pivot - 1, -1):
            system[pivot, column] /= system[pivot, pivot]
        for row in range(size):
            for column in range(size if row != pivot else -1, pivot - 1, -1):
                system[row, column] -= system[row, pivot] * system[pivot, column]


@inner
def regress(
    changes: np.ndarray, features: np.ndarray, priors: np.ndarray, recency: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Return the coefficients, and the mean absolute error before and after."""
    size, steps = features.shape
    system, weights, residuals = np.zeros((size, size + 1)), np.empty(steps, np.float32), changes.copy()
    evidence = before = after = 0.0
    for attempt in range(REWEIGHTINGS + 2):
        evidence = after = 0.0
        for step in range(steps):
            evidence += recency[step]
            after += recency[step] * abs(residuals[step])
        after /= evidence
        before = before if attempt else after
        if attempt > REWEIGHTINGS:
            break
        for step in range(steps):
            weights[step] = recency[step] / max(1.0, abs(residuals[step]) / (OUTLIER_ERRORS * after + 1e-20))
        for row in range(size):
            for column in range(row + 1):
                system[row, column] = system[column, row] = _weighted_product(features[row], features[column], weights)
            power = LEAST_POWER + system[row, row] / evidence
            system[row, row] += priors[row] * power * (after / before + LEAST_ERROR_SHARE)
            system[row, row] *= DIAGONAL_GAIN
            system[row, size] = _weighted_product(features[row], changes, weights)
        _solve(system)
        for step in range(steps):
            residuals[step] = changes[step]
        for row in range(size):
            for step in range(steps):
                residuals[step] -= np.float32(system[row, size]) * features[row, step]
    return system[:, size].copy(), before, after
