"""What an entry will add to Redis once a trainer has processed it. That room is reserved while it is queued."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bptt_engine.costs import costs_of, pass_floats, weight_bytes
from bptt_engine.errors import DataError
from bptt_engine.sizes import capacity
from bptt_engine.spec import MAX_BATCH_ACTIVATIONS, MAX_CATEGORIES, ModelSpec
from bptt_engine.state.layout import HELD_ROWS
from bptt_engine.state.rhythms import FIRST_STEP, has_rhythm
from bptt_engine.state.vocabulary import FIRST_LABEL
from bptt_engine.timeline.admission import Admission
from workers.store.entries import Piece

MOST_VALUE_BYTES = 512 * 2**20
"""Redis's limit on one string, and so on a weights file and on a snapshot."""
MOST_WEIGHT_BYTES = 480 * 2**20
"""The rest is for a snapshot's categories."""
MOST_PASS_FLOATS = 2 * MAX_BATCH_ACTIVATIONS
"""For all of a stream's lanes together. Any single lane that a spec allows is within it."""
KEY_BYTES = 200
"""What Redis takes for a file's name, in its keys and in the model's set of files."""
ALLOCATION_SLACK = 1.25
"""Redis's allocator rounds a size up by no more than this."""


def shard_charge(spec: ModelSpec) -> int:
    """For one copy of the weights."""
    return math.ceil(ALLOCATION_SLACK * costs_of(spec).model_bytes)


def model_charge(spec: ModelSpec) -> int:
    return shard_charge(spec) * spec.shards


def categories_charge(spec: ModelSpec, before: int, after: int) -> int:
    """For the weights to grow, as the column with the most categories goes from so many to so many."""
    more = weight_bytes(spec, capacity(FIRST_LABEL + after)) - weight_bytes(spec, capacity(FIRST_LABEL + before))
    return math.ceil(ALLOCATION_SLACK * more) * spec.shards


def columns_charge(before: ModelSpec, after: ModelSpec, ledgers: np.ndarray) -> int:
    """For the weights, and the records and histories of the streams with these ledgers, to gain columns."""

    def stored_bytes(spec: ModelSpec) -> int:
        costs = costs_of(spec)
        pages = int(costs.pages(_steps(spec, ledgers)).sum())
        records = math.ceil(ALLOCATION_SLACK * costs.record_bytes) * len(ledgers)
        return model_charge(spec) + records + pages * (costs.page_bytes + KEY_BYTES)

    return max(0, stored_bytes(after) - stored_bytes(before))


class Growth(NamedTuple):
    """What a request adds to its streams."""

    steps: int
    stream_bytes: np.ndarray
    """For each stream, its records if it is new, the pages that its history gains, and any rhythm."""

    @classmethod
    def between(cls, spec: ModelSpec, before: np.ndarray, admission: Admission, is_new: np.ndarray) -> Self:
        """`before` has the streams' ledgers. The steps that a very long gap skips are not stored."""
        costs, steps = costs_of(spec), _steps(spec, before)
        most = (admission.events.counts + HELD_ROWS) * costs.longest_gap
        added = np.minimum(np.maximum(_steps(spec, admission.ledgers) - steps, 0), most)
        pages = costs.pages(steps + added) - costs.pages(steps)
        record_bytes = math.ceil(ALLOCATION_SLACK * costs.record_bytes)
        stream_bytes = is_new * record_bytes + pages * (costs.page_bytes + KEY_BYTES)
        if spec.on_grid:
            begins_rhythm = has_rhythm(admission.ledgers["clock"], steps + added) & (steps <= FIRST_STEP)
            stream_bytes += begins_rhythm * math.ceil(ALLOCATION_SLACK * costs.rhythm_bytes)
        return cls(int(added.sum()), stream_bytes)

    def by_piece(self, pieces: Sequence[Piece]) -> list[int]:
        """A stream's room is held until its last piece is done."""
        unheld, shares = self.stream_bytes.copy(), []
        for piece in reversed(pieces):
            shares.append(int(unheld[piece.streams].sum()))
            unheld[piece.streams] = 0
        return shares[::-1]


def replay_charge(spec: ModelSpec, new_steps: int, charged_so_far: int) -> int:
    costs = costs_of(spec)
    uncharged = costs.most_replay_bytes * spec.shards - charged_so_far
    return max(0, min(math.ceil(new_steps * costs.replay_step_bytes), uncharged))


def _steps(spec: ModelSpec, ledgers: np.ndarray) -> np.ndarray:
    return ledgers["clock"]["next_step"] if spec.on_grid else ledgers["next_offset"]


def check_affordable(spec: ModelSpec) -> None:
    """Refuse a spec that no trainer could carry. Only for new ones: a stored spec must always load."""
    if spec.targets is None:  # The first events will name some. Until then, the least that they can.
        spec = spec.model_copy(update={"targets": [] if spec.outcomes else ["y"]})
    _check_weights(spec)
    if spec.categorical is not None and pass_floats(spec) > MOST_PASS_FLOATS:
        setting = "max_sequence_steps" if spec.training.method == "full" else "backprop_steps"
        raise DataError(
            f"One backward pass over {spec.training.longest_pass:,} steps of all {len(spec.columns)} columns would "
            f"need gigabytes. Lower training.{setting} or network.hidden_size, or use fewer columns."
        )


def _check_weights(spec: ModelSpec) -> None:
    """Once they outgrow a Redis string, no commit can succeed."""
    if (most := weight_bytes(spec, capacity(FIRST_LABEL + MAX_CATEGORIES))) <= MOST_WEIGHT_BYTES:
        return
    by_categories = weight_bytes(spec) <= MOST_WEIGHT_BYTES
    raise DataError(
        f"With network.hidden_size {spec.network.hidden_size} and network.layers {spec.network.layers}, the weights "
        f"and their optimizer would take {most / 2**20:,.0f} MiB"
        + (f" once each categorical column has its {MAX_CATEGORIES:,} categories" if by_categories else "")
        + f", and a model can store {MOST_WEIGHT_BYTES // 2**20} MiB. Lower one of the two, or split the columns over "
        "several models."
    )
