"""Real-time recurrent learning, a window at a time, for one `elman` or `lru` layer.

A lane's *sensitivity* is the derivative of its state by the weights. Backpropagation within a window, plus the
gradient of the window's first state times that sensitivity, is the gradient through the lane's whole past.
All zeros is the sensitivity of a fresh state.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bptt_engine.network.layer import Layer
from bptt_engine.network.recurrent import Recurrent


def sensitivity_size(core: Recurrent) -> int:
    """Floats in one lane's sensitivity."""
    layer = _only_layer(core)
    if core.cell == "elman":
        return core.hidden_size * layer.weight.numel()
    return (core.input_size + 2) * core.hidden_size * 2


def attach(core: Recurrent, state: Tensor, sensitivity: Tensor) -> Tensor:
    """Return `state`, such that its gradient flows on into the core's weights as if through all earlier steps."""
    layer = _only_layer(core)
    if core.cell == "elman":
        return _AttachDense.apply(state, sensitivity, layer.weight)
    return _AttachDiagonal.apply(state, sensitivity, layer.weight, layer.constants())


@torch.no_grad()
def carry(core: Recurrent, inputs: Tensor, state: Tensor, sensitivity: Tensor, lengths: np.ndarray | None) -> Tensor:
    """Return the sensitivities after a window, (lanes, sensitivity_size), from the state and those before it."""
    layer = _only_layer(core)
    lengths = core.check_window(inputs, state, lengths)
    reads = torch.nn.functional.pad(inputs, (0, 1), value=layer.layout.bias)
    if core.cell == "elman":
        states = torch.cat([state[None], core.run(inputs, state, lengths)[0]])
        return _carry_dense(layer, reads, states, sensitivity, lengths)
    return _carry_diagonal(layer, reads, state, sensitivity, lengths)


def _only_layer(core: Recurrent) -> Layer:
    if core.cell not in ("elman", "lru") or len(core.layers) > 1:
        raise ValueError(f"RTRL needs one elman or lru layer, not {len(core.layers)} of {core.cell}.")
    return core.stack[0]


class _AttachDense(torch.autograd.Function):
    """A lane's sensitivity is its whole Jacobian: (hidden, *weight.shape)."""

    @staticmethod
    def forward(context: Any, state: Tensor, sensitivity: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(sensitivity, weight)
        return state.clone()

    @staticmethod
    def backward(context: Any, d_state: Tensor) -> tuple[Tensor | None, ...]:
        sensitivity, weight = context.saved_tensors
        return d_state, None, (d_state.flatten() @ sensitivity.reshape(-1, weight.numel())).view_as(weight)


def _carry_dense(layer: Layer, inputs: Tensor, states: Tensor, sensitivity: Tensor, lengths: np.ndarray) -> Tensor:
    """Walk the Jacobian of the last state back through the window, so the costly product is once a window."""
    state, outputs = states[0], states[1:]
    steps, lanes, hidden = outputs.shape
    live = torch.from_numpy(np.arange(steps)[:, None, None] < lengths[:, None]).to(state.device)
    reads = torch.cat([inputs, states[:-1]], dim=2).where(live, 0)
    slopes = (1 - outputs.square()).where(live, 0)
    recurrence = layer.gates(layer.weight)[0].hidden.T
    jacobian = torch.eye(hidden, dtype=state.dtype, device=state.device).expand(lanes, -1, -1)
    by_gates = state.new_empty(lanes, hidden, steps, hidden)
    for step in reversed(range(steps)):
        by_gates[:, :, step] = by_gate = jacobian * slopes[step, :, None]
        jacobian = (by_gate @ recurrence).where(live[step, :, None], jacobian)
    fresh = torch.einsum("tlk,litj->likj", reads, by_gates).flatten(2)
    return fresh.baddbmm_(jacobian, sensitivity.unflatten(1, (hidden, -1))).flatten(1)


def _copy_traces(sensitivity: Tensor, hidden: int) -> Tensor:
    """An `lru` unit follows `memory = factor * memory + gain * (reads @ matrix)`, in complex numbers.

    Its sensitivity is a *trace* of each read (the inputs, then the bias's 1) and lastly of its own memory: the sum of
    past values, each faded by `factor` since. The result is complex, (lanes, reads + 1, hidden).
    """
    return torch.view_as_complex(sensitivity.clone(memory_format=torch.contiguous_format).unflatten(1, (-1, hidden, 2)))


class _AttachDiagonal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, state: Tensor, sensitivity: Tensor, weight: Tensor, constants: Tensor) -> Tensor:
        context.save_for_backward(state, sensitivity, weight, constants)
        return state.clone()

    @staticmethod
    def backward(context: Any, d_state: Tensor) -> tuple[Tensor | None, ...]:
        state, sensitivity, weight, constants = context.saved_tensors
        hidden = weight.shape[1]
        d_output, d_real, d_imaginary = d_state.chunk(3, dim=1)
        conjugate = torch.complex(d_real + d_output * (1 - state[:, :hidden].square()), -d_imaginary)
        credit = _copy_traces(sensitivity, hidden).mul_(conjugate[:, None]).sum(0)
        by_part = torch.stack([credit.real, -credit.imag])
        by_read = by_part[:, :-1].flatten(0, 1)
        d_constants = torch.cat([by_part[:, -1], (by_read * weight).sum(0, keepdim=True)])
        return d_state, None, by_read * constants[2], d_constants


def _carry_diagonal(layer: Layer, reads: Tensor, state: Tensor, sensitivity: Tensor, lengths: np.ndarray) -> Tensor:
    """The recurrence is linear, so a window is a product with the powers of each unit's factor."""
    (steps, lanes, _), hidden, constants = reads.shape, layer.layout.hidden, layer.constants()
    assert constants is not None
    cosine, sine, gain = constants
    powers = torch.complex(cosine, sine).repeat(steps + 1, 1)
    powers[0] = 1
    powers.cumprod_(0)
    slopes = torch.arange(steps + 1, device=reads.device)[:, None] * powers.roll(1, 0)  # The powers' derivatives.

    counts = torch.tensor(lengths, device=reads.device)
    sources = counts[:, None] - torch.arange(1, steps + 1, device=reads.device)
    newest_first = reads[sources, torch.arange(lanes, device=reads.device)[:, None]].where(sources[..., None] >= 0, 0)

    def times(real: Tensor, matrix: Tensor) -> Tensor:
        return torch.view_as_complex((real @ torch.view_as_real(matrix).flatten(1)).unflatten(2, (hidden, 2)))

    drives = times(newest_first, gain * torch.complex(*layer.weight.chunk(2)))
    traces = _copy_traces(sensitivity, hidden).mul_(powers[counts, None])
    traces[:, :-1].add_(times(newest_first.mT, powers[:-1]))
    traces[:, -1].add_(drives.mul_(slopes[:-1]).sum(1) + slopes[counts] * torch.complex(*state.chunk(3, dim=1)[1:]))
    return torch.view_as_real(traces).flatten(1)
