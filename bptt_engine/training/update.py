"""Weights, their moving average and the optimizer: one flat buffer each, so that an update is a few calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bptt_engine.spec import TrainingSpec

AVERAGE_RATE = 0.03
LBFGS_ITERATIONS = 4
_ALIGNMENT = 16


class Step(NamedTuple):
    loss: float
    norm: float
    """Of the gradient, before clipping. If it is not finite, nothing was changed."""


class Updater:
    """Trains `network`. `average` is a twin that follows it, and that answers users."""

    def __init__(
        self, network: nn.Module, average: nn.Module, training: TrainingSpec, decay_of: Callable[[str], float]
    ) -> None:
        named = dict(network.named_parameters())
        self._places: dict[str, tuple[int, torch.Size]] = {}
        size = learned = 0
        for name in sorted(named, key=lambda name: not named[name].requires_grad):  # Fixed weights go last.
            self._places[name] = size, named[name].shape
            size += -(-named[name].numel() // _ALIGNMENT) * _ALIGNMENT
            learned = size if named[name].requires_grad else learned

        self.weights, self.average, self.gradient, self._decay = (torch.zeros(size) for _ in range(4))
        for module, flat in ((network, self.weights), (average.requires_grad_(False), self.average)):
            for name, weight in module.named_parameters():
                weight.data = self._view(flat, name).copy_(weight.detach())
        self._layers: dict[str, list[Tensor]] = {}
        for name, weight in named.items():
            if weight.requires_grad:
                weight.grad = self._view(self.gradient, name)
                self._view(self._decay, name).fill_(decay_of(name))
                self._layers.setdefault(_layer_of(name), []).append(weight.grad)
        self._learned = nn.Parameter(self.weights[:learned])
        self._learned.grad = self.gradient[:learned]
        self.training, self.steps = training, 0
        self._optimizer = self._new_optimizer()

    def _view(self, flat: Tensor, name: str) -> Tensor:
        start, shape = self._places[name]
        return flat[start : start + shape.numel()].view(shape)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        weights = [self._learned]
        match self.training.optimizer:
            case "adamw":
                return torch.optim.AdamW(weights, weight_decay=0, fused=True)
            case "sgd":
                return torch.optim.SGD(weights, momentum=self.training.momentum)
            case "rprop":
                return torch.optim.Rprop(weights, step_sizes=(1e-6, 0.05))
            case "lbfgs":
                return torch.optim.LBFGS(weights, max_iter=LBFGS_ITERATIONS, line_search_fn="strong_wolfe")

    def step(self, loss: Tensor, again: Callable[[], Tensor]) -> Step:
        """Descend this loss. `again` recomputes it, for optimizers that search along a line."""
        training, group = self.training, self._optimizer.param_groups[0]
        self.gradient.zero_()
        loss.backward()
        norm = float(torch.linalg.vector_norm(self.gradient))
        if not np.isfinite(norm):
            return Step(float(loss.detach()), norm)
        if training.optimizer == "lbfgs":
            self._search(again)
        else:
            if norm > training.clip_norm:
                self.gradient.mul_(training.clip_norm / norm)
            group["lr"] = training.learning_rate
            if training.optimizer == "sgd":
                group["momentum"] = training.momentum
            if training.optimizer == "adamw":
                group["betas"] = (training.momentum, 0.999)
                self.weights.addcmul_(self.weights, self._decay, value=-min(training.learning_rate, 0.1))
            self._optimizer.step()
        self.steps += 1
        self.average.lerp_(self.weights, max(AVERAGE_RATE, min(1, 5 / self.steps)))
        return Step(float(loss.detach()), norm)

    def _search(self, again: Callable[[], Tensor]) -> None:
        def closure() -> Tensor:
            self.gradient.zero_()
            loss = again()
            loss.backward()
            return loss.detach()

        before = self.weights.clone()
        self._new_optimizer().step(closure)  # type: ignore[arg-type]  # Curvature does not carry over to another batch.
        if not self.weights.isfinite().all():
            self.weights.copy_(before)

    @contextmanager
    def steady_average(self) -> Iterator[None]:
        """Keep the averaged twin as it is until the end, so that it can answer while updates are taken."""
        twins, self.average = self.average, self.average.clone()
        try:
            yield
        finally:
            self.average = twins.copy_(self.average)

    def layer_norms(self, step: Step) -> dict[str, float]:
        """The newest gradient's norm in each layer, before clipping."""
        squares = {name: sum(float(part.square().sum()) for part in parts) for name, parts in self._layers.items()}
        total = sum(squares.values()) or 1
        return {name: step.norm * (square / total) ** 0.5 for name, square in squares.items()}

    def _buffers(self) -> dict[str, Tensor]:
        state = self._optimizer.state.get(self._learned, {})
        return {"weights": self.weights, "average": self.average} | {
            f"optimizer.{key}": torch.as_tensor(value) for key, value in state.items() if value is not None
        }

    def export(self) -> dict[str, np.ndarray]:
        """Each buffer by parameter, so that it can be loaded into a network that has grown."""
        saved = {"steps": np.array([self.steps])}
        for kind, flat in self._buffers().items():
            if flat.ndim == 0:
                saved[kind] = flat.numpy().reshape(1)
            else:
                names = [name for name, (start, _) in self._places.items() if start < len(flat)]
                saved |= {f"{kind}/{name}": self._view(flat, name).numpy() for name in names}
        return saved

    def load(self, saved: dict[str, np.ndarray]) -> None:
        """Weights that `saved` lacks keep their first values."""
        self.steps, flats = int(saved["steps"][0]), {"weights": self.weights, "average": self.average}
        state = self._optimizer.state[self._learned]
        for key, array in saved.items():
            kind, _, name = key.partition("/")
            if kind.startswith("optimizer.") and kind not in flats:
                field = kind.removeprefix("optimizer.")
                first = self.training.learning_rate if field == "step_size" else 0
                state[field] = flats[kind] = (
                    torch.full_like(self._learned.detach(), first) if name else torch.tensor(array[0])
                )
            if name in self._places and kind in flats and self._places[name][0] < len(flats[kind]):
                self._view(flats[kind], name)[tuple(map(slice, array.shape))] = torch.tensor(array)


def _layer_of(parameter: str) -> str:
    """`series.core.layers.0.weight` is in `series.recurrent0`; all that follows the core is the head."""
    tower, part, *rest = parameter.split(".")
    return f"{tower}." + {"core": f"recurrent{rest[1] if part == 'core' else ''}", "embeddings": "embeddings"}.get(
        part, "head"
    )
