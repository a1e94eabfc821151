"""A model's weights: for each task a network, its averaged twin and their optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from bptt_engine.forecasting.reading import pack_weights
from bptt_engine.models.columns import ColumnStats
from bptt_engine.models.events.network import EventNetwork
from bptt_engine.models.events.task import EventTask
from bptt_engine.models.forecaster.network import Forecaster
from bptt_engine.models.forecaster.task import ForecasterTask
from bptt_engine.models.task import Task
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORECASTER_FILE, WEIGHTS_FILE, CoreSizes, Layout
from bptt_engine.state.merging import Tensors, Weights, shared_tensors
from bptt_engine.state.storage import Changes
from bptt_engine.training.methods import method_of
from bptt_engine.training.optimizer import AVERAGE_RATE, Optimizer


class Branch(NamedTuple):
    """One of a model's networks. The first branch is the one whose skill and gradients are reported."""

    task: Task
    optimizer: Optimizer


class Model:
    branches: list[Branch]
    changed: bool
    """Since the last export."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        saved: Mapping[str, np.ndarray],
        device: torch.device,
        core: CoreFactory | None = None,
    ) -> None:
        self.spec, self.layout, self.device, self._core = spec, layout, device, core
        self.method = method_of(spec)
        self.network = nn.ModuleDict()
        """The networks in training, by their tasks' names."""
        self.load(saved)
        self.changed = not saved

    def load(self, saved: Mapping[str, np.ndarray]) -> None:
        """Replace all weights. If they do not fit, nothing is changed."""
        spec, layout = self.spec, self.layout
        stats = ColumnStats(len(layout.columns), saved)
        tasks: list[Task] = [ForecasterTask(spec, layout, stats)] if layout.lanes else []
        if len(layout.predicted) > layout.lanes:
            tasks.append(EventTask(spec, layout, stats))
        self._build(tasks, saved)
        self.stats = stats

    def _build(self, tasks: list[Task], saved: Mapping[str, np.ndarray]) -> None:
        branches = []
        for task in tasks:
            twins = [task.build(torch.Generator().manual_seed(self.spec.seed), self._core) for _ in range(2)]
            optimizer = Optimizer(twins[0].to(self.device), twins[1].to(self.device), self.spec.training)
            if f"updates/{task.name}" in saved:
                optimizer.load(task.name, saved)
            branches.append(Branch(task, optimizer))
        self.branches, self.changed = branches, True
        self.network.update({task.name: optimizer.network for task, optimizer in branches})

    def revise(self, spec: ModelSpec) -> None:
        self.spec, self.method = spec, method_of(spec)
        for task, optimizer in self.branches:
            task.spec, optimizer.training = spec, spec.training

    def export(self) -> dict[str, np.ndarray]:
        saved = self.stats.export()
        for task, optimizer in self.branches:
            saved |= optimizer.export(task.name)
        return saved

    @property
    def updates(self) -> dict[str, int]:
        return {task.name: optimizer.updates for task, optimizer in self.branches}

    def shared(self) -> Tensors:
        """What the shards of a model merge."""
        saved = self.stats.export()
        for task, optimizer in self.branches:
            saved |= optimizer.export(task.name, with_state=False)
        return shared_tensors(saved)

    def adopt(self, merged: Weights) -> None:
        """Go on from merged weights. The optimizers keep their own state."""
        for column, known in enumerate(merged.tensors["columns/known"].tolist()):
            self.recognize(column, known)
        self.stats.moments[:] = merged.tensors["columns/moments"]
        updates = {f"updates/{name}": np.array([sum(counts)]) for name, counts in merged.lineage.updates.items()}
        for task, optimizer in self.branches:
            optimizer.load(task.name, merged.tensors | updates)
        self.changed = True

    def store(self, changes: Changes) -> None:
        changes.replace(WEIGHTS_FILE, safetensors.numpy.save(self.export()))
        if weights := self.forecaster_weights():
            changes.replace(FORECASTER_FILE, pack_weights(weights))

    def forecaster_weights(self) -> dict[str, np.ndarray] | None:
        """What readers make forecasts with, if the model has numeric targets."""
        task, optimizer = self.branches[0]
        if isinstance(task, ForecasterTask) and isinstance(optimizer.average, Forecaster):
            return task.weights(optimizer.average)
        return None

    def core_sizes(self) -> dict[str, CoreSizes]:
        cores = {task.name: optimizer.network.core for task, optimizer in self.branches}
        return {name: CoreSizes(core.state_size, self.method.sensitivity_size(core)) for name, core in cores.items()}

    @property
    def lanes(self) -> int:
        """Of each stream, in all networks."""
        return sum(task.lanes for task, _ in self.branches)

    @property
    def most_classes(self) -> int:
        return int(self.stats.known.max())

    @property
    def maturity(self) -> int:
        """Updates that the present weights have had, here or before a snapshot."""
        return max(optimizer.updates for _, optimizer in self.branches)

    @property
    def nbytes(self) -> int:
        return sum(optimizer.nbytes for _, optimizer in self.branches)

    @property
    def can_serve_while_learning(self) -> bool:
        """Learning also moves `stats`, which only a model of plain numeric targets does not read."""
        return self.spec.learning and not len(self.layout.categorical) and not len(self.layout.numeric_outcomes)

    @contextmanager
    def steady_averages(self) -> Iterator[None]:
        with ExitStack() as stack:
            for _, optimizer in self.branches:
                stack.enter_context(optimizer.steady_average())
            yield

    @contextmanager
    def averaging(self, rate: float) -> Iterator[None]:
        """Have the averaged twins follow no faster than this."""
        for _, optimizer in self.branches:
            optimizer.average_rate = min(rate, AVERAGE_RATE)
        try:
            yield
        finally:
            for _, optimizer in self.branches:
                optimizer.average_rate = AVERAGE_RATE

    def recognize(self, column: int, known: int) -> None:
        """Give each of a column's ids below `known` an embedding and a class of its own."""
        before = int(self.stats.known[column])
        if known <= before:
            return
        capacity = self.stats.capacities(np.array([column]))[0]
        self.stats.known[column], self.changed = known, True
        if known > capacity:
            self._build([task for task, _ in self.branches], self.export())
        task, optimizer = self.branches[-1]
        if isinstance(task, EventTask) and column in task.classified:
            for network in (optimizer.network, optimizer.average):
                assert isinstance(network, EventNetwork)
                network.split_other(task.classified.tolist().index(column), slice(before, known))
