"""What the forecaster descends, in pretraining and after."""

from functools import partial

import torch
from torch import Tensor

from bptt_engine.forecasting.arrays import Operations
from bptt_engine.forecasting.decoder import KNOTS, MEDIAN, Answer
from bptt_engine.forecasting.distribution import HIGH, LOW
from bptt_engine.forecasting.features.origins import Origins
from bptt_engine.forecasting.head import BAND_LEVELS
from bptt_engine.network.linear import linear

TORCH = Operations(
    module=torch,
    constant=lambda values, like: torch.as_tensor(values, dtype=like.dtype, device=like.device),
    affine=linear,
    join=partial(torch.cat, dim=-1),
    split=partial(torch.split, dim=-1),
    softmax=partial(torch.softmax, dim=-1),
    silu=torch.nn.functional.silu,
    relu=torch.relu,
    detach=torch.detach,
)

EXACT = TORCH._replace(detach=lambda values: values)
"""For optimizers that need the gradient of the very loss that they measure."""

ORIGIN_WEIGHT = 3.0
"""Of the decoder's loss beside the head's. The first is over a band's width, and so about a third as large."""
USUAL_SPREAD = 3.0
"""In scales."""
LEAK = 0.1
"""How much of a quantile beyond a limit counts. Little, so that it rests there, and some, so that it can return."""
LEAST_SPREAD = 0.1
"""In scales. It keeps a forecast that is sure of itself from outweighing all others."""
MOST_SPREADS = 20.0
"""An error beyond this many spreads is reported as that. Its gradient is the same."""
TAIL_SHARE = 0.2
"""How much the whole range counts in a spread. A slow seller has no band, and would otherwise outweigh all others."""
MOST_MISS = 8.0
"""In spreads. Beyond it the mean's error is no longer squared."""
MEAN_WEIGHT, COHERENCE_WEIGHT = 0.03, 0.02


def pinball(errors: Tensor, levels: Tensor) -> Tensor:
    """The mean over the last axis, which holds the levels."""
    return (errors * (levels - (errors < 0).to(errors.dtype))).mean(-1)


def step_losses(band: Tensor, truth: Tensor) -> Tensor:
    """(steps, lanes), of the head's (steps, lanes, 3) quantiles. Zero where the truth is missing."""
    errors = truth.nan_to_num()[..., None] - band
    return pinball(errors, TORCH.constant(BAND_LEVELS, band)) * truth.isfinite()


def origin_losses(answer: Answer, origins: Origins, *, exact: bool = False) -> Tensor:
    """(origins,): pinball loss over the forecast's own spread, so that every series counts alike.

    It is a mean over the horizons whose truth is known, and zero if none is. If the gradient must be `exact`, the
    spread is one that no weight moves.
    """
    known, detach = origins.truth.isfinite(), (EXACT if exact else TORCH).detach
    held = answer.quantiles.clamp(origins.limits[..., :1], origins.limits[..., 1:])
    spreads = USUAL_SPREAD * origins.scale if exact else _spreads(held.detach(), origins.scale)
    spread = spreads.mean(1, keepdim=True)
    median, reach = detach(held[..., MEDIAN]), MOST_SPREADS * spread
    truth = origins.truth.where(known, median).clamp(median - reach, median + reach)

    beyond = (answer.quantiles - held).clamp(-reach[..., None], reach[..., None])
    errors = truth[..., None] - held - LEAK * beyond
    misses = (truth - answer.mean) / (0.5 * (spreads + spread))
    squares = torch.nn.functional.huber_loss(misses, torch.zeros_like(misses), reduction="none", delta=MOST_MISS)
    losses = pinball(errors, TORCH.constant(KNOTS, errors)) / spread + MEAN_WEIGHT * squares
    losses = losses + COHERENCE_WEIGHT * _incoherence(answer, origins, detach(misses))
    return (losses * known).sum(1) / known.sum(1).clamp_min(1)


def _spreads(quantiles: Tensor, scale: Tensor) -> Tensor:
    band, whole = quantiles[..., HIGH] - quantiles[..., LOW], quantiles[..., -1] - quantiles[..., 0]
    return (1 - 2 * TAIL_SHARE) * band + TAIL_SHARE * whole + LEAST_SPREAD * scale


def _incoherence(answer: Answer, origins: Origins, misses: Tensor) -> Tensor:
    """The squared error of foretelling each horizon's miss from an earlier one's, by the predicted correlation.

    A sampled horizon stands for those since the one before it.
    """
    horizons, misses = origins.horizons, torch.tanh(2 * misses)
    shares = horizons.diff(dim=1, prepend=torch.zeros_like(horizons[:, :1])) * origins.truth.isfinite()
    earlier = (horizons[:, None, :] < horizons[:, :, None]) * shares[:, None, :]
    squares = (misses[:, :, None] - answer.coherence[:, :, None] * misses[:, None, :]).square()
    return (squares * earlier).sum(-1) / earlier.sum(-1).clamp_min(1)
