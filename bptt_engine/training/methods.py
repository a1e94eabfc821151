"""How far gradients reach: truncated BPTT, full BPTT, and real-time recurrent learning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bptt_engine.errors import DataError
from bptt_engine.models.interface import Network, Window
from bptt_engine.network.cores import Core
from bptt_engine.network.recurrent import Recurrent
from bptt_engine.spec import ModelSpec
from bptt_engine.training import rtrl

NEGLIGIBLE = 0.05
"""Share of the peak below which gradient is not worth following further back."""


class Carried(NamedTuple):
    """What lanes bring to a window from the one before."""

    state: Tensor
    """(lanes, state_size)"""
    sensitivity: Tensor | None = None
    """Of that state to the weights, under RTRL."""


class Truncated:
    """Gradients stop at a window's first step. Windows overlap where `backprop_steps` asks for a longer reach."""

    can_replay = True

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.recompute_steps = spec.training.recompute_steps

    @property
    def window_steps(self) -> int:
        """The new steps that make a window due."""
        return self._spec.training.window_steps

    def overlap(self, by_lag: Sequence[float]) -> int:
        """How far before its new steps a window begins, given how much gradient reaches each lag."""
        training = self._spec.training
        steps = training.longest_pass - training.window_steps
        if training.backprop_steps == "auto":
            profile = np.array(by_lag)
            reached = int(np.flatnonzero(profile > NEGLIGIBLE * profile.max(initial=0)).max(initial=0))
            # A profile ends where the last reach did. If gradient got that far, look twice as far.
            steps = min(steps, 2 * len(profile) if reached == len(profile) - 1 else reached)
        # A category is predicted by the step before it, so alone in a pass it would teach the recurrent layer nothing.
        return max(steps, int(training.window_steps == 1 and self._spec.ends_take_a_step))

    def sensitivity_size(self, core: Core) -> int:
        return 0

    def begin(self, network: Network, carried: Carried) -> Tensor:
        return carried.state.detach()

    @torch.no_grad()
    def carry(self, network: Network, window: Window, carried: Carried, final: Tensor, strides: np.ndarray) -> Carried:
        """For the window's first lanes, the state from which their next windows begin, `strides` steps on."""
        fresh = len(strides)
        if np.array_equal(strides, window.lengths[:fresh]):
            return Carried(final[:fresh].detach())
        inputs = network.embed(window.corner(max(1, int(strides.max())), fresh))
        return Carried(network.core.run(inputs, carried.state[:fresh], strides)[1])


class Full(Truncated):
    """A window is a whole sequence, so nothing is cut."""

    @property
    def window_steps(self) -> int:
        """More than any sequence has, whose end may be a step itself. So only the end makes it due."""
        return self._spec.training.max_sequence_steps + 1

    def overlap(self, by_lag: Sequence[float]) -> int:
        return 0


class Rtrl(Truncated):
    """Each state comes with how it depends on the weights, through which gradients reach the whole past."""

    can_replay = False

    def overlap(self, by_lag: Sequence[float]) -> int:
        return 0

    def sensitivity_size(self, core: Core) -> int:
        return rtrl.sensitivity_size(_fused(core))

    def begin(self, network: Network, carried: Carried) -> Tensor:
        assert carried.sensitivity is not None
        return rtrl.attach(_fused(network.core), carried.state.detach(), carried.sensitivity)

    @torch.no_grad()
    def carry(self, network: Network, window: Window, carried: Carried, final: Tensor, strides: np.ndarray) -> Carried:
        assert carried.sensitivity is not None
        core, inputs = _fused(network.core), network.embed(window)
        return Carried(final.detach(), rtrl.carry(core, inputs, carried.state, carried.sensitivity, strides))


Method = Truncated
_BY_NAME = {"truncated": Truncated, "full": Full, "rtrl": Rtrl}


def method_of(spec: ModelSpec) -> Method:
    return _BY_NAME[spec.training.method](spec)


def _fused(core: Core) -> Recurrent:
    if not isinstance(core, Recurrent):
        raise DataError("rtrl needs a built-in elman or lru layer. With your own core, use 'truncated' or 'full'.")
    return core
