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
        shadow = sensitivity.unflatten(1, (core.hidden_size, -1)) @ layer.weight.flatten()
    else:
        traces, by_factor = _split_lru(core, sensitivity)
        factor, gain, matrix = _complex_lru(layer)
        memory = gain * (traces * matrix).sum(1) + by_factor * factor
        slope = 1 - core.hidden(state.detach()).square()
        shadow = torch.cat([slope * memory.real, memory.real, memory.imag], dim=1)
    return _Graft.apply(state, shadow)


@torch.no_grad()
def carry(core: Recurrent, inputs: Tensor, state: Tensor, sensitivity: Tensor, lengths: np.ndarray | None) -> Tensor:
    """Return the sensitivities after a window, (lanes, sensitivity_size), from the state and those before it."""
    layer = _only_layer(core)
    steps, lanes, _ = inputs.shape
    counts = torch.tensor(np.full(lanes, steps) if lengths is None else lengths, device=inputs.device)
    if not steps:
        return sensitivity.clone()
    if core.cell == "elman":
        outputs, _ = core.run(inputs, state, lengths)
        return _carry_dense(layer, _with_bias(layer, inputs), outputs, state, sensitivity, counts)
    return _carry_diagonal(core, _with_bias(layer, inputs), state, sensitivity, counts)


class _Graft(torch.autograd.Function):
    """The value of `state`, and the derivatives of `shadow` too."""

    @staticmethod
    def forward(context: Any, state: Tensor, shadow: Tensor) -> Tensor:
        return state.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def _only_layer(core: Recurrent) -> Layer:
    if core.cell not in ("elman", "lru") or len(core.layers) > 1:
        raise ValueError(f"RTRL needs one elman or lru layer, not {len(core.layers)} of {core.cell}.")
    return core.stack[0]


def _with_bias(layer: Layer, inputs: Tensor) -> Tensor:
    return torch.nn.functional.pad(inputs, (0, 1), value=layer.layout.bias)


def _carry_dense(
    layer: Layer, inputs: Tensor, outputs: Tensor, state: Tensor, sensitivity: Tensor, counts: Tensor
) -> Tensor:
    """Walk the Jacobian of the last state back through the window, so the costly product is once a window."""
    steps, lanes, hidden = outputs.shape
    live = torch.arange(steps, device=counts.device)[:, None, None] < counts[:, None]
    reads = torch.cat([inputs, torch.cat([state[None], outputs[:-1]])], dim=2).where(live, 0)
    slopes = (1 - outputs.square()).where(live, 0)
    recurrence = layer.gates(layer.weight)[0].hidden.T
    jacobian = torch.eye(hidden, dtype=state.dtype, device=state.device).expand(lanes, -1, -1)
    by_gates = state.new_empty(lanes, hidden, steps, hidden)
    for step in reversed(range(steps)):
        by_gates[:, :, step] = by_gate = jacobian * slopes[step, :, None]
        jacobian = (by_gate @ recurrence).where(live[step, :, None], jacobian)
    fresh = torch.einsum("tlk,litj->likj", reads, by_gates).flatten(2)
    return torch.baddbmm(fresh, jacobian, sensitivity.unflatten(1, (hidden, -1))).flatten(1)


def _split_lru(core: Recurrent, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit's fading sums of the inputs, (lanes, inputs + 1, hidden), and its derivative by its own factor."""
    values = torch.complex(*sensitivity.unflatten(1, (2, -1, core.hidden_size)).unbind(1))
    return values[:, :-1], values[:, -1]


def _complex_lru(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """The terms of `memory = factor * memory + gain * (inputs @ matrix)`."""
    constants = layer.constants()
    assert constants is not None
    cosine, sine, gain = constants
    return torch.complex(cosine, sine), gain, torch.complex(*layer.weight.chunk(2))


def _carry_diagonal(core: Recurrent, inputs: Tensor, state: Tensor, sensitivity: Tensor, counts: Tensor) -> Tensor:
    """The recurrence is linear, so a window is one product with the powers of each unit's factor."""
    steps, lanes, _ = inputs.shape
    factor, gain, matrix = _complex_lru(core.stack[0])
    traces, by_factor = _split_lru(core, sensitivity)
    ages = torch.arange(steps + 1, device=counts.device)
    powers = torch.cat([torch.ones_like(factor)[None], factor.expand(steps, -1)]).cumprod(0)
    slopes = ages[:, None] * powers.roll(1, 0)  # The derivatives of the powers.

    sources = counts[:, None] - 1 - ages[:-1]
    newest_first = inputs[sources, torch.arange(lanes, device=counts.device)[:, None]].where(sources[..., None] >= 0, 0)
    kernels = torch.view_as_real(torch.cat([powers[:-1], slopes[:-1]], dim=1)).flatten(1)
    sums, slope_sums = torch.view_as_complex((newest_first.mT @ kernels).unflatten(2, (-1, 2))).chunk(2, dim=2)

    fading, memory = powers[counts], torch.complex(*state.chunk(3, dim=1)[1:])
    by_factor = fading * by_factor + slopes[counts] * memory + gain * (slope_sums * matrix).sum(1)
    values = torch.cat([fading[:, None] * traces + sums, by_factor[:, None]], dim=1)
    return torch.stack([values.real, values.imag], dim=1).flatten(1)
