"""A network's recurrent core: the fused layers, or a cell of the user's own behind the same interface."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bptt_engine.errors import DataError
from bptt_engine.network.cells import CELLS
from bptt_engine.network.recurrent import Recurrent
from bptt_engine.spec import CELL_GROUP, NetworkSpec, installed_cells

CoreFactory = Callable[[int, int], nn.Module]
"""From an input size and a hidden size to a module that is called as `torch.nn.GRU` is."""

_CONTRACT = (
    "A core is called as torch's recurrent layers are: module(inputs, state) returns (outputs, state), for inputs "
    "shaped (steps, lanes, input_size) and outputs shaped (steps, lanes, hidden_size). The first state is None."
)
_TRIAL_STEPS, _TRIAL_LANES = 5, 3
_TRIAL_TOLERANCE = 1e-3


class _StatePart(NamedTuple):
    """One tensor of a cell's state."""

    lane_axis: int
    shape: torch.Size
    """Without that axis."""
    dtype: torch.dtype


class OwnLayer(nn.Module):
    """A user's cell, with its state packed into one row of floats a lane.

    A row holds the last output, a one, and then the cell's own state. All zeros is a fresh lane, for which the cell
    is given None, so that it may begin from whatever it likes.
    """

    def __init__(self, factory: CoreFactory, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.cell = factory(input_size, hidden_size)
        self.hidden_size = hidden_size
        self._parts, self._structure = _inspect(self.cell, input_size, hidden_size)
        self._sizes = [part.shape.numel() * (1 + part.dtype.is_complex) for part in self._parts]
        self.state_size = hidden_size + 1 + sum(self._sizes)

    def forward(self, inputs: Tensor, state: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """The cell knows no lengths, so it is called again for the lanes that go on wherever one stops."""
        steps, lanes, _ = inputs.shape
        started = (state[:, self.hidden_size] != 0).cpu().numpy()
        if (lengths == steps).all() and (started == started[0]).all():
            return self._run(inputs, state, fresh=not started[0])

        stretches, first = [], 0
        for stop in np.unique(lengths[lengths > 0]).tolist():
            outputs = inputs.new_zeros(stop - first, lanes, self.hidden_size)
            for fresh in (True, False):
                if len(chosen := np.flatnonzero((lengths >= stop) & (started != fresh))):
                    index = torch.from_numpy(chosen).to(inputs.device)
                    found, final = self._run(inputs[first:stop, index], state[index], fresh=fresh)
                    outputs = outputs.index_copy(1, index, found)
                    state = state.index_copy(0, index, final)
            stretches.append(outputs)
            started[:], first = True, stop
        stretches.append(inputs.new_zeros(steps - first, lanes, self.hidden_size))
        return torch.cat(stretches), state

    def _run(self, inputs: Tensor, state: Tensor, *, fresh: bool) -> tuple[Tensor, Tensor]:
        outputs, final = self.cell(inputs, None if fresh else self._unpack(state))
        packed = [outputs[-1], torch.ones_like(outputs[-1, :, :1])]
        for part, tensor in zip(self._parts, _tensors(final), strict=True):
            tensor = tensor.movedim(part.lane_axis, 0)
            floats = torch.stack([tensor.real, tensor.imag], dim=-1) if part.dtype.is_complex else tensor
            packed.append(floats.reshape(len(floats), -1).to(outputs.dtype))
        return outputs, torch.cat(packed, dim=1)

    def _unpack(self, state: Tensor) -> Any:
        tensors = []
        for part, floats in zip(self._parts, state[:, self.hidden_size + 1 :].split(self._sizes, dim=1), strict=True):
            if part.dtype.is_complex:
                floats = torch.complex(floats[:, 0::2], floats[:, 1::2])
            elif not part.dtype.is_floating_point:
                floats = floats.round().to(part.dtype)
            tensors.append(floats.reshape(len(state), *part.shape).movedim(0, part.lane_axis).contiguous())
        return pytree.tree_unflatten(tensors, self._structure) if tensors else None


class OwnCore(nn.Module):
    """A stack of a user's cells, which a network runs as it does `Recurrent`."""

    def __init__(self, factory: CoreFactory, input_size: int, hidden_size: int, layers: int = 1) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        stack = [OwnLayer(factory, size, hidden_size) for size in [input_size] + [hidden_size] * (layers - 1)]
        self.layers = nn.ModuleList(stack)
        self._sizes = [layer.state_size for layer in stack]
        self.state_size = sum(self._sizes)

    def run(self, inputs: Tensor, state: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        finals = []
        for layer, initial in zip(self.layers, state.split(self._sizes, dim=1), strict=True):
            inputs, final = layer(inputs, initial, lengths)
            finals.append(final)
        return inputs, torch.cat(finals, dim=1)

    def hidden(self, state: Tensor) -> Tensor:
        start = self.state_size - self._sizes[-1]
        return state[..., start : start + self.hidden_size]

    def zero_biases(self, by_parameter: Mapping[str, Tensor]) -> None:
        for name, _ in self.named_parameters():
            if name.rpartition(".")[2].startswith("bias"):
                by_parameter[name].zero_()


Core = Recurrent | OwnCore


def build_core(spec: NetworkSpec, input_size: int, generator: torch.Generator, factory: CoreFactory | None) -> Core:
    if factory is None and spec.cell in CELLS:
        return Recurrent(spec.cell, input_size, spec.hidden_size, spec.layers, generator=generator)
    # The cell draws its weights from torch's global generator, which is the user's too.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        return OwnCore(factory or _installed_cell(spec.cell), input_size, spec.hidden_size, spec.layers)


def _installed_cell(name: str) -> CoreFactory:
    if name not in (cells := installed_cells()):
        raise ImportError(f"The cell {name!r} is not installed here. Install the package that has it in {CELL_GROUP}.")
    return cells[name].load()


def _tensors(state: Any) -> list[Tensor]:
    return [] if state is None else pytree.tree_leaves(state)


@torch.no_grad()
def _inspect(cell: nn.Module, input_size: int, hidden_size: int) -> tuple[list[_StatePart], pytree.TreeSpec]:
    """Find where the lanes lie in a cell's state, and refuse a cell that could not follow a stream."""
    name = type(cell).__name__

    def refuse(fault: str) -> DataError:
        return DataError(f"The core {name} {fault}. {_CONTRACT}")

    def call(inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        try:
            answer = cell(inputs, state)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise refuse(f"failed on inputs shaped {tuple(inputs.shape)}: {error}") from error
        if not isinstance(answer, tuple) or len(answer) != 2 or not all(map(torch.is_tensor, _tensors(answer[1]))):
            raise refuse("does not return its outputs and a state of tensors")
        if (shape := tuple(answer[0].shape)) != (*inputs.shape[:2], hidden_size):
            raise refuse(f"gave outputs shaped {shape}, not {(*inputs.shape[:2], hidden_size)}")
        return answer

    if not isinstance(cell, nn.Module):
        raise refuse("is no torch.nn.Module")
    if any(weight.dtype != torch.float32 for weight in cell.parameters()):
        raise refuse("has parameters that are not float32; keep a complex one as its two parts")

    cell.eval()
    inputs = torch.randn(_TRIAL_STEPS, _TRIAL_LANES, input_size)
    whole, state = call(inputs, None)
    opening, lone_state = call(inputs[:2, :1], None)
    parts = []
    for many, lone in zip(_tensors(state), _tensors(lone_state), strict=True):
        axes = [axis for axis, sizes in enumerate(zip(many.shape, lone.shape, strict=False)) if len(set(sizes)) > 1]
        if many.ndim != lone.ndim or [many.shape[axis] for axis in axes] != [_TRIAL_LANES]:
            raise refuse("has a state whose size is not fixed for each lane, or is batch_first")
        parts.append(_StatePart(axes[0], many.select(axes[0], 0).shape, many.dtype))
    continued = torch.cat([opening, call(inputs[2:, :1], lone_state)[0]])
    if not torch.allclose(continued, whole[:, :1], atol=_TRIAL_TOLERANCE, rtol=_TRIAL_TOLERANCE):
        raise refuse("gives a lane other outputs when it runs alone or in parts; it must read only that lane's past")
    cell.train()
    return parts, pytree.tree_structure(state)
