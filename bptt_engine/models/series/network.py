"""The forecasting network, and its loss: as torch defines it, and through the kernel that is its fast path."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.models.interface import Embeddings, Loss, Network, Readout, Window
from bptt_engine.models.series import head, rows
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec

EMBEDDING_SIZE = 8


class SeriesSizes(NamedTuple):
    numbers: int
    embedded: list[int]
    season_slots: int


@dataclass(frozen=True)
class SeriesWindow(Window):
    features: Tensor
    """(steps + horizon, lanes, width) float64, as `rows` names them."""


class SeriesOutputs(NamedTuple):
    corrections: Tensor
    """(steps, lanes, head.output_count)"""
    path_weights: Tensor
    """(paths, horizon)"""


class SeriesNetwork(Network):
    weight_decay = 0.7  # A series offers few independent days, which replay would let the network learn by heart.

    def __init__(
        self, spec: ModelSpec, sizes: SeriesSizes, generator: torch.Generator, core: CoreFactory | None = None
    ) -> None:
        super().__init__(spec, sizes.numbers, Embeddings(sizes.embedded, EMBEDDING_SIZE, generator), generator, core)
        self.head = Readout(spec, self.input_size, head.output_count(sizes.season_slots, spec.horizon))
        self.paths = nn.Parameter(torch.zeros(head.path_count(sizes.season_slots), spec.horizon))
        self._exact = spec.training.needs_exact_gradient

    def read_out(self, window: SeriesWindow, inputs: Tensor, initial: Tensor, hidden: Tensor) -> SeriesOutputs:
        return SeriesOutputs(self.head(hidden, inputs), self.paths)

    def loss(self, outputs: SeriesOutputs, window: SeriesWindow) -> Loss:
        if outputs.corrections.is_cpu and not self._exact:
            return Loss(*_FusedLoss.apply(*outputs, window))
        return pinball_loss(outputs, window, exact=self._exact)

    def decay_rates(self) -> dict[str, Tensor]:
        return super().decay_rates() | {"paths": torch.zeros_like(self.paths)}


def pinball_loss(outputs: SeriesOutputs, window: SeriesWindow, *, exact: bool = False) -> Loss:
    """The median's absolute error, plus the pinball loss of the band around it.

    Unless the gradient must be `exact`, each part learns by itself: the linear forecast from its own error, the
    corrections from the median's, and the band around a median that stands still.
    """
    (count, horizon), dtype = outputs.path_weights.shape, outputs.corrections.dtype
    paths, truth, known = _paths_and_truth(window, count, horizon)
    paths, truth = paths.to(dtype), truth.to(dtype)
    direct, spread, gates = outputs.corrections.split([horizon, horizon, min(horizon, 2) * count], dim=2)
    gating = gates[..., :count, None]
    if horizon > 1:
        gating = gating + gates[..., count:, None] * torch.from_numpy(head.nearness(horizon)).to(gates)
    linear = head.LINEAR_GAIN * (outputs.path_weights * paths).sum(2)
    error = (direct + head.GATE_GAIN * (gating * paths).sum(2) + (linear if exact else linear.detach()) - truth).abs()

    width = 0.5 * (spread + (spread.square() + 1).sqrt())
    room = width - (error if exact else error.detach())
    losses = error + head.BAND_WEIGHT * ((room >= 0).to(dtype) - head.BAND_SHARE) * room
    if not exact:
        linear_error = (linear - truth).abs()
        losses = losses + (linear_error - linear_error.detach())
    by_lane = losses.where(known, 0).sum(dim=(0, 2)) / horizon
    return Loss(by_lane.sum(), by_lane.numpy(force=True), known.sum(dim=(0, 2)).numpy(force=True) / horizon)


def _paths_and_truth(window: SeriesWindow, count: int, horizon: int) -> tuple[Tensor, Tensor, Tensor]:
    """Paths (steps, lanes, count, horizon); then the truth and whether it counts, both (steps, lanes, horizon)."""
    features, now = window.features, window.features[: window.steps]
    steps = torch.arange(window.steps, device=now.device)[:, None, None]
    lanes = torch.arange(now.shape[1], device=now.device)[:, None]
    ahead = torch.arange(horizon, device=now.device)
    level, scale = now[..., rows.LEVEL, None], now[..., rows.SCALE, None]
    unit = torch.maximum(scale, rows.ROUNDING * level.abs()).clamp(min=rows.SMALLEST)

    def in_units(distance: Tensor, bound: float = head.PATH_BOUND) -> Tensor:
        return (distance / unit).clamp(-bound, bound).nan_to_num().expand(-1, -1, horizon)

    paths = [
        in_units(now[..., rows.FAST, None] - level),
        in_units(now[..., rows.SLOW, None] - level),
        in_units(-now[..., rows.CHANGE, None]),
        in_units(now[..., rows.DRIFT, None], 1.0) * (ahead + 1),
    ]
    traces = (count - head.BASE_PATHS) // 2
    first_trace = rows.SEASONS + rows.SEASON_WIDTH * (traces // rows.TRACES_A_SEASON)
    analog = now[..., rows.ANALOG, None].nan_to_num().long()
    for trace in range(traces):
        column = first_trace + analog.where((analog > 0) & (trace == rows.CLOSE), trace)
        period = now[..., rows.SEASONS + rows.SEASON_WIDTH * (trace // rows.TRACES_A_SEASON) + rows.PERIOD, None]
        # Beyond one season the trace would hold the future, so it repeats.
        values = features[steps + 1 + ahead % period.nan_to_num(horizon).long(), lanes, column]
        paths += [in_units(values - level), in_units(values - now.gather(2, column))]

    coming = features[steps + 1 + ahead, lanes, rows.VALUE]
    known = window.counted()[..., None] & (scale > 0) & ~coming.isnan()
    return torch.stack(paths, dim=2), in_units(coming - level, 2 * head.PATH_BOUND), known


class _FusedLoss(torch.autograd.Function):
    """`pinball_loss` on the CPU. The kernel finds the gradients along with the loss."""

    @staticmethod
    def forward(context: Any, corrections: Tensor, weights: Tensor, window: SeriesWindow) -> tuple[Tensor, Any, Any]:
        features = np.ascontiguousarray(window.features.numpy().swapaxes(0, 1))
        losses, targets, *gradients = head.loss_and_gradients(
            corrections.detach().numpy(), weights.detach().numpy(), features, window.lengths, window.skips
        )
        context.save_for_backward(*map(torch.from_numpy, gradients))
        return corrections.new_tensor(losses.sum()), losses, targets

    @staticmethod
    def backward(context: Any, upstream: Tensor, *_: None) -> tuple[Tensor, Tensor, None]:
        d_corrections, d_weights = context.saved_tensors
        return d_corrections * upstream, d_weights * upstream, None
