"""A sequence's last window is short, yet often has its only label. So it begins earlier, within the window before."""

import numpy as np
import torch

from bptt_engine.models.task import Span, on_device
from bptt_engine.state.cache import StreamCache, by_lane
from bptt_engine.training.model import Branch


@torch.no_grad()
def move_states_back(branch: Branch, cache: StreamCache, span: Span, back: np.ndarray, device: torch.device) -> None:
    """Set the event network's training states to `back` steps before the span, from the previous windows' first."""
    task, network, previous = branch.task, branch.optimizer.network, cache.previous_window.view
    streams, first, back = (array[back > 0] for array in (span.streams, span.first, back))
    strides = previous.stride[streams]
    passed = task.excerpts(cache, Span(streams, first - strides, strides), strides, strides, crowd=0)
    inputs = network.embed(task.window(passed, device))
    _, states = network.core.run(inputs, on_device(previous.state[streams], device), strides - back)
    by_lane(cache.networks[task.name].training.edit(streams).packed)[streams] = states.numpy(force=True)


def keep_beginnings(branch: Branch, cache: StreamCache, streams: np.ndarray, strides: np.ndarray) -> None:
    """Before these streams' training states go `strides` steps on."""
    previous = cache.previous_window.edit(streams)
    previous.stride[streams] = strides
    previous.state[streams] = by_lane(cache.networks[branch.task.name].training.view.packed)[streams]
