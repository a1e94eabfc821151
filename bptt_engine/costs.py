"""What a model will take in storage and in time, told from its spec, so that it can be refused or paced beforehand.

A gateway has no torch and so cannot build the networks. These are estimates, and tests hold them to the real sizes.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting import decoder, head
from bptt_engine.forecasting.columns import Columns
from bptt_engine.forecasting.features import origins, others
from bptt_engine.forecasting.features.trackers import SIDE_INPUTS
from bptt_engine.forecasting.sampling import HORIZONS
from bptt_engine.sizes import LEAST_CAPACITY, POOL_BYTES, STEPS_AN_ORIGIN, cell_shape, embedding_size
from bptt_engine.spec import ModelSpec, NetworkSpec
from bptt_engine.state.layout import FORECASTER_INPUTS, GAP_BINS, MERGED_ROWS, CoreSizes, EngineRecords, Layout
from bptt_engine.state.records import Record
from bptt_engine.state.rhythms import RING_CELLS
from bptt_engine.state.watching import CELL
from bptt_engine.timeline.feed import longest_filled_gap

FLOAT_BYTES, HALF_FLOAT_BYTES = 4, 2
_FIXED_COPIES = 2
"""Each weight is stored with its average, and a learned one with the optimizer's state too."""
_LEARNED_COPIES = {"adamw": 4, "rprop": 4, "sgd": 3, "lbfgs": 2}


def _core_weights(network: NetworkSpec, inputs: int) -> int:
    cell, size = cell_shape(network.cell), network.hidden_size
    read = inputs + (network.layers - 1) * size
    return size * (cell.input_gates * (read + network.layers) + cell.hidden_gates * network.layers * size)


class _Network(NamedTuple):
    name: str
    lanes: int
    features: int
    """Of a step of one lane."""
    inputs: int
    """Of the core."""
    other_weights: int
    """Those outside the core."""
    replayed_step_bytes: float
    """For each lane."""


def _networks(spec: ModelSpec, layout: Layout, categories: int) -> list[_Network]:
    series = [_series(spec, layout, categories)] if layout.lanes else []
    return series + ([_events(spec, layout, categories)] if len(layout.predicted) > layout.lanes else [])


def _series(spec: ModelSpec, layout: Layout, categories: int) -> _Network:
    columns, readout = Columns.of(spec), layout.sizes["readout_size"]
    shapes = decoder.SHAPES | decoder.own_shapes(readout, layout.lanes)
    read_features = len(columns.numbers) * others.FEATURES
    weights = sum(map(math.prod, shapes.values())) + readout * head.OUTPUTS + read_features * layout.lanes
    weights += len(columns.labels) * categories * (SIDE_INPUTS + layout.lanes)
    half_floats = sum(map(math.prod, origins.shapes(HORIZONS, len(columns.known.columns))))
    features = FORECASTER_INPUTS + read_features + len(columns.labels)
    replayed_bytes = FLOAT_BYTES * features + HALF_FLOAT_BYTES * half_floats / STEPS_AN_ORIGIN
    return _Network("series", layout.lanes, features, FORECASTER_INPUTS, weights, replayed_bytes)


def _events(spec: ModelSpec, layout: Layout, categories: int) -> _Network:
    size = spec.network.hidden_size
    embedded = len(layout.categorical_targets) + len(layout.categorical_covariates)
    embedding = embedding_size(size) if embedded else 0
    inputs = 2 * (layout.lanes + len(layout.numeric_covariates)) + embedding
    classified = len(layout.categorical_targets) + len(layout.categorical_outcomes)
    next_gap = GAP_BINS if layout.has_gaps and len(layout.categorical_targets) else 0
    outputs = classified * categories + len(layout.numeric_outcomes) + next_gap
    readout = size + 1 + inputs * (spec.network.readout == "mealy")
    gap_vectors = (GAP_BINS + 1) * inputs if layout.has_gaps else 0
    weights = embedded * categories * embedding + gap_vectors + readout * outputs
    features = len(layout.columns) + layout.has_gaps
    return _Network("events", 1, features, inputs, weights, np.dtype(float).itemsize * features)


def weight_bytes(spec: ModelSpec, categories: int = LEAST_CAPACITY) -> int:
    """Of the weights file, with so many categories in each categorical column. The columns' roles must be known."""
    learned_copies = _LEARNED_COPIES[spec.training.optimizer]
    core_copies = _FIXED_COPIES if spec.network.cell == "reservoir" else learned_copies
    return FLOAT_BYTES * sum(
        core_copies * _core_weights(spec.network, network.inputs) + learned_copies * network.other_weights
        for network in _networks(spec, Layout(spec), categories)
    )


def pass_floats(spec: ModelSpec) -> int:
    """The features and hidden outputs of one stream's longest backward pass, which is never split."""
    steps, network = spec.training.longest_pass, spec.network
    hidden = min(steps, spec.training.recompute_steps or steps) * network.hidden_size * network.layers
    networks = _networks(spec, Layout(spec), LEAST_CAPACITY)
    return max(each.lanes * (steps * each.features + hidden) for each in networks)


class Costs:
    """Of a settled spec."""

    def __init__(self, spec: ModelSpec) -> None:
        layout = Layout(spec)
        networks = _networks(spec, layout, LEAST_CAPACITY)
        self.lanes = sum(network.lanes for network in networks)
        usual = _core_weights(NetworkSpec(), FORECASTER_INPUTS)
        self.step_work = sum(
            network.lanes * max(1, _core_weights(spec.network, network.inputs) / usual) for network in networks
        )
        """How many steps of the default model one step is worth."""
        read_weights = sum(network.other_weights for network in networks if network.name == "series")
        self.model_bytes = weight_bytes(spec) + FLOAT_BYTES * read_weights
        """The weights, and the copy that forecasts are read with."""
        self.record_bytes = _record_bytes(spec, layout, networks)
        """Of one stream, without its history."""
        self.rhythm_bytes = RING_CELLS * layout.lanes * CELL.itemsize
        self.page_bytes = layout.page_steps * (layout.step.itemsize + MERGED_ROWS.itemsize * len(layout.weighed))
        self._page_steps, self._kept_steps = layout.page_steps, layout.kept_steps
        self.longest_gap = longest_filled_gap(layout)
        """The most steps that one row can stand for."""

        training = spec.training
        replaying = networks if training.method != "rtrl" and training.replay != 0 else []
        self.most_replay_bytes = POOL_BYTES * len(replaying)
        state_bytes = HALF_FLOAT_BYTES * _state_size(spec.network) / training.window_steps
        overlap = training.longest_pass / training.window_steps if training.method == "truncated" else 1
        self.replay_step_bytes = sum(
            each.lanes * (overlap * each.replayed_step_bytes + state_bytes) for each in replaying
        )

    def pages(self, steps: np.ndarray) -> np.ndarray:
        """How many pages of history a stream with so many steps has, at most."""
        return -(-np.minimum(steps, self._kept_steps + self._page_steps) // self._page_steps)


def costs_of(spec: ModelSpec) -> Costs:
    return _costs_of(spec.model_dump_json())


@lru_cache(maxsize=4096)
def _costs_of(spec: str) -> Costs:
    return Costs(ModelSpec.from_stored(spec.encode()))


def _state_size(network: NetworkSpec) -> int:
    return network.layers * cell_shape(network.cell).parts * network.hidden_size


def _record_bytes(spec: ModelSpec, layout: Layout, networks: list[_Network]) -> int:
    def sensitivity_size(inputs: int) -> int:
        if spec.training.method != "rtrl":
            return 0
        return _core_weights(spec.network, inputs) * (spec.network.hidden_size if spec.network.cell == "elman" else 1)

    cores = {each.name: CoreSizes(_state_size(spec.network), sensitivity_size(each.inputs)) for each in networks}
    parts = [*vars(layout).values(), *vars(EngineRecords(layout, cores)).values()]
    files = {part.file.name: part.file for part in parts if isinstance(part, Record)}
    return sum(file.dtype.itemsize for file in files.values())
