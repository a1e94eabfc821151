"""Gradients through time: the one forward and backward pass that every method uses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bptt_engine.towers.base import Loss, TowerNetwork, Windows
from bptt_engine.training import rtrl


class Pass(NamedTuple):
    loss: Loss
    state: Tensor
    """After each lane's last step."""


def forward(network: TowerNetwork, windows: Windows, recompute_steps: int | None = None) -> Pass:
    """The windows' loss. With `recompute_steps`, only every so many states are kept for the backward pass."""
    state = torch.from_numpy(windows.state).to(network.dtype)
    if windows.sensitivity is not None:
        state = rtrl.attach(network.core, state, torch.from_numpy(windows.sensitivity).to(network.dtype))
    steps = windows.rows.shape[1] - network.margin
    if not recompute_steps or recompute_steps >= steps:
        return _run(network, windows, state)

    def stretch(first: int, state: Tensor) -> Pass:
        return _run(network, windows.steps(first, min(first + recompute_steps, steps), network.margin), state)

    losses = []
    for first in range(0, steps, recompute_steps):
        loss, state = checkpoint(stretch, first, state, use_reentrant=False, preserve_rng_state=False)
        losses.append(loss)
    return Pass(Loss(*(sum(parts[1:], parts[0]) for parts in zip(*losses, strict=True))), state)


def _run(network: TowerNetwork, windows: Windows, state: Tensor) -> Pass:
    inputs = network.read(windows.rows)
    outputs, final = network.core.run(inputs, state, windows.lengths)
    return Pass(network.loss(windows, inputs, state, outputs), final)


@torch.no_grad()
def carry(network: TowerNetwork, windows: Windows, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The state, and under RTRL its sensitivity, after so many steps of each lane."""
    inputs = network.read(windows.steps(0, max(1, int(steps.max())), network.margin).rows)
    state, sensitivity = torch.from_numpy(windows.state).to(network.dtype), None
    if windows.sensitivity is not None:
        before = torch.from_numpy(windows.sensitivity).to(network.dtype)
        sensitivity = rtrl.carry(network.core, inputs, state, before, steps).numpy()
    return network.core.run(inputs, state, steps)[1].numpy(), sensitivity
