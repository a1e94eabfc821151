"""Backpropagation through time: one window, one update."""

import numpy as np
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bptt_engine.models.interface import Loss, Network, Window
from bptt_engine.training.methods import Carried, Method
from bptt_engine.training.optimizer import Optimizer, Update


def train_step(
    network: Network, method: Method, optimizer: Optimizer, window: Window, carried: Carried, strides: np.ndarray
) -> tuple[Carried, Update]:
    """Learn from a window. Its first lanes go on `strides` steps later; any others are replayed."""

    def forward() -> tuple[Loss, Tensor]:
        state = method.begin(network, carried)  # The truncation: no gradient passes this point.
        return unroll(network, window, state, method.recompute_steps)

    loss, final = forward()
    following = method.carry(network, window, carried, final, strides)  # Before the weights move.
    update = optimizer.step(loss, again=lambda: forward()[0])  # Backward, clip, update, average.
    return following, update


def unroll(network: Network, window: Window, state: Tensor, recompute_steps: int | None = None) -> tuple[Loss, Tensor]:
    """The loss and the last state. With `recompute_steps`, only every so many states are kept for the backward pass."""
    if not recompute_steps or recompute_steps >= window.steps:
        outputs, final = network(window, state)
        return network.loss(outputs, window), final

    def stretch(first: int, state: Tensor) -> tuple[Loss, Tensor]:
        return unroll(network, window.stretch(first, min(first + recompute_steps, window.steps)), state)

    losses = []
    for first in range(0, window.steps, recompute_steps):
        loss, state = checkpoint(stretch, first, state, use_reentrant=False, preserve_rng_state=network.is_random)
        losses.append(loss)
    return Loss(*(sum(parts[1:], parts[0]) for parts in zip(*losses, strict=True))), state
