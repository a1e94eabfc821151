"""What training and serving need from a tower, and the parts that towers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.network.linear import linear
from bptt_engine.network.recurrent import Recurrent
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import Layout
from bptt_engine.state.vocabulary import FIRST_LABEL, MISSING, OTHER
from bptt_engine.streams.cache import StreamCache

Field = tuple[str, str | np.dtype, tuple[int, ...]]


@dataclass(frozen=True)
class Windows:
    """A batch of lanes to learn from."""

    rows: np.ndarray
    """(lanes, steps + the tower's margin, width) float64: what was known at each step."""
    lengths: np.ndarray
    """(lanes,) steps that the network runs."""
    skips: np.ndarray
    """(lanes,) leading steps that only carry gradient: an earlier window had their loss."""
    state: np.ndarray
    """(lanes, state_size) float32, before the first step."""
    sensitivity: np.ndarray | None = None
    """Of that state to the weights, for RTRL."""

    def __len__(self) -> int:
        return len(self.lengths)

    def steps(self, first: int, stop: int, margin: int) -> "Windows":
        """A stretch of these windows; the state stays that of their beginning."""
        return replace(
            self,
            rows=np.ascontiguousarray(self.rows[:, first : stop + margin]),
            lengths=np.clip(self.lengths - first, 0, stop - first),
            skips=np.maximum(self.skips - first, 0),
        )

    def lanes(self, chosen: np.ndarray) -> "Windows":
        sensitivity = None if self.sensitivity is None else self.sensitivity[chosen]
        return Windows(self.rows[chosen], self.lengths[chosen], self.skips[chosen], self.state[chosen], sensitivity)

    def without(self, spoiled: np.ndarray) -> "Windows":
        """The same lanes, with nothing left in the spoiled ones."""
        rows, state = self.rows.copy(), self.state.copy()
        rows[spoiled], state[spoiled] = np.nan, 0
        sensitivity = None if self.sensitivity is None else np.where(spoiled[:, None], 0, self.sensitivity)
        return Windows(rows, np.where(spoiled, 0, self.lengths), self.skips, state, sensitivity)

    def joined(self, other: "Windows") -> "Windows":
        rows = np.full(
            (len(self) + len(other), max(self.rows.shape[1], other.rows.shape[1]), self.rows.shape[2]), np.nan
        )
        rows[: len(self), : self.rows.shape[1]], rows[len(self) :, : other.rows.shape[1]] = self.rows, other.rows
        return Windows(
            rows,
            *(np.concatenate([getattr(self, name), getattr(other, name)]) for name in ("lengths", "skips", "state")),
        )


class Loss(NamedTuple):
    total: Tensor
    by_lane: np.ndarray
    targets: np.ndarray
    """(lanes,) steps that had a target."""


class Predictions(NamedTuple):
    """For each new step of each stream in turn, and each predicted column."""

    expected: np.ndarray
    deviation: np.ndarray
    """A number's signed error in units of its usual error; a category's surprise. NaN where there is none."""


class ColumnStats:
    """What the model knows of its columns. It changes only in updates, so that no step is scored with its future."""

    def __init__(self, layout: Layout, saved: dict[str, np.ndarray]) -> None:
        width = len(layout.columns)
        self.categorical = layout.categorical
        self.known = saved.get("columns/known", np.full(width, FIRST_LABEL)).copy()
        """Category ids from this one on are still `OTHER` to the network."""
        self.moments = saved.get("columns/moments", np.zeros((width, 3))).copy()
        """Count, mean and mean absolute deviation."""

    def export(self) -> dict[str, np.ndarray]:
        return {"columns/known": self.known, "columns/moments": self.moments}

    def capacity(self, column: int) -> int:
        """Rows that a column's embedding and readout have: room for the known ids, growing by halves."""
        size = 16
        while size < self.known[column]:
            size += -(-size // 32) * 16
        return size

    def ids(self, values: np.ndarray, column: int) -> np.ndarray:
        return np.where(values >= self.known[column], OTHER, np.where(values > 0, values, MISSING)).astype(np.int64)


class Readout(nn.Module):
    """A linear head on the state, and for a Mealy machine on the input too. It starts at zero."""

    def __init__(self, spec: ModelSpec, input_size: int, outputs: int) -> None:
        super().__init__()
        self.mealy = spec.network.readout == "mealy"
        self.weight = nn.Parameter(torch.zeros(spec.network.hidden_size + input_size * self.mealy, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        return linear((hidden, inputs) if self.mealy else hidden, self.weight, self.bias)


class Embeddings(nn.Module):
    """The sum of one learned vector for each categorical column that is read."""

    def __init__(self, stats: ColumnStats, columns: Sequence[int], size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.stats, self.columns, self.size = stats, list(columns), size if len(columns) else 0
        self.tables = nn.ParameterList(
            torch.randn(stats.capacity(column), size, generator=generator) / len(columns) ** 0.5 for column in columns
        )

    def beside(self, dense: np.ndarray, values: np.ndarray, dtype: torch.dtype) -> Tensor:
        """Join (steps, lanes, features) of dense inputs with the embeddings of (lanes, steps, columns) of ids."""
        inputs = torch.from_numpy(dense).to(dtype)
        if not self.size:
            return inputs
        vectors = [
            nn.functional.embedding(torch.from_numpy(self.stats.ids(values[..., index].T, column)), table)
            for index, (column, table) in enumerate(zip(self.columns, self.tables, strict=True))
        ]
        summed = sum(vectors[1:], vectors[0])
        return torch.cat([inputs, summed], dim=2) if dense.shape[2] else summed


class TowerNetwork(nn.Module, ABC):
    """The weights of a tower. It holds no stream's state."""

    margin: int
    """Rows that a window needs beyond its own steps."""
    weight_decay: float
    dtype = torch.float32

    def __init__(self, spec: ModelSpec, embeddings: Embeddings, dense_size: int, generator: torch.Generator) -> None:
        super().__init__()
        network = spec.network
        self.input_size = dense_size + embeddings.size
        # Sensitivities and reservoirs both stop at the recurrent layer, so what feeds it stays fixed.
        self.embeddings = embeddings.requires_grad_(spec.training.method != "rtrl" and network.cell != "reservoir")
        self.core = Recurrent(network.cell, self.input_size, network.hidden_size, network.layers, generator=generator)

    def double(self) -> Self:
        self.dtype = torch.float64
        return super().double()

    def decay_of(self, parameter: str) -> float:
        return 0.0 if parameter == "paths" or parameter.endswith(".bias") else self.weight_decay

    @abstractmethod
    def read(self, rows: np.ndarray) -> Tensor:
        """The network's inputs, (steps, lanes, input_size)."""

    @abstractmethod
    def loss(self, windows: Windows, inputs: Tensor, initial: Tensor, outputs: Tensor) -> Loss:
        """Summed over the steps that have targets, given the core's initial state and its outputs."""


class Tower(ABC):
    """The lanes that each stream has in a tower, kept in the stream cache under the tower's name."""

    name: str
    lanes: int
    """Of each stream."""

    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        self.spec, self.layout = spec, layout

    def lanes_of(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.lanes == 1 else (rows[:, None] * self.lanes + np.arange(self.lanes)).ravel()

    @abstractmethod
    def build(self, stats: ColumnStats, generator: torch.Generator) -> TowerNetwork: ...

    @abstractmethod
    def replay_rate(self, streams: int) -> float:
        """What `"replay": "auto"` comes to while this many streams are in a sequence."""

    def carried_fields(self) -> list[Field]:
        """What a pass through a sequence carries besides the hidden state. Serving and training each have a copy."""
        return []

    def serving_fields(self) -> list[Field]:
        """Further state, which changes with every step."""
        return []

    def periodic_fields(self) -> list[Field]:
        """Further state, which changes only once in many steps."""
        return []

    @abstractmethod
    def encode(
        self, cache: StreamCache, side: str, rows: np.ndarray, first: np.ndarray, lengths: np.ndarray, keep: np.ndarray
    ) -> np.ndarray:
        """Rows for `lengths` steps from `first` on. What `side` carries moves on by `keep` steps."""

    @abstractmethod
    def predict(
        self,
        network: Any,
        cache: StreamCache,
        rows: np.ndarray,
        first: np.ndarray,
        windows: Windows,
        inputs: Tensor,
        outputs: Tensor,
        predictions: Predictions,
    ) -> np.ndarray:
        """Fill in this tower's columns for the new steps, and the streams' forecasts. Return a tally of errors."""

    def start(self, cache: StreamCache, rows: np.ndarray) -> None:  # noqa: B027
        """Called before the first step of a sequence."""

    def review(self, cache: StreamCache, rows: np.ndarray) -> None:  # noqa: B027
        """Called as windows fall due, which is at the same steps however events were chunked."""

    def note(self, stats: ColumnStats, windows: Windows) -> None:  # noqa: B027
        """Called with fresh windows before they are learned."""
