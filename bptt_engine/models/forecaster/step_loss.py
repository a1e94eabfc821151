"""The head's loss, which every step has: its definition in torch, and a kernel that gives it with its gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bptt_engine.forecasting import head
from bptt_engine.forecasting.features.trackers import PATHS
from bptt_engine.forecasting.head import ABOVE, BAND_LEVELS, BELOW, SHIFT, band_at
from bptt_engine.jit import exact
from bptt_engine.models.forecaster.losses import TORCH, pinball
from bptt_engine.network.fused import refuse_second_derivatives


def step_losses(outputs: Tensor, inputs: Tensor, truth: Tensor) -> Tensor:
    """(lanes,): the pinball loss of the head's band, summed over the steps whose truth is known.

    outputs: (steps, lanes, head.OUTPUTS)
    inputs: (steps, lanes, ...), beginning with the tracker's
    truth: (steps, lanes)
    """
    is_fused = outputs.is_cpu and outputs.dtype == torch.float32
    return (_Fused.apply if is_fused else step_losses_in_torch)(outputs, inputs, truth)


def step_losses_in_torch(outputs: Tensor, inputs: Tensor, truth: Tensor) -> Tensor:
    errors = truth.nan_to_num()[..., None] - head.band(TORCH, outputs, inputs)
    return (pinball(errors, TORCH.constant(BAND_LEVELS, errors)) * truth.isfinite()).sum(0)


@exact
def _losses(outputs: np.ndarray, inputs: np.ndarray, truth: np.ndarray, losses: np.ndarray, slopes: np.ndarray) -> None:
    for step in range(len(truth)):
        for lane in range(len(losses)):
            if np.isnan(truth[step, lane]):
                continue
            given, paths, slope = outputs[step, lane], inputs[step, lane], slopes[step, lane]
            median, below, above = band_at(given, paths)
            error = truth[step, lane] - median
            low = ((error + below < 0) - BAND_LEVELS[0]) / len(BAND_LEVELS)
            middle = ((error < 0) - BAND_LEVELS[1]) / len(BAND_LEVELS)
            high = ((error - above < 0) - BAND_LEVELS[2]) / len(BAND_LEVELS)
            losses[lane] -= low * (error + below) + middle * error + high * (error - above)

            slope[SHIFT] = low + middle + high
            gated = np.float32(head.GATE_STEP * slope[SHIFT])
            for path in range(PATHS):
                slope[path] = gated * paths[path]
            slope[BELOW] = -low * below * (abs(given[BELOW]) <= head.LOG_REACH_BOUND)
            slope[ABOVE] = high * above * (abs(given[ABOVE]) <= head.LOG_REACH_BOUND)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        losses, slopes = tensors[0].new_zeros(tensors[0].shape[1]), tensors[0].new_zeros(tensors[0].shape)
        _losses(*(tensor.contiguous().numpy(force=True) for tensor in (*tensors, losses, slopes)))
        context.save_for_backward(slopes)
        return losses

    @staticmethod
    def backward(context: Any, d_losses: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivatives()
        return context.saved_tensors[0] * d_losses[:, None], None, None
