"""Sample how gradients travel through time, and set the reach of backpropagation from that."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.spec import ModelSpec
from bptt_engine.state.report import Report, smoothed
from bptt_engine.towers.base import TowerNetwork, Windows
from bptt_engine.training import bptt

PROFILE_EVERY, LAYERS_EVERY = 64, 32
PROFILE_STEPS, PROFILE_LANES = 512, 4
PROFILE_RATE = 0.25
SMALLEST_NORM, LARGEST_NORM = 1e-30, 1e30
LARGEST_SURPRISE = 1e4
"""The most that one sample counts as differing from the profile so far."""
NEGLIGIBLE = 0.05
"""Share of the peak below which gradient is not worth following further back."""


class Profile(NamedTuple):
    by_lag: np.ndarray
    """How much of one step's gradient reaches the input k steps earlier."""
    share_cut: float
    """Of the lanes, those whose sequence began before the oldest step that their gradient reaches."""
    loss: float
    constant_loss: float
    """What the same steps would cost if the network's output never changed."""
    untrained_loss: float


def profile_due(report: Report) -> bool:
    """Often at first, and then rarely."""
    return report.updates - report.profiled_at >= min(PROFILE_EVERY, report.profiled_at)


def take_profile(network: TowerNetwork, windows: Windows, targets: np.ndarray, fresh: int) -> Profile | None:
    """Follow back the last error of a few lanes that have `targets`. None if no error reaches the state.

    Losses are of the first `fresh` lanes alone, since replayed ones may have been learned by heart.
    """
    taught = np.flatnonzero(targets)
    chosen = taught[np.lexsort((-windows.lengths[taught], taught >= fresh))[:PROFILE_LANES]]
    windows, unseen = windows.lanes(chosen), chosen < fresh
    sample = _ends(network, windows)
    inputs, state = network.read(sample.rows).detach(), torch.from_numpy(sample.state).to(network.dtype)
    probe = inputs.clone().requires_grad_()
    outputs = network.core.run(probe, state, sample.lengths)[0]
    loss = network.loss(sample, inputs, state, outputs)
    (errors,) = torch.autograd.grad(loss.total, outputs)

    steps = np.arange(len(inputs))[:, None]
    last = np.where(errors.numpy().any(axis=2), steps, -1).max(axis=0)
    if last.max() < 0 or not loss.targets[unseen].any():
        return None
    (gradient,) = torch.autograd.grad(outputs, probe, errors * torch.from_numpy(steps == last)[..., None])
    sources = last - steps[: last.max() + 1]
    norms = np.take_along_axis(gradient.double().norm(dim=2).numpy(), np.maximum(sources, 0), axis=0)
    cut = windows.state.any(axis=1) & (windows.lengths <= PROFILE_STEPS)
    losses = np.stack([loss.by_lane, *_rival_losses(network, sample, inputs, state, outputs)])
    means = losses[:, unseen].sum(axis=1) / loss.targets[unseen].sum()
    return Profile(norms.mean(axis=1, where=sources >= 0), float(cut.mean()), *means.tolist())


def _ends(network: TowerNetwork, windows: Windows) -> Windows:
    """Each lane's last `PROFILE_STEPS`, reached in stretches so that a long sequence needs no more memory."""
    before, state = np.maximum(windows.lengths - PROFILE_STEPS, 0), windows.state
    for first in range(0, before.max(), PROFILE_STEPS):
        steps = np.clip(before - first, 0, PROFILE_STEPS)
        state, _ = bptt.carry(network, Windows(windows.rows[:, first:], steps, windows.skips, state), steps)
    lengths = windows.lengths - before
    places = before[:, None] + np.arange(lengths.max() + network.margin)
    rows = windows.rows[np.arange(len(windows))[:, None], places]
    return Windows(rows, lengths, np.maximum(windows.skips - before, 0), state)


class _Scored(nn.Module):
    """A network's loss as a module's output, so that torch can compute it with other weights."""

    def __init__(self, network: TowerNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, windows: Windows, inputs: Tensor, state: Tensor, outputs: Tensor) -> np.ndarray:
        return self.network.loss(windows, inputs, state, outputs).by_lane


@torch.no_grad()
def _rival_losses(
    network: TowerNetwork, windows: Windows, inputs: Tensor, state: Tensor, outputs: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """By lane, the loss of the network's mean output, and that of a new model, whose heads are zero."""
    live = torch.from_numpy(np.arange(len(inputs))[:, None] < windows.lengths)
    inputs, outputs = (values[live].mean(0).expand_as(values) for values in (inputs, outputs))
    scored, arguments = _Scored(network), (windows, inputs, state, outputs)
    zeros = {name: torch.zeros_like(weight) for name, weight in scored.named_parameters() if ".core." not in name}
    return scored(*arguments), torch.func.functional_call(scored, zeros, arguments)


def note_profile(report: Report, profile: Profile | None) -> None:
    if profile is None:  # Try again soon, but not at every update.
        report.profiled_at = min(report.profiled_at + 4, report.updates + 1)
        return
    report.profiled_at = report.updates + 1
    report.by_lag = _blend(np.array(report.by_lag), profile.by_lag).tolist()
    report.share_cut = smoothed(report.share_cut, profile.share_cut, PROFILE_RATE)
    losses = np.array([profile.loss, profile.constant_loss, profile.untrained_loss])
    if np.isfinite(losses).all():
        known = np.array(report.sampled_losses or losses)
        # Bounded, so that a model that has recovered is soon seen to have.
        losses = np.minimum(losses, 10 * max(losses[-1], known[-1]))
        report.sampled_losses = (known + PROFILE_RATE * (losses - known)).tolist()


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


def context_steps(spec: ModelSpec, report: Report) -> int:
    """How far before a window its gradients reach."""
    training = spec.training
    context = training.longest_pass - training.window_steps if training.backprop_steps else 0
    if training.backprop_steps == "auto":
        profile = np.array(report.by_lag)
        reached = int(np.flatnonzero(profile > NEGLIGIBLE * profile.max(initial=0)).max(initial=0))
        # A profile ends where the last reach did. If gradient got that far, look twice as far.
        context = min(context, 2 * len(profile) if reached == len(profile) - 1 else reached)
    # A category is predicted by the step before it, so alone in a pass it would teach the recurrent layer nothing.
    alone = training.method == "truncated" and training.window_steps == 1 and spec.ends_take_a_step
    return max(context, int(alone))
