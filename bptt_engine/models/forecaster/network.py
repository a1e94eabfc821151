"""The forecasting network: a recurrent core, a head for the next step, and a decoder for all further ones."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from bptt_engine.forecasting import decoder, head
from bptt_engine.forecasting.decoder import Answer, Lanes
from bptt_engine.forecasting.features import others
from bptt_engine.forecasting.features.trackers import INPUTS, SIDE_INPUTS
from bptt_engine.models.forecaster.losses import EXACT, ORIGIN_WEIGHT, TORCH, origin_losses
from bptt_engine.models.forecaster.step_loss import step_losses
from bptt_engine.models.forecaster.windows import ForecasterWindow
from bptt_engine.models.interface import Embeddings, Loss, Network, Readout
from bptt_engine.network.cores import CoreFactory
from bptt_engine.network.linear import linear
from bptt_engine.spec import ModelSpec, NetworkSpec

PRETRAINED_FILE = "pretrained.safetensors"
PRETRAINED_CORE = NetworkSpec(cell="lstm", hidden_size=64, layers=1)

# These and the decay were chosen on public series, and on generated ones with covariates.
PACES = {
    ("label_pushes.",): 12.0,
    ("decoder.echo_gates",): 0.7,
    ("decoder.lag_keys", "decoder.query", "decoder.scores"): 0.02,  # Or attention forgets how to follow a change.
    ("decoder.output", "decoder.phases", "decoder.targets", "plans."): 0.2,
    ("decoder.",): 0.06,
}
"""Shares of the learning rate, by how a parameter's name begins. The first that fits counts."""
ECHO_PACE, FEW_COLUMNS = 5.0, 4
"""More columns than a few share that pace, since the noise of all their weights adds up."""
PRETRAINED_PACE = 0.25
"""Of the core and the head, as far as they are pretrained."""
RETURN_RATE, OWN_RETURN_RATE = 1.5, 0.3
"""Weight decay, which here leads back to the first weights."""
SIDE_FEATURES = [others.STANDING, others.SURPRISES]
"""What the core reads of each numeric column."""
_AT_SHIFT = np.eye(head.OUTPUTS)[head.SHIFT]


class Sizes(NamedTuple):
    targets: int
    numbers: list[str]
    planned: list[str]
    labels: list[tuple[str, bool, int]]
    """For each of `Columns.labels`: its name, whether it is the next step's, and its number of categories."""


class Outputs(NamedTuple):
    head: Tensor
    """(steps, lanes, head.OUTPUTS): what the band of the next value is made of."""
    answer: Answer | None
    """At the window's origins, if it has any."""


@cache
def pretrained() -> dict[str, np.ndarray]:
    return safetensors.numpy.load(resources.files(__package__).joinpath(PRETRAINED_FILE).read_bytes())


def _by_column(shapes: Mapping[str, tuple[int, ...]]) -> nn.ParameterDict:
    """A column's weights go by its name, so that they keep their meaning when columns are added."""
    weights = nn.ParameterDict()
    for name, shape in shapes.items():
        weights[f"column_{hashlib.sha256(name.encode()).hexdigest()[:12]}"] = nn.Parameter(torch.zeros(shape))
    return weights


def _joined(weights: nn.ParameterDict, like: Tensor, width: int) -> Tensor:
    return torch.cat(list(weights.values())) if len(weights) else like.new_zeros(0, width)


class SideInputs(Embeddings):
    """What a model's other columns add to the core's last inputs. So a core has the same shape in every model."""

    def __init__(self, sizes: Sizes, generator: torch.Generator) -> None:
        super().__init__([], 0, generator)
        self.targets = nn.Parameter(torch.zeros(sizes.targets, SIDE_INPUTS))
        self.numbers = _by_column(dict.fromkeys(sizes.numbers, (len(SIDE_FEATURES), SIDE_INPUTS)))
        self.labels = _by_column({name: (count, SIDE_INPUTS) for name, ahead, count in sizes.labels if not ahead})

    def randomize(self, generator: torch.Generator) -> None:
        for weight in (*self.numbers.values(), *self.labels.values()):
            weight.data.normal_(std=(len(self.numbers) + len(self.labels)) ** -0.5, generator=generator)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        if not len(self.numbers) and not len(self.labels):
            return numbers
        side = numbers[..., INPUTS - SIDE_INPUTS : INPUTS] + self.targets[categories[..., 0]]
        if len(self.numbers):
            read = numeric_columns(numbers)[..., SIDE_FEATURES].flatten(-2)
            side = side + linear(read, _joined(self.numbers, side, SIDE_INPUTS), side.new_zeros(SIDE_INPUTS))
        table = _joined(self.labels, side, SIDE_INPUTS)
        for column in range(len(self.labels)):
            side = side + table[categories[..., 1 + column]]
        return torch.cat([numbers[..., : INPUTS - SIDE_INPUTS], side], dim=-1)


def numeric_columns(numbers: Tensor) -> Tensor:
    columns = (numbers.shape[-1] - INPUTS) // others.FEATURES
    return numbers[..., INPUTS:].unflatten(-1, (columns, others.FEATURES))


class Forecaster(Network):
    """Any core starts from the pretrained decoder. Only the pretrained core starts with links to it."""

    weight_decay = OWN_RETURN_RATE
    is_pretrained = True
    warm_up_updates = 16

    def __init__(
        self, spec: ModelSpec, sizes: Sizes, generator: torch.Generator, core: CoreFactory | None = None
    ) -> None:
        super().__init__(spec, INPUTS, SideInputs(sizes, generator), generator, core)
        self.head = Readout(spec, INPUTS, head.OUTPUTS)
        shapes = decoder.SHAPES | decoder.own_shapes(len(self.head.weight), sizes.targets)
        self.decoder = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
        self.plans = _by_column(dict.fromkeys(sizes.planned, (2, decoder.WIDTH)))
        self.echo = _by_column(dict.fromkeys(sizes.numbers, (others.FEATURES, sizes.targets)))
        labels = {f"{ahead} {name}": (count, sizes.targets) for name, ahead, count in sizes.labels}
        self.label_pushes = _by_column(labels)
        self._targets, self._exact = sizes.targets, spec.training.needs_exact_gradient

        fits = core is None and spec.network.model_copy(update={"readout": "moore"}) == PRETRAINED_CORE
        of_core = ("core.", "head.weight", "decoder.link")
        self._pretrained = [name for name in pretrained() if fits or not name.startswith(of_core)]
        self._start_from(pretrained(), self._pretrained)
        if not fits:
            assert isinstance(self.embeddings, SideInputs)
            self.embeddings.randomize(generator)

    def _start_from(self, weights: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        """A Mealy machine's readouts have further rows, for the inputs."""
        for name in names:
            self.get_parameter(name).data[: len(weights[name])] = torch.tensor(weights[name])

    def readouts(self, inputs: Tensor, hidden: Tensor) -> Tensor:
        """What the head and the decoder read."""
        return torch.cat([hidden, inputs], dim=-1) if self.head.mealy else hidden

    def read_out(self, window: ForecasterWindow, inputs: Tensor, initial: Tensor, hidden: Tensor) -> Outputs:
        outputs, (origins, steps, lanes, _) = self.head(hidden, inputs), window.sampled
        has_columns = len(self.echo) or len(self.label_pushes)
        if not has_columns and not len(steps):
            return Outputs(outputs, None)
        ops, weights, targets = EXACT if self._exact else TORCH, self.weights(), window.categories[0, :, 0]
        numbers = numeric_columns(window.numbers)
        if has_columns:
            push = head.push(weights["echo"], weights["label_pushes"], numbers, window.categories[..., 1:], targets)
            outputs = outputs + (push * window.jitter)[..., None] * ops.constant(_AT_SHIFT, push)
        if not len(steps):
            return Outputs(outputs, None)

        pushes = (
            head.later_pushes(ops, weights["echo"], numbers[steps, lanes], targets[lanes]) if len(self.echo) else None
        )
        readouts = self.readouts(inputs[steps, lanes], hidden[steps, lanes])
        return Outputs(outputs, decoder.decode(ops, weights, origins, Lanes(readouts, targets[lanes], pushes)))

    def loss(self, outputs: Outputs, window: ForecasterWindow) -> Loss:
        counted = window.counted() & window.truth.isfinite()
        by_lane = step_losses(outputs.head, window.numbers, window.truth.where(counted, torch.nan))
        if outputs.answer is not None:
            origins, _, lanes, weights = window.sampled
            losses = origin_losses(outputs.answer, origins, exact=self._exact) * TORCH.constant(weights, by_lane)
            by_lane = by_lane.index_add(0, torch.from_numpy(lanes).to(by_lane.device), losses, alpha=ORIGIN_WEIGHT)
        return Loss(by_lane.sum(), by_lane.numpy(force=True).astype(np.float64), counted.sum(0).numpy(force=True))

    def weights(self) -> dict[str, Tensor]:
        """All that follows the core, as `forecasting` names it."""
        like = self.head.bias
        echo = _joined(self.echo, like, self._targets).T.unflatten(1, (len(self.echo), others.FEATURES))
        return dict(self.decoder.named_parameters(recurse=False)) | {
            "head": self.head.weight,
            "head_bias": self.head.bias,
            "plans": _joined(self.plans, like, decoder.WIDTH),
            "echo": echo,
            "label_pushes": _joined(self.label_pushes, like, self._targets),
        }

    def paces(self) -> dict[str, float]:
        def pace(name: str) -> float:
            if name.startswith("echo."):
                return ECHO_PACE * min(1, FEW_COLUMNS / len(self.echo))
            if name == "decoder.link" and name not in self._pretrained:
                return PRETRAINED_PACE
            otherwise = PRETRAINED_PACE if name in self._pretrained else 1.0
            return next((share for beginnings, share in PACES.items() if name.startswith(beginnings)), otherwise)

        return {name: pace(name) for name, _ in self.named_parameters()}

    def decay_rates(self) -> dict[str, Tensor]:
        """What was pretrained is drawn back to that, biases too. The biases of any other core are left free."""
        rates = super().decay_rates()
        return rates | {name: torch.full_like(rates[name], RETURN_RATE) for name in self._pretrained}

    def resting_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self.named_parameters()}
