"""The forecaster of format 1, cut down to the one thing that teaching needs: its next value, for series with no holes.

Every number here is that release's, and its weights depend on them.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from bptt_engine.network.recurrent import Recurrent
from bptt_engine.spec import ModelSpec

INPUT_BOUND, PATH_BOUND = 10.0, 30.0
FAST_RATE, SLOW_RATE, SCALE_RATE = 1 / 24, 1 / 300, 1 / 1000
GATE_GAIN, LINEAR_GAIN = 0.3, 2.0
MANY_SHORT_SEASONS, FEW_SEASONS, MANY_LONG_SEASONS = 24, 4, 16
TRACES_A_SEASON = 3
SMALLEST = 1e-12


def _bounded(values: np.ndarray, bound: float) -> np.ndarray:
    return np.where(np.isnan(values), 0, values).clip(-bound, bound)


class OldForecaster:
    """Lanes that all begin together, and are given one step at a time."""

    def __init__(
        self, spec: ModelSpec, saved: Mapping[str, np.ndarray], seasons: Sequence[int], lanes: int, steps: int
    ) -> None:
        """`seasons` has a period for each of the model's season slots, or zero."""
        prefix = "average/series."
        self._weights = {name.removeprefix(prefix): array for name, array in saved.items() if name.startswith(prefix)}
        self._spec, self._seasons = spec, seasons
        self._core: Recurrent | None = None
        self._values, self._seen = np.zeros((lanes, steps)), 0
        self._scale, self._jitter, self._fast, self._slow, self._drift = np.zeros((5, lanes))

    def step(self, values: np.ndarray, numbers: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take each lane's value, standardized covariates and category ids. Return its median and its band's reach."""
        change = self._track(values)
        unit = np.maximum(self._scale, SMALLEST)[:, None]
        now, coming = (self._traces(self._seen - 1 + ahead) for ahead in (0, 1))
        own = self._own_inputs(change, (now - values[:, None]) / unit, (coming - now) / unit)
        inputs = self._with_covariates(own, numbers, ids)
        along_traces = np.stack([coming - values[:, None], coming - now], axis=2).reshape(len(values), -1)
        steady = np.column_stack([self._fast - values, self._slow - values, -change, self._drift])
        paths = _bounded(np.hstack([steady, along_traces]) / unit, PATH_BOUND)
        paths[:, 3] = paths[:, 3].clip(-1, 1)

        outputs, horizon = self._run(inputs), self._spec.horizon
        gates = outputs[:, 2 * horizon :].reshape(len(values), -1, paths.shape[1]).sum(axis=1)
        median = outputs[:, 0] + (paths * (LINEAR_GAIN * self._weights["paths"][:, 0] + GATE_GAIN * gates)).sum(axis=1)
        reach = 0.5 * (outputs[:, horizon] + np.hypot(outputs[:, horizon], 1))
        return values + unit[:, 0] * median, unit[:, 0] * reach

    def _track(self, values: np.ndarray) -> np.ndarray:
        if not self._seen:
            self._fast, self._slow = values.copy(), values.copy()
        change = values - self._values[:, self._seen - 1] if self._seen else np.zeros_like(values)
        young = 1 / max(self._seen, 1)
        self._values[:, self._seen] = values
        self._seen += 1
        self._jitter += max(young, SCALE_RATE) * (np.abs(change) - self._jitter)
        self._scale += max(young, SCALE_RATE) * (np.abs(values - self._fast) - self._scale)
        self._drift += max(young, FAST_RATE) * (change - self._drift)
        self._fast += max(1 / self._seen, FAST_RATE) * (values - self._fast)
        self._slow += max(1 / self._seen, SLOW_RATE) * (values - self._slow)
        return change

    def _traces(self, step: int) -> np.ndarray:
        """Guesses at a step from whole seasons before it. The mean of a few stands in for that of the most similar."""
        traces = []
        for slot, period in enumerate(self._seasons):
            if slot:
                echo = self._mean_back(step - self._seasons[slot - 1], period, MANY_LONG_SEASONS)
                traces += [echo, *(self._mean_back(step, period, most) for most in (FEW_SEASONS, MANY_LONG_SEASONS))]
            else:
                traces += [self._mean_back(step, period, most) for most in (1, FEW_SEASONS, MANY_SHORT_SEASONS)]
        return np.array(traces).reshape(-1, len(self._values)).T

    def _mean_back(self, step: int, period: int, most: int) -> np.ndarray:
        if not 0 < period <= step:
            return np.full(len(self._values), np.nan)
        return self._values[:, step - period :: -period][:, :most].mean(axis=1)

    def _own_inputs(self, change: np.ndarray, trace_distances: np.ndarray, trace_changes: np.ndarray) -> np.ndarray:
        values, zeros = self._values[:, self._seen - 1], np.zeros_like(change)
        unit, jitter = np.maximum(self._scale, SMALLEST), np.maximum(self._jitter, SMALLEST)
        columns = [zeros, 0.5 * change / jitter, jitter / unit - 0.5]
        columns += [(self._fast - values) / unit, (self._slow - values) / unit, self._drift / jitter]
        for slot, period in enumerate(self._seasons):
            angle = 2 * np.pi * (self._seen - 1) / period if period else np.nan
            columns += [zeros + np.sin(angle), zeros + np.cos(angle)]
            for trace in range(TRACES_A_SEASON * slot, TRACES_A_SEASON * (slot + 1)):
                columns += [trace_distances[:, trace], trace_changes[:, trace]]
        return np.column_stack(columns)

    def _with_covariates(self, own: np.ndarray, numbers: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each number comes with whether it is missing."""
        pairs = [np.column_stack([number, np.zeros_like(number)]) for number in numbers.T[::-1]]
        inputs = _bounded(np.hstack([own, *pairs]), INPUT_BOUND)
        vectors = [self._weights[f"embeddings.tables.{index}"][column] for index, column in enumerate(ids.T)]
        return np.hstack([inputs, sum(vectors)]) if vectors else inputs

    @torch.no_grad()
    def _run(self, inputs: np.ndarray) -> np.ndarray:
        network = self._spec.network
        if self._core is None:
            self._core = Recurrent(
                network.cell, inputs.shape[1], network.hidden_size, network.layers, generator=torch.Generator()
            )
            self._core.load_state_dict(
                {name: torch.tensor(self._weights[f"core.{name}"]) for name in self._core.state_dict()}
            )
            self._state = torch.zeros(len(inputs), self._core.state_size)
        hidden, self._state = self._core.run(torch.from_numpy(inputs).float()[None], self._state)
        read = np.hstack([hidden[0].numpy(), inputs]) if network.readout == "mealy" else hidden[0].numpy()
        return read @ self._weights["head.weight"] + self._weights["head.bias"]
