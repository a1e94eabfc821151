"""What the decoder descends, in pretraining and after."""

from functools import partial
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from bptt_engine.forecasting.arrays import Operations
from bptt_engine.forecasting.decoder import Answer
from bptt_engine.forecasting.distribution import reaches_of_totals
from bptt_engine.forecasting.features.origins import Origins
from bptt_engine.forecasting.knots import HIGH, KNOTS, LOW, MASSES, MEDIAN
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
MEAN_WEIGHT, TOTAL_WEIGHT = 0.03, 0.15
LEAST_DEVIATION = 0.01
"""In scales."""
_NORMAL_BAND = np.array([NormalDist().inv_cdf(level) for level in KNOTS[[LOW, HIGH]]])


def pinball(errors: Tensor, levels: Tensor) -> Tensor:
    """The mean over the last axis, which holds the levels."""
    return (errors * (levels - (errors < 0).to(errors.dtype))).mean(-1)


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
    totals, widths = _total_losses(detach(held), detach(answer.mean), answer.coherence, truth, origins)
    losses = losses + TOTAL_WEIGHT * totals / (spread if exact else widths.detach() + spread)
    return (losses * known).sum(1) / known.sum(1).clamp_min(1)


def _spreads(quantiles: Tensor, scale: Tensor) -> Tensor:
    band, whole = quantiles[..., HIGH] - quantiles[..., LOW], quantiles[..., -1] - quantiles[..., 0]
    return (1 - 2 * TAIL_SHARE) * band + TAIL_SHARE * whole + LEAST_SPREAD * scale


def _total_losses(
    held: Tensor, mean: Tensor, coherence: Tensor, truth: Tensor, origins: Origins
) -> tuple[Tensor, Tensor]:
    """(origins, horizons): the pinball loss and the width of the band for the sum over these horizons, up to each.

    A squared error of the correlations would let rare shifts widen every band.
    """
    horizons = origins.horizons
    is_new = horizons.diff(dim=1, prepend=torch.zeros_like(horizons[:, :1])) > 0
    summed = is_new & origins.truth.isfinite()
    distances = (held - mean[..., None]) * summed[..., None]
    variances = distances.square() @ TORCH.constant(MASSES, mean) + (LEAST_DEVIATION * origins.scale).square()
    reaches = reaches_of_totals(
        variances.sqrt(), coherence, distances[..., [LOW, HIGH]], TORCH.constant(_NORMAL_BAND, mean)
    )
    errors = ((truth - mean) * summed).cumsum(1)[..., None] - reaches
    return pinball(errors, TORCH.constant(KNOTS[[LOW, HIGH]], errors)), reaches[..., 1] - reaches[..., 0]
