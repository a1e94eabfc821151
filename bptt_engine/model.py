"""A model's weights: its towers' networks, their averaged twins and the optimizer."""

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import Layout
from bptt_engine.state.vocabulary import OTHER
from bptt_engine.towers.base import ColumnStats, Tower, TowerNetwork
from bptt_engine.towers.events import EventNetwork, EventTower
from bptt_engine.towers.series.tower import SeriesTower
from bptt_engine.training.update import Updater


def accelerator_for(device: str) -> torch.device | None:
    if device == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else None
    return None if device == "cpu" else torch.device(device)


class Model:
    training: dict[str, TowerNetwork]
    serving: dict[str, TowerNetwork]
    """Moving averages of the networks in training."""

    def __init__(self, spec: ModelSpec, layout: Layout, saved: bytes, device: str) -> None:
        self.spec, self._accelerator = spec, accelerator_for(device)
        self.towers: list[Tower] = [SeriesTower(spec, layout)] if layout.lanes else []
        if len(layout.predicted) > layout.lanes:
            self.towers.append(EventTower(spec, layout))
        self._layout = layout
        self.load(saved)
        self.changed = not saved

    def load(self, saved: bytes) -> None:
        arrays = safetensors.numpy.load(saved) if saved else {}
        self.stats, self.changed = ColumnStats(self._layout, arrays), True
        self._build(arrays)

    def _build(self, arrays: dict[str, np.ndarray]) -> None:
        def networks() -> dict[str, TowerNetwork]:
            generator = torch.Generator().manual_seed(self.spec.seed)
            return {tower.name: tower.build(self.stats, generator) for tower in self.towers}

        self.training, self.serving = networks(), networks()
        for network in (*self.training.values(), *self.serving.values()):
            network.core.accelerator = self._accelerator
        self.updater = Updater(
            nn.ModuleDict(self.training), nn.ModuleDict(self.serving), self.spec.training, self._decay_of
        )
        if arrays:
            self.updater.load(arrays)

    def _decay_of(self, parameter: str) -> float:
        tower, _, name = parameter.partition(".")
        return self.training[tower].decay_of(name)

    def revise(self, spec: ModelSpec) -> None:
        self.spec, self.updater.training = spec, spec.training

    def export(self) -> bytes:
        return safetensors.numpy.save(self.updater.export() | self.stats.export())

    @property
    def can_serve_while_learning(self) -> bool:
        """Learning also moves `stats`, which only a model of plain numeric targets does not read."""
        return self.spec.learning and not len(self._layout.categorical) and not len(self._layout.numeric_outcomes)

    @property
    def nbytes(self) -> int:
        return 6 * self.updater.weights.nbytes

    @torch.no_grad()
    def recognize(self, column: int, known: int) -> None:
        """Give each of a column's ids below `known` an embedding and a class of its own."""
        before, capacity = int(self.stats.known[column]), self.stats.capacity(column)
        if known <= before:
            return
        self.stats.known[column], self.changed = known, True
        if self.stats.capacity(column) > capacity:
            self._build(self.updater.export())
        for network in (*self.training.values(), *self.serving.values()):
            if isinstance(network, EventNetwork) and column in network.classified:
                # So far the newcomers were predicted as OTHER, which makes that the best first guess.
                for weight in network.classifiers[network.classified.index(column)].parameters():
                    weight[..., before:known] = weight[..., OTHER, None]
