"""Make room for covariates that were added to a live model. The weights for them begin at zero."""

from collections.abc import Iterator, Mapping

import numpy as np
import safetensors.numpy
import torch
from msgspec.structs import replace

from bptt_engine.errors import DataError
from bptt_engine.forecasting.columns import Columns
from bptt_engine.models.columns import ColumnStats
from bptt_engine.models.events.network import EventNetwork
from bptt_engine.network.cores import CoreFactory
from bptt_engine.network.devices import CPU
from bptt_engine.network.recurrent import Recurrent
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import (
    FORMAT_FILE,
    WEIGHTS_FILE,
    EngineRecords,
    HeldRows,
    Layout,
    OpenStep,
    ReplayFiles,
    Trackers,
    history_page,
)
from bptt_engine.state.pages import Lookup, page_names
from bptt_engine.state.records import Record
from bptt_engine.state.shape import Shape
from bptt_engine.state.storage import Changes, RecordFile, Storage
from bptt_engine.training.model import Model

STEPS_AT_ONCE = 2**18

Tensors = dict[str, np.ndarray]


def widen(spec: ModelSpec, storage: Storage, slots: int, core: CoreFactory | None) -> Iterator[Changes]:
    """Records only grow, so when the highest slots move first, none lands on one that has yet to move."""
    shape = Shape.read(spec, storage)
    old_spec = shape.narrowed(spec)
    saved = safetensors.numpy.load(storage.read([(WEIGHTS_FILE, 0, None)])[0])
    weights = widened_weights(saved, old_spec, spec, core)
    model = Model(spec, Layout(spec), weights, CPU, core)
    mover = _Mover(Model(old_spec, Layout(old_spec), saved, CPU, core), model)
    stop = shape.unmoved_slots if shape.stage == "moving" else slots
    while stop > 0:
        first = max(0, stop - max(1, STEPS_AT_ONCE // mover.old.kept_steps))
        changes = mover.move(storage, np.arange(first, stop))
        changes.replace(FORMAT_FILE, replace(shape, stage="moving", unmoved_slots=first).encode())
        yield changes
        stop = first

    changes = Changes([*replay_files(storage, "series"), *replay_files(storage, "events")])  # They lack the columns.
    model.store(changes)
    changes.replace(FORMAT_FILE, Shape.of(spec).encode())
    yield changes


def replay_files(storage: Storage, network: str) -> list[str]:
    files = ReplayFiles(network, width=1, state_size=1)
    return [files.counts, *numbered_files(storage, files.steps.name), *numbered_files(storage, files.windows.name)]


def numbered_files(storage: Storage, name: str) -> list[str]:
    """Those of a record file that has no gaps."""
    names: list[str] = []
    while storage.read([(f"{name}/{len(names)}", 0, 1)])[0]:
        names.append(f"{name}/{len(names)}")
    return names


def _places(old: list[str], new: list[str]) -> list[int]:
    return [new.index(name) for name in old]


class _Mover:
    def __init__(self, old: Model, new: Model) -> None:
        self.old, self.new = old.layout, new.layout
        self._records = [_records(model) for model in (old, new)]
        self._columns = _places(old.spec.columns, new.spec.columns) + [self.new.width - 1] * self.new.stores_times
        read = [[model.spec.columns[at] for at in Columns.of(model.spec).numbers] for model in (old, new)]
        self._read_columns = _places(*read)

    def move(self, storage: Storage, slots: np.ndarray) -> Changes:
        changes, old_position = Changes(), self.old.position
        position = old_position.within(old_position.file.read(storage, slots))
        for slot, first, stop in zip(slots.tolist(), position.kept_from.tolist(), position.steps.tolist(), strict=True):
            self._move_history(storage, changes, slot, first, stop)
        files = {old.file.name: (old.file, new.file) for old, new in zip(*self._records, strict=True)}
        for old_file, new_file in files.values():
            if old_file.dtype != new_file.dtype or old_file is self.old.tail.file:
                self._move_records(storage, changes, slots, old_file, new_file)
        return changes

    def _move_history(self, storage: Storage, changes: Changes, slot: int, first: int, stop: int) -> None:
        old = Lookup(self.old, np.array([slot]), np.array([first]), np.array([stop - first])).read(storage)
        size = self.new.page_steps
        pages = np.zeros((-(-stop // size) - first // size, size), self.new.step)
        new = pages.reshape(-1)[first % size :][: len(old)]
        for field in ("expected", "surprise", "score", "culprit"):
            new[field] = old[field]
        new["actual"][old["score"] > 0] = np.nan
        new["actual"][:, self._columns] = old["actual"]
        changes.deletes += page_names(self.old, slot, first, stop)
        for number, page in enumerate(pages, first // size):
            if page.view(np.uint8).any():
                changes.writes.append((history_page(slot, number), 0, page.tobytes()))

    def _move_records(
        self, storage: Storage, changes: Changes, slots: np.ndarray, old_file: RecordFile, new_file: RecordFile
    ) -> None:
        old = old_file.read(storage, slots)
        in_use = old.view(np.uint8).reshape(len(slots), -1).any(axis=1)
        if not in_use.any():
            return
        slots, old, new = slots[in_use], old[in_use], np.zeros(np.count_nonzero(in_use), new_file.dtype)
        for old_record, new_record in zip(*self._records, strict=True):
            if old_record.file is old_file and old_record is not self.old.tail:  # Its steps have moved to pages.
                self._copy(old_record.within(old), new_record.within(new))
        changes.writes += old_file.writes(slots, np.zeros_like(old)) + new_file.writes(slots, new)

    def _copy(self, old: tuple, new: tuple) -> None:
        """Sensitivities, the only other fields that grow, begin again from zero."""
        for source, target in zip(old, new, strict=True):
            if source.shape == target.shape:
                target[...] = source
            elif isinstance(new, Trackers):
                target[:, self._read_columns] = source
            elif isinstance(new, HeldRows | OpenStep):
                target[...] = np.nan if target is new.values else 0
                target[..., self._columns] = source


def _records(model: Model) -> list[Record]:
    private = EngineRecords(model.layout, model.core_sizes())
    holders = model.layout, private, *private.networks.values()
    return [record for holder in holders for record in vars(holder).values() if isinstance(record, Record)]


def widened_weights(
    saved: Mapping[str, np.ndarray], old_spec: ModelSpec, spec: ModelSpec, core: CoreFactory | None
) -> Tensors:
    """The forecaster keeps each column's weights under its name, so only the event network's have to move."""
    stats = ColumnStats(len(spec.columns), {}).export()
    for name, array in stats.items():
        array[_places(old_spec.columns, spec.columns)] = saved[name]
    weights = {name: array for name, array in saved.items() if not _of_events(name)} | stats
    if "updates/events" not in saved:
        return weights

    old = Model(old_spec, Layout(old_spec), saved, CPU, core).branches[-1].optimizer
    new = Model(spec, Layout(spec), stats, CPU, core).branches[-1].optimizer
    for old_network, network in ((old.network, new.network), (old.average, new.average)):
        assert isinstance(old_network, EventNetwork) and isinstance(network, EventNetwork)
        _widen_event_network(old_network, network, old_spec, spec)
    new.updates = old.updates
    return weights | new.export("events")


def _of_events(tensor: str) -> bool:
    return tensor.rpartition("/")[2].partition(".")[0] == "events"


@torch.no_grad()
def _widen_event_network(old: EventNetwork, new: EventNetwork, old_spec: ModelSpec, spec: ModelSpec) -> None:
    """Its inputs are numbers, whether each is missing, and the sum of the categories' embeddings."""
    if not isinstance(old.core, Recurrent) or not isinstance(new.core, Recurrent):
        raise DataError("A core of your own cannot gain the inputs that new covariates need. Create a new model.")

    def moved(*groups: str) -> tuple[np.ndarray, int]:
        layouts = Layout(old_spec), Layout(spec)
        names = [[each.columns[at] for group in groups for at in getattr(each, group)] for each in layouts]
        return np.array(_places(*names), np.int64), len(names[1])

    numbers, count = moved("numeric_targets", "numeric_covariates")
    inputs = np.concatenate([numbers, count + numbers, 2 * count + np.arange(old.embeddings.size)])
    tables = moved("categorical_targets", "categorical_covariates")[0]
    if len(tables) and spec.trains_embeddings:  # Or the sum would change at once.
        for table in new.embeddings.tables:
            table.zero_()
    for place, table in zip(tables, old.embeddings.tables, strict=True):
        new.embeddings.tables[place].copy_(table)

    first, old_first = new.core.stack[0], old.core.stack[0]
    for gate, old_gate in zip(first.gates(first.weight), old_first.gates(old_first.weight), strict=True):
        if first.cell.learns:  # A reservoir could never learn to read a column, so it keeps the weights as drawn.
            gate.input.zero_()
        gate.input[inputs[: len(old_gate.input)]] = old_gate.input
        gate.bias.copy_(old_gate.bias)
        gate.hidden.copy_(old_gate.hidden)

    mealy_rows = np.concatenate([np.arange(new.core.hidden_size), new.core.hidden_size + inputs])
    for name, weight in old.named_parameters():
        if name == "gap_vectors":
            new.get_parameter(name)[:, inputs[: weight.shape[1]]] = weight
        elif name != "core.layers.0.weight" and not name.startswith("embeddings."):
            target = new.get_parameter(name)
            target[mealy_rows if target.shape != weight.shape else ...] = weight
