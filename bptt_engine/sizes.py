"""The sizes that networks are built with. A gateway, which has no torch, tells their costs from the same numbers."""

from typing import NamedTuple

POOL_BYTES = 32 * 2**20
"""The budget of each network's replay pool."""
LEAST_CAPACITY = 16
"""The categories that a new model has room for in each categorical column."""
STEPS_AN_ORIGIN = 8
"""The forecaster learns its further steps from one step in so many."""
_LEAST_EMBEDDING_SIZE, _UNITS_AN_EMBEDDING_FLOAT = 16, 4


class CellShape(NamedTuple):
    """In hidden-sized vectors: the gates that read the input and the last output, and the parts of the state."""

    input_gates: int
    hidden_gates: int
    parts: int


CELL_SHAPES = {
    "lstm": CellShape(input_gates=4, hidden_gates=4, parts=2),
    "gru": CellShape(input_gates=3, hidden_gates=3, parts=1),
    "elman": CellShape(input_gates=1, hidden_gates=1, parts=1),
    "reservoir": CellShape(input_gates=1, hidden_gates=1, parts=1),
    "lru": CellShape(input_gates=2, hidden_gates=0, parts=3),
}


def cell_shape(cell: str) -> CellShape:
    """An installed cell is taken for an LSTM."""
    return CELL_SHAPES.get(cell, CELL_SHAPES["lstm"])


def capacity(ids: int) -> int:
    """The rows of a categorical column's embedding and readout: room for so many ids, growing by halves."""
    rows = LEAST_CAPACITY
    while rows < ids:
        rows += -(-rows // (2 * LEAST_CAPACITY)) * LEAST_CAPACITY
    return rows


def embedding_size(hidden_size: int) -> int:
    """Of the event network's vectors for categories."""
    return max(_LEAST_EMBEDDING_SIZE, hidden_size // _UNITS_AN_EMBEDDING_FLOAT)
