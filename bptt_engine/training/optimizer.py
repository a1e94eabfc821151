"""A network's weights, their moving average and their optimizer: one flat buffer each, so an update is a few calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.rprop import rprop
from torch.optim.sgd import sgd

from bptt_engine.errors import DataError
from bptt_engine.models.interface import Loss, Network
from bptt_engine.spec import TrainingSpec
from bptt_engine.state.merging import AVERAGE_RATE

YOUNG_AVERAGE = 5
"""At first the average follows about the last fifth of the updates, unless the first weights are worth keeping."""
SQUARES_MOMENTUM, LEAST_ROOT_SQUARE = 0.999, 1e-8
MOST_DECAY_RATE = 0.1
"""Weight decay follows the learning rate only so far, or a wild rate would wipe the weights."""
RPROP_SETTINGS: dict[str, Any] = {"step_size_min": 1e-6, "step_size_max": 0.05, "etaminus": 0.5, "etaplus": 1.2}
LBFGS_ITERATIONS = 4
_ALIGNMENT = 16


class Update(NamedTuple):
    loss: Loss
    norm: float
    """Of the gradient, before clipping. If it is not finite, no weight was changed."""


class Optimizer:
    """Trains `network`. `average` is a twin that follows it, and that answers users."""

    def __init__(self, network: Network, average: Network, training: TrainingSpec) -> None:
        self.network, self.average = network, average.requires_grad_(False).eval()
        self.training, self.updates, self.average_rate = training, 0, AVERAGE_RATE
        named = dict(network.named_parameters())
        self._places: dict[str, tuple[int, torch.Size]] = {}
        size = learned = 0
        for name in sorted(named, key=lambda name: not named[name].requires_grad):  # Fixed weights go last.
            self._places[name] = size, named[name].shape
            size += -(-named[name].numel() // _ALIGNMENT) * _ALIGNMENT
            learned = size if named[name].requires_grad else learned

        device = next(network.parameters()).device
        self._weights, self._average, self._gradient, self._decay = (torch.zeros(size, device=device) for _ in range(4))
        for module, flat in ((network, self._weights), (average, self._average)):
            for name, weight in module.named_parameters():
                weight.data = self._view(flat, name).copy_(weight.detach())
        self._gradients: dict[str, Tensor] = {}
        for name, rates in network.decay_rates().items():
            if named[name].requires_grad:
                self._gradients[name] = named[name].grad = self._view(self._gradient, name)
                self._view(self._decay, name).copy_(rates)
        self._resting = self._flatten(network.resting_weights(), otherwise=0)
        self._paces = self._flatten(network.paces(), otherwise=1)
        self._learned = nn.Parameter(self._weights[:learned])
        self._learned.grad = self._gradient[:learned]
        self._state: dict[str, Tensor] = {}
        """The rule's, under the names that torch has for them."""
        self._has_buffers = any(True for _ in network.buffers())
        self._steady = False

    @property
    def nbytes(self) -> int:
        """With the optimizer's two moments."""
        return (6 + (self._resting is not None) + (self._paces is not None)) * self._weights.nbytes

    def _view(self, flat: Tensor, name: str) -> Tensor:
        start, shape = self._places[name]
        return flat[start : start + shape.numel()].view(shape)

    def _flatten(self, by_name: Mapping[str, Tensor | float], otherwise: float) -> Tensor | None:
        if not by_name:
            return None
        flat = torch.full_like(self._weights, otherwise)
        for name, value in by_name.items():
            self._view(flat, name)[...] = value
        return flat

    def step(self, loss: Loss, again: Callable[[], Loss]) -> Update:
        """Backward, clip, update, average. `again` recomputes the loss, for a search along a line."""
        if not loss.targets.any() or not np.isfinite(loss.by_lane).all():
            return Update(loss, np.nan)
        self._backward(loss)
        norm = float(torch.linalg.vector_norm(self._gradient))
        if not np.isfinite(norm):
            return Update(loss, norm)
        if self.training.optimizer == "lbfgs":
            self._search(again)
        else:
            self._descend(norm)
        self.updates += 1
        young_rate = 0 if self.network.is_pretrained else min(1, YOUNG_AVERAGE / self.updates)
        self._average.lerp_(self._weights, max(self.average_rate, young_rate))
        self._share_buffers()
        return Update(loss, norm)

    def _backward(self, loss: Loss) -> Tensor:
        self._gradient.zero_()
        mean = loss.mean()
        mean.backward()
        return mean.detach()

    def _descend(self, norm: float) -> None:
        training = self.training
        if norm > training.clip_norm:
            self._gradient.mul_(training.clip_norm / norm)
        rate = training.learning_rate * min(1, (self.updates + 1) / (self.network.warm_up_updates + 1))
        if training.optimizer == "adamw":
            strayed = self._weights if self._resting is None else self._weights - self._resting
            self._weights.addcmul_(strayed, self._decay, value=-min(rate, MOST_DECAY_RATE))
        if self._paces is None:
            self._apply_rule(rate)
        else:
            before = self._weights.clone()
            self._apply_rule(rate)
            torch.lerp(before, self._weights, self._paces, out=self._weights)

    def _apply_rule(self, rate: float) -> None:
        """By torch's functions. Its classes load its compiler, which adds a third to a trainer's start."""
        weights, momentum = self._learned.detach(), self.training.momentum
        moved = [weights], [self._gradient[: len(weights)]]
        plain: dict[str, Any] = {"lr": rate, "weight_decay": 0, "maximize": False}
        match self.training.optimizer:
            case "adamw":
                moments = [self._flat("exp_avg")], [self._flat("exp_avg_sq")]
                plain |= {"beta1": momentum, "beta2": SQUARES_MOMENTUM, "eps": LEAST_ROOT_SQUARE}
                adamw(*moved, *moments, [], [self._step_count()], fused=True, amsgrad=False, **plain)
            case "sgd":
                buffer = self._flat("momentum_buffer") if momentum else None
                sgd(*moved, [buffer], momentum=momentum, dampening=0, nesterov=False, **plain)
            case "rprop":
                sizes = self._flat("step_size", first_step_size=rate)
                rprop(*moved, [self._flat("prev")], [sizes], [self._step_count()], **RPROP_SETTINGS)

    def _step_count(self) -> Tensor:
        return self._state.setdefault("step", self._weights.new_zeros(()))

    def _search(self, again: Callable[[], Loss]) -> None:
        before = self._weights.clone()
        # Curvature does not carry over to another batch.
        search = torch.optim.LBFGS([self._learned], max_iter=LBFGS_ITERATIONS, line_search_fn="strong_wolfe")
        search.step(lambda: self._backward(again()))
        if not self._weights.isfinite().all():
            self._weights.copy_(before)

    def _share_buffers(self) -> None:
        """Such as the running statistics of a user's cell."""
        if self._has_buffers and not self._steady:
            for ours, theirs in zip(self.network.buffers(), self.average.buffers(), strict=True):
                theirs.copy_(ours)

    @contextmanager
    def steady_average(self) -> Iterator[None]:
        """Keep the averaged twin as it is until the end, so that it can answer while updates are taken."""
        twins, self._average = self._average, self._average.clone()
        self._steady = True
        try:
            yield
        finally:
            self._average, self._steady = twins.copy_(self._average), False
            self._share_buffers()

    def squared_norms(self) -> dict[str, float]:
        """Of the newest gradient, by parameter."""
        return {name: float(gradient.square().sum()) for name, gradient in self._gradients.items()}

    def export(self, network: str, *, with_state: bool = True) -> dict[str, np.ndarray]:
        """Each tensor by its parameter's name, so that it can be loaded into a network that has grown."""
        flats = {"": self._weights, "average/": self._average}
        saved = {f"updates/{network}": np.array([self.updates])}
        for key, value in self._state.items() if with_state else ():
            if value.ndim:
                flats[f"optimizer/{key}/"] = value
            else:
                saved[f"optimizer/{key}/{network}"] = value.numpy(force=True).reshape(1)
        for prefix, flat in flats.items():
            flat = flat.cpu()
            names = [name for name, (start, _) in self._places.items() if start < len(flat)]
            saved |= {f"{prefix}{network}.{name}": self._view(flat, name).numpy() for name in names}
        return saved | {f"{network}.{name}": buffer.numpy(force=True) for name, buffer in self._buffers().items()}

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self.network.named_buffers() if not buffer.is_complex()}

    def load(self, network: str, saved: Mapping[str, np.ndarray]) -> None:
        """Where a parameter has grown since, its new part keeps its first values."""
        buffers = self._buffers()
        self._check_fit(network, saved, {*self._places, *buffers})
        self.updates = int(saved[f"updates/{network}"][0])
        for key, array in saved.items():
            prefix, _, path = key.rpartition("/")
            owner, _, name = path.partition(".")
            field = prefix.removeprefix("optimizer/")
            if owner != network or prefix == "updates":
                continue
            if not name:
                self._state[field] = torch.tensor(array[0], device=self._weights.device)
            elif name in buffers:
                buffers[name].copy_(torch.tensor(array).view_as(buffers[name]))
            elif name in self._places and self._places[name][0] < len(flat := self._flat(field)):
                self._view(flat, name)[tuple(map(slice, array.shape))] = torch.tensor(array)
        self._share_buffers()

    def _flat(self, field: str, first_step_size: float = 0.0) -> Tensor:
        if field in ("", "average"):
            return self._average if field else self._weights
        if field not in self._state:
            first = (first_step_size or self.training.learning_rate) if field == "step_size" else 0
            self._state[field] = torch.full_like(self._learned.detach(), first)
        return self._state[field]

    def _check_fit(self, network: str, saved: Mapping[str, np.ndarray], names: set[str]) -> None:
        prefix = f"{network}."
        shapes = {key.removeprefix(prefix): array.shape for key, array in saved.items() if key.startswith(prefix)}
        missing = {name for name in names - shapes.keys() if ".column_" not in name}  # A covariate may be new.
        unlike = {name for name in missing | (shapes.keys() - names) if not name.startswith("gap_")}  # So may times.
        odd = unlike or {
            name for name, (_, shape) in self._places.items() if name.startswith("core.") and shapes[name] != shape
        }
        if odd:
            raise DataError(
                f"The saved weights do not fit this network at {prefix}{min(odd)}. "
                "Open them with the cell, or the `core`, that they were trained with."
            )
