"""The parts of the forecaster that are pretrained."""

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.forecasting import decoder, head
from bptt_engine.forecasting.features import trackers
from bptt_engine.forecasting.features.origins import Origins
from bptt_engine.models.forecaster.losses import TORCH, origin_losses
from bptt_engine.models.forecaster.step_loss import step_losses_in_torch
from bptt_engine.network.recurrent import Recurrent
from pretraining.batches import Batch

HIDDEN_SIZE = 64
WITHOUT_CORE = 6
"""The core is hidden from one lane in so many, so that the decoder and head also serve any other core."""


class Pretrained(nn.Module):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.core = Recurrent("lstm", trackers.INPUTS, HIDDEN_SIZE, generator=generator)
        self.head = nn.ParameterDict(
            {"weight": torch.zeros(HIDDEN_SIZE, head.OUTPUTS), "bias": torch.zeros(head.OUTPUTS)}
        )
        own = decoder.own_shapes(HIDDEN_SIZE, targets=1) | {"plans": (0, decoder.WIDTH)}
        self.decoder = nn.ParameterDict()
        for name, shape in (decoder.SHAPES | own).items():
            learned = name in decoder.SHAPES or name == "link"
            size = (0.03 if name == "output" else 0.8) / shape[0] ** 0.5 if learned and len(shape) > 1 else 0
            self.decoder[name] = nn.Parameter(size * torch.randn(shape, generator=generator), requires_grad=learned)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean of the head's, and of the decoder's."""
        inputs, truth = torch.from_numpy(batch.inputs), torch.from_numpy(batch.truth)
        lanes = inputs.shape[1]
        hidden, _ = self.core.run(inputs, torch.zeros(lanes, self.core.state_size))
        hidden = hidden * (torch.arange(lanes) % WITHOUT_CORE > 0)[:, None]
        by_lane = step_losses_in_torch(hidden @ self.head["weight"] + self.head["bias"], inputs, truth)

        origins = Origins(*map(torch.from_numpy, batch.origins))
        at_origins = hidden[batch.origin_steps, batch.origin_lanes]
        targets = torch.zeros(len(at_origins), dtype=torch.int64)
        answer = decoder.decode(TORCH, dict(self.decoder), origins, decoder.Lanes(at_origins, targets, None))
        return by_lane.sum() / truth.isfinite().sum(), origin_losses(answer, origins).mean()

    def shipped(self) -> dict[str, np.ndarray]:
        """By the names that a `Forecaster` has for them."""
        return {name: weight.numpy(force=True) for name, weight in self.named_parameters() if weight.requires_grad}
