"""One layer's weights, and the same layer in torch's own operations for any precision and device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bptt_engine.network.cells import Cell, Gate, TorchLayer
from bptt_engine.network.fused import lay_out
from bptt_engine.network.loop import gate_span


class Layer(nn.Module):
    """`weight` stacks each gate's input matrix, bias and hidden matrix, as the kernels read them."""

    dynamics: nn.Parameter | None

    def __init__(self, cell: type[Cell], input_size: int, hidden_size: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.cell = cell
        self.layout = lay_out(cell, input_size, hidden_size, bias=True)
        weight = torch.zeros(self.layout.weights // hidden_size, hidden_size)
        cell.initialize(self.gates(weight), generator)
        self.weight = nn.Parameter(weight, requires_grad=cell.learns)
        dynamics = nn.Parameter(torch.zeros(cell.dynamics, hidden_size))
        self.register_parameter("dynamics", dynamics if cell.dynamics else None)

    def constants(self) -> Tensor | None:
        """What the cell needs of each unit's own parameters, if it has any."""
        if not self.cell.constants or self.dynamics is None:
            return None
        return self.cell.unit_constants(self.dynamics).to(self.weight.dtype)

    def gates(self, weight: Tensor) -> list[Gate]:
        """Name the parts of this layer's weight, or of anything shaped like it."""
        gates, row = [], 0
        for gate in range(self.cell.gates):
            start, rows, _ = gate_span(self.layout, gate)
            bias = row + self.layout.inputs - start
            gates.append(Gate(weight[row:bias], weight[bias], weight[bias + 1 : row + rows]))
            row += rows
        return gates

    @torch.no_grad()
    def load_torch_weights(self, order: Sequence[int], weights: Sequence[Tensor]) -> None:
        """Copy one layer of a torch module's `all_weights`."""
        from_input, from_hidden, *biases = (weight.split(self.layout.hidden) for weight in weights)
        self.layout = self.layout._replace(bias=int(bool(biases)))
        self.weight.zero_()
        for gate, theirs in zip(self.gates(self.weight), order, strict=True):
            for side, (matrix, source) in enumerate(((gate.input, from_input), (gate.hidden, from_hidden))):
                if len(matrix):
                    matrix.copy_(source[theirs].T)
                    gate.bias.add_(biases[side][theirs] if biases else 0)

    def run_in_torch(self, inputs: Tensor, state: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final state."""
        steps, lanes, _ = inputs.shape
        if not steps or not lanes:
            return inputs.new_zeros(steps, lanes, self.layout.hidden), state.clone()
        gates = self.gates(self.weight)
        if not self.layout.bias:
            gates = [gate._replace(bias=torch.zeros_like(gate.bias)) for gate in gates]
        live = (torch.arange(steps)[:, None] < torch.tensor(lengths)).to(inputs.device)[..., None]
        inputs = inputs.where(live, 0)
        if self.cell.in_torch:
            outputs, final = self._run_torch_layer(self.cell.in_torch, gates, inputs, state, lengths)
        else:
            outputs, final = self._run_steps(gates, inputs, state, live)
        return outputs.where(live, 0), final.where(live[0], state)

    def _run_steps(self, gates: list[Gate], inputs: Tensor, state: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        constants = self.constants()
        per_unit = () if constants is None else constants.unbind()
        outputs = []
        for values, is_live in zip(inputs, live, strict=True):
            parts = state.split(self.layout.hidden, dim=1)
            sums = [
                values[:, : len(gate.input)] @ gate.input + gate.bias + parts[0][:, : len(gate.hidden)] @ gate.hidden
                for gate in gates
            ]
            stepped, _ = self.cell.step(sums, parts, per_unit)
            state = torch.cat(list(stepped), dim=1).where(is_live, state)
            outputs.append(stepped[0])
        return torch.stack(outputs), state

    @staticmethod
    def torch_weights(layer: TorchLayer, gates: list[Gate]) -> list[Tensor]:
        """As one layer of a torch module's `all_weights`."""
        ordered = [gates[ours] for ours in np.argsort(layer.gate_order, kind="stable")]
        reads_input = [gate for gate in ordered if len(gate.input)]
        reads_hidden = [gate for gate in ordered if len(gate.hidden)]
        return [
            torch.cat([gate.input.T for gate in reads_input]),
            torch.cat([gate.hidden.T for gate in reads_hidden]),
            torch.cat([gate.bias for gate in reads_input]),
            torch.cat([torch.zeros_like(gate.bias) if len(gate.input) else gate.bias for gate in reads_hidden]),
        ]

    def _run_torch_layer(
        self, layer: TorchLayer, gates: list[Gate], inputs: Tensor, state: Tensor, lengths: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Lanes of no length take one step here, which the caller discards."""
        apart = self.torch_weights(layer, gates)
        # cuDNN reads weights in place only if they lie end to end.
        joined = torch.cat([weight.flatten() for weight in apart]).split([weight.numel() for weight in apart])
        weights = [flat.view_as(weight) for flat, weight in zip(joined, apart, strict=True)]
        packed = pack_padded_sequence(inputs, torch.tensor(lengths).clamp(min=1), enforce_sorted=False)
        parts = [part[None].contiguous() for part in state[packed.sorted_indices].split(self.layout.hidden, dim=1)]
        options = True, 1, 0.0, torch.is_grad_enabled(), False  # Biases, layers, dropout, training, two directions.
        data, *final = layer.function(
            packed.data, packed.batch_sizes, parts if len(parts) > 1 else parts[0], weights, *options
        )
        outputs, _ = pad_packed_sequence(packed._replace(data=data), total_length=len(inputs))
        return outputs, torch.cat(final, dim=2)[0, packed.unsorted_indices]
