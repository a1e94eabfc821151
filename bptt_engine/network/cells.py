"""The cells. Each is a few lines of elementwise arithmetic, run on tensors or compiled into the fused time loop.

A *gate* is one hidden-sized linear map. The first `input_gates` read the input and the last `hidden_gates` read the
previous output; each has a bias. A cell's state is `parts` hidden-sized vectors, of which the first is its output.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bptt_engine.sizes import CELL_SHAPES

Values = Sequence[Any]
"""Tensors, or `simd.Vector`s while a kernel is being compiled."""

_ELMAN_RADIUS = 0.9
"""Every direction of the state begins by fading at this slow rate, and none can grow."""
_RESERVOIR_INPUT_GAIN = 0.5  # Saturated units forget.
_RESERVOIR_BIAS = 0.2  # Without one, every feature is odd in the inputs.
_SHORTEST_MEMORY, _LONGEST_MEMORY = 5, 400
"""In steps, of a new LRU's units."""
_LOG_RATE_BOUNDS = -20, 5
_ANGLE_PACE = 1 / 32
"""A change of angle is multiplied by the delay, so at the weights' learning rate long memories would never settle."""


class Gate(NamedTuple):
    """Views of one gate's weights. A matrix that the gate does not read has no rows."""

    input: Tensor  # (input_size, hidden_size)
    bias: Tensor  # (hidden_size,)
    hidden: Tensor  # (hidden_size, hidden_size)


class TorchLayer(NamedTuple):
    """The same cell in torch."""

    module: type[nn.RNNBase]
    function: Callable[..., Any]
    gate_order: tuple[int, ...]  # torch's number for each of our gates


class Cell(ABC):
    """Used as a class and never instantiated, so that copies of a layer share its compiled code."""

    gates: int
    input_gates: int
    hidden_gates: int
    parts: int
    kept: int
    """How many values `step` keeps for `reverse`."""
    dynamics: int = 0
    """How many parameters of its own each unit has. They start as zeros."""
    constants: int = 0
    """How many values `unit_constants` makes of those."""
    learns: bool = True
    in_torch: TorchLayer | None = None

    @staticmethod
    @abstractmethod
    def step(gates: Values, state: Values, constants: Values) -> tuple[Values, Values]:
        """Return the next state, and what to keep."""

    @staticmethod
    @abstractmethod
    def reverse(d_next: Values, state: Values, constants: Values, kept: Values) -> tuple[Values, Values, Values]:
        """Return the gradients of `step`'s three arguments. The time loop adds what reaches the state through gates."""

    @classmethod
    def initialize(cls, gates: Sequence[Gate], generator: torch.Generator | None) -> None:
        """Draw the weights, which start as zeros."""
        for gate in gates:
            for matrix in (gate.input, gate.hidden):
                bound = max(len(matrix), 1) ** -0.5
                matrix.uniform_(-bound, bound, generator=generator)

    @classmethod
    def unit_constants(cls, dynamics: Tensor) -> Tensor:
        """What `step` needs of the units' own parameters: (dynamics, hidden_size) to (constants, hidden_size)."""
        return dynamics


class Lstm(Cell):
    input_gates, hidden_gates, parts = CELL_SHAPES["lstm"]
    gates, kept = 4, 5
    in_torch = TorchLayer(nn.LSTM, torch.lstm, (0, 1, 2, 3))

    @staticmethod
    def step(gates: Values, state: Values, constants: Values) -> tuple[Values, Values]:
        write, forget, candidate, show = gates[0].sigmoid(), gates[1].sigmoid(), gates[2].tanh(), gates[3].sigmoid()
        memory = forget * state[1] + write * candidate
        squashed = memory.tanh()
        return (show * squashed, memory), (write, forget, candidate, show, squashed)

    @staticmethod
    def reverse(d_next: Values, state: Values, constants: Values, kept: Values) -> tuple[Values, Values, Values]:
        write, forget, candidate, show, squashed = kept
        d_squashed = d_next[0] * show
        d_memory = d_next[1] + d_squashed * (1 - squashed * squashed)
        d_candidate, d_previous = d_memory * write, d_memory * forget
        d_gates = (
            d_candidate * candidate * (1 - write),
            d_previous * state[1] * (1 - forget),
            d_candidate * (1 - candidate * candidate),
            d_squashed * squashed * (1 - show),
        )
        return d_gates, (0, d_previous), ()

    @classmethod
    def initialize(cls, gates: Sequence[Gate], generator: torch.Generator | None) -> None:
        super().initialize(gates, generator)
        gates[1].bias.fill_(1)  # Remember by default.


class Gru(Cell):
    """The candidate is two gates, the first and the last, because the reset scales only what the state adds to it."""

    input_gates, hidden_gates, parts = CELL_SHAPES["gru"]
    gates = kept = 4
    in_torch = TorchLayer(nn.GRU, torch.gru, (2, 0, 1, 2))

    @staticmethod
    def step(gates: Values, state: Values, constants: Values) -> tuple[Values, Values]:
        reset, hold, recalled = gates[1].sigmoid(), gates[2].sigmoid(), gates[3]
        candidate = (gates[0] + reset * recalled).tanh()
        return (candidate + hold * (state[0] - candidate),), (reset, hold, recalled, candidate)

    @staticmethod
    def reverse(d_next: Values, state: Values, constants: Values, kept: Values) -> tuple[Values, Values, Values]:
        reset, hold, recalled, candidate = kept
        d_candidate = d_next[0] * (1 - hold)
        d_sum = d_candidate * (1 - candidate * candidate)
        d_recalled = d_sum * reset
        d_gates = d_sum, d_recalled * recalled * (1 - reset), d_candidate * hold * (state[0] - candidate), d_recalled
        return d_gates, (d_next[0] * hold,), ()

    @classmethod
    def initialize(cls, gates: Sequence[Gate], generator: torch.Generator | None) -> None:
        super().initialize(gates, generator)
        gates[2].bias.fill_(1)  # Remember by default.


class Elman(Cell):
    input_gates, hidden_gates, parts = CELL_SHAPES["elman"]
    gates = kept = 1
    in_torch = TorchLayer(nn.RNN, torch.rnn_tanh, (0,))

    @staticmethod
    def step(gates: Values, state: Values, constants: Values) -> tuple[Values, Values]:
        output = gates[0].tanh()
        return (output,), (output,)

    @staticmethod
    def reverse(d_next: Values, state: Values, constants: Values, kept: Values) -> tuple[Values, Values, Values]:
        return (d_next[0] * (1 - kept[0] * kept[0]),), (0,), ()

    @classmethod
    def initialize(cls, gates: Sequence[Gate], generator: torch.Generator | None) -> None:
        super().initialize(gates, generator)
        nn.init.orthogonal_(gates[0].hidden, gain=_ELMAN_RADIUS, generator=generator)


class Reservoir(Elman):
    """An echo state network: an Elman layer whose weights stay as they were drawn."""

    learns = False

    @classmethod
    def initialize(cls, gates: Sequence[Gate], generator: torch.Generator | None) -> None:
        super().initialize(gates, generator)
        gates[0].input.mul_(_RESERVOIR_INPUT_GAIN)
        gates[0].bias.uniform_(-_RESERVOIR_BIAS, _RESERVOIR_BIAS, generator=generator)


class Lru(Cell):
    """A linear recurrent unit: each unit is a complex number that turns, fades and adds its input.

    The state is (output, real, imaginary), where the output is the tanh of the real part. A unit's parameters shift the
    logarithm of its rate of fading, so that no value is unstable, and the angle that it turns in a step. Being shifts,
    they decay towards a good spread of memories rather than towards none.
    """

    input_gates, hidden_gates, parts = CELL_SHAPES["lru"]
    gates = dynamics = 2
    kept = constants = 3

    @staticmethod
    def step(gates: Values, state: Values, constants: Values) -> tuple[Values, Values]:
        cosine, sine, gain = constants
        real = cosine * state[1] - sine * state[2] + gain * gates[0]
        imaginary = sine * state[1] + cosine * state[2] + gain * gates[1]
        output = real.tanh()
        return (output, real, imaginary), (output, *gates)

    @staticmethod
    def reverse(d_next: Values, state: Values, constants: Values, kept: Values) -> tuple[Values, Values, Values]:
        cosine, sine, gain = constants
        d_real, d_imaginary = d_next[1] + d_next[0] * (1 - kept[0] * kept[0]), d_next[2]
        d_state = 0, cosine * d_real + sine * d_imaginary, cosine * d_imaginary - sine * d_real
        d_constants = (
            d_real * state[1] + d_imaginary * state[2],
            d_imaginary * state[1] - d_real * state[2],
            d_real * kept[1] + d_imaginary * kept[2],
        )
        return (gain * d_real, gain * d_imaginary), d_state, d_constants

    @classmethod
    def unit_constants(cls, dynamics: Tensor) -> Tensor:
        start, scale = _lru_origin(dynamics.shape[1], dynamics.dtype, dynamics.device)
        log_rate, angle = torch.addcmul(start, scale, dynamics)
        log_radius = -log_rate.clamp(*_LOG_RATE_BOUNDS).exp()
        radius = log_radius.exp()
        gain = (-torch.expm1(2 * log_radius)).sqrt()  # White noise leaves every unit with the same variance.
        return torch.stack([radius * angle.cos(), radius * angle.sin(), gain])


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _lru_origin(units: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where units start, and how far their parameters move them. Stored weights are relative to both."""
    places = torch.arange(units, dtype=torch.float64) + 0.5
    # Angles cover all frequencies evenly, and the golden ratio gives every band memories of all lengths.
    spread = (places * (math.sqrt(5) - 1) / 2).frac()
    log_memory = math.log(_SHORTEST_MEMORY) + math.log(_LONGEST_MEMORY / _SHORTEST_MEMORY) * spread
    start = torch.stack([-log_memory, math.pi * places / units])
    return start.to(device, dtype), torch.tensor([[1], [_ANGLE_PACE]], dtype=dtype, device=device)


CELLS: dict[str, type[Cell]] = {"lstm": Lstm, "gru": Gru, "elman": Elman, "lru": Lru, "reservoir": Reservoir}
