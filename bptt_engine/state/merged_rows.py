"""The weight of each kept mean or last value, so that a late row is merged as if it had come in time."""

import numpy as np

from bptt_engine.state.layout import MERGED_ROWS, Layout, merged_rows_file
from bptt_engine.state.storage import Changes, Storage


class MergedRows:
    """Steps are known by their indexes on the grid, which stay as they are when a stream is renumbered."""

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self._storage, self._size, self._columns = storage, layout.weighed_steps, layout.weighed
        self._width = layout.width
        self._written: dict[str, list[tuple[int, bytes]]] = {}
        """By file, the offsets and weights that are still to be exported, oldest first."""
        self._deleted: dict[str, None] = {}

    def write(self, slot: int, indexes: np.ndarray, weights: np.ndarray) -> None:
        """`indexes` ascend, and any between them had no row. weights: (indexes, columns)"""
        first = max(int(indexes[0]), int(indexes[-1]) + 1 - self._size)
        dense, kept = np.zeros((indexes[-1] + 1 - first, weights.shape[1]), MERGED_ROWS), indexes >= first
        dense[indexes[kept] - first] = weights[kept]
        place = first % self._size
        for column in self._columns:
            self._put(slot, column, place, dense[: self._size - place, column])
            self._put(slot, column, 0, dense[self._size - place :, column])

    def read(self, slot: int, indexes: np.ndarray) -> np.ndarray:
        """(indexes, columns), with zero for a weight that is unknown."""
        weights = np.zeros((len(indexes), self._width), np.int64)
        for column in self._columns:
            weights[:, column] = self._read(slot, column, (indexes % self._size).tolist())
        return weights

    def read_one(self, slot: int, column: int, index: int) -> int:
        return self._read(slot, column, [index % self._size])[0]

    def write_one(self, slot: int, column: int, index: int, weight: float) -> None:
        self._put(slot, column, index % self._size, np.array([weight], MERGED_ROWS))

    def _put(self, slot: int, column: int, place: int, weights: np.ndarray) -> None:
        if len(weights):
            runs = self._written.setdefault(merged_rows_file(slot, self._columns[column]), [])
            runs.append((place * MERGED_ROWS.itemsize, weights.tobytes()))

    def _read(self, slot: int, column: int, places: list[int]) -> list[int]:
        name, size = merged_rows_file(slot, self._columns[column]), MERGED_ROWS.itemsize
        found = {place: self._unexported(name, place * size) for place in places}
        if name not in self._deleted and (stored := [place for place, data in found.items() if not data]):
            found |= zip(stored, self._storage.read([(name, place * size, size) for place in stored]), strict=True)
        return [int.from_bytes(found[place], "little") for place in places]

    def _unexported(self, name: str, wanted: int) -> bytes:
        for offset, data in reversed(self._written.get(name, [])):
            if 0 <= (start := wanted - offset) < len(data):
                return data[start : start + MERGED_ROWS.itemsize]
        return b""

    def forget(self, slots: np.ndarray) -> None:
        for name in [merged_rows_file(slot, column) for column in self._columns.values() for slot in slots.tolist()]:
            self._written.pop(name, None)
            self._deleted[name] = None

    def export(self, changes: Changes) -> None:
        changes.deletes += self._deleted
        changes.writes += [(name, *run) for name, runs in self._written.items() for run in runs]
        self._written, self._deleted = {}, {}
