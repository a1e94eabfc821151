"""The loop, and its schedule."""

from collections.abc import Callable, Iterator

import torch

from bptt_engine.models.forecaster.losses import ORIGIN_WEIGHT
from pretraining.batches import Batch
from pretraining.network import Pretrained

LEARNING_RATE, WARM_UP, WEIGHT_DECAY, CLIP_NORM = 4e-3, 100, 0.05, 0.15
LEAST_MATRIX = 24
"""Matrices with at least so many rows and columns take orthogonalized steps."""
REPORT_EVERY = 500


def train(network: Pretrained, batches: Iterator[Batch], updates: int, report: Callable[[str], None]) -> None:
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    matrices = [weight for weight in weights if weight.ndim == 2 and min(weight.shape) >= LEAST_MATRIX]
    others = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True),
    )
    totals = torch.zeros(2)
    for update, batch in zip(range(1, updates + 1), batches, strict=False):
        left = (updates - update) / updates
        network.zero_grad()
        step_loss, origin_loss = network.losses(batch)
        (step_loss / ORIGIN_WEIGHT + origin_loss).backward()
        if torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM).isfinite():
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(update / WARM_UP, 1, 2 * left + 0.01)
                optimizer.step()
        totals += torch.stack([step_loss, origin_loss]).detach()
        if update % REPORT_EVERY == 0:
            report("{}: head {:.4f}, decoder {:.4f}".format(update, *(totals / REPORT_EVERY).tolist()))
            totals.zero_()
