"""A network: a torch module from a window and a state to outputs and a state. It knows nothing of streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.network.cores import CoreFactory, OwnCore, build_core
from bptt_engine.network.linear import linear
from bptt_engine.spec import ModelSpec


@dataclass(frozen=True)
class Window:
    """Some steps of a batch of lanes. A subclass adds what its loss needs.

    Every tensor is shaped (steps, lanes, ...). One that holds targets may go on past the window's steps.
    """

    numbers: Tensor
    """Scaled numeric inputs."""
    categories: Tensor
    """The id of each categorical input."""
    lengths: np.ndarray
    """(lanes,) steps that the network runs."""
    skips: np.ndarray
    """(lanes,) leading steps that only carry gradient: an earlier window had their loss."""

    @property
    def steps(self) -> int:
        return len(self.numbers)

    def counted(self) -> Tensor:
        """(steps, lanes): whose loss counts."""
        steps = np.arange(self.steps)[:, None]
        return torch.from_numpy((steps >= self.skips) & (steps < self.lengths)).to(self.numbers.device)

    def stretch(self, first: int, stop: int) -> Self:
        return self._select(
            lambda tensor: tensor[first : stop + len(tensor) - self.steps],
            np.clip(self.lengths - first, 0, stop - first),
            np.maximum(self.skips - first, 0),
        )

    def corner(self, steps: int, lanes: int) -> Self:
        """The first steps of the first lanes, as far as `embed` reads them."""
        return self._select(lambda tensor: tensor[:steps, :lanes], self.lengths[:lanes], self.skips[:lanes])

    def lanes(self, chosen: np.ndarray) -> Self:
        return self._select(lambda tensor: tensor[:, chosen], self.lengths[chosen], self.skips[chosen])

    def after(self, first: np.ndarray) -> Self:
        """Each lane from its own step on."""
        lengths, lanes = self.lengths - first, np.arange(len(first))

        def shifted(tensor: Tensor) -> Tensor:
            steps = first + np.arange(lengths.max() + len(tensor) - self.steps)[:, None]
            return tensor[np.minimum(steps, len(tensor) - 1), lanes]

        return self._select(shifted, lengths, np.maximum(self.skips - first, 0))

    def _select(self, choose: Callable[[Tensor], Tensor], lengths: np.ndarray, skips: np.ndarray) -> Self:
        tensors: dict[str, Any] = {name: choose(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, lengths=lengths, skips=skips, **tensors)


class Loss(NamedTuple):
    total: Tensor
    """Summed over the steps that have targets."""
    by_lane: np.ndarray
    targets: np.ndarray
    """(lanes,) steps that had a target."""

    def mean(self) -> Tensor:
        return self.total / self.targets.sum()


class Embeddings(nn.Module):
    """The sum of one learned vector for each categorical input."""

    def __init__(self, capacities: Sequence[int], size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.size = size if capacities else 0
        self.tables = nn.ParameterList(
            torch.randn(capacity, size, generator=generator) / len(capacities) ** 0.5 for capacity in capacities
        )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        """The numbers, with that sum beside them."""
        if not self.size:
            return numbers
        vectors = [nn.functional.embedding(categories[..., index], table) for index, table in enumerate(self.tables)]
        summed = sum(vectors[1:], vectors[0])
        return torch.cat([numbers, summed], dim=-1) if numbers.shape[-1] else summed


class Readout(nn.Module):
    """A linear map of the hidden state, and for a Mealy machine of the input too. It starts at zero."""

    def __init__(self, spec: ModelSpec, input_size: int, outputs: int) -> None:
        super().__init__()
        self.mealy = spec.network.readout == "mealy"
        self.weight = nn.Parameter(torch.zeros(spec.network.hidden_size + input_size * self.mealy, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        return linear((hidden, inputs) if self.mealy else hidden, self.weight, self.bias)


class Network(nn.Module, ABC):
    """Embeddings, a recurrent core, and readouts."""

    weight_decay: float
    is_pretrained = False
    warm_up_updates = 0
    """The learning rate rises over so many first updates."""

    def __init__(
        self,
        spec: ModelSpec,
        numbers: int,
        embeddings: Embeddings,
        generator: torch.Generator,
        core: CoreFactory | None,
    ) -> None:
        super().__init__()
        self.input_size = numbers + embeddings.size
        self.embeddings = embeddings.requires_grad_(spec.trains_embeddings)
        self.core = build_core(spec.network, self.input_size, generator, core)
        self.is_random = isinstance(self.core, OwnCore)
        """Whether a pass may draw from torch's generator, as a cell with dropout does."""

    def forward(self, window: Window, state: Tensor) -> tuple[Any, Tensor]:
        """Return the outputs at each step, and the state after each lane's last.

        state: (lanes, core.state_size), all zeros at a sequence's beginning
        """
        inputs = self.embed(window)
        hidden, final = self.core.run(inputs, state, window.lengths)
        return self.read_out(window, inputs, state, hidden), final

    def embed(self, window: Window) -> Tensor:
        """The core's inputs, (steps, lanes, input_size)."""
        return self.embeddings(window.numbers, window.categories)

    @abstractmethod
    def read_out(self, window: Any, inputs: Tensor, initial: Tensor, hidden: Tensor) -> Any:
        """The outputs, from the core's inputs, its first state and its (steps, lanes, hidden_size) outputs."""

    @abstractmethod
    def loss(self, outputs: Any, window: Any) -> Loss: ...

    def decay_rates(self) -> dict[str, Tensor]:
        """The weight decay of each element of each parameter. Biases and gains have none."""
        rates = {
            name: torch.full_like(weight, self.weight_decay * (weight.ndim > 1))
            for name, weight in self.named_parameters()
        }
        self.core.zero_biases({name.removeprefix("core."): rate for name, rate in rates.items()})
        return rates

    def resting_weights(self) -> dict[str, Tensor]:
        """Where weight decay leads a parameter, if not to zero. It is asked once, before any learning."""
        return {}

    def paces(self) -> dict[str, float]:
        """A parameter's share of the learning rate, if it is not all of it."""
        return {}
