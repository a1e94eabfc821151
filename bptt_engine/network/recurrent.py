"""A stack of recurrent layers, as a torch module."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.network import fused, loop
from bptt_engine.network.cells import CELLS
from bptt_engine.network.layer import Layer

State = Tensor | tuple[Tensor, ...]


class Recurrent(nn.Module):
    """Stacked `lstm`, `gru`, `elman`, `lru` or `reservoir` layers.

    float32 on the CPU runs on fused kernels, where a lane's results do not depend, to the bit, on the other lanes or
    on how its steps are cut into calls. Other precisions and devices run on torch's operations.

    >>> layer = Recurrent.from_torch(torch.nn.LSTM(8, 64))
    >>> outputs, (h, c) = layer(torch.zeros(100, 4, 8))
    >>> outputs.shape, h.shape
    (torch.Size([100, 4, 64]), torch.Size([1, 4, 64]))
    """

    state_size: int
    """Floats in one lane's packed state. All zeros is a fresh state."""

    def __init__(
        self, cell: str, input_size: int, hidden_size: int, layers: int = 1, *, generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        if cell not in CELLS:
            raise ValueError(f"There is no cell {cell!r}. Choose one of {', '.join(CELLS)}.")
        if min(input_size, hidden_size, layers) < 1:
            raise ValueError(
                f"input_size, hidden_size and layers must be at least 1, not {input_size}, {hidden_size} and {layers}."
            )
        self.cell, self.input_size, self.hidden_size = cell, input_size, hidden_size
        self.state_size = layers * CELLS[cell].parts * hidden_size
        sizes = [input_size] + [hidden_size] * (layers - 1)
        self.layers = nn.ModuleList(Layer(CELLS[cell], size, hidden_size, generator) for size in sizes)

    @classmethod
    def from_torch(cls, layer: nn.Module) -> Self:
        """Copy a `torch.nn.LSTM`, `GRU` or `RNN`. Where torch adds two biases, the copy holds their sum."""
        for name, cell in CELLS.items():
            if cell.in_torch and isinstance(layer, cell.in_torch.module):
                _check_supported(layer)
                weights = [weight for level in layer.all_weights for weight in level]
                copy = cls(name, layer.input_size, layer.hidden_size, layer.num_layers, generator=torch.Generator())
                copy.to(weights[0].device, weights[0].dtype).requires_grad_(weights[0].requires_grad)
                for ours, theirs in zip(copy.stack, layer.all_weights, strict=True):
                    ours.load_torch_weights(cell.in_torch.gate_order, theirs)
                return copy
        raise TypeError(f"from_torch copies a torch.nn.LSTM, GRU or RNN, not a {type(layer).__name__}.")

    def to_torch(self) -> nn.RNNBase:
        """A `torch.nn.LSTM`, `GRU` or `RNN` with a copy of these weights. Its first bias holds the sum of its two."""
        in_torch, first = CELLS[self.cell].in_torch, self.stack[0]
        if in_torch is None:
            raise ValueError(f"torch has no layer like {self.cell!r}. This module is a torch module as it is.")
        module: Any = in_torch.module
        options = {"bias": bool(first.layout.bias), "dtype": first.weight.dtype}
        # On the meta device nothing is drawn, so torch's random state stays as it is.
        copy = module(self.input_size, self.hidden_size, len(self.layers), device="meta", **options)
        copy.to_empty(device=first.weight.device)
        with torch.no_grad():
            for ours, theirs in zip(self.stack, copy.all_weights, strict=True):
                for weight, target in zip(ours.torch_weights(in_torch, ours.gates(ours.weight)), theirs, strict=False):
                    target.copy_(weight)
        return copy.requires_grad_(first.weight.requires_grad)

    def zero_biases(self, by_parameter: Mapping[str, Tensor]) -> None:
        """In tensors shaped like the parameters of these names, set to zero what stands for a bias."""
        for index, layer in enumerate(self.stack):
            for gate in layer.gates(by_parameter[f"layers.{index}.weight"]):
                gate.bias.zero_()

    @property
    def stack(self) -> list[Layer]:
        """`layers`, typed."""
        return list(self.layers)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return f"{self.cell!r}, {self.input_size}, {self.hidden_size}"

    def forward(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Return the outputs and the state to go on from, shaped as torch's layers shape them.

        inputs: (steps, lanes, input_size)
        state: (layers, lanes, hidden_size); a tuple of two for `lstm` and of three for `lru`
        """
        self._check_inputs(inputs)
        count, lanes = CELLS[self.cell].parts, inputs.shape[1]
        shape = self.state_size // (count * self.hidden_size), lanes, self.hidden_size
        if state is None:
            packed = inputs.new_zeros(lanes, self.state_size)
        else:
            parts = [state] if isinstance(state, Tensor) else list(state)
            found = [tuple(part.shape) for part in parts]
            if found != [shape] * count:
                raise ValueError(
                    f"This {self.cell} layer's state is {count} of shape {shape}, but it was given {found}."
                )
            packed = torch.stack(parts, dim=2).transpose(0, 1).reshape(lanes, self.state_size)
        outputs, packed = self.run(inputs, packed)
        packed, strides = packed.contiguous(), (count * self.hidden_size, self.state_size, 1)
        final = [packed.as_strided(shape, strides, part * self.hidden_size) for part in range(count)]
        return outputs, tuple(final) if count > 1 else final[0]

    def run(self, inputs: Tensor, state: Tensor, lengths: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Return the top layer's outputs and the new packed state.

        Past a lane's length its state stays, its outputs are zero and its inputs get no gradient.

        inputs: (steps, lanes, input_size)
        state: (lanes, state_size)
        lengths: (lanes,) integers in any order; None means all steps
        outputs: (steps, lanes, hidden_size)
        """
        lengths = self.check_window(inputs, state, lengths)
        stack, finals = self.stack, []
        if len(stack) == 1:
            return self._run_layer(stack[0], inputs, state, lengths)
        for layer, initial in zip(stack, state.chunk(len(stack), dim=1), strict=True):
            inputs, final = self._run_layer(layer, inputs, initial, lengths)
            finals.append(final)
        return inputs, torch.cat(finals, dim=1)

    def hidden(self, state: Tensor) -> Tensor:
        """The top layer's last output, (lanes, hidden_size), as a view of a packed state."""
        start = self.state_size - CELLS[self.cell].parts * self.hidden_size
        return state[..., start : start + self.hidden_size]

    def check_window(self, inputs: Tensor, state: Tensor, lengths: np.ndarray | None) -> np.ndarray:
        """Refuse what `run` cannot take, and return the lengths as int64."""
        self._check_inputs(inputs)
        steps, lanes, _ = inputs.shape
        if state.shape != (lanes, self.state_size):
            raise ValueError(f"The state must be shaped {(lanes, self.state_size)}, not {tuple(state.shape)}.")
        if lengths is None:
            return np.full(lanes, steps, np.int64)
        lengths = np.asarray(lengths).astype(np.int64, casting="safe", copy=False)
        if lengths.shape != (lanes,) or not loop.are_within(lengths, steps):
            raise ValueError(f"lengths must be {lanes} integers, one a lane, each from 0 to {steps}.")
        return lengths

    def _run_layer(self, layer: Layer, inputs: Tensor, state: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        weight = layer.weight
        on_cpu = weight.is_cpu and inputs.is_cpu and state.is_cpu
        on_one_device = on_cpu or inputs.device == state.device == weight.device
        if not (on_one_device and inputs.dtype == state.dtype == weight.dtype):
            found = ", ".join(f"{tensor.dtype} on {tensor.device}" for tensor in (inputs, state, weight))
            raise ValueError(f"Inputs, state and weights must match, but are {found}. Convert them with .to().")
        if on_cpu and weight.dtype == torch.float32:
            plan = fused.plan(layer.cell, layer.layout, inputs.shape[0], lengths)
            return plan.run(inputs, state, weight, layer.constants())
        return layer.run_in_torch(inputs, state, lengths)

    def _check_inputs(self, inputs: Tensor) -> None:
        if not isinstance(inputs, Tensor) or inputs.ndim != 3 or inputs.shape[2] != self.input_size:
            found = tuple(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
            raise ValueError(f"Inputs must be a tensor shaped (steps, lanes, {self.input_size}), not {found}.")


def _check_supported(layer: nn.RNNBase) -> None:
    mixed = len({weight.requires_grad for weight in layer.parameters()}) > 1
    faults = {
        "is bidirectional: a stream has no future to read, so use one direction": layer.bidirectional,
        "has batch_first=True: set it to False and pass (steps, lanes, features)": layer.batch_first,
        "has a projection: use proj_size=0": layer.proj_size > 0,
        "has dropout between its layers: set its dropout to 0": layer.dropout > 0 and layer.num_layers > 1,
        "uses relu: only nonlinearity='tanh' is supported": layer.mode == "RNN_RELU",
        "has some weights frozen: the copy joins them, so freeze all or none": mixed,
    }
    for fault, found in faults.items():
        if found:
            raise ValueError(f"This {type(layer).__name__} cannot be copied, because it {fault}.")
