"""Watch the gradients: their norms by layer, and how they travel through time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.models.interface import Network, Window
from bptt_engine.state.layout import Progress
from bptt_engine.state.report import Report, smoothed
from bptt_engine.training.model import Branch
from bptt_engine.training.optimizer import Optimizer, Update
from bptt_engine.training.step import unroll

PROFILE_EVERY, LAYERS_EVERY = 64, 32
PROFILE_RETRY_UPDATES = 4
PROFILE_STEPS, PROFILE_LANES = 512, 4
PROFILE_RATE = 0.25
INPUT_PARTS = ("embeddings", "gap_vectors")
SMALLEST_NORM, LARGEST_NORM = 1e-30, 1e30
LARGEST_SURPRISE = 1e4
"""The most that one sample counts as differing from the profile so far."""
WORST_LOSS_TIMES = 10
"""A sampled loss counts as at most so many of an untrained model's, so that a recovery is soon seen."""


class Profile(NamedTuple):
    by_lag: np.ndarray
    """How much of one step's gradient reaches the input k steps earlier."""
    share_cut: float
    """Of the lanes, those whose sequence began before the oldest step that their gradient reaches."""
    loss: float
    untrained_loss: float


def note_update(report: Report, branch: Branch, update: Update) -> None:
    loss, optimizer = update.loss, branch.optimizer
    if not loss.targets.any():
        return
    if not np.isfinite(update.norm):
        report.lanes_skipped += len(loss.targets)
        report.note_overflow()
        return
    report.note_update(update.norm, float(loss.by_lane.sum() / loss.targets.sum()), optimizer.training.clip_norm)
    young = optimizer.updates < LAYERS_EVERY
    if young or optimizer.updates % LAYERS_EVERY == 0:
        report.by_layer = report.by_layer | _layer_norms(branch, update.norm)


def _layer_norms(branch: Branch, norm: float) -> dict[str, float]:
    """Before clipping. `core.layers.0.weight` is in `recurrent0`; all that follows the core is the head."""
    squares: dict[str, float] = {}
    for name, square in branch.optimizer.squared_norms().items():
        part, *rest = name.split(".")
        layer = f"recurrent{rest[1]}" if part == "core" else "embeddings" if part in INPUT_PARTS else "head"
        squares[layer] = squares.get(layer, 0) + square
    total = sum(squares.values()) or 1
    return {f"{branch.task.name}.{layer}": norm * (square / total) ** 0.5 for layer, square in squares.items()}


def profile_if_due(
    progress: Progress, report: Report, optimizer: Optimizer, window: Window, state: Tensor, fresh: int
) -> None:
    """Often at first, and then rarely. The window's first `fresh` lanes have not been learned yet."""
    if optimizer.updates - progress.profiled_at < min(PROFILE_EVERY, progress.profiled_at):
        return
    with torch.no_grad():
        loss, _ = unroll(optimizer.network, window, state, PROFILE_STEPS)
    targets = np.where(np.isfinite(loss.by_lane), loss.targets, 0)
    if not targets[:fresh].any():
        return
    if profile := take_profile(optimizer.network, window, state, targets, fresh):
        progress.profiled_at = optimizer.updates + 1
        note_profile(progress, report, profile)
    else:
        progress.profiled_at = min(progress.profiled_at + PROFILE_RETRY_UPDATES, optimizer.updates + 1)


def take_profile(network: Network, window: Window, state: Tensor, targets: np.ndarray, fresh: int) -> Profile | None:
    """Follow back the last error of a few lanes that have `targets`. None if no error reaches the state.

    Losses are of the first `fresh` lanes alone, since replayed ones may have been learned by heart.
    """
    taught = np.flatnonzero(targets)
    chosen = taught[np.lexsort((-window.lengths[taught], taught >= fresh))[:PROFILE_LANES]]
    unseen = chosen < fresh
    cut = state[chosen].any(dim=1).numpy(force=True) & (window.lengths[chosen] <= PROFILE_STEPS)
    window, state = _ends(network, window.lanes(chosen), state[chosen])

    inputs = network.embed(window).detach()
    probe = inputs.clone().requires_grad_()
    hidden = network.core.run(probe, state, window.lengths)[0]
    loss = network.loss(network.read_out(window, inputs, state, hidden), window)
    (errors,) = torch.autograd.grad(loss.total, hidden)

    steps = np.arange(window.steps)[:, None]
    last = np.where(errors.any(dim=2).numpy(force=True), steps, -1).max(axis=0)
    if last.max() < 0 or not loss.targets[unseen].any():
        return None
    is_last = torch.from_numpy(steps == last).to(errors.device)
    (gradient,) = torch.autograd.grad((hidden * errors * is_last[..., None]).sum(), probe)
    sources = last - steps[: last.max() + 1]
    norms = np.take_along_axis(gradient.cpu().double().norm(dim=2).numpy(), np.maximum(sources, 0), axis=0)
    losses = np.stack([loss.by_lane, _untrained_losses(network, window, inputs, state, hidden)])
    means = losses[:, unseen].sum(axis=1) / loss.targets[unseen].sum()
    return Profile(norms.mean(axis=1, where=sources >= 0), float(cut.mean()), *means.tolist())


@torch.no_grad()
def _ends(network: Network, window: Window, state: Tensor) -> tuple[Window, Tensor]:
    """Each lane's last `PROFILE_STEPS`, reached in stretches so that a long sequence needs no more memory."""
    before = np.maximum(window.lengths - PROFILE_STEPS, 0)
    for first in range(0, before.max(), PROFILE_STEPS):
        inputs = network.embed(window.stretch(first, first + PROFILE_STEPS))
        state = network.core.run(inputs, state, np.clip(before - first, 0, PROFILE_STEPS))[1]
    return window.after(before), state


class _Losses(nn.Module):
    """A network's loss as a module's output, so that torch can compute it with other weights."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, window: Window, inputs: Tensor, state: Tensor, hidden: Tensor) -> np.ndarray:
        return self.network.loss(self.network.read_out(window, inputs, state, hidden), window).by_lane


@torch.no_grad()
def _untrained_losses(network: Network, window: Window, inputs: Tensor, state: Tensor, hidden: Tensor) -> np.ndarray:
    """By lane, the loss of a model whose readouts are zero."""
    losses = _Losses(network)
    zeros = {name: torch.zeros_like(weight) for name, weight in losses.named_parameters() if ".core." not in name}
    return torch.func.functional_call(losses, zeros, (window, inputs, state, hidden))


def note_profile(progress: Progress, report: Report, profile: Profile) -> None:
    report.by_lag = progress.by_lag = _blend(np.array(progress.by_lag), profile.by_lag).tolist()
    report.share_cut = smoothed(report.share_cut, profile.share_cut, PROFILE_RATE)
    losses = np.array([profile.loss, profile.untrained_loss])
    if np.isfinite(losses).all():
        known = np.array(report.profiled_losses or losses)
        losses = np.minimum(losses, WORST_LOSS_TIMES * max(losses[-1], known[-1]))
        report.profiled_losses = (known + PROFILE_RATE * (losses - known)).tolist()


def _blend(known: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """A moving geometric mean: norms span many orders, and in a plain mean one burst would stay for good."""
    sample = np.nan_to_num(sample, nan=LARGEST_NORM).clip(SMALLEST_NORM, LARGEST_NORM)
    if not (shared := min(len(known), len(sample))):
        return sample
    ratios = (sample[:shared] / known[:shared]).clip(1 / LARGEST_SURPRISE, LARGEST_SURPRISE)
    blend = known[:shared] * ratios**PROFILE_RATE
    # Lags that only one of the two reaches keep their shape.
    longer = max(known, sample, key=len)
    return np.append(blend, longer[shared:] * blend[-1] / longer[shared - 1]).clip(SMALLEST_NORM, LARGEST_NORM)
